//! How much CPU time the targets can get. Under a quota, or on a host that is full, that is less than the time that
//! passes, and it is what the overhead budget must be a share of.

use beamsight_process::LiveProcess;
use foldhash::HashMap;
use std::time::{Duration, Instant};

/// It spans a whole period of a cgroup's quota, which is usually 100 ms.
const INTERVAL: Duration = Duration::from_millis(200);
/// Reading takes at most one part in this many of a core.
const READING_SHARE: u32 = 50;
/// Less would leave no time to trace in.
const LEAST_SHARE: f64 = 0.05;

/// By process and thread id: how long each has run, and has waited for a CPU.
type Times = HashMap<[u32; 2], [Duration; 2]>;

#[derive(Default)]
pub(super) struct Contention {
    last: Option<(Instant, Times)>,
    cost: Duration,
}

impl Contention {
    /// The share of one CPU that the targets could get since the last result, up to 1. `None` until the next is due.
    pub fn look<'a>(&mut self, targets: impl Iterator<Item = &'a LiveProcess>) -> Option<f64> {
        let (now, interval) = (Instant::now(), INTERVAL.max(self.cost * READING_SHARE));
        if self.last.as_ref().is_some_and(|(then, _)| now - *then < interval) {
            return None;
        }
        let of_target = |target: &'a LiveProcess| {
            target.threads().into_iter().filter_map(|id| Some(([target.pid, id], target.scheduler_times(id)?)))
        };
        let before = self.last.replace((now, targets.flat_map(of_target).collect()));
        self.cost = now.elapsed();
        let ((then, before), (_, after)) = before.zip(self.last.as_ref())?;
        Some(cpu_share(&before, after, now - then))
    }
}

/// What all threads ran is a lower bound, and so is the time in which the unluckiest did not wait.
fn cpu_share(before: &Times, after: &Times, elapsed: Duration) -> f64 {
    let (mut ran, mut longest_wait) = (Duration::ZERO, Duration::ZERO);
    for (then, now) in before.iter().filter_map(|(thread, then)| Some((then, after.get(thread)?))) {
        ran += now[0].saturating_sub(then[0]);
        longest_wait = longest_wait.max(now[1].saturating_sub(then[1]));
    }
    ran.max(elapsed.saturating_sub(longest_wait)).div_duration_f64(elapsed).clamp(LEAST_SHARE, 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For threads that ran and waited so many milliseconds of a second.
    fn share(threads: &[[u64; 2]]) -> f64 {
        let after = Times::from_iter((0..).zip(threads).map(|(id, times)| ([1, id], times.map(Duration::from_millis))));
        let before = after.keys().map(|&thread| (thread, Default::default())).collect();
        cpu_share(&before, &after, Duration::from_secs(1))
    }

    #[test]
    fn only_waiting_for_a_cpu_lowers_the_share() {
        assert_eq!([share(&[[10, 0]]), share(&[[500, 500], [500, 500], [1000, 0]])], [1.0, 1.0]);
        assert_eq!([share(&[[250, 750], [0, 0]]), share(&[[125, 875], [125, 875]])], [0.25, 0.25]);
    }
}
