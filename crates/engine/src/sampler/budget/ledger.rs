//! Decides from what the probes have cost whether they may stay, and when they may come back.

use beamsight_unwinder::budget::{Account, REPAYMENT_SCALE};

/// A burst may cost as much as this time repays: 50 ms at a budget of 5%.
const BURST_NS: u64 = 1_000_000_000;

/// The kernel updates another process's CPU time only at its ticks, so a shorter interval would give noise.
const PARALLELISM_INTERVAL_NS: u64 = 20_000_000;

/// What is known at one moment. Costs and times are sums since the start.
#[derive(Clone, Copy, Default)]
pub(super) struct Reading {
    pub now_ns: u64,
    /// The cost to all threads together.
    pub spent_ns: u64,
    pub worst_thread: Account,
    /// The CPU time of the targets.
    pub cpu_ns: u64,
    /// Whether probes that were being hit are still in, though eBPF no longer sees them.
    pub is_unmetered: bool,
}

pub(super) struct Ledger {
    share: f64,
    /// The share of one CPU that the targets can get, up to 1.
    pub cpu_share: f64,
    last: Reading,
    /// The cost to all threads, divided by how many run at once. Threads that take turns, as those of a Ruby do, or
    /// many on few CPUs, each stay within the budget while their sum does not.
    shared: Account,
    parallelism: f64,
    parallelism_since: Reading,
    /// The time at which the present window began, and the cost up to then.
    window: (u64, u64),
    /// The share of the time that the last window cost.
    load: f64,
    /// The estimated cost of probes while they were unmetered.
    unmetered_ns: u64,
}

impl Ledger {
    pub fn new(share: f64, now_ns: u64) -> Self {
        let last = Reading { now_ns, ..Reading::default() };
        let (shared, window) = (Account::default(), (now_ns, 0));
        Self {
            share,
            cpu_share: 1.0,
            last,
            shared,
            parallelism: 1.0,
            parallelism_since: last,
            window,
            load: 0.0,
            unmetered_ns: 0,
        }
    }

    /// See [`beamsight_unwinder::budget::Gate::repayment`].
    pub fn repayment(&self) -> u64 {
        (REPAYMENT_SCALE as f64 / self.share) as u64
    }

    pub fn update(&mut self, reading: Reading) {
        let (since, now_ns) = (self.parallelism_since, reading.now_ns);
        if now_ns - since.now_ns >= PARALLELISM_INTERVAL_NS {
            // The first reading has no CPU time, and one after a target's exit has less.
            let used = if since.cpu_ns == 0 { 0 } else { reading.cpu_ns.saturating_sub(since.cpu_ns) };
            self.parallelism = (used as f64 / (now_ns - since.now_ns) as f64).max(1.0);
            self.parallelism_since = reading;
        }
        let (elapsed_ns, repayment) = (now_ns - self.last.now_ns, self.repayment());
        // Whatever the estimates, no thread loses more time than has passed.
        let cost_ns = (reading.spent_ns.saturating_sub(self.last.spent_ns) as f64 / self.parallelism) as u64;
        // With half of a CPU, what the probes take sets the target back by twice as long.
        let setback_ns = (cost_ns.min(elapsed_ns) as f64 / self.cpu_share) as u64;
        self.shared.charge(setback_ns, self.last.now_ns, repayment);
        self.last = reading;
        if reading.is_unmetered {
            let mut account = self.account();
            let cost_ns = (elapsed_ns as f64 * self.load) as u64;
            account.charge(cost_ns, now_ns - elapsed_ns, repayment);
            self.shared.repaid_at_ns = account.repaid_at_ns;
            self.unmetered_ns += cost_ns;
        }
    }

    fn account(&self) -> Account {
        self.shared.worse(self.last.worst_thread)
    }

    /// The cost to the thread that was hit hardest.
    pub fn spent_ns(&self) -> u64 {
        self.account().spent_ns + self.unmetered_ns
    }

    /// `whole_ns` is the length of the whole trace, if that is known. Its budget holds for it too, however short it is.
    fn is_used_up(&self, whole_ns: Option<u64>) -> bool {
        whole_ns.is_some_and(|whole_ns| self.spent_ns() as f64 >= self.share * whole_ns as f64)
    }

