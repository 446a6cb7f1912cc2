//! The state of a walk in progress.

use crate::memory::{WINDOW_WORDS, WORD};
use crate::record::Record;
use crate::registers::{AARCH64_GENERAL, Registers};
use crate::runtimes::VmCursors;
use crate::{Memory, Step, Stop, WalkConfig, native};

/// How many programs one walk may chain: the first, and the 32 tail calls that the kernel allows.
pub const MAX_PROGRAMS: u64 = 33;

/// Room for a piece of the VM's stack. It is apart from the [`Walk`], since a per-CPU map value holds at most 32 KiB.
pub type Chunk = [u64; 4096];

/// All that one step hands on to the next, and the record that they build. In the kernel it is a per-CPU map value,
/// which is reused from sample to sample without being cleared.
#[repr(C)]
pub struct Walk {
    /// The registers of the frame that the native walk has reached.
    pub registers: Registers,
    /// The stack pointer when the sample was taken. The stack that it points into identifies the thread.
    pub(crate) first_sp: u64,
    /// Programs used so far.
    pub(crate) programs: u64,
    /// The index of the target's [`WalkConfig`] in the map of configurations.
    pub config: u64,
    /// In a trace, the id of the thread that has claimed this walk, or 0 if it is free.
    pub owner: u64,
    pub(crate) native: native::Cursor,
    pub(crate) cursors: VmCursors,
    /// A copy of the part of the target's memory that is being looked at.
    pub(crate) window: [u64; WINDOW_WORDS],
    /// All general-purpose registers at the moment of the sample, in any order. They show whether a collector was in
    /// the middle of moving a term. They stay 0 in the walk of a probe, which is only ever between two calls, and in a
    /// walk from user space.
    pub general_registers: [u64; AARCH64_GENERAL],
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
            config: 0,
            owner: 0,
            native: Default::default(),
            cursors: Default::default(),
            window: [0; WINDOW_WORDS],
            general_registers: [0; _],
            record: Record { header: Default::default(), words: [0; _] },
        }
    }

    /// Starts a new walk from `self.registers`, and returns its first step. The caller has already put `kernel_frames`
    /// kernel frames in the record.
    #[inline(always)]
    pub fn begin<M: Memory>(&mut self, config: &WalkConfig, time_ns: u64, thread: u32, kernel_frames: u32) -> Step {
        // Adjacent stores of a known 0 would be merged into a call to `memset`.
        let zero = M::opaque(0);
        let header = &mut self.record.header;
        header.time_ns = time_ns;
        header.thread = thread;
        header.kernel_frames = kernel_frames;
        header.kind = config.kind as u64;
        header.flags = zero as u32;
        header.native_stop = zero as u32;
        header.vm_stop = zero as u32;
        header.native_frames = zero as u32;
        header.vm.reset(zero);
        self.first_sp = self.registers.sp;
        self.programs = 1;
        self.native.reset(zero);
        if self.registers.in_kernel() {
            header.native_stop = Stop::NoUserRegisters.code();
            return Step::Emit;
        }
        // In the VM's own code there is no C frame to unwind. Skipping that program keeps it out of the CPU's caches.
        if config.vm_code.contains(self.registers.pc) {
            self.native.left_native_code = 1;
            return config.kind.first_step();
        }
        Step::Native
    }
}

/// Reads a field of the structure that was copied into the window: the word that holds the byte at `offset`.
#[inline(always)]
pub(crate) fn field<M: Memory>(walk: &Walk, offset: u64) -> u64 {
    walk.window[M::opaque(offset / WORD) as usize % WINDOW_WORDS]
}

impl Default for Walk {
    fn default() -> Self {
        Self::new()
    }
}
