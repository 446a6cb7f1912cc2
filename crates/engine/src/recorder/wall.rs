//! Wall-clock sampling under a recorder. It is all of a [`Mode::Wall`](super::Mode::Wall) recording, and can also run for
//! a while beside the sampling of CPU time.

use super::members::Admission;
use super::{Recorder, add_sample};
use crate::realtime::RealTime;
use crate::wall::{WallOptions, WallSample, WallSampler};
use beamsight_process::Result;
use beamsight_profile::{Measure, Profile};

impl Recorder {
    /// Starts wall-clock sampling, unless that is under way. It first looks at each process of each VM.
    pub fn start_wall(&mut self, options: WallOptions) -> Result<()> {
        if self.wall.is_some() {
            return Ok(());
        }
        let Some(beat) = self.sampler.align_timers() else { return Ok(()) };
        tracing::debug!(?beat, "aligned the timers");
        let mut wall = WallSampler::new(options, beat);
        for vm in &mut self.vms {
            match wall.admit(vm, &mut self.profile.frames) {
                Err(error) if self.discovery.is_some() => {
                    self.messages.push(format!("note: a VM is left out: {error}"))
                }
                other => other?,
            }
        }
        wall.restart_clock();
        self.wall = Some(wall);
        Ok(())
    }

    /// Beside the sampling of CPU time, a VM whose processes cannot be listed keeps its CPU samples.
    pub(super) fn admit_to_wall(&mut self, index: usize, admission: Admission) -> Result<()> {
        let Some(wall) = &mut self.wall else { return Ok(()) };
        match wall.admit(&mut self.vms[index], &mut self.profile.frames) {
            Err(error) if !self.is_wall() => {
                let note = format!("note: a VM has no wall-clock samples: {error}");
                self.messages.extend((admission == Admission::New).then_some(note));
                Ok(())
            }
            other => other,
        }
    }

    pub fn stop_wall(&mut self) {
        self.wall = None;
    }

    /// Beside the sampling of CPU time: shows `take` the new samples of each measure, and then forgets them.
    pub fn hand_out_samples(&mut self, mut take: impl FnMut(&Profile, Measure)) {
        take(&self.profile, Measure::Cpu);
        self.profile.forget_samples();
        // The profile's counts are of the timer's samples.
        let counts = (self.profile.samples, self.profile.cut_short.clone());
        self.add_wall_samples();
        take(&self.profile, Measure::Wall);
        self.profile.forget_samples();
        (self.profile.samples, self.profile.cut_short) = counts;
    }

    /// Moves the wall-clock samples so far into the profile.
    fn add_wall_samples(&mut self) {
        let Some(wall) = &mut self.wall else { return };
        for WallSample { stack, origin, time_ns, weight } in wall.finished.drain(..) {
            add_sample(&mut self.profile, stack, origin, time_ns.saturating_sub(self.start_ns), 1, weight);
        }
    }

    pub(super) fn is_wall(&self) -> bool {
        self.profile.heading.measure == Measure::Wall
    }

    pub(super) fn tick(&mut self, is_last: bool, priority: Option<RealTime>) {
        if let Some(wall) = &mut self.wall {
            wall.tick(&mut self.vms, &mut self.profile.frames, is_last, priority);
        }
    }

    /// `drained_ns` is a time at which the kernel's buffer was empty.
    pub(super) fn finish_chains(&mut self, drained_ns: u64) {
        let Some(wall) = &mut self.wall else { return };
        wall.finish_chains(&mut self.vms, &mut self.profile.frames, drained_ns);
        if wall.has_lost_the_beat() {
            self.align_timers();
        }
        if self.is_wall() {
            self.add_wall_samples();
        }
    }

    pub(super) fn align_timers(&mut self) {
        if let Some(wall) = &mut self.wall
            && let Some(beat) = self.sampler.align_timers()
        {
            tracing::debug!(?beat, "aligned the timers again");
            wall.set_beat(beat);
        }
    }
}
