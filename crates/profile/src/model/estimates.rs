//! How much of an off-CPU profile was estimated by polling a Ruby's threads, and not timed by the kernel.

use serde::{Deserialize, Serialize};

/// The blocked time that polling added or reassigned, and how often it polled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Estimates {
    /// The time for which M:N threads waited without a native thread.
    pub parked_ns: u64,
    /// The part of other threads' blocked time that was attributed to `[gvl]`.
    pub gvl_ns: u64,
    pub polls: u64,
    /// The time over which those polls were spread.
    pub polled_ns: u64,
}

impl Estimates {
    /// A line of the closing summary for each kind of time that was estimated.
    pub fn lines(&self) -> Vec<String> {
        let interval_ms = self.polled_ns as f64 / 1e6 / self.polls.max(1) as f64;
        let kinds = [
            (self.parked_ns, "blocked in M:N threads, which wait without a native thread and so have no native frames"),
            (self.gvl_ns, "of [gvl], in threads that another thread woke"),
        ];
        let line = |(time_ns, what): (u64, &str)| {
            format!(
                "Estimated by reading Ruby's threads every {interval_ms:.0} ms: {:.2} s {what}",
                time_ns as f64 / 1e9
            )
        };
        kinds.into_iter().filter(|&(time_ns, _)| time_ns > 0).map(line).collect()
    }
}
