//! The overhead budget: keeps probes and `--off-cpu` within a share of the time of each thread that they hit.
//!
//! A probe's cost depends on how often the target hits it, which nothing bounds. So probes are taken out when they have
//! cost too much, and are set again when enough time has passed. The time from setting them to removing them is a
//! *window*, and the time between two windows is a *pause*.
//!
//! - eBPF counts the cost ([`beamsight_unwinder::budget`]), at the price for each hit that `calibration` has measured.
//! - The `ledger` decides from those counts whether the probes may stay, and when they may come back.
//! - The [`Governor`] owns the probes. Its own thread removes them when the budget or the time is used up, whatever the
//!   rest of the program is waiting for.
//! - Only the recorder's loop sets them again, so a recorder that is stuck leaves them out.
//! - [`ProbeControl`] lets any other thread have them removed, as at Ctrl-C or Ctrl-Z.

pub(super) mod calibration;
mod governor;
mod ledger;
mod sampler;

pub(super) use governor::{Governor, Link};

use beamsight_process::clock::now_ns;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// The [`Budget::max_overhead`] unless the user says otherwise: 5%.
pub const DEFAULT_MAX_OVERHEAD: f64 = 0.05;

/// The limits on a trace, or on an off-CPU recording.
#[derive(Clone)]
pub struct Budget {
    /// The share of any one thread's time that probes may cost, above 0 and at most 1. `None` is no limit.
    pub max_overhead: Option<f64>,
    pub control: Arc<ProbeControl>,
}

impl Budget {
    pub fn new(max_overhead: Option<f64>) -> Self {
        Self { max_overhead, control: Arc::default() }
    }
}

/// Lets any thread have the probes removed, without the recorder's help.
#[derive(Default)]
pub struct ProbeControl {
    /// See [`Self::end_when`].
    is_interrupted: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    /// See [`Self::end_after`]. 0 if there is no deadline.
    deadline_ns: AtomicU64,
    /// Set for the duration of [`Self::without_probes`].
    suspended: AtomicBool,
    /// How many probes are being set, are set, or are still being removed.
    link_count: AtomicUsize,
}

impl ProbeControl {
    /// Sets a deadline this long from now. The probes are removed then, and stay out.
    pub fn end_after(&self, time: Duration) {
        self.deadline_ns.store(now_ns().saturating_add(time.as_nanos().try_into().unwrap_or(u64::MAX)), SeqCst);
    }

    /// Keeps the probes out while `is_interrupted` returns true. The governor's thread calls it every few milliseconds
    /// with its lock held, so it must not block. Only the first call of this method has any effect.
    pub fn end_when(&self, is_interrupted: impl Fn() -> bool + Send + Sync + 'static) {
        let _ = self.is_interrupted.set(Box::new(is_interrupted));
    }

    /// The deadline, by the clock of [`now_ns`].
    pub fn deadline_ns(&self) -> Option<u64> {
        Some(self.deadline_ns.load(SeqCst)).filter(|&deadline| deadline != 0)
    }

    /// Has the probes removed, waits until the kernel has none left, runs `action`, and then allows probes again. This
    /// is for an action that stops our whole process, during which no governor could limit their cost.
    pub fn without_probes(&self, action: impl FnOnce()) {
        self.suspended.store(true, SeqCst);
        while self.has_probes() {
            std::thread::sleep(Duration::from_millis(2));
        }
        action();
        self.suspended.store(false, SeqCst);
    }

    /// Whether the kernel has, or is about to have, any of our probes.
    pub fn has_probes(&self) -> bool {
        self.link_count.load(SeqCst) > 0
    }

    fn forbids_probes(&self, now_ns: u64) -> bool {
        self.suspended.load(SeqCst) || self.has_ended(now_ns)
    }

    /// Whether the deadline has passed at `now_ns`, or the user has interrupted the recording.
    pub fn has_ended(&self, now_ns: u64) -> bool {
        self.is_interrupted.get().is_some_and(|it| it())
            || self.deadline_ns().is_some_and(|deadline| deadline <= now_ns)
    }
}
