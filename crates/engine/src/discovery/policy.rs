//! How much effort discovery spends, which trades CPU time against how soon a new VM is found.

use std::time::Duration;

/// Scans are never closer together than this.
const SHORTEST_SCAN_INTERVAL: Duration = Duration::from_millis(4);

/// The interval between scans is the time since a VM last started, divided by this. One VM is often followed by more,
/// as when a server forks for each job.
const QUIET_TIME_DIVISOR: u32 = 50;

/// A process is checked again after its age divided by this. A wrapper script becomes a VM soon, or never.
const AGE_DIVISOR: u32 = 16;

/// How hard to look for new VMs.
#[derive(Clone, Copy)]
pub struct ScanPolicy {
    /// The longest time between two scans of `/proc`, as long as scans are cheap.
    usual_scan_interval: Duration,
    /// Scans grow rarer than that so as to take at most one part in this many of a core.
    cpu_divisor: u32,
    /// The longest time between two scans, however costly they are.
    longest_scan_interval: Duration,
    /// The longest time between two checks of whether one process has become a VM.
    longest_check_interval: Duration,
    /// The time between two attempts to attach to a VM that is starting.
    pub(super) attempt_interval: Duration,
}

impl ScanPolicy {
    /// For a recording, whose VMs may live for only a moment.
    pub(super) const EAGER: Self = Self {
        usual_scan_interval: Duration::from_millis(100),
        cpu_divisor: 20,
        longest_scan_interval: Duration::from_secs(1),
        longest_check_interval: Duration::from_secs(1),
        attempt_interval: SHORTEST_SCAN_INTERVAL,
    };

    /// For a sampler that is left on, as that of `serve` is.
    pub const BACKGROUND: Self = Self {
        usual_scan_interval: Duration::from_secs(1),
        cpu_divisor: 1000,
        longest_scan_interval: Duration::from_secs(2),
        longest_check_interval: Duration::from_secs(60),
        attempt_interval: Duration::from_millis(100),
    };

    /// The time from a scan that took `cost` to the next one, when no VM has started for `quiet_for`.
    pub(super) fn scan_interval(&self, quiet_for: Duration, cost: Duration) -> Duration {
        let if_cheap = (quiet_for / QUIET_TIME_DIVISOR).clamp(SHORTEST_SCAN_INTERVAL, self.usual_scan_interval);
        let within_cpu_share = (cost * self.cpu_divisor).min(self.longest_scan_interval);
        if_cheap.max(within_cpu_share)
    }

    /// The time until a process of this age is checked again.
    pub(super) fn check_interval(&self, age: Duration) -> Duration {
        (age / AGE_DIVISOR).min(self.longest_check_interval)
    }
}
