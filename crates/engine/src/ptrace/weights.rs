//! Decides how many samples it counts for when a tick finds a thread on a CPU.
//!
//! That is the time since the last tick, less the time that the sample has kept it from running. But ticks miss some of a
//! thread's time. So the kernel's count of its CPU time corrects the weight slowly, which makes the total right.
//!
//! Giving each sample all the CPU time since the one before would be simpler, and is biased: the end of one burst of work
//! would go to the first sample of the next, and more of it the later that sample is.

use std::time::Duration;

/// The part of the CPU time that is in no sample, or is in too many, which each sample makes up for.
const CORRECTION: f64 = 1.0 / 16.0;
/// A difference of up to this many periods is chance, and is left. Making up for it would be biased where work comes at a
/// steady pace, since it then rises and falls in step with the part of that work which ticks find.
const TOLERANCE: f64 = 8.0;
/// No more than this many periods are made up for. Time beyond that passed while nothing was sampled.
const MAX_OWED: f64 = 72.0;

/// The account of one thread. Its figures are in periods of the sampler.
pub(super) struct Weights {
    period_ns: f64,
    /// Its CPU time at the last sample.
    ran: Duration,
    /// The CPU time that is in no sample yet.
    owed: f64,
    /// The fraction of a sample that is carried to the next one.
    carried: f64,
}

impl Weights {
    /// Only CPU time beyond `ran` counts. `phase` is a random number below 1.
    pub fn new(period_ns: u64, ran: Duration, phase: f64) -> Self {
        Self { period_ns: period_ns as f64, ran, owed: 0.0, carried: phase }
    }

    /// The thread has been found on a CPU, with a CPU time of `ran`, by a tick that stands for `span_ns` of running.
    /// Returns how many samples that counts for.
    pub fn weigh(&mut self, ran: Duration, span_ns: u64) -> u32 {
        let used = ran.saturating_sub(std::mem::replace(&mut self.ran, ran));
        self.owed = (self.owed + used.as_nanos() as f64 / self.period_ns).min(MAX_OWED);
        let expected = span_ns as f64 / self.period_ns;
        let difference = self.owed - expected;
        let excess = difference - difference.clamp(-TOLERANCE, TOLERANCE);
        self.carried += (expected + CORRECTION * excess).max(0.0);
        let due = self.carried.floor();
        self.carried -= due;
        self.owed -= due;
        due as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD_NS: u64 = 10_007;

    /// Runs a thread for 100,000 periods. `function` says for each nanosecond which of two functions it is in, or that it is off
    /// its CPU, and `is_seen` whether a tick then gets a sample. Returns each function's samples over its true time.
    fn accuracy(function: impl Fn(u64) -> Option<usize>, is_seen: impl Fn(u64) -> bool) -> [f64; 2] {
        const STEP_NS: u64 = 100;
        let (mut weights, mut truth, mut samples) = (Weights::new(PERIOD_NS, Duration::ZERO, 0.5), [0; 2], [0; 2]);
        for time in (0..100_000 * PERIOD_NS).step_by(STEP_NS as usize) {
            let Some(function) = function(time) else { continue };
            truth[function] += STEP_NS;
            if time % PERIOD_NS < STEP_NS && is_seen(time) {
                samples[function] +=
                    u64::from(weights.weigh(Duration::from_nanos(truth[0] + truth[1]), PERIOD_NS)) * PERIOD_NS;
            }
        }
        [0, 1].map(|function| samples[function] as f64 / truth[function] as f64)
    }

    #[test]
    fn the_two_halves_of_a_burst_get_their_own_time() {
        for burst in [2_000, 10_000, 30_000] {
            let half = |time| (time % 73_300 < burst).then_some(usize::from(time % 73_300 < burst / 2));
            let found = accuracy(half, |_| true);
            assert!(found.iter().all(|ratio| (0.98..1.02).contains(ratio)), "{burst}: {found:?}");
        }
    }

    #[test]
    fn time_that_ticks_miss_is_made_up_for() {
        let is_seen = |time: u64| time < 500_000_000 || (time / PERIOD_NS).is_multiple_of(3);
        let found = accuracy(|time| Some(usize::from(time < 500_000_000)), is_seen);
        assert!(found.iter().all(|ratio| (0.99..1.01).contains(ratio)), "{found:?}");
    }
}
