//! A stretch of a recording that goes on, copied so that the recording need keep nothing.

use super::{FrameId, Heading, Profile, Sample};
use std::time::{Duration, SystemTime};

/// The frames of its distinct stacks take at most 8 MiB.
const ROOM: usize = 2 << 20;

pub(crate) struct Excerpt {
    profile: Profile,
    /// By the recording's own.
    ids: foldhash::HashMap<FrameId, FrameId>,
}

impl Excerpt {
    pub fn new(source: &Profile, start: SystemTime) -> Self {
        let start_unix_ns = start.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64;
        let profile = Profile::new(Heading { start_unix_ns, ..source.heading.clone() }, false);
        Self { profile: Profile { room: ROOM, ..profile }, ids: Default::default() }
    }

    /// Adds all that `source` holds now. Pids are left out: a store makes a series of each value of a label.
    pub fn add(&mut self, source: &Profile) {
        for sample in source.in_order() {
            let own = |&id: &FrameId| {
                *self.ids.entry(id).or_insert_with(|| self.profile.frames.intern(source.frames.get(id).clone()))
            };
            let stack = Vec::from_iter(source.stacks[sample.place.stack as usize].iter().map(own));
            let (place, stop) = self.profile.place(&stack, source.origin(sample.place).clone().without_pid());
            self.profile.add(Sample { place, ..sample }, stop);
        }
    }

    /// For when the recording has numbered its frames anew.
    pub fn forget_frames(&mut self) {
        self.ids.clear();
    }

    pub fn finish(self, duration: Duration) -> Profile {
        Profile { duration, ..self.profile }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Kind;
    use crate::{Format, View};
    use beamsight_unwinder::Stop;

    fn record(names: &[&str]) -> Profile {
        let mut profile = Profile::default();
        let stack = Vec::from_iter(names.iter().map(|name| profile.frames.named(Kind::Erlang, name)));
        profile.add_named(&stack, Some("cart"));
        profile
    }

    #[test]
    fn names_outlast_their_numbers_and_a_full_profile_still_counts_every_sample() {
        let mut excerpt = Excerpt::new(&Profile::default(), SystemTime::now());
        excerpt.profile.room = 5;
        for names in [["a", "b"], ["b", "a"], ["c", "d"], ["a", "b"], ["e", "d"]] {
            excerpt.add(&record(&names));
            excerpt.forget_frames();
        }
        let (profile, mut folded) = (excerpt.finish(Duration::ZERO), Vec::new());
        profile.write(Format::Folded, View::default(), &mut folded).unwrap();
        assert_eq!(String::from_utf8(folded).unwrap(), "[truncated];d 2\na;b 2\nb;a 1\n");
        assert_eq!(Vec::from_iter(profile.cut_short), [(Stop::ProfileFull, 2)]);
    }
}
