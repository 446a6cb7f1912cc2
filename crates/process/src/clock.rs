//! The clocks by which samples, probes and processes are dated.

use rustix::time::{ClockId, clock_gettime};
use std::time::Duration;

fn read(clock: ClockId) -> Duration {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default()
}

/// The time of `CLOCK_MONOTONIC`, by which eBPF dates its records too.
pub fn now_ns() -> u64 {
    read(ClockId::Monotonic).as_nanos() as u64
}

/// The CPU time that the calling thread has used.
pub fn own_cpu_ns() -> u64 {
    read(ClockId::ThreadCPUTime).as_nanos() as u64
}

/// The time since a moment that `/proc` gives in clock ticks after boot, such as the start of a process.
pub fn since(ticks: u64) -> Duration {
    read(ClockId::Boottime).saturating_sub(from_ticks(ticks))
}

/// A length of time that `/proc` gives in clock ticks.
pub(crate) fn from_ticks(ticks: u64) -> Duration {
    Duration::from_millis(ticks * 1000 / procfs::ticks_per_second())
}
