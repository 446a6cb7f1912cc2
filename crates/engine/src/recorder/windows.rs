//! The recorder's part in the overhead budget of a trace or of an off-CPU recording.
//!
//! A *window* is a stretch of time in which the probes are set and record. The governor's thread ends a window when the
//! [`Budget`](crate::sampler::Budget) is used up. The methods here notice that, finish what the window recorded, and
//! open the next window when the budget allows. They also work out how much of the recording the windows cover.

use super::Recorder;
use super::contention::Contention;
use crate::sampler::Sampler;
use beamsight_process::Result;
use beamsight_process::clock::now_ns;
use beamsight_profile::{Coverage, length};
use std::ops::Range;
use std::time::Duration;

#[derive(Default)]
pub(super) struct Windows {
    /// The windows that have ended, by the clock of [`now_ns`].
    ended: Vec<Range<u64>>,
    /// Whether some of the recording's time is in no window.
    has_gaps: bool,
    /// What the probes cost under the samplers that have been replaced.
    earlier_cost_ns: u64,
    contention: Contention,
}

impl Recorder {
    /// Starts recording. The probes of each VM must have been set.
    pub(super) fn open_window(&mut self) -> Result<()> {
        self.sampler.ebpf_mut().map_or(Ok(()), Sampler::open_window)?;
        for index in 0..self.vms.len() {
            self.inherit_blocks(index);
        }
        self.poll_hidden_waits();
        Ok(())
    }

    /// Finishes any window that the governor has ended. If the pause after it is over, sets the probes again and opens
    /// the next.
    pub(super) fn follow_windows(&mut self) -> Result<()> {
        self.close_windows();
        self.update_cpu_share();
        let Some(sampler) = self.sampler.ebpf_mut().filter(|sampler| sampler.try_resume()) else { return Ok(()) };
        if let Some(tracer) = &mut self.tracer {
            tracer.next_turns(sampler);
        }
        for index in 0..self.vms.len() {
            let vm = &self.vms[index];
            if let Some(Err(error)) = self.sampler.ebpf_mut().map(|it| it.restore_probes(&vm.target, vm.serial)) {
                self.go_on_without_probes(index, error)?;
            }
        }
        self.arm_where_possible()?;
        self.open_window()
    }

    /// Tells the governor how much of a CPU the targets can get, if there is a limit and a new measurement is due.
    pub(super) fn update_cpu_share(&mut self) {
        if self.budget.as_ref().is_some_and(|budget| budget.max_overhead.is_some())
            && let Some(share) = self.windows.contention.measure(self.vms.iter().map(|vm| &vm.target))
            && let Some(sampler) = self.sampler.ebpf()
        {
            sampler.set_cpu_share(share);
        }
    }

    /// Adds to the profile all that belongs to the windows that have ended.
    pub(super) fn close_windows(&mut self) {
        for window in self.sampler.ebpf().map(Sampler::take_windows).unwrap_or_default() {
            self.pause_hidden_waits();
            while self.drain() {}
            self.add_open_blocks_until(0..self.vms.len(), Duration::ZERO, window.end);
            self.blocks = Default::default();
            self.windows.ended.push(window);
        }
        self.windows.has_gaps |= self.sampler.ebpf().is_some_and(Sampler::has_paused);
    }

    /// For when the sampler is about to be replaced. Nothing is recorded until its successor has started.
    pub(super) fn note_gap(&mut self) {
        self.windows.has_gaps |= self.budget.is_some();
        self.windows.earlier_cost_ns += self.sampler.ebpf().map_or(0, Sampler::cost_ns);
    }

    /// All windows, including one that is open, in nanoseconds from the start of the recording.
    pub(super) fn windows(&self) -> Vec<Range<u64>> {
        let open = self.sampler.window_since_ns().map(|since_ns| since_ns..now_ns());
        let from_start =
            |time_ns: u64| time_ns.saturating_sub(self.start_ns).min(self.profile.duration.as_nanos() as u64);
        let all = self.windows.ended.iter().cloned().chain(open);
        all.map(|window| from_start(window.start)..from_start(window.end)).filter(|window| !window.is_empty()).collect()
    }

    /// Which part of the time was recorded, and at what cost. `None` if all of it was.
    pub(super) fn coverage(&self) -> Option<Coverage> {
        let budget = self.budget.as_ref().filter(|_| self.windows.has_gaps)?;
        let windows = self.windows();
        Some(Coverage {
            traced_ns: length(&windows),
            windows,
            cost_ns: self.windows.earlier_cost_ns + self.sampler.ebpf().map_or(0, Sampler::cost_ns),
            max_overhead: budget.max_overhead,
        })
    }
}
