//! The windows of a trace or of an off-CPU recording. See [`crate::sampler::Budget`].

use super::Recorder;
use super::contention::Contention;
use beamsight_process::Result;
use beamsight_process::clock::now_ns;
use beamsight_profile::{Coverage, length};
use std::ops::Range;
use std::time::Duration;

#[derive(Default)]
pub(super) struct Windows {
    /// Those that have ended, by the clock of [`now_ns`].
    ended: Vec<Range<u64>>,
    /// Whether some of the time is in none of them.
    has_gaps: bool,
    /// What the probes of samplers that have been replaced cost.
    earlier_cost_ns: u64,
    contention: Contention,
}

impl Recorder {
    /// Once all probes are set.
    pub(super) fn open_window(&mut self) -> Result<()> {
        self.sampler.open_window()?;
        (0..self.vms.len()).for_each(|index| self.inherit_blocks(index));
        self.poll_hidden_waits();
        Ok(())
    }

    /// Ends what the governor has ended, and sets the probes again when it allows.
    pub(super) fn follow_windows(&mut self) -> Result<()> {
        self.close_windows();
        self.follow_contention();
        if !self.sampler.try_resume() {
            return Ok(());
        }
        self.tracer.iter_mut().for_each(|tracer| tracer.next_turns(&mut self.sampler));
        for index in 0..self.vms.len() {
            let vm = &self.vms[index];
            if let Err(error) = self.sampler.restore_probes(&vm.target, vm.serial) {
                self.go_on_without_probes(index, error)?;
            }
        }
        self.arm(false)?;
        self.open_window()
    }

    pub(super) fn follow_contention(&mut self) {
        if self.budget.as_ref().is_some_and(|budget| budget.max_overhead.is_some())
            && let Some(share) = self.windows.contention.look(self.vms.iter().map(|vm| &vm.target))
        {
            self.sampler.set_cpu_share(share);
        }
    }

    /// Takes in all that belongs to the windows that have ended.
    pub(super) fn close_windows(&mut self) {
        for window in self.sampler.take_windows() {
            self.pause_polls();
            while self.drain() {}
            self.enter_blocks_until(0..self.vms.len(), Duration::ZERO, window.end);
            self.blocks = Default::default();
            self.windows.ended.push(window);
        }
        self.windows.has_gaps |= self.sampler.has_paused();
    }

    /// Before the sampler is replaced. Nothing is recorded until its successor has started.
    pub(super) fn note_gap(&mut self) {
        self.windows.has_gaps |= self.budget.is_some();
        self.windows.earlier_cost_ns += self.sampler.cost_ns();
    }

    /// From the start of the recording, with the one that is open.
    pub(super) fn windows(&self) -> Vec<Range<u64>> {
        let open = self.sampler.window_since_ns().map(|since_ns| since_ns..now_ns());
        let from_start =
            |time_ns: u64| time_ns.saturating_sub(self.start_ns).min(self.profile.duration.as_nanos() as u64);
        let all = self.windows.ended.iter().cloned().chain(open);
        all.map(|window| from_start(window.start)..from_start(window.end)).filter(|window| !window.is_empty()).collect()
    }

    /// `None` if all of the time was recorded.
    pub(super) fn coverage(&self) -> Option<Coverage> {
        let (budget, windows) = (self.budget.as_ref().filter(|_| self.windows.has_gaps)?, self.windows());
        Some(Coverage {
            traced_ns: length(&windows),
            windows,
            cost_ns: self.windows.earlier_cost_ns + self.sampler.cost_ns(),
            max_overhead: budget.max_overhead,
        })
    }
}
