//! Which part of its time a recording covers, when the overhead budget did not allow all of it.

use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::time::Duration;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    /// When the probes were in, in nanoseconds from the start. Captures keep only the sum.
    #[serde(skip)]
    pub windows: Vec<Range<u64>>,
    pub traced_ns: u64,
    /// What they cost the thread that was hit hardest, as far as can be estimated.
    pub cost_ns: u64,
    /// A share of the time. `None` if there was no limit, and beamsight was stopped.
    pub max_overhead: Option<f64>,
}

impl Coverage {
    /// The cost, as a share of the time.
    pub fn overhead(&self, duration: Duration) -> f64 {
        self.cost_ns as f64 / duration.as_nanos().max(1) as f64
    }

    /// For a recording of this duration.
    pub fn describe(&self, duration: Duration) -> Vec<String> {
        let (traced, whole) = (self.traced_ns as f64 / 1e9, duration.as_secs_f64());
        let share = 100.0 * traced / whole.max(f64::MIN_POSITIVE);
        let mut lines = vec![format!(
            "Only {traced:.2} s of {whole:.2} s ({share:.0}%) were traced, and all figures are of that part"
        )];
        lines.extend(self.max_overhead.map(|most| {
            let (cost, most) = (100.0 * self.overhead(duration), (1e6 * most).round() / 1e4);
            format!(
                "The probes cost the busiest thread about {cost:.1}% of the whole time, with --max-overhead {most}%"
            )
        }));
        lines.extend((!self.windows.is_empty()).then(|| format!("Traced: {}", spans_text(&self.windows))));
        lines
    }
}

/// Their sum.
pub fn length(spans: &[Range<u64>]) -> u64 {
    spans.iter().map(|span| span.end - span.start).sum()
}

/// Such as `0.00-0.05 s, 1.05-1.10 s`.
pub fn spans_text(spans: &[Range<u64>]) -> String {
    const SHOWN: usize = 8;
    let text = |span: &Range<u64>| format!("{:.2}-{:.2} s", span.start as f64 / 1e9, span.end as f64 / 1e9);
    let rest = (spans.len() > SHOWN).then(|| format!("and {} more", spans.len() - SHOWN));
    Vec::from_iter(spans.iter().take(SHOWN).map(text).chain(rest)).join(", ")
}

/// The times that are in one of `spans` and in one of `windows`. `windows` are ascending and apart, and so is the result.
pub fn overlap(spans: &[Range<u64>], windows: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut spans = spans.to_vec();
    spans.sort_by_key(|span| span.start);
    spans.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
    let parts = |span: Range<u64>| {
        let rest = &windows[windows.partition_point(|window| window.end <= span.start)..];
        let inside = rest.iter().take_while(move |window| window.start < span.end);
        inside.map(move |window| window.start.max(span.start)..window.end.min(span.end))
    };
    spans.into_iter().flat_map(parts).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn spans_are_merged_and_cut_to_the_windows() {
        assert_eq!(super::overlap(&[30..50, 0..12, 8..25], &[5..10, 20..40, 60..70]), [5..10, 20..25, 30..40]);
    }
}
