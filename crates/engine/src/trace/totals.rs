//! What a trace has counted for one function, beside the events that it reports.

use beamsight_profile::FrameId;
use std::ops::Range;
use std::sync::Arc;

/// The counts for one traced function, over all VMs. They include the calls that were below the threshold.
#[derive(Clone)]
pub struct Totals {
    pub function: Arc<str>,
    /// How many calls were seen to begin.
    pub began: u64,
    /// The durations of the calls that were seen to end. See [`beamsight_unwinder::probe::Tally::buckets`].
    pub buckets: [u64; 64],
    /// How many calls were reported with only a lower bound on their duration.
    pub unfinished: u64,
    pub callers: Vec<CallerCount>,
    /// Whether there were too many functions for all to have breakpoints at once.
    pub took_turns: bool,
    /// When the function had breakpoints. These are times of the monotonic clock until the recorder hands the totals
    /// over, and nanoseconds from the start of the trace afterwards.
    pub spans: Vec<Range<u64>>,
}

/// One call site of a function, and how many calls came from there.
#[derive(Clone)]
pub struct CallerCount {
    pub(super) return_address: u64,
    /// The calling function, if it is known.
    pub frame: Option<FrameId>,
    pub count: u64,
    /// Whether a breakpoint could see the calls from this site end, so that they were measured.
    pub is_covered: bool,
}

impl Totals {
    pub(super) fn new(function: Arc<str>) -> Self {
        Self {
            function,
            began: 0,
            buckets: [0; _],
            unfinished: 0,
            callers: Vec::new(),
            took_turns: false,
            spans: Vec::new(),
        }
    }

    pub(super) fn add_caller(&mut self, new: CallerCount) {
        let is_same = |it: &&mut CallerCount| {
            (it.return_address, it.frame, it.is_covered) == (new.return_address, new.frame, new.is_covered)
        };
        match self.callers.iter_mut().find(is_same) {
            Some(known) => known.count += new.count,
            None => self.callers.push(new),
        }
    }

    /// How many calls were seen both to begin and to end.
    pub fn measured(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// Ranges of nanoseconds with their counts of calls, from the first range that has any to the last.
    pub fn histogram(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        let end = self.buckets.iter().rposition(|&count| count > 0).map_or(0, |last| last + 1);
        (0..end)
            .skip_while(|&bits| self.buckets[bits] == 0)
            .map(|bits| ((1 << bits) / 2..1 << bits, self.buckets[bits]))
    }
}
