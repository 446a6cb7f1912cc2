//! Measures how much CPU time the targets can get.
//!
//! Under a cgroup's quota, or on a host that is full, that is less than the time that passes. The overhead budget must
//! be a share of what the targets can get, or probes would slow them by more than the user allowed.

use beamsight_process::{LiveProcess, SchedulerTimes};
use foldhash::HashMap;
use std::time::{Duration, Instant};

/// The least time between two readings. It spans a whole period of a cgroup's quota, which is usually 100 ms.
const INTERVAL: Duration = Duration::from_millis(200);
/// Readings grow rarer so as to take at most one part in this many of a core.
const CPU_DIVISOR: u32 = 50;
/// No lower share is reported, since the budget would then leave no time to trace in.
const LEAST_SHARE: f64 = 0.05;

/// The times of each thread, by the id of its process and its own id.
type Times = HashMap<(u32, u32), SchedulerTimes>;

#[derive(Default)]
pub(super) struct Contention {
    /// The last reading, and when it was made.
    last: Option<(Instant, Times)>,
    /// How long that reading took.
    cost: Duration,
}

impl Contention {
    /// The share of one CPU that the targets could get since the last reading, up to 1. `None` if no reading is due,
    /// and for the first reading.
    pub fn measure<'a>(&mut self, targets: impl Iterator<Item = &'a LiveProcess>) -> Option<f64> {
        let now = Instant::now();
        let interval = INTERVAL.max(self.cost * CPU_DIVISOR);
        if self.last.as_ref().is_some_and(|(then, _)| now - *then < interval) {
            return None;
        }
        let of_target = |target: &'a LiveProcess| {
            target.threads().into_iter().filter_map(|id| Some(((target.pid, id), target.scheduler_times(id)?)))
        };
        let after: Times = targets.flat_map(of_target).collect();
        self.cost = now.elapsed();
        let share = self.last.as_ref().map(|(then, before)| cpu_share(before, &after, now - *then));
        self.last = Some((now, after));
        share
    }
}

/// The higher of two lower bounds on the share: the time that all threads ran together, and the time in which the
/// thread that waited longest for a CPU was not waiting.
fn cpu_share(before: &Times, after: &Times, elapsed: Duration) -> f64 {
    let mut ran = Duration::ZERO;
    let mut longest_wait = Duration::ZERO;
    for (then, now) in before.iter().filter_map(|(thread, then)| Some((then, after.get(thread)?))) {
        ran += now.ran.saturating_sub(then.ran);
        longest_wait = longest_wait.max(now.waited.saturating_sub(then.waited));
    }
    ran.max(elapsed.saturating_sub(longest_wait)).div_duration_f64(elapsed).clamp(LEAST_SHARE, 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For threads that ran and waited so many milliseconds of a second.
    fn share(threads: &[[u64; 2]]) -> f64 {
        let times = threads.iter().map(|times| times.map(Duration::from_millis));
        let after = Times::from_iter(
            (0..).zip(times).map(|(id, [ran, waited])| ((1, id), SchedulerTimes { ran, waited, turns: 0 })),
        );
        let before = after.keys().map(|&thread| (thread, Default::default())).collect();
        cpu_share(&before, &after, Duration::from_secs(1))
    }

    #[test]
    fn only_waiting_for_a_cpu_lowers_the_share() {
        assert_eq!([share(&[[10, 0]]), share(&[[500, 500], [500, 500], [1000, 0]])], [1.0, 1.0]);
        assert_eq!([share(&[[250, 750], [0, 0]]), share(&[[125, 875], [125, 875]])], [0.25, 0.25]);
    }
}
