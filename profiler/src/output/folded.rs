//! Folded stacks: `root;...;leaf COUNT`.

use super::view::{Shown, View};
use crate::profile::{Measure, Place, Profile};
use std::io::{self, Write};

pub(super) fn write(profile: &Profile, view: View, out: &mut dyn Write) -> io::Result<()> {
    let shown = Shown::new(profile, view);
    let folded = Folded::new(profile, &shown, "\\x{3B}");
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
    pub fn new(profile: &Profile, shown: &'a Shown, semicolon: &str) -> Self {
        let each = Vec::from_iter(shown.frames.0.iter().map(|frame| frame.label(true).replace(';', semicolon)));
        let mut labels = each.clone();
        labels.sort_unstable();
        let ranks = each.iter().map(|label| labels.partition_point(|other| other < label)).collect();
        let mut folded = Self { shown, labels, ranks, sums: Vec::new() };

        let (measure, mut samples) = (profile.heading.measure, profile.sums());
        let unit = if measure != Measure::Cpu && measure.is_time() { 1000 } else { 1 };
        samples.sort_unstable_by(|first, second| folded.stack(first.place).cmp(folded.stack(second.place)));
        let sums =
            samples.chunk_by(|first, second| folded.stack(first.place).eq(folded.stack(second.place))).map(|alike| {
                let each =
                    alike.iter().map(|sample| if measure == Measure::Cpu { sample.count } else { sample.weight });
                (alike[0].place, each.fold(0, u64::saturating_add).div_ceil(unit))
            });
        folded.sums = sums.collect();
        folded
    }

    /// Root first. Frames with the same label have the same number.
    pub fn stack(&self, place: Place) -> impl Iterator<Item = usize> {
        self.shown.stack(place).map(|frame| self.ranks[frame])
    }

    pub fn line(&self, stack: impl Iterator<Item = usize>, sum: u64) -> String {
        Vec::from_iter(stack.map(|rank| self.labels[rank].as_str())).join(";") + &format!(" {sum}")
    }
}
