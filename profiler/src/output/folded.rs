//! Folded stacks: `root;...;leaf COUNT`.

use super::view::{Shown, View};
use crate::profile::{Measure, Profile};
use std::collections::BTreeMap;
use std::io::{self, Write};

pub(super) fn write(profile: &Profile, view: View, out: &mut dyn Write) -> io::Result<()> {
    lines(profile, &Shown::new(profile, view), "\\x{3B}").iter().try_for_each(|line| writeln!(out, "{line}"))
}

/// Sorted, and counted in samples, or else in microseconds, bytes or events. A `;` in a name becomes `semicolon`.
pub(super) fn lines(profile: &Profile, shown: &Shown, semicolon: &str) -> Vec<String> {
    let labels: Vec<_> = shown.frames.0.iter().map(|frame| frame.label(true).replace(';', semicolon)).collect();
    let measure = profile.heading.measure;
    let unit = if measure != Measure::Cpu && measure.is_time() { 1000 } else { 1 };
    let mut sums = BTreeMap::<String, u64>::new();
    for sample in profile.sums() {
        let line = shown.stack(sample.place).map(|frame| labels[frame].as_str()).collect::<Vec<_>>().join(";");
        let sum = sums.entry(line).or_default();
        *sum = sum.saturating_add(if measure == Measure::Cpu { sample.count } else { sample.weight });
    }
    let line = |(stack, sum): (String, u64)| format!("{stack} {}", sum.div_ceil(unit));
    sums.into_iter().map(line).collect()
}
