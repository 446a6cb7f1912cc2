//! The constants, settings and counters that the eBPF programs share with their loader, apart from configurations and
//! records.

/// How many more slots the map of configurations has than there can be targets. A walk may be reading a configuration
/// at any time, so an update goes to a free slot, and the old slot stays unused for a while.
pub const SPARE_CONFIGS: u32 = 2;

/// The base period, in nanoseconds, of the timer by which a target in another PID namespace registers itself. The
/// loader adds the target's index to it, and the timer's program subtracts this to get the index back.
pub const REGISTERING_PERIOD: u64 = 100_000;

/// When the ring buffer holds more than this, user space is woken without waiting for its timer.
pub const WAKE_AT_BYTES: u64 = 256 * 1024;

/// A format for `bpf_snprintf`, and the name of a kernel function that it gives. Both end with a zero. The longest name is
/// the kernel's `KSYM_NAME_LEN`.
pub type NameFormat = [u8; 8];
pub type KernelName = [u8; 512];

/// The indices of the per-CPU counters that the programs keep.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Counter {
    /// Interrupts that found a target running.
    Taken,
    /// Records that reached the buffer.
    Sent,
    /// Steps by which this CPU has come online or gone offline.
    HotplugSteps,
    /// Forks of targets that have [`crate::WalkConfig::follows_forks`].
    Forks,
}

impl Counter {
    /// How many counters there are.
    pub const COUNT: u32 = 4;
}

/// Offsets in the running kernel's `task_struct`, in bytes. A task's saved user registers are at
/// `*(task + stack) + registers`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct TaskLayout {
    /// The offset of the pointer to the task's kernel stack.
    pub stack: u64,
    /// The offset of the saved user registers within that stack. 0 while unknown.
    pub registers: u64,
    /// The offset of the task's saved thread pointer. 0 while unknown.
    pub thread_pointer: u64,
}

/// What the loader tells all programs, whatever the target.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Settings {
    pub task: TaskLayout,
    /// 1 if samples are taken as threads leave their CPU.
    pub off_cpu: u64,
    /// The threshold of a trace: events with a smaller value are not sent.
    pub least: u64,
}

/// How many words of a `struct pt_regs` hold the first two arguments of a system call on both architectures.
pub const SAVED_REGISTERS: usize = 14;

/// The index among those words of the second argument, which carries [`TaskProbe::cookie`]: first for x86_64 (`rsi`),
/// then for aarch64 (`x1`).
pub const COOKIE_REGISTERS: [usize; 2] = [13, 1];

/// The data from which the loader works out the [`TaskLayout`]. The loader fills in the first three fields and makes a
/// system call. The program `probe_task` sees that call, and fills in the rest.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TaskProbe {
    /// The number of the system call.
    pub syscall: u64,
    /// A value that the loader passes as the call's second argument, so that the program can recognise the call.
    pub cookie: u64,
    /// Where the loader has the cookie in its memory.
    pub cookie_address: u64,
    /// 1 if the program could read the cookie at that address, which shows that eBPF may read user memory.
    pub read_user_memory: u64,
    /// The negative errno with which reading the caller's registers failed, or 0.
    pub kernel_error: i64,
    /// Where the kernel saved the loader's user registers. 0 until the loader's own call has been seen.
    pub registers_address: u64,
    /// A copy of the loader's `task_struct` and whatever follows it, in pieces. An unreadable piece is zeros.
    pub task: [[u64; 64]; 32],
}

impl TaskProbe {
    /// All zeros. The program does nothing while the cookie is 0.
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
