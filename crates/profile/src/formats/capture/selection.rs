//! Which samples of a capture are read.

use std::ops::Range;
use std::time::Duration;

/// By default all samples are, without their times.
#[derive(Clone, Copy, Default)]
pub struct Selection<'a> {
    /// See [`crate::Profile::keeps_timeline`].
    pub keeps_timeline: bool,
    pub from: Option<Moment>,
    pub to: Option<Moment>,
    /// A sample is kept if this holds for the name of one of its frames, or for that of its process.
    pub focus: Option<&'a dyn Fn(&str) -> bool>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    AfterStart(Duration),
    AfterUnixEpoch(Duration),
}

impl Selection<'_> {
    pub fn has_range(&self) -> bool {
        self.from.is_some() || self.to.is_some()
    }

    /// In nanoseconds after the Unix epoch, for a capture that starts at `start_ns`.
    pub(super) fn range(&self, start_ns: u64) -> Range<u64> {
        let time = |moment| {
            let (origin, after) = match moment {
                Moment::AfterStart(time) => (start_ns, time),
                Moment::AfterUnixEpoch(time) => (0, time),
            };
            origin.saturating_add(after.as_nanos().try_into().unwrap_or(u64::MAX))
        };
        self.from.map_or(0, time)..self.to.map_or(u64::MAX, time)
    }
}
