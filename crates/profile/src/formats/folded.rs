//! Writes folded stacks, a line for each: `root;...;leaf COUNT`.

use super::view::{View, Viewed};
use crate::model::{Measure, Profile, SampleKey};
use std::io::{self, Write};

/// The limit on the text of all lines. Each line repeats its names, so a small capture could make any amount of text.
const MAX_BYTES: usize = 2 << 30;

const NS_PER_MICROSECOND: u64 = 1000;

pub(super) fn write(profile: &Profile, view: View, out: &mut dyn Write) -> io::Result<()> {
    let viewed = Viewed::new(profile, view);
    let folded = Folded::new(profile, &viewed)?;
    for sum in &folded.sums {
        writeln!(out, "{}", folded.line(folded.stack(sum.place), sum.value))?;
    }
    Ok(())
}

/// The stacks of a profile, merged and sorted as their lines will be. The text of all lines is many times the size of
/// the profile, so it is made one line at a time.
struct Folded<'a> {
    viewed: &'a Viewed<'a>,
    /// The labels of all frames, sorted.
    labels: Vec<String>,
    /// For each frame of `viewed`, the index of the first equal label in `labels`. Ranks compare as their labels do.
    ranks: Vec<usize>,
    /// A sum for each line, in the order of the lines.
    sums: Vec<Sum>,
}

/// All samples whose stacks look the same.
struct Sum {
    /// The place of one of those samples.
    place: SampleKey,
    /// The number at the end of the line: samples for a CPU profile, and otherwise microseconds, bytes or events.
    value: u64,
}

impl<'a> Folded<'a> {
    /// Each `;` in a name is escaped, since that character separates frames.
    fn new(profile: &Profile, viewed: &'a Viewed) -> io::Result<Self> {
        let by_frame = Vec::from_iter(viewed.frames.0.iter().map(|frame| frame.label(true).replace(';', "\\x{3B}")));
        let mut labels = by_frame.clone();
        labels.sort_unstable();
        let ranks = Vec::from_iter(by_frame.iter().map(|label| labels.partition_point(|other| other < label)));

        // First merge the places that have the same stack and group, which needs no comparing of frames.
        let measure = profile.heading.measure;
        let mut distinct = foldhash::HashMap::default();
        for sample in profile.sums() {
            let place = sample.place;
            let sum = distinct.entry((place.stack, viewed.group(place))).or_insert(Sum { place, value: 0 });
            sum.value = sum.value.saturating_add(if measure == Measure::Cpu { sample.count } else { sample.weight });
        }
        let mut sums = Vec::from_iter(distinct.into_values());

        let spend = |bytes_left: usize, frame: usize| bytes_left.checked_sub(by_frame[frame].len() + 1);
        if sums.iter().flat_map(|sum| viewed.stack(sum.place)).try_fold(MAX_BYTES, spend).is_none() {
            return Err(io::Error::other("its stacks are over 2 GiB as text: choose pprof, which has each name once"));
        }

        // Then sort, and merge the neighbours that the view has made alike.
        let order = |first: &Sum, second: &Sum| {
            let [first, second] = viewed.differences(first.place, second.place);
            first.map(|frame| ranks[frame]).cmp(second.map(|frame| ranks[frame]))
        };
        sums.sort_unstable_by(order);
        let unit = if measure != Measure::Cpu && measure.is_time() { NS_PER_MICROSECOND } else { 1 };
        let merge = |alike: &[Sum]| {
            let total = alike.iter().map(|sum| sum.value).fold(0, u64::saturating_add);
            Sum { place: alike[0].place, value: total.div_ceil(unit) }
        };
        let sums = sums.chunk_by(|first, second| order(first, second).is_eq()).map(merge).collect();
        Ok(Self { viewed, labels, ranks, sums })
    }

    /// The stack of a place, root first, as the ranks of its frames. Frames with the same label have the same rank.
    fn stack(&self, place: SampleKey) -> impl Iterator<Item = usize> {
        self.viewed.stack(place).map(|frame| self.ranks[frame])
    }

    /// The line for a stack of ranks, without a line feed.
    fn line(&self, stack: impl Iterator<Item = usize>, value: u64) -> String {
        Vec::from_iter(stack.map(|rank| self.labels[rank].as_str())).join(";") + &format!(" {value}")
    }
}
