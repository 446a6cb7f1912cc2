//! What else the eBPF programs and their loader must agree on.

/// Subjects are replaced and not rewritten, since walks may be using them. This many slots rest meanwhile.
pub const SPARE_SUBJECTS: u32 = 2;

/// The period of the timer by which a target in another PID namespace registers itself, in
/// nanoseconds. Its index is added to it.
pub const REGISTERING_PERIOD: u64 = 100_000;

/// With this much waiting in the ring buffer, user space is woken before its timer.
pub const WAKE_AT_BYTES: u64 = 256 * 1024;

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Counter {
    /// Interrupts that found a target running.
    Taken,
    /// Records that reached the buffer.
    Sent,
}

impl Counter {
    pub const COUNT: u32 = 2;
}

/// The way from a task to its saved user registers: `*(task + stack) + registers`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct TaskLayout {
    pub stack: u64,
    /// 0 while unknown.
    pub registers: u64,
    /// Where the task has its thread pointer. 0 while unknown.
    pub thread_pointer: u64,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Settings {
    pub task: TaskLayout,
    /// 1 if samples are taken as threads leave their CPU.
    pub off_cpu: u64,
    /// In a trace, events of a smaller value are not sent.
    pub least: u64,
}

/// A system call that the loader makes to be seen by the probe. No kernel implements it.
pub const PROBE_SYSCALL: u64 = 0xbea3;

/// The evidence from which the loader works out the [`TaskLayout`].
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TaskProbe {
    pub registers_address: u64,
    pub registers: [u64; 21],
    /// The caller's `task_struct`, and whatever follows. A piece that cannot be read is zeros.
    pub task: [[u64; 64]; 32],
}
