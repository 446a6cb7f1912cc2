//! Decides how many samples it counts for when a tick finds a thread running.
//!
//! Ticks go by the wall clock, and a thread that only waits for a CPU looks like one that runs. So a sighting is worth the
//! time since the last tick, times the share of its runnable time in which the thread has lately had a CPU. The kernel's
//! count of its CPU time then corrects that slowly, which makes the total right.
//!
//! Giving each sample all the CPU time since the one before would be simpler, and is biased: the end of one burst of work
//! would go to the first sample of the next, and more of it the later that sample is.

use beamsight_process::SchedulerTimes;

/// The part of the CPU time that is in no sample, or is in too many, which each sighting makes up for.
const CORRECTION: f64 = 1.0 / 16.0;
/// No more than this many periods are made up for. Time beyond that passed while nothing was sampled.
const MAX_OWED: f64 = 64.0;
/// The weight of the newest sighting in the share of a CPU.
const SMOOTHING: f64 = 0.125;

/// The account of one thread. Its figures are in periods of the sampler.
pub(super) struct Weights {
    period_ns: f64,
    last: SchedulerTimes,
    /// Recent times on a CPU, and waiting for one.
    ran: f64,
    waited: f64,
    /// The CPU time that is in no sample yet.
    owed: f64,
    /// The fraction of a sample that is carried to the next sighting.
    carried: f64,
}

impl Weights {
    /// Only the time after `start` counts. `phase` is a random number below 1.
    pub fn new(period_ns: u64, start: SchedulerTimes, phase: f64) -> Self {
        Self { period_ns: period_ns as f64, last: start, ran: 1.0, waited: 0.0, owed: 0.0, carried: phase }
    }

    /// The thread has been found runnable with these `times`, by a tick that stands for this many `periods`. Returns how
    /// many samples are due. Those that are then taken must be [paid](Self::pay).
    pub fn sight(&mut self, times: SchedulerTimes, periods: u64) -> u32 {
        let ran = times.ran.saturating_sub(self.last.ran).as_nanos() as f64 / self.period_ns;
        let waited = times.waited.saturating_sub(self.last.waited).as_nanos() as f64 / self.period_ns;
        self.last = times;
        self.ran += SMOOTHING * (ran - self.ran);
        self.waited += SMOOTHING * (waited - self.waited);
        self.owed = (self.owed + ran).min(MAX_OWED);
        let expected = periods as f64 * self.ran / (self.ran + self.waited).max(f64::MIN_POSITIVE);
        self.carried += (expected + CORRECTION * (self.owed - expected)).max(0.0);
        let due = self.carried.floor();
        self.carried -= due;
        due as u32
    }

    pub fn pay(&mut self, samples: u32) {
        self.owed -= f64::from(samples);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    const PERIOD_NS: u64 = 10_007;

    /// Runs a thread for 20,000 periods. `state` gives, for each nanosecond, which of two functions it is in and whether it
    /// has a CPU, or `None` if it sleeps. Returns each function's samples over its true time.
    fn accuracy(state: impl Fn(u64) -> Option<(usize, bool)>) -> [f64; 2] {
        const STEP_NS: u64 = 100;
        let mut times = SchedulerTimes::default();
        let (mut weights, mut truth, mut samples) = (Weights::new(PERIOD_NS, times, 0.5), [0; 2], [0; 2]);
        for time in (0..20_000 * PERIOD_NS).step_by(STEP_NS as usize) {
            let Some((function, has_cpu)) = state(time) else { continue };
            *if has_cpu { &mut times.ran } else { &mut times.waited } += Duration::from_nanos(STEP_NS);
            truth[function] += STEP_NS * u64::from(has_cpu);
            if time % PERIOD_NS < STEP_NS {
                let due = weights.sight(times, 1);
                weights.pay(due);
                samples[function] += u64::from(due) * PERIOD_NS;
            }
        }
        [0, 1].map(|function| samples[function] as f64 / truth[function] as f64)
    }

    #[test]
    fn the_two_halves_of_a_burst_get_their_own_time() {
        for burst in [2_000, 10_000, 30_000] {
            let found =
                accuracy(|time| (time % 73_300 < burst).then_some((usize::from(time % 73_300 < burst / 2), true)));
            assert!(found.iter().all(|ratio| (0.95..1.05).contains(ratio)), "{burst}: {found:?}");
        }
    }

    #[test]
    fn waiting_for_a_cpu_does_not_count() {
        let has_cpu = |time: u64| time < 100_000_000 || time.is_multiple_of(300);
        let found = accuracy(|time| Some((usize::from(time < 100_000_000), has_cpu(time))));
        assert!(found.iter().all(|ratio| (0.99..1.01).contains(ratio)), "{found:?}");
    }
}
