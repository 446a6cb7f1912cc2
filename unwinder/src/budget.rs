//! The overhead budget of probes and of `--off-cpu`: what eBPF counts, and what user space tells it.
//!
//! Each hit of a probe puts its thread in debt, and passing time repays the debt: at a budget of 5%, a microsecond of
//! cost takes twenty to repay. This is a token bucket, stored as the time at which it will be full again.
//!
//! eBPF only counts. User space enforces the budget by removing the probes, since most of their cost is the trap into
//! the kernel, which no program can avoid. A period during which the probes are set is a *window*.

/// [`Gate::repayment`] is a fixed-point number, in which this value stands for 1.
pub const REPAYMENT_SCALE: u64 = 256;

/// How many threads, of all targets together, can have an [`Account`]. The least recently charged is evicted.
pub const MAX_ACCOUNTS: u32 = 4096;

/// What user space tells the programs: whether to record, and how to charge for it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Gate {
    /// When the present window began. Between windows it is 0, and probes count their cost but record nothing.
    pub open_since_ns: u64,
    /// How many nanoseconds repay one nanosecond of cost, times [`REPAYMENT_SCALE`]. 0 if there is no budget.
    pub repayment: u64,
    /// What a thread of a target pays, beyond any walk, at each context switch or system call that a program sees.
    pub tracepoint_cost_ns: u64,
}

/// What the probes have cost one thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Account {
    /// The total so far.
    pub spent_ns: u64,
    /// When the thread's debt will have been repaid.
    pub repaid_at_ns: u64,
}

impl Account {
    /// Adds a cost to the total and to the debt. `repayment` is [`Gate::repayment`].
    #[inline(always)]
    pub fn charge(&mut self, cost_ns: u64, now_ns: u64, repayment: u64) {
        self.spent_ns += cost_ns;
        self.repaid_at_ns = self.repaid_at_ns.max(now_ns) + cost_ns.wrapping_mul(repayment) / REPAYMENT_SCALE;
    }

    /// Combines two accounts by taking the larger value of each field.
    #[inline(always)]
    pub fn worse(self, other: Self) -> Self {
        Self { spent_ns: self.spent_ns.max(other.spent_ns), repaid_at_ns: self.repaid_at_ns.max(other.repaid_at_ns) }
    }
}

/// One CPU's summary of the accounts, so that user space need not read every thread's.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Meter {
    /// The cost to all threads while they ran on this CPU.
    pub spent_ns: u64,
    /// The largest total and the latest repayment of any account that was charged on this CPU.
    pub worst: Account,
}
