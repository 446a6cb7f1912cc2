//! Decides from what the probes have cost whether they may stay, and when they may come back.
//!
//! Cost is a debt that time repays: at a budget of 5%, a millisecond of cost takes twenty to repay. An [`Account`]
//! keeps its debt as the time at which it will be repaid. A window ends when that time is more than [`BURST_NS`] away,
//! and the next one may begin when it has come. This module only calculates: the governor reads the clocks and the
//! maps.

use beamsight_unwinder::budget::{Account, REPAYMENT_SCALE};

/// The debt may grow to what this much time repays: 50 ms of cost at a budget of 5%.
const BURST_NS: u64 = 1_000_000_000;

/// The least time over which parallelism is measured. The kernel updates another process's CPU time only at its ticks,
/// so a shorter interval would give noise.
const PARALLELISM_INTERVAL_NS: u64 = 20_000_000;

/// What the governor has read at one moment. Costs and CPU times are sums since the start.
#[derive(Clone, Copy, Default)]
pub(super) struct Reading {
    pub now_ns: u64,
    /// The cost to all threads together.
    pub spent_ns: u64,
    /// The highest cost and the highest debt of any one thread.
    pub worst_thread: Account,
    /// The CPU time of all targets together.
    pub cpu_ns: u64,
    /// Whether a busy probe is half removed: it still traps, but runs no program, so eBPF no longer counts its cost.
    pub is_unmetered: bool,
}

/// The state of the ledger when a window began.
#[derive(Clone, Copy)]
struct WindowStart {
    time_ns: u64,
    spent_ns: u64,
}

pub(super) struct Ledger {
    /// See [`super::Budget::max_overhead`].
    share: f64,
    /// The share of one CPU that the targets can get, up to 1.
    pub cpu_share: f64,
    last: Reading,
    /// The cost to all threads together, divided by `parallelism`. The kernel's account for each thread is not enough:
    /// threads that take turns, under a VM's global lock or on few CPUs, can each stay within the budget while their
    /// sum does not.
    shared: Account,
    /// How many CPUs the targets have lately been using at once, and at least 1.
    parallelism: f64,
    /// The reading from which `parallelism` will next be measured.
    parallelism_since: Reading,
    window: WindowStart,
    /// The share of its time that the last window cost. Unmetered probes are taken to go on costing that much.
    load: f64,
    /// The estimated cost of probes while they were unmetered.
    unmetered_ns: u64,
}

impl Ledger {
    pub fn new(share: f64, now_ns: u64) -> Self {
        let last = Reading { now_ns, ..Reading::default() };
        Self {
            share,
            cpu_share: 1.0,
            last,
            shared: Account::default(),
            parallelism: 1.0,
            parallelism_since: last,
            window: WindowStart { time_ns: now_ns, spent_ns: 0 },
            load: 0.0,
            unmetered_ns: 0,
        }
    }

    /// See [`beamsight_unwinder::budget::Gate::repayment`].
    pub fn repayment(&self) -> u64 {
        (REPAYMENT_SCALE as f64 / self.share) as u64
    }

    /// Charges what the probes have cost since the last reading.
    pub fn update(&mut self, reading: Reading) {
        self.update_parallelism(reading);
        let since_ns = self.last.now_ns;
        let elapsed_ns = reading.now_ns - since_ns;
        let cost_ns = (reading.spent_ns.saturating_sub(self.last.spent_ns) as f64 / self.parallelism) as u64;
        // Whatever the estimates say, no thread loses more time than has passed. But a target that gets only half of a
        // CPU is set back by twice the time that the probes take.
        let setback_ns = (cost_ns.min(elapsed_ns) as f64 / self.cpu_share) as u64;
        self.shared.charge(setback_ns, since_ns, self.repayment());
        self.last = reading;
        if reading.is_unmetered {
            self.charge_unmetered(since_ns, elapsed_ns);
        }
    }

    fn update_parallelism(&mut self, reading: Reading) {
        let since = self.parallelism_since;
        let elapsed_ns = reading.now_ns - since.now_ns;
        if elapsed_ns >= PARALLELISM_INTERVAL_NS {
            // The first reading has no CPU time, and the sum falls when a target exits.
            let used_ns = if since.cpu_ns == 0 { 0 } else { reading.cpu_ns.saturating_sub(since.cpu_ns) };
            self.parallelism = (used_ns as f64 / elapsed_ns as f64).max(1.0);
            self.parallelism_since = reading;
        }
    }

    /// Adds the estimated cost of unmetered probes to the highest debt there is.
    fn charge_unmetered(&mut self, since_ns: u64, elapsed_ns: u64) {
        let cost_ns = (elapsed_ns as f64 * self.load) as u64;
        let mut account = self.account();
        account.charge(cost_ns, since_ns, self.repayment());
        self.shared.repaid_at_ns = account.repaid_at_ns;
        self.unmetered_ns += cost_ns;
    }

    /// The account by which decisions are made.
    fn account(&self) -> Account {
        self.shared.worse(self.last.worst_thread)
    }

    /// The cost to the thread that was hit hardest.
    pub fn spent_ns(&self) -> u64 {
        self.account().spent_ns + self.unmetered_ns
    }

    /// Whether the probes have cost all that the whole trace may. In a short trace that is less than one burst.
    /// `trace_length_ns` is `None` if the trace has no deadline.
    fn is_used_up(&self, trace_length_ns: Option<u64>) -> bool {
        trace_length_ns.is_some_and(|trace_length_ns| self.spent_ns() as f64 >= self.share * trace_length_ns as f64)
    }

    /// Whether the present window must end.
    pub fn is_overdrawn(&self, trace_length_ns: Option<u64>) -> bool {
        self.account().repaid_at_ns > self.last.now_ns + BURST_NS || self.is_used_up(trace_length_ns)
    }

    /// Whether a new window may begin. Waiting until all of the debt is repaid makes windows as long as they can be, so
    /// that slow calls fit in them.
    pub fn is_repaid(&self, trace_length_ns: Option<u64>) -> bool {
        self.account().repaid_at_ns <= self.last.now_ns && !self.is_used_up(trace_length_ns)
    }

    pub fn begin_window(&mut self) {
        self.window = WindowStart { time_ns: self.last.now_ns, spent_ns: self.spent_ns() };
    }

    pub fn end_window(&mut self) {
        // The difference may be negative, since another thread may be the hardest hit by now.
        let cost_ns = self.spent_ns().saturating_sub(self.window.spent_ns);
        let length_ns = (self.last.now_ns - self.window.time_ns).max(1);
        self.load = (cost_ns as f64 / length_ns as f64).min(1.0);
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
        assert_eq!(
            [None, Some(200_000_000)].map(|trace_length_ns| ledger.is_overdrawn(trace_length_ns)),
            [false, true]
        );
    }
}
