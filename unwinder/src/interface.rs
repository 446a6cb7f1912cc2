//! What else the eBPF programs and their loader must agree on.

/// Configurations are replaced and not rewritten, since walks may be using them. This many slots rest meanwhile.
pub const SPARE_CONFIGS: u32 = 2;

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
    /// Steps by which this CPU has come online or gone offline.
    HotplugSteps,
    /// Processes that a Ruby has forked.
    Forks,
}

impl Counter {
    pub const COUNT: u32 = 4;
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

/// How many words of a `struct pt_regs` hold the first two arguments of a system call on both architectures.
pub const SAVED_REGISTERS: usize = 14;

/// Which of those words has the second argument: `rsi` on x86_64, and `x1` on aarch64.
pub const COOKIE_REGISTERS: [usize; 2] = [13, 1];

/// The evidence from which the loader works out the [`TaskLayout`]. The loader fills in the first three fields and
/// makes the system call, and the program fills in the rest.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TaskProbe {
    /// The number of the system call.
    pub syscall: u64,
    /// What the loader passes as the call's second argument.
    pub cookie: u64,
    /// Where the loader has the cookie in its memory.
    pub cookie_address: u64,
    /// 1 if the program could read it there.
    pub read_user_memory: u64,
    /// The negative errno with which reading the caller's registers failed, or 0.
    pub kernel_error: i64,
    /// 0 unless the loader's own call was seen.
    pub registers_address: u64,
    /// The caller's `task_struct`, and whatever follows. A piece that cannot be read is zeros.
    pub task: [[u64; 64]; 32],
}

impl TaskProbe {
    pub const EMPTY: Self = Self {
        syscall: 0,
        cookie: 0,
        cookie_address: 0,
        read_user_memory: 0,
        kernel_error: 0,
        registers_address: 0,
        task: [[0; _]; _],
    };
}
