//! The one list of runtimes on the kernel's side: which steps each walk has, and what it adds to the shared structures.
//!
//! To add a runtime's walk, extend each item here, dispatch its steps in [`crate::Workspace::run`], and give each step
//! a program in `unwinder-ebpf/src/main.rs`.

use crate::{beam, ruby};

/// Which runtime's walk follows the native walk through C frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u64)]
pub enum WalkKind {
    /// No further walk: the runtime symbolizes its frames from the C stack alone.
    #[default]
    Native,
    /// The walk of an Erlang process.
    Beam,
    /// The walk of a CRuby thread.
    Ruby,
}

impl WalkKind {
    /// The step that follows the walk through C frames.
    #[inline(always)]
    pub fn first_step(self) -> Step {
        match self {
            Self::Native => Step::Emit,
            Self::Beam => Step::Locate,
            Self::Ruby => Step::Enter,
        }
    }

    /// The steps whose programs must be loaded. Under uprobes a walk may also start from a process's saved state.
    pub fn steps(self, has_uprobes: bool) -> &'static [Step] {
        use Step::*;
        match self {
            Self::Native => &[],
            Self::Beam if has_uprobes => &[Locate, Identify, Scan, Place, Label, Suspended],
            Self::Beam => &[Locate, Identify, Scan, Place, Label],
            Self::Ruby => &[Enter, Gather, Fingerprint],
        }
    }

    /// Whether this walk finds the VM's stack through thread-local storage.
    pub fn needs_thread_pointer(self) -> bool {
        self == Self::Ruby
    }
}

/// What to run next. The number is the program's index in the tail-call table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Step {
    /// Unwind some C frames.
    Native,
    /// Find the Erlang process and its stack.
    Locate,
    /// In place of `Locate`: start from the saved state of the Erlang process that is in the register
    /// [`crate::registers::PROCESS`].
    Suspended,
    /// Read that process's name and dictionary.
    Identify,
    /// Pick the continuation pointers out of one chunk of that stack.
    Scan,
    /// Look up the module and its fingerprint for a batch of those pointers.
    Place,
    /// Copy some of the process's label.
    Label,
    /// Find the Ruby thread and its stack.
    Enter,
    /// Copy a batch of that thread's control frames, each with its method.
    Gather,
    /// Give a batch of those frames their fingerprints.
    Fingerprint,
    /// Send the record. It must stay last, since its number sizes the table.
    Emit,
}

impl Step {
    /// The name of its eBPF program. `None` for [`Step::Emit`], which has one for each kind of buffer.
    pub fn program(self) -> Option<&'static str> {
        Some(match self {
            Self::Native => "native",
            Self::Locate => "locate",
            Self::Suspended => "suspended",
            Self::Identify => "identify",
            Self::Scan => "scan",
            Self::Place => "place",
            Self::Label => "label",
            Self::Enter => "enter",
            Self::Gather => "gather",
            Self::Fingerprint => "fingerprint",
            Self::Emit => return None,
        })
    }
}

/// Where a VM's structures are. Only the field for the target's [`WalkKind`] is filled in.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct VmConfig {
    pub ruby: ruby::Config,
    pub beam: beam::Config,
}

impl Default for VmConfig {
    fn default() -> Self {
        let schedulers = [Default::default(); _];
        let beam = beam::Config { structures: Default::default(), scheduler_count: 0, schedulers };
        Self { ruby: Default::default(), beam }
    }
}

/// What each runtime's steps keep from one program to the next.
#[derive(Default)]
#[repr(C)]
pub(crate) struct VmCursors {
    pub beam: beam::cursors::Cursors,
    pub ruby: ruby::cursors::Cursors,
}

/// What walks keep from one sample of a VM to the next, to save reads of its memory.
pub type CodeCache = beam::Ranges;

/// The most words that any walk adds to a record.
pub(crate) const MAX_VM_WORDS: usize = ruby::FRAME_WORDS * ruby::MAX_FRAMES;
const _: () = assert!(2 * beam::record::MAX_POINTERS + beam::label::MAX_LABEL_WORDS <= MAX_VM_WORDS);

const HEAD_WORDS: usize = size_of::<beam::record::Head>() / 8;
const _: () = assert!(size_of::<VmHead>() == 8 * HEAD_WORDS);

/// The VM's part of a record's header. All runtimes share its bytes.
#[derive(Clone, Copy)]
#[repr(C)]
pub union VmHead {
    words: [u64; HEAD_WORDS],
    beam: beam::record::Head,
    ruby: ruby::Head,
}

impl Default for VmHead {
    fn default() -> Self {
        Self { words: [0; _] }
    }
}

macro_rules! head_views {
    ($($field:ident, $field_mut:ident: $head:ty;)*) => {
        #[allow(unsafe_code, reason = "reading a union takes it")]
        impl VmHead {$(
            /// The header's bytes as this runtime's head. They mean something only in a record of that runtime.
            #[inline(always)]
            pub fn $field(&self) -> &$head {
                // SAFETY: each head holds only integers, with no padding, and a `VmHead` is only made whole.
                unsafe { &self.$field }
            }

            /// The same, for the steps that fill it in.
            #[inline(always)]
            pub fn $field_mut(&mut self) -> &mut $head {
                // SAFETY: as above. Writing a head leaves every byte initialised.
                unsafe { &mut self.$field }
            }
        )*}
    };
}

head_views! {
    beam, beam_mut: beam::record::Head;
    ruby, ruby_mut: ruby::Head;
}

impl VmHead {
    /// Clears each field that a walk reads before it writes it. `zero` comes from [`crate::Memory::opaque`], so that
    /// the stores do not become a call to `memset`.
    #[inline(always)]
    pub(crate) fn reset(&mut self, zero: u64) {
        let head = self.beam_mut();
        head.epoch = zero;
        head.current = [zero; 3];
        head.machine_depth = zero;
        head.saved_machine_depth = zero;
        head.label_words = zero;
        head.pointers = zero as u32;
        head.root_pointers = zero as u32;
        self.ruby_mut().frames = zero;
    }

    /// How many words the walk has added to the record. `kind` is a [`WalkKind`] as a number.
    #[inline(always)]
    pub(crate) fn words(&self, kind: u64) -> u64 {
        if kind == WalkKind::Beam as u64 {
            self.beam().pointer_words().wrapping_add(self.beam().label_words)
        } else {
            self.ruby().frames.wrapping_mul(ruby::FRAME_WORDS as u64)
        }
    }
}
