//! Folded stacks: `root;...;leaf COUNT`.

use super::view::{Shown, View};
use crate::profile::{Measure, Profile};
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::io::{self, Write};

/// Each line repeats its names, so a small capture can stand for any amount of text.
const MAX_BYTES: usize = 2 << 30;

pub(super) fn write(profile: &Profile, view: View, out: &mut dyn Write) -> io::Result<()> {
    lines(profile, &Shown::new(profile, view), "\\x{3B}")?.iter().try_for_each(|line| writeln!(out, "{line}"))
}

/// Sorted, and counted in samples, or else in microseconds, bytes or events. A `;` in a name becomes `semicolon`.
pub(super) fn lines(profile: &Profile, shown: &Shown, semicolon: &str) -> io::Result<Vec<String>> {
    let labels: Vec<_> = shown.frames.0.iter().map(|frame| frame.label(true).replace(';', semicolon)).collect();
    let measure = profile.heading.measure;
    let unit = if measure != Measure::Cpu && measure.is_time() { 1000 } else { 1 };
    let mut stacks = HashMap::<Vec<usize>, u64>::default();
    for sample in profile.sums() {
        let sum = stacks.entry(shown.stack(sample.place).collect()).or_default();
        *sum = sum.saturating_add(if measure == Measure::Cpu { sample.count } else { sample.weight });
    }
    if stacks.keys().flatten().map(|&frame| labels[frame].len() + 1).sum::<usize>() > MAX_BYTES {
        return Err(io::Error::other("its stacks are over 2 GiB as text: choose pprof, which has each name once"));
    }
    // Frames of different kinds may be spelt alike.
    let mut sums = BTreeMap::<String, u64>::new();
    for (stack, own) in stacks {
        let sum = sums.entry(Vec::from_iter(stack.iter().map(|&frame| &*labels[frame])).join(";")).or_default();
        *sum = sum.saturating_add(own);
    }
    let line = |(stack, sum): (String, u64)| format!("{stack} {}", sum.div_ceil(unit));
    Ok(sums.into_iter().map(line).collect())
}
