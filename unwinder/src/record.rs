//! The record of one sample, as the kernel sends it.
//!
//! A record is a [`Header`] and then words: the kernel frames, the native frames, and the VM's own.
//! Frames are in order from the leaf to the root.

use crate::probe::Event;
use crate::runtimes::{MAX_VM_WORDS, VmHead};

/// The most kernel frames in a record.
pub const MAX_KERNEL_FRAMES: usize = 127;
/// The most C frames of the target in a record.
pub const MAX_NATIVE_FRAMES: usize = 112;
/// The most words that can follow a header.
pub const MAX_WORDS: usize = MAX_KERNEL_FRAMES + MAX_NATIVE_FRAMES + MAX_VM_WORDS;

// Two bits of `Header::flags`. The others are each runtime's own.
/// Wake user space at once. The record refers to new code, which must be read before the target frees it or exits.
pub const URGENT: u32 = 1 << 31;
/// The sample was taken as its thread left a CPU.
pub const LEAVING_CPU: u32 = 1 << 30;

/// A time that a thread spent off its CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Block {
    pub thread: u64,
    /// When the thread left its CPU, which is also the time of the record that has its stack. 0 if there was no block.
    pub since_ns: u64,
    /// When the thread was woken: `since_ns` if it was only preempted, and 0 if it is still blocked.
    pub until_ns: u64,
    /// The thread's user stack pointer, by which `/proc` shows whether it is blocked or only waits for a CPU.
    pub sp: u64,
}

/// Says which fork a record comes from, when a fork is sampled with its ancestor's [`crate::WalkConfig`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Fork {
    /// When the process was forked. 0 for the target itself, and then the other fields mean nothing.
    pub forked_ns: u64,
    /// The fork's process id in the initial PID namespace.
    pub pid: u64,
    /// The sampled thread's id in the fork's own PID namespace. 0 if it is not known.
    pub own_thread: u64,
}

impl Fork {
    /// A number that tells this fork from every other. 0 for the target itself.
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.forked_ns.wrapping_mul(2 * self.pid + 1)
    }
}

/// The fixed part of a record.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Header {
    /// When the sample was taken, by the monotonic clock.
    pub time_ns: u64,
    /// The target's [`crate::WalkConfig::serial`].
    pub serial: u64,
    /// The kernel's name for the thread, padded with zeros.
    pub thread_name: [u8; 16],
    /// In an off-CPU recording, the thread's last block before this one.
    pub previous: Block,
    /// In a trace, what happened.
    pub event: Event,
    /// The thread's id in the initial PID namespace. 0 in a walk of a suspended process or thread from user space.
    pub thread: u32,
    /// [`URGENT`], [`LEAVING_CPU`], and the bits that the runtime defines in its module `flag`.
    pub flags: u32,
    /// Why the native walk ended early, as a [`crate::Stop::code`], or 0.
    pub native_stop: u32,
    /// The same for the walk of the VM's stack.
    pub vm_stop: u32,
    /// How many of the words are kernel frames.
    pub kernel_frames: u32,
    /// How many of the words after those are native frames.
    pub native_frames: u32,
    pub fork: Fork,
    /// The [`crate::WalkKind`] as a number. It says which runtime's head is in `vm`.
    pub kind: u64,
    pub vm: VmHead,
}

impl Header {
    /// Where the VM's part starts among the words.
    #[inline(always)]
    pub fn vm_start(&self) -> u64 {
        u64::from(self.kernel_frames) + u64::from(self.native_frames)
    }

    /// How many words follow the header.
    #[inline(always)]
    pub fn words(&self) -> u64 {
        self.vm_start().wrapping_add(self.vm.words(self.kind))
    }

    /// Whether any bit of `flag` is set.
    #[inline(always)]
    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}

/// Room for the largest record. Only the header and the first [`Header::words`] words are sent.
#[repr(C)]
pub struct Record {
    pub header: Header,
    pub words: [u64; MAX_WORDS],
}
