//! The record of one sample, as the kernel sends it.
//!
//! A record is a [`Header`] and then words: the kernel frames, the native frames, and the VM's own.
//! Frames are in order from the leaf to the root.

use crate::probe::Event;
use crate::runtimes::{MAX_VM_WORDS, VmHead};

pub const MAX_KERNEL_FRAMES: usize = 127;
pub const MAX_NATIVE_FRAMES: usize = 112;
pub const MAX_WORDS: usize = MAX_KERNEL_FRAMES + MAX_NATIVE_FRAMES + MAX_VM_WORDS;

// Two bits of `Header::flags`. The others are each runtime's own.
/// User space should act now, before the evidence is gone: there is new code.
pub const URGENT: u32 = 1 << 31;
/// The sample was taken as its thread left a CPU.
pub const LEAVING_CPU: u32 = 1 << 30;

/// A time that a thread spent off its CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Block {
    pub thread: u64,
    /// The time of the record that has its stack, or 0 if there was no block.
    pub since_ns: u64,
    /// When it was woken: `since_ns` if it was only preempted, and 0 if it is still blocked.
    pub until_ns: u64,
    /// The thread's user stack pointer, by which `/proc` shows whether it is blocked or only waits for a CPU.
    pub sp: u64,
}

/// The process that a record is of, if that is a fork that is sampled by its ancestor's description.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Fork {
    /// 0 for the target itself, and then the rest means nothing.
    pub forked_ns: u64,
    /// As the initial PID namespace has it.
    pub pid: u64,
    /// The sampled thread's id in the fork's own PID namespace. 0 if it is not known.
    pub own_thread: u64,
}

impl Fork {
    /// Tells it from every other fork. 0 for the target itself.
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.forked_ns.wrapping_mul(2 * self.pid + 1)
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Header {
    pub time_ns: u64,
    /// [`crate::WalkConfig::serial`]
    pub serial: u64,
    /// The kernel's name for the thread, padded with zeros.
    pub thread_name: [u8; 16],
    /// In an off-CPU recording, the thread's last block before this one.
    pub previous: Block,
    /// In a trace, what happened.
    pub event: Event,
    pub thread: u32,
    pub flags: u32,
    /// [`crate::Stop::code`]s.
    pub native_stop: u32,
    pub vm_stop: u32,
    pub kernel_frames: u32,
    pub native_frames: u32,
    pub fork: Fork,
    /// The [`crate::WalkKind`] as a number, which says whose `vm` is.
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

    #[inline(always)]
    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}

#[repr(C)]
pub struct Record {
    pub header: Header,
    pub words: [u64; MAX_WORDS],
}
