//! What user space tells the walk about one VM.

use crate::memory::WINDOW_WORDS;
use crate::search::last_at_most;
use crate::{Memory, Span};

/// Of all three kinds together.
pub const MAX_SCHEDULERS: usize = 1024;

/// The fields of a `Process` that the walk needs lie within this many bytes.
pub const MAX_PROCESS_BYTES: u64 = WINDOW_WORDS as u64 * 8;

/// A scheduler's thread, known by its C stack: thread ids differ between PID namespaces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Scheduler {
    pub stack: Span,
    /// The address of its `current_process` field, or 0 if that is not known.
    pub current_process: u64,
    /// Its `ErtsSchedulerRegisters`, just below which JIT code keeps the C stack. 0 if it is dirty.
    pub registers: u64,
    /// The address of `ssi->flags`, or 0 if that is not known.
    pub sleep_flags: u64,
    /// The [`super::record::flag`]s that tell its kind.
    pub kind: u64,
}

/// A key of process dictionaries. The atom is 0 if the VM has none such.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Key {
    pub atom: u64,
    pub hash: u64,
}

/// Up to four bytes of machine code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Pattern {
    pub bits: u32,
    pub mask: u32,
}

/// Where the VM's structures are. Offsets are in bytes.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Structures {
    /// The address of `the_active_code_index`.
    pub active_code_index: u64,
    /// The address of `r[0].modules`, the distance from it to `n`, and the size of `r[0]`.
    pub ranges: u64,
    pub ranges_count: u64,
    pub ranges_size: u64,
    /// The address of the purge epoch, or 0 if that is not known.
    pub epoch: u64,
    pub header_md5: u64,

    pub process_stop: u64,
    pub process_heap: u64,
    pub process_hend: u64,
    pub process_i: u64,
    pub process_current: u64,
    pub process_state: u64,
    pub process_initial: u64,
    /// These three are 0 if they are not known.
    pub process_reductions: u64,
    pub process_registration: u64,
    pub process_dictionary: u64,
    /// How much of a `Process` holds all of those.
    pub process_bytes: u64,
    /// `ERTS_PSFLG_GC`
    pub collecting_bit: u64,
    /// `RegProc.name`
    pub registered_name: u64,
    pub initial_call_key: Key,
    pub label_key: Key,
    /// 1 from OTP 27, which changed the layout of binaries.
    pub has_bitstrings: u64,
    /// From a scheduler's `current_process` to its `current_port`, or 0 if that is not known.
    pub port_distance: u64,

    /// The global fragments, and the stubs such as `normal_exit`. Neither is in the ranges.
    pub fragments: Span,
    pub stubs: Span,
    pub process_main: Span,
    /// The fragments in which the process's `current` names what is running.
    pub uses_current: [Span; 2],
    /// The fragment that a function calls when the VM traces it.
    pub breakpoint: Span,
    pub normal_exit: u64,

    /// 1 if Erlang code runs with rsp as its stack pointer.
    pub native_stack: u64,
    /// The tracked register that holds the Erlang stack pointer during some calls to C.
    pub stack_register: u64,
    /// Code that, met first after a call to C, shows that `stop` is the true stack pointer...
    pub stop_patterns: [Pattern; 2],
    /// ...or that the register is.
    pub register_patterns: [Pattern; 2],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Config {
    pub structures: Structures,
    pub scheduler_count: u64,
    /// Ascending by stack.
    pub schedulers: [Scheduler; MAX_SCHEDULERS],
}

impl Config {
    #[inline(always)]
    pub fn is_normal_scheduler<M: Memory>(&self, sp: u64) -> bool {
        self.scheduler::<M>(sp).is_some_and(|scheduler| scheduler.registers != 0)
    }

    /// The scheduler whose C stack holds `address`.
    #[inline(always)]
    pub(crate) fn scheduler<M: Memory>(&self, address: u64) -> Option<&Scheduler> {
        let item = |index: usize| &self.schedulers[M::opaque(index as u64) as usize % MAX_SCHEDULERS];
        let scheduler = item(last_at_most::<M, 3>(self.scheduler_count, address, |index| item(index).stack.start));
        scheduler.stack.contains(address).then_some(scheduler)
    }
}
