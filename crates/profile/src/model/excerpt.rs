//! Collects a stretch of a recording that never ends, such as the seconds that one request to `serve` asks for.
//!
//! The samples are copied, with their frames, so that the recording itself can forget them.

use super::{FrameId, Heading, Origin, Profile, Sample};
use beamsight_unwinder::Stop;
use std::time::{Duration, SystemTime};

/// The limit on the summed lengths of an excerpt's distinct stacks. This many frames take 8 MiB.
const MAX_STACKED_FRAMES: usize = 2 << 20;

/// Once an excerpt has this many places, the origins of further samples lose their threads, pids and labels.
const MAX_DETAILED_PLACES: usize = 100_000;

/// A profile that is being filled with samples from another one.
pub struct Excerpt {
    profile: Profile,
    /// For each frame id of the recording, the id of the same frame in `profile`.
    ids: foldhash::HashMap<FrameId, FrameId>,
}

impl Excerpt {
    /// An empty excerpt of the recording that has this `heading`, which begins at `start`.
    pub fn new(heading: Heading, start: SystemTime) -> Self {
        let start_unix_ns = start.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
        let profile = Profile::new(Heading { start_unix_ns, ..heading }, false);
        Self { profile: Profile { max_stacked_frames: MAX_STACKED_FRAMES, ..profile }, ids: Default::default() }
    }

    /// Has it keep the time of each sample.
    pub fn with_timeline(mut self) -> Self {
        self.profile.keeps_timeline = true;
        self
    }

    /// Adds the samples that `source` holds now. `shown` turns each origin into what may be shown of it, or leaves its
    /// samples out.
    pub fn add(&mut self, source: &Profile, shown: impl Fn(&Origin) -> Option<Origin>) {
        let origins = Vec::from_iter(source.origins.iter().map(shown));
        let start_ns = self.profile.heading.start_unix_ns.saturating_sub(source.heading.start_unix_ns);
        for sample in source.in_order() {
            let Some(mut origin) = origins[sample.place.origin as usize].clone() else { continue };
            let copy_frame = |&id: &FrameId| {
                *self.ids.entry(id).or_insert_with(|| self.profile.frames.intern(source.frames.get(id).clone()))
            };
            let stack = Vec::from_iter(source.stacks[sample.place.stack as usize].iter().map(copy_frame));
            if self.profile.totals.len() >= MAX_DETAILED_PLACES {
                origin = Origin { thread: 0, thread_name: "".into(), ..origin.anonymous() };
            }
            let (place, stop) = self.profile.place(&stack, origin);
            self.profile.add(Sample { place, time_ns: sample.time_ns.saturating_sub(start_ns), ..sample }, stop);
        }
    }

    /// Whether it is time to end it, for one who can begin another.
    pub fn is_large(&self) -> bool {
        self.profile.stacked_frames > MAX_STACKED_FRAMES / 8 || self.profile.timeline.len() > MAX_DETAILED_PLACES / 4
    }

    /// Must be called when the recording has given its frames new ids.
    pub fn forget_frames(&mut self) {
        self.ids.clear();
    }

    /// How many samples kept only their leaf, because the excerpt was full.
    pub fn leaf_only_samples(&self) -> u64 {
        self.profile.cut_short.get(&Stop::ProfileFull).copied().unwrap_or(0)
    }

    /// The profile of the stretch, which lasted for `duration`.
    pub fn finish(self, duration: Duration) -> Profile {
        Profile { duration, ..self.profile }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Format, Kind, View};

    fn record(names: &[&str]) -> Profile {
        let mut profile = Profile::default();
        let stack = Vec::from_iter(names.iter().map(|name| profile.frames.named(Kind::function("erlang"), name)));
        profile.add_named(&stack, Some("cart"));
        profile
    }

    #[test]
    fn names_outlast_their_numbers_and_a_full_profile_still_counts_every_sample() {
        let mut excerpt = Excerpt::new(Heading::default(), SystemTime::now());
        excerpt.profile.max_stacked_frames = 5;
        for names in [["a", "b"], ["b", "a"], ["c", "d"], ["a", "b"], ["e", "d"]] {
            excerpt.add(&record(&names), |origin| Some(origin.clone()));
            excerpt.forget_frames();
        }
        let (profile, mut folded) = (excerpt.finish(Duration::ZERO), Vec::new());
        profile.write(Format::Folded, View::default(), &mut folded).unwrap();
        assert_eq!(String::from_utf8(folded).unwrap(), "[truncated];d 2\na;b 2\nb;a 1\n");
        assert_eq!(Vec::from_iter(profile.cut_short), [(Stop::ProfileFull, 2)]);
    }

    #[test]
    fn threads_do_not_multiply_its_sums_without_end() {
        let (mut source, mut excerpt) = (record(&["a"]), Excerpt::new(Heading::default(), SystemTime::now()));
        let (stack, origin) = (source.stacks[0].clone(), source.origins[0].clone());
        for thread in 100..110_000 {
            let (place, _) = source.place(&stack, Origin { thread, ..origin.clone() });
            source.add(Sample { place, time_ns: 0, count: 1, weight: 1 }, None);
        }
        excerpt.add(&source, |origin| Some(origin.clone()));
        assert_eq!((excerpt.profile.totals.len(), excerpt.profile.samples), (MAX_DETAILED_PLACES + 1, source.samples));
    }
}
