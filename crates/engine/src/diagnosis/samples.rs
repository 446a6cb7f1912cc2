//! The samples of one stretch of time, of CPU time and by the wall clock.

use crate::recorder::Recorder;
use beamsight_profile::{Excerpt, Heading, Measure, Origin, Profile};
use std::time::{Instant, SystemTime};

pub(super) struct Samples {
    pub start: Instant,
    cpu: Excerpt,
    wall: Excerpt,
}

impl Samples {
    /// Starts now, in the recording that has this `heading`.
    pub fn new(heading: &Heading) -> Self {
        let now = SystemTime::now();
        let [cpu, wall] = [Measure::Cpu, Measure::Wall]
            .map(|measure| Excerpt::new(Heading { measure, ..heading.clone() }, now).with_timeline());
        Self { start: Instant::now(), cpu, wall }
    }

    /// See [`Excerpt::add`].
    pub fn add(&mut self, source: &Profile, measure: Measure, shown: impl Fn(&Origin) -> Option<Origin>) {
        if measure == Measure::Wall { &mut self.wall } else { &mut self.cpu }.add(source, shown);
    }

    pub fn forget_frames(&mut self) {
        self.cpu.forget_frames();
        self.wall.forget_frames();
    }

    pub fn is_large(&self) -> bool {
        self.cpu.is_large() || self.wall.is_large()
    }

    /// The profile of CPU time, and that by the wall clock unless it is empty.
    pub fn finish(self, recorder: &mut Recorder) -> Vec<Profile> {
        let mut profiles = Vec::from([self.cpu, self.wall].map(|excerpt| excerpt.finish(self.start.elapsed())));
        profiles.pop_if(|wall| wall.samples == 0);
        profiles.iter_mut().for_each(|profile| recorder.assign_packages(profile));
        profiles
    }
}
