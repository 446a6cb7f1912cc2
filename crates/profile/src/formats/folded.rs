//! Folded stacks: `root;...;leaf COUNT`.

use super::view::{Shown, View};
use crate::model::{Measure, Place, Profile};
use std::io::{self, Write};

/// Each line repeats its names, so a small capture can stand for any amount of text.
const MAX_BYTES: usize = 2 << 30;

pub(super) fn write(profile: &Profile, view: View, out: &mut dyn Write) -> io::Result<()> {
    let shown = Shown::new(profile, view);
    let folded = Folded::new(profile, &shown, "\\x{3B}")?;
    folded.sums.iter().try_for_each(|&(place, sum)| writeln!(out, "{}", folded.line(folded.stack(place), sum)))
}

/// The text of all lines is many times the size of the profile, so it is made a line at a time.
pub(super) struct Folded<'a> {
    shown: &'a Shown<'a>,
    /// Sorted, and where each frame's is among them.
    labels: Vec<String>,
    ranks: Vec<usize>,
    /// One for each stack, in the order of their labels. Counted in samples, or else in microseconds, bytes or events.
    pub sums: Vec<(Place, u64)>,
}

impl<'a> Folded<'a> {
    /// A `;` in a name becomes `semicolon`.
    pub fn new(profile: &Profile, shown: &'a Shown, semicolon: &str) -> io::Result<Self> {
        let each = Vec::from_iter(shown.frames.0.iter().map(|frame| frame.label(true).replace(';', semicolon)));
        let mut labels = each.clone();
        labels.sort_unstable();
        let ranks = each.iter().map(|label| labels.partition_point(|other| other < label)).collect();
        let mut folded = Self { shown, labels, ranks, sums: Vec::new() };

        let (measure, mut distinct) = (profile.heading.measure, foldhash::HashMap::default());
        for sample in profile.sums() {
            let (_, sum) = distinct.entry((sample.place.stack, shown.group(sample.place))).or_insert((sample.place, 0));
            *sum = u64::saturating_add(*sum, if measure == Measure::Cpu { sample.count } else { sample.weight });
        }
        let mut sums = Vec::from_iter(distinct.into_values());
        let take = |room: usize, frame: usize| room.checked_sub(each[frame].len() + 1);
        if sums.iter().flat_map(|&(place, _)| shown.stack(place)).try_fold(MAX_BYTES, take).is_none() {
            return Err(io::Error::other("its stacks are over 2 GiB as text: choose pprof, which has each name once"));
        }

        let unit = if measure != Measure::Cpu && measure.is_time() { 1000 } else { 1 };
        let order = |first: &(Place, u64), second: &(Place, u64)| {
            let [first, second] = shown.differences(first.0, second.0);
            first.map(|frame| folded.ranks[frame]).cmp(second.map(|frame| folded.ranks[frame]))
        };
        sums.sort_unstable_by(order);
        let alike = sums.chunk_by(|first, second| order(first, second).is_eq());
        let total = |all: &[(Place, u64)]| all.iter().map(|&(_, sum)| sum).fold(0, u64::saturating_add);
        folded.sums = alike.map(|all| (all[0].0, total(all).div_ceil(unit))).collect();
        Ok(folded)
    }

    /// Root first. Frames with the same label have the same number.
    pub fn stack(&self, place: Place) -> impl Iterator<Item = usize> {
        self.shown.stack(place).map(|frame| self.ranks[frame])
    }

    pub fn line(&self, stack: impl Iterator<Item = usize>, sum: u64) -> String {
        Vec::from_iter(stack.map(|rank| self.labels[rank].as_str())).join(";") + &format!(" {sum}")
    }
}
