//! Decides how often the calls that have not returned are swept.
//!
//! The duration that is reported for an unfinished call can fall short by the time between two sweeps, and a call that
//! begins and ends between two sweeps is missed. So sweeps are frequent, and grow rarer only when they are costly.

use std::time::{Duration, Instant};

/// While sweeps are cheap, the interval is the trace's threshold divided by this, within the next two limits.
const SWEEPS_PER_THRESHOLD: u32 = 20;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_CHEAP_INTERVAL: Duration = Duration::from_millis(25);

/// Sweeps aim to take at most one part in this many of a core, which is 5%.
const USUAL_CPU_DIVISOR: u32 = 20;
/// They may take up to 25% if keeping to the usual share would make them miss slow calls. Sweeps are costly when many
/// calls are open, and that is just what an incident looks like.
const HARD_CPU_DIVISOR: u32 = 4;

pub(super) struct SweepSchedule {
    next: Instant,
    /// The time from the last sweep to the next.
    interval: Duration,
    /// The CPU time that the last sweep took.
    last_cost: Duration,
}

impl Default for SweepSchedule {
    fn default() -> Self {
        Self { next: Instant::now(), interval: Duration::ZERO, last_cost: Duration::ZERO }
    }
}

impl SweepSchedule {
    pub fn time_until_due(&self) -> Duration {
        self.next.saturating_duration_since(Instant::now())
    }

    pub fn interval(&self) -> Duration {
        self.interval
    }

    /// Schedules the next sweep, after one that `began` then and took `cost` of CPU time.
    pub fn plan(&mut self, began: Instant, cost: Duration, threshold: Duration) {
        // One costly sweep says little about the next, since the stack of a call that waits is walked only once.
        let usual_cost = cost.min(std::mem::replace(&mut self.last_cost, cost));
        let if_cheap = (threshold / SWEEPS_PER_THRESHOLD).clamp(SHORTEST_INTERVAL, LONGEST_CHEAP_INTERVAL);
        let longest_useful = (threshold / 2).max(2 * LONGEST_CHEAP_INTERVAL);
        let within_usual_share = (USUAL_CPU_DIVISOR * usual_cost).min(longest_useful);
        self.interval = if_cheap.max(within_usual_share).max(HARD_CPU_DIVISOR * usual_cost);
        self.next = began + self.interval;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_does_not_put_off_the_next_sweep_and_a_lasting_crowd_only_a_little() {
        let (mut schedule, began, threshold) = (SweepSchedule::default(), Instant::now(), Duration::from_millis(200));
        let pauses = [0, 60, 10, 10, 50, 50].map(|cost| {
            schedule.plan(began, Duration::from_millis(cost), threshold);
            (schedule.next - began).as_millis()
        });
        assert_eq!(pauses, [10, 10, 100, 100, 100, 200]);
    }
}
