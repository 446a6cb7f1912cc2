//! The state of a walk in progress, and the order of its steps.

use crate::beam::{self, Ranges};
use crate::memory::WORD;
use crate::record::Record;
use crate::registers::{PROCESS, Registers};
use crate::{Fingerprints, Memory, Runtime, Stop, Subject, native, ruby};

/// A sample may chain this many programs: the first, and 32 tail calls.
pub const MAX_PROGRAMS: u64 = 33;

/// What to run next. The number is the program's index in the tail-call table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Step {
    /// Unwind some C frames.
    Native,
    /// Find the Erlang process and its stack.
    Locate,
    /// Start from the saved state of the process that is in its register.
    Suspended,
    /// Read that process's name and dictionary.
    Identify,
    /// Pick the continuation pointers out of one chunk of that stack.
    Scan,
    /// Place some of them in their modules.
    Place,
    /// Copy some of the process's label.
    Label,
    /// Find the Ruby thread and its stack.
    Enter,
    /// Copy some of its control frames, each with its method.
    Gather,
    /// Give some of them their fingerprints.
    Stamp,
    /// Send the record.
    Emit,
}

/// Room for a piece of the VM's stack. Per-CPU map values hold at most 32 KiB.
pub type Chunk = [u64; 4096];

pub(crate) const WINDOW_WORDS: usize = 128;

#[repr(C)]
pub struct Walk {
    pub registers: Registers,
    /// The stack pointer when the sample was taken, which tells the thread.
    pub(crate) first_sp: u64,
    /// Programs used so far.
    pub(crate) programs: u64,
    /// Where its [`Subject`] is kept.
    pub subject: u64,
    /// In a trace, the thread whose walk it is, or 0.
    pub owner: u64,
    pub(crate) identity: beam::IdentityCursor,
    pub(crate) native: native::Cursor,
    pub(crate) scan: beam::ScanCursor,
    pub(crate) place: beam::PlaceCursor,
    pub(crate) label: beam::label::LabelCursor,
    pub(crate) ruby: ruby::Cursor,
    /// A copy of the part of the target's memory that is being looked at.
    pub(crate) window: [u64; WINDOW_WORDS],
    pub record: Record,
}

const _: () = assert!(size_of::<Walk>() <= 32 * 1024);

impl Walk {
    /// A walk with nothing in it, as a fresh map value is.
    pub fn new() -> Self {
        Self {
            registers: Registers::default(),
            first_sp: 0,
            programs: 0,
            subject: 0,
            owner: 0,
            identity: Default::default(),
            native: Default::default(),
            scan: Default::default(),
            place: Default::default(),
            label: Default::default(),
            ruby: Default::default(),
            window: [0; WINDOW_WORDS],
            record: Record { header: Default::default(), words: [0; _] },
        }
    }

    /// Starts over from `self.registers`, after `kernel_frames` words of the record.
    #[inline(always)]
    pub fn begin<M: Memory>(&mut self, subject: &Subject, time_ns: u64, thread: u32, kernel_frames: u32) -> Step {
        // Adjacent stores of a known 0 would be merged into a call to `memset`.
        let zero = M::opaque(0);
        let header = &mut self.record.header;
        header.time_ns = time_ns;
        header.thread = thread;
        header.kernel_frames = kernel_frames;
        header.beam.epoch = zero;
        header.beam.current = [zero; 3];
        header.beam.machine_depth = zero;
        header.beam.saved_machine_depth = zero;
        header.beam.label_words = zero;
        header.flags = zero as u32;
        header.native_stop = zero as u32;
        header.vm_stop = zero as u32;
        header.native_frames = zero as u32;
        header.beam.pointers = zero as u32;
        header.beam.root_pointers = zero as u32;
        header.ruby.frames = zero;
        self.first_sp = self.registers.sp;
        self.programs = 1;
        self.native.reset(zero);
        if self.registers.in_kernel() {
            header.native_stop = Stop::NoUserRegisters.code();
            return Step::Emit;
        }
        // A program that is not run stays out of the caches.
        if subject.ruby.interpreter.contains(self.registers.pc) {
            self.native.left_native_code = 1;
            return Step::Enter;
        }
        if subject.compiled.contains(self.registers.pc) {
            self.native.left_native_code = 1;
            return Step::Locate;
        }
        Step::Native
    }
}

/// The word of the window that holds the byte at `offset`.
#[inline(always)]
pub(crate) fn field<M: Memory>(walk: &Walk, offset: u64) -> u64 {
    walk.window[M::opaque(offset / WORD) as usize % WINDOW_WORDS]
}

impl Default for Walk {
    fn default() -> Self {
        Self::new()
    }
}

/// Everything that a walk works in. In the kernel each part is a map value.
pub struct Workspace<'a> {
    pub walk: &'a mut Walk,
    pub chunk: &'a mut Chunk,
    pub subject: &'a Subject,
    pub ranges: &'a mut Ranges,
    pub fingerprints: &'a mut Fingerprints,
}

impl Workspace<'_> {
    /// Runs one step, and says which is next.
    #[inline(always)]
    pub fn run<M: Memory>(&mut self, step: Step, memory: &M) -> Step {
        let Self { walk, chunk, subject, ranges, fingerprints } = self;
        let vm = &subject.beam;
        walk.programs += 1;
        match step {
            Step::Native if native::unwind(walk, &subject.mappings, memory) => Step::Native,
            Step::Native if subject.runtime == Runtime::Ruby => Step::Enter,
            Step::Native => Step::Locate,
            Step::Locate => beam::locate(walk, vm, ranges, memory),
            Step::Suspended => {
                beam::locate_suspended(walk, &vm.structures, ranges, walk.registers.tracked[PROCESS], memory)
            }
            Step::Identify => beam::identify(walk, &vm.structures, memory),
            Step::Scan => beam::scan(walk, chunk, memory),
            Step::Place => match beam::place(walk, vm, ranges, fingerprints, memory) {
                Step::Emit => beam::label::after_stack::<M>(walk),
                more => more,
            },
            Step::Label => beam::label::copy_label(walk, &vm.structures, memory),
            Step::Enter => ruby::enter(walk, &subject.ruby, memory),
            Step::Gather => ruby::gather(walk, &subject.ruby, chunk, memory),
            Step::Stamp => ruby::stamp(walk, &subject.ruby.code, fingerprints, memory),
            Step::Emit => Step::Emit,
        }
    }

    /// Walks the Erlang process or Ruby thread at `address` from its saved state alone.
    pub fn walk_suspended<M: Memory>(&mut self, address: u64, memory: &M) {
        self.walk.registers = Registers::default();
        self.walk.begin::<M>(self.subject, self.walk.record.header.time_ns, 0, 0);
        let Self { walk, subject, ranges, .. } = self;
        let step = match subject.runtime {
            Runtime::Beam => beam::locate_suspended(walk, &subject.beam.structures, ranges, address, memory),
            Runtime::Ruby => ruby::enter_suspended(walk, &subject.ruby, address, memory),
        };
        self.finish(step, memory);
    }

    /// Runs every step from `step` on, as the chain of programs does. Returns how many it took.
    pub fn finish<M: Memory>(&mut self, mut step: Step, memory: &M) -> u64 {
        while step != Step::Emit {
            step = self.run(step, memory);
        }
        self.walk.programs + 1
    }
}
