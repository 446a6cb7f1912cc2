//! Keeps probes and `--off-cpu` within a share of the time of each thread that they hit.
//!
//! eBPF counts the cost ([`beamsight_unwinder::budget`]). The [`Governor`] has a thread of its own that removes the
//! probes when the budget or the time is used up, whatever the rest of the program is waiting for. They are set again
//! only from the recorder's loop, so a recorder that is stuck leaves them out. The time from setting them to removing
//! them is a *window*.

pub(super) mod calibration;
mod governor;
mod ledger;
mod sampler;

pub(super) use governor::{Governor, Link};

use beamsight_process::clock::now_ns;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub const DEFAULT_MAX_OVERHEAD: f64 = 0.05;

#[derive(Clone)]
pub struct Budget {
    /// A share of a thread's time, above 0 and at most 1. `None` is no limit.
    pub max_overhead: Option<f64>,
    pub control: Arc<Control>,
}

impl Budget {
    pub fn new(max_overhead: Option<f64>) -> Self {
        Self { max_overhead, control: Arc::default() }
    }
}

/// Lets any thread have the probes removed, without the recorder's help.
#[derive(Default)]
pub struct Control {
    is_interrupted: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    /// 0 if there is none.
    deadline_ns: AtomicU64,
    suspended: AtomicBool,
    /// How many probes are set, or are still being removed.
    links: AtomicUsize,
}

impl Control {
    /// The probes stay out once this time has passed.
    pub fn end_after(&self, time: Duration) {
        self.deadline_ns.store(now_ns().saturating_add(time.as_nanos().try_into().unwrap_or(u64::MAX)), SeqCst);
    }

    /// The probes stay out while this says so.
    pub fn end_when(&self, is_interrupted: impl Fn() -> bool + Send + Sync + 'static) {
        let _ = self.is_interrupted.set(Box::new(is_interrupted));
    }

    pub fn deadline_ns(&self) -> Option<u64> {
        Some(self.deadline_ns.load(SeqCst)).filter(|&deadline| deadline != 0)
    }

    /// Waits until no probe is left, runs `action`, and allows probes again.
    pub fn without_probes(&self, action: impl FnOnce()) {
        self.suspended.store(true, SeqCst);
        while self.has_probes() {
            std::thread::sleep(Duration::from_millis(2));
        }
        action();
        self.suspended.store(false, SeqCst);
    }

    pub fn has_probes(&self) -> bool {
        self.links.load(SeqCst) > 0
    }

    fn forbids_probes(&self, now_ns: u64) -> bool {
        self.suspended.load(SeqCst) || self.has_ended(now_ns)
    }

    pub fn has_ended(&self, now_ns: u64) -> bool {
        self.is_interrupted.get().is_some_and(|it| it())
            || self.deadline_ns().is_some_and(|deadline| deadline <= now_ns)
    }
}