    pub fn is_overdrawn(&self, whole_ns: Option<u64>) -> bool {
        self.account().repaid_at_ns > self.last.now_ns + BURST_NS || self.is_used_up(whole_ns)
    }

    /// Waiting for all of the debt makes windows as long as they can be, so that slow calls fit in them.
    pub fn is_repaid(&self, whole_ns: Option<u64>) -> bool {
        self.account().repaid_at_ns <= self.last.now_ns && !self.is_used_up(whole_ns)
    }

    pub fn begin_window(&mut self) {
        self.window = (self.last.now_ns, self.spent_ns());
    }

    pub fn end_window(&mut self) {
        let (began_ns, spent_ns) = self.window;
        // The thread that is hit hardest may be another by now, which has spent less in all.
        let cost_ns = self.spent_ns().saturating_sub(spent_ns);
        self.load = (cost_ns as f64 / (self.last.now_ns - began_ns).max(1) as f64).min(1.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const TICK_NS: u64 = 5_000_000;
    const TICKS: u64 = 4000;

    /// A target whose probes cost `load` of the time on each of `cpus`, where `threads` on each take turns. Removing
    /// probes takes `lag` ticks, unseen by eBPF. Returns the shares of the time that were traced and that were lost.
    fn simulate(load: f64, cpus: u64, threads: u64, lag: u64) -> (f64, f64) {
        let (mut ledger, mut reading) = (Ledger::new(0.05, 0), Reading::default());
        let (cost_ns, mut paused_for, mut traced, mut lost_ns) = ((TICK_NS as f64 * load) as u64, None, 0, 0);
        for _ in 0..TICKS {
            reading.is_unmetered = paused_for.is_some_and(|ticks| ticks < lag);
            lost_ns += if paused_for.is_none() || reading.is_unmetered { cost_ns } else { 0 };
            if paused_for.is_none() {
                reading.worst_thread.charge(cost_ns / threads, reading.now_ns, ledger.repayment());
                (reading.spent_ns, traced) = (reading.spent_ns + cost_ns * cpus, traced + 1);
            }
            (reading.now_ns, reading.cpu_ns) = (reading.now_ns + TICK_NS, reading.cpu_ns + TICK_NS * cpus);
            ledger.update(reading);
            paused_for = match paused_for {
                None if ledger.is_overdrawn(None) => {
                    ledger.end_window();
                    Some(0)
                }
                Some(ticks) if ticks < lag || !ledger.is_repaid(None) => Some(ticks + 1),
                Some(_) => {
                    ledger.begin_window();
                    None
                }
                None => None,
            };
        }
        (traced as f64 / TICKS as f64, lost_ns as f64 / (TICKS * TICK_NS) as f64)
    }

    proptest! {
        #[test]
        fn a_load_within_the_budget_is_traced_throughout(load in 0.0..0.049, cpus in 1..32u64, threads in 1..10u64) {
            prop_assert_eq!(simulate(load, cpus, threads, 0).0, 1.0);
        }

        #[test]
        fn any_other_costs_about_the_budget(load in 0.06..1.0, cpus in 1..32u64, threads in 1..10u64, lag in 0..20u64) {
            let (traced, lost) = simulate(load, cpus, threads, lag);
            prop_assert!(traced > 0.0 && traced < 1.0 && (0.04..0.06).contains(&lost), "{traced} {lost}");
        }
    }

    #[test]
    fn a_target_that_gets_a_quarter_of_a_cpu_has_a_quarter_of_the_budget() {
        let is_overdrawn = |cpu_share| {
            let mut ledger = Ledger { cpu_share, ..Ledger::new(0.05, 0) };
            ledger.update(Reading { now_ns: 15_000_000, spent_ns: 15_000_000, ..Reading::default() });
            ledger.is_overdrawn(None)
        };
        assert_eq!([1.0, 0.25].map(is_overdrawn), [false, true]);
    }

    #[test]
    fn a_short_trace_gets_less_than_a_whole_burst() {
        let mut ledger = Ledger::new(0.05, 0);
        ledger.update(Reading { now_ns: 15_000_000, spent_ns: 15_000_000, ..Reading::default() });
        assert_eq!([None, Some(200_000_000)].map(|whole_ns| ledger.is_overdrawn(whole_ns)), [false, true]);
    }
}
