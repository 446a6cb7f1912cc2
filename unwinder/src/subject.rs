//! What user space tells the walk about one sampled process.

use crate::native::Mappings;
use crate::{Span, Step, beam, ruby};

/// In [`Subject::ranges_copy`]: each CPU has a copy, for whichever VM it last ran.
pub const COPY_PER_CPU: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u64)]
pub enum Runtime {
    #[default]
    Beam,
    Ruby,
}

impl Runtime {
    pub const ALL: [Self; 2] = [Self::Beam, Self::Ruby];

    /// Its own steps. The first follows the native walk.
    #[inline(always)]
    pub const fn steps(self) -> &'static [Step] {
        match self {
            Self::Beam => &[Step::Locate, Step::Identify, Step::Scan, Step::Place, Step::Label],
            Self::Ruby => &[Step::Enter, Step::Gather, Step::Stamp],
        }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Subject {
    /// Names this process in its records. No two get the same, whatever their pids.
    pub serial: u64,
    /// Which [`beam::Ranges`] is its own.
    pub ranges_copy: u64,
    /// Which of the two descriptions is filled in.
    pub runtime: Runtime,
    /// Some of the Erlang JIT's code, where there is no C frame to unwind.
    pub compiled: Span,
    pub ruby: ruby::Vm,
    pub mappings: Mappings,
    pub beam: beam::Vm,
}

impl Default for Subject {
    fn default() -> Self {
        Self {
            serial: 0,
            ranges_copy: 0,
            compiled: Span::default(),
            mappings: Mappings { address_mask: u64::MAX, count: 0, items: [Default::default(); _] },
            runtime: Runtime::default(),
            ruby: ruby::Vm::default(),
            beam: beam::Vm { structures: Default::default(), scheduler_count: 0, schedulers: [Default::default(); _] },
        }
    }
}
