//! The sampler's methods for the overhead budget: what it sets at the start of each window, and what it asks the
//! governor.

use super::calibration::OFF_CPU_SWITCH_NS;
use super::{Budget, Governor, Link};
use crate::sampler::probes::Probes;
use crate::sampler::timers::{SharedTimers, Timers};
use crate::sampler::{Sampler, Trigger, object};
use beamsight_process::Result;
use perf_event_open_sys::bindings::PERF_COUNT_SW_CONTEXT_SWITCHES;
use std::ops::Range;

/// Closes a sampler's perf events when it is dropped. This lets the governor hold them as one [`Link`].
struct TimersGuard(SharedTimers);

impl Drop for TimersGuard {
    fn drop(&mut self) {
        self.0.replace(None);
    }
}

impl Sampler {
    /// Starts the governor, for probes and for `--off-cpu`. Nothing is recorded until [`Self::open_window`].
    pub(crate) fn start_within(&mut self, budget: &Budget) -> Result<()> {
        let tracepoint_cost_ns = match self.trigger {
            Trigger::Probe(hook, _) => self.probes.tracepoint_cost(&mut self.object, hook)?,
            _ => {
                // These stay attached between windows, to see the end of each block that began in a window. A hit costs
                // one map lookup.
                self.object.keep_on_tracepoint("woken", "sched_wakeup")?;
                self.object.keep_on_tracepoint("resumed", "sched_switch")?;
                OFF_CPU_SWITCH_NS
            }
        };
        tracing::debug!(max_overhead = budget.max_overhead, tracepoint_cost_ns, "starting the governor");
        self.governor = Some(Governor::start(&mut self.object, budget, tracepoint_cost_ns)?);
        Ok(())
    }

    /// Returns true if a pause is over. The caller must then restore each VM's probes, and call [`Self::open_window`].
    pub(crate) fn try_resume(&self) -> bool {
        self.governor.as_ref().is_some_and(Governor::try_resume)
    }

    /// Attaches the tracepoint or the perf events that all targets share, and starts recording.
    pub(crate) fn open_window(&mut self) -> Result<()> {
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
                Ok(Link::new(TimersGuard(self.timers.clone())))
            })?,
        }
        governor.open()
    }

    /// Tells the governor the share of one CPU that the targets can get, up to 1.
    pub(crate) fn set_cpu_share(&self, share: f64) {
        if let Some(governor) = &self.governor {
            governor.set_cpu_share(share);
        }
    }

    /// When the present window began. `None` between windows.
    pub(crate) fn window_since_ns(&self) -> Option<u64> {
        self.governor.as_ref()?.open_since_ns()
    }

    /// The windows that have ended since the last call.
    pub(crate) fn take_windows(&self) -> Vec<Range<u64>> {
        self.governor.as_ref().map(Governor::take_windows).unwrap_or_default()
    }

    /// Whether the probes have ever been removed before the end of the recording.
    pub(crate) fn has_paused(&self) -> bool {
        self.governor.as_ref().is_some_and(Governor::has_paused)
    }

    /// Whether a probe may be set now: a window is open, or is being opened.
    pub(crate) fn takes_probes(&self) -> bool {
        self.governor.as_ref().is_some_and(Governor::takes_links)
    }

    /// What the probes have cost the thread that was hit hardest.
    pub(crate) fn cost_ns(&self) -> u64 {
        self.governor.as_ref().map_or(0, Governor::spent_ns)
    }
}
