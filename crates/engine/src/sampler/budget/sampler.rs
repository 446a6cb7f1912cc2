//! A sampler's side of the overhead budget: what it sets at the start of each window.

use super::calibration::OFF_CPU_SWITCH_NS;
use super::{Budget, Governor, Link};
use crate::sampler::probes::Probes;
use crate::sampler::timers::{SharedTimers, Timers};
use crate::sampler::{Sampler, Trigger, object};
use beamsight_process::Result;
use perf_event_open_sys::bindings::PERF_COUNT_SW_CONTEXT_SWITCHES;
use std::ops::Range;

/// Closes the events when it is dropped.
struct Closer(SharedTimers);

impl Drop for Closer {
    fn drop(&mut self) {
        self.0.replace(None);
    }
}

impl Sampler {
    /// For probes and for `--off-cpu`. Nothing is recorded until [`Self::open_window`].
    pub fn start_within(&mut self, budget: &Budget) -> Result<()> {
        let tracepoint_cost_ns = match self.trigger {
            Trigger::Probe(hook, _) => self.probes.tracepoint_cost(&mut self.object, hook)?,
            _ => {
                // These stay between windows, to see the end of blocks that began in one. Each is one map lookup.
                self.object.trace("woken", "sched_wakeup")?;
                self.object.trace("resumed", "sched_switch")?;
                OFF_CPU_SWITCH_NS
            }
        };
        self.governor = Some(Governor::start(&mut self.object, budget, tracepoint_cost_ns)?);
        Ok(())
    }

    /// If a pause is over, the caller is to restore the probes and open a window.
    pub fn try_resume(&self) -> bool {
        self.governor.as_ref().is_some_and(Governor::try_resume)
    }

    /// Sets what all targets share, and starts recording.
    pub fn open_window(&mut self) -> Result<()> {
        let Some(governor) = &self.governor else { return Ok(()) };
        match self.trigger {
            Trigger::Probe(hook, _) => {
                if let Some((program, tracepoint)) = Probes::tracepoint(hook) {
                    governor.set(|| Ok(Link::new(self.object.tracepoint_link(program, tracepoint)?)))?;
                }
            }
            _ => governor.set(|| {
                let program = self.object.load(object::ENTRY)?;
                self.timers.replace(Some(Timers::open(program, PERF_COUNT_SW_CONTEXT_SWITCHES, 1)?));
                Ok(Link::new(Closer(self.timers.clone())))
            })?,
        }
        governor.open()
    }

    /// The share of one CPU that the targets can get, up to 1.
    pub fn set_cpu_share(&self, share: f64) {
        self.governor.iter().for_each(|governor| governor.set_cpu_share(share));
    }

    /// When the present window began. `None` between windows.
    pub fn window_since_ns(&self) -> Option<u64> {
        self.governor.as_ref()?.open_since_ns()
    }

    /// The windows that have ended since the last call.
    pub fn take_windows(&self) -> Vec<Range<u64>> {
        self.governor.as_ref().map(Governor::take_windows).unwrap_or_default()
    }

    /// Whether the probes have ever been removed before the end.
    pub fn has_paused(&self) -> bool {
        self.governor.as_ref().is_some_and(Governor::has_paused)
    }

    /// Whether probes are being set, or are in.
    pub fn takes_probes(&self) -> bool {
        self.governor.as_ref().is_some_and(Governor::takes_links)
    }

    /// What the probes have cost the thread that was hit hardest.
    pub fn cost_ns(&self) -> u64 {
        self.governor.as_ref().map_or(0, Governor::spent_ns)
    }
}
