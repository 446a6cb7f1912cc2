//! The overhead budget of probes and of `--off-cpu`: what eBPF counts, and what user space tells it.
//!
//! Each hit is a debt, which time repays: at a budget of 5%, a microsecond of cost takes twenty to repay. This is a
//! token bucket, kept as the time at which it is full again. eBPF only counts. User space removes the probes, since
//! most of their cost is the trap, which no program can avoid.

/// [`Gate::repayment`] is in units of one in this many.
pub const REPAYMENT_SCALE: u64 = 256;

/// Of all targets together. The ones that were hit longest ago give way.
pub const MAX_ACCOUNTS: u32 = 4096;

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Gate {
    /// When the present window began. While it is 0, probes only count their cost.
    pub open_since_ns: u64,
    /// The time that repays one unit of cost. 0 if there is no budget.
    pub repayment: u64,
    /// What a thread of a target pays, beyond any walk, at each context switch or system call that a program sees.
    pub tracepoint_cost_ns: u64,
}

/// What the probes have cost one thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Account {
    pub spent_ns: u64,
    /// When its debt will have been repaid.
    pub repaid_at_ns: u64,
}

impl Account {
    #[inline(always)]
    pub fn charge(&mut self, cost_ns: u64, now_ns: u64, repayment: u64) {
        self.spent_ns += cost_ns;
        self.repaid_at_ns = self.repaid_at_ns.max(now_ns) + cost_ns.wrapping_mul(repayment) / REPAYMENT_SCALE;
    }

    /// The higher of each figure.
    #[inline(always)]
    pub fn worse(self, other: Self) -> Self {
        Self { spent_ns: self.spent_ns.max(other.spent_ns), repaid_at_ns: self.repaid_at_ns.max(other.repaid_at_ns) }
    }
}

/// One CPU's summary of the accounts, so that user space need not read each.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Meter {
    /// By all threads on this CPU.
    pub spent_ns: u64,
    pub worst: Account,
}
