//! Which part of its time a trace covers, when the overhead budget did not allow the probes to stay in throughout.

use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::time::Duration;

/// When a trace's probes were in place, and what they cost.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    /// The times at which the probes were in, in nanoseconds from the start. A capture keeps only their sum.
    #[serde(skip)]
    pub windows: Vec<Range<u64>>,
    /// The summed length of the windows.
    pub traced_ns: u64,
    /// An estimate of the time that the probes cost the thread which hit them most.
    pub cost_ns: u64,
    /// The budget, as a fraction of the time. `None` if there was no budget, and the gaps come from beamsight itself
    /// having been stopped.
    pub max_overhead: Option<f64>,
}

impl Coverage {
    /// The cost, as a fraction of the recording's `duration`.
    pub fn overhead(&self, duration: Duration) -> f64 {
        self.cost_ns as f64 / duration.as_nanos().max(1) as f64
    }

    /// The lines that tell the user how much was traced, of a recording of this `duration`.
    pub fn describe(&self, duration: Duration) -> Vec<String> {
        let traced = self.traced_ns as f64 / 1e9;
        let whole = duration.as_secs_f64();
        let share = 100.0 * traced / whole.max(f64::MIN_POSITIVE);
        let mut lines = vec![format!(
            "Only {traced:.2} s of {whole:.2} s ({share:.0}%) were traced, and all figures are of that part"
        )];
        if let Some(max_overhead) = self.max_overhead {
            let cost = 100.0 * self.overhead(duration);
            // A percentage with up to four decimals, so that it reads as the user typed it.
            let limit = (1e6 * max_overhead).round() / 1e4;
            lines.push(format!(
                "The probes cost the busiest thread about {cost:.1}% of the whole time, with --max-overhead {limit}%"
            ));
        }
        if !self.windows.is_empty() {
            lines.push(format!("Traced: {}", spans_text(&self.windows)));
        }
        lines
    }
}

/// The summed length of `spans`.
pub fn length(spans: &[Range<u64>]) -> u64 {
    spans.iter().map(|span| span.end - span.start).sum()
}

/// Spans of nanoseconds as text, such as `0.00-0.05 s, 1.05-1.10 s`. Only the first few are spelt out.
pub fn spans_text(spans: &[Range<u64>]) -> String {
    const SHOWN: usize = 8;
    let text = |span: &Range<u64>| format!("{:.2}-{:.2} s", span.start as f64 / 1e9, span.end as f64 / 1e9);
    let rest = (spans.len() > SHOWN).then(|| format!("and {} more", spans.len() - SHOWN));
    Vec::from_iter(spans.iter().take(SHOWN).map(text).chain(rest)).join(", ")
}

/// The times that are both in one of `spans` and in one of `windows`. `spans` may be in any order, and may overlap.
/// `windows` must be ascending and disjoint, and so is the result.
pub fn overlap(spans: &[Range<u64>], windows: &[Range<u64>]) -> Vec<Range<u64>> {
    let mut spans = spans.to_vec();
    spans.sort_by_key(|span| span.start);
    // Merge the spans that touch.
    spans.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
    let parts_in_windows = |span: Range<u64>| {
        let later = &windows[windows.partition_point(|window| window.end <= span.start)..];
        let overlapping = later.iter().take_while(move |window| window.start < span.end);
        overlapping.map(move |window| window.start.max(span.start)..window.end.min(span.end))
    };
    spans.into_iter().flat_map(parts_in_windows).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn spans_are_merged_and_cut_to_the_windows() {
        assert_eq!(super::overlap(&[30..50, 0..12, 8..25], &[5..10, 20..40, 60..70]), [5..10, 20..25, 30..40]);
    }
}
