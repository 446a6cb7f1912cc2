//! A check's result, and the ways of arriving at one.

use crate::folded::{Folded, Stack};
use serde::{Deserialize, Serialize};
use std::fmt;

/// A share of fewer samples than this proves nothing, and fails.
const FEWEST_SAMPLES: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    #[serde(rename = "passed")]
    Passed,
    #[serde(rename = "failed")]
    Failed,
    /// Only for a whole cell: its guest never reached the checks.
    #[serde(rename = "boot failed")]
    BootFailed,
    #[serde(rename = "not run")]
    NotRun,
}

impl fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Verdict::Passed => "passed",
            Verdict::Failed => "failed",
            Verdict::BootFailed => "boot failed",
            Verdict::NotRun => "not run",
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub verdict: Verdict,
    pub good: u64,
    pub total: u64,
    /// What was wrong, or why it was not run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Check {
    /// Passes if `good` is at least `bar` of `total`.
    pub(crate) fn ratio(name: &str, good: u64, total: u64, bar: f64, notes: Vec<String>) -> Self {
        let mut check = Self::of(name, total >= FEWEST_SAMPLES && good as f64 >= bar * total as f64, notes);
        (check.good, check.total) = (good, total);
        check
    }

    pub(crate) fn share(name: &str, samples: &Folded, bar: f64, is_good: impl Fn(&Stack) -> bool) -> Self {
        Self::ratio(
            name,
            samples.count(&is_good),
            samples.total(),
            bar,
            samples.filter(|stack| !is_good(stack)).examples(),
        )
    }

    /// `notes` are kept only if it failed.
    pub(crate) fn of(name: &str, passed: bool, notes: Vec<String>) -> Self {
        let (verdict, notes) = if passed { (Verdict::Passed, Vec::new()) } else { (Verdict::Failed, notes) };
        Self { name: name.into(), verdict, good: passed.into(), total: 1, notes }
    }

    pub(crate) fn not_run(name: &str, why: &str) -> Self {
        Self { name: name.into(), verdict: Verdict::NotRun, good: 0, total: 0, notes: vec![why.into()] }
    }
}

/// Whether `count` of `total` samples is within sampling error of `expected`.
///
/// At 4.5 standard deviations, chance alone fails one test in 150,000.
pub(crate) fn is_within_sampling_error(count: u64, total: u64, expected: f64) -> bool {
    let total = total as f64;
    total >= FEWEST_SAMPLES as f64
        && (count as f64 - expected * total).abs() <= 4.5 * (total * expected * (1.0 - expected)).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_is_not_met_by_rounding_or_by_having_no_samples() {
        let verdict = |good, total| Check::ratio("", good, total, 0.999, Vec::new()).verdict;
        assert_eq!(
            [verdict(999, 1000), verdict(1997, 2000), verdict(0, 0)],
            [Verdict::Passed, Verdict::Failed, Verdict::Failed]
        );
    }

    #[test]
    fn sampling_error_shrinks_with_the_sample() {
        assert!(is_within_sampling_error(280, 1000, 0.25));
        assert!(!is_within_sampling_error(2800, 10_000, 0.25));
        assert!(!is_within_sampling_error(0, 0, 0.25));
    }
}
