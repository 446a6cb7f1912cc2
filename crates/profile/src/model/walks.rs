//! Tells a recording that failed, because almost no stack could be walked, from one that only has some incomplete
//! stacks.

use super::{Frame, Kind, TRUNCATED, UNKNOWN};
use beamsight_unwinder::Stop;
use std::collections::BTreeMap;
use std::time::Duration;

/// A recording with fewer failed samples than this has not failed, since any VM that exits leaves a few.
const MIN_FAILURES: u64 = 10;
/// Nor has a CPU recording whose failed samples stand for less time than this.
const MIN_FAILED_CPU_TIME: Duration = Duration::from_millis(100);
/// A recording has failed only if it has more than this many failed samples for each named one.
const FAILURES_FOR_EACH_NAMED: u64 = 20;

/// Counts samples by how much of the VM's own stack they have. Missing native frames do not count here.
#[derive(Clone, Debug, Default)]
pub struct WalkCounts {
    /// Samples with at least one function of the language. That includes stacks that were too deep to keep whole.
    named: u64,
    /// Samples that rightly have no such function: a scheduler's own work, or another thread's.
    outside_the_language: u64,
    /// Samples that have only a marker where their functions should be, by the reason if one is known.
    failed: BTreeMap<Option<Stop>, u64>,
}

/// How a recording failed.
#[derive(Debug, PartialEq)]
pub struct WalkFailure {
    /// How many samples could not be walked, out of `total`.
    pub failed: u64,
    pub total: u64,
    /// The commonest reason.
    pub cause: Option<Stop>,
}

impl WalkCounts {
    pub(super) fn add<'a>(
        &mut self,
        mut stack: impl Iterator<Item = &'a Frame> + Clone,
        count: u64,
        stop: Option<Stop>,
    ) {
        let is_gap = |frame: &Frame| frame.kind == Kind::Marker && matches!(&*frame.name, UNKNOWN | TRUNCATED);
        if stack.clone().any(|frame| frame.kind.is_function()) {
            self.named += count;
        } else if stop != Some(Stop::ProfileFull) && stack.any(is_gap) {
            *self.failed.entry(stop).or_default() += count;
        } else {
            self.outside_the_language += count;
        }
    }

    /// How the recording failed, or `None` if it did not. `period` is the CPU time of one sample, if a timer took them.
    pub fn failure(&self, period: Option<Duration>) -> Option<WalkFailure> {
        let failed: u64 = self.failed.values().sum();
        let is_enough = failed >= MIN_FAILURES
            && period.is_none_or(|period| period.as_nanos() * u128::from(failed) >= MIN_FAILED_CPU_TIME.as_nanos());
        // An idle VM has no named stacks either. But the samples of its schedulers show that the walk works.
        let dominates = failed > self.outside_the_language && failed > self.named * FAILURES_FOR_EACH_NAMED;
        let (&cause, _) = self.failed.iter().max_by_key(|&(_, count)| count)?;
        let total = failed + self.named + self.outside_the_language;
        (is_enough && dominates).then_some(WalkFailure { failed, total, cause })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: Duration = Duration::from_millis(10);

    fn walks(samples: &[(&str, u64, Option<Stop>)]) -> WalkCounts {
        let frame = |name| match name {
            "m:f/0" => Frame::named(Kind::function("erlang"), name),
            "native-gap" => Frame::named(Kind::NativeMarker, TRUNCATED),
            _ if name.starts_with('[') => Frame::named(Kind::Marker, name),
            _ => Frame::named(Kind::Native, name),
        };
        let mut walks = WalkCounts::default();
        for &(stack, count, stop) in samples {
            walks.add(Vec::from_iter(stack.split(';').map(frame)).iter(), count, stop);
        }
        walks
    }

    #[test]
    fn a_recording_with_next_to_no_functions_fails_with_its_commonest_cause() {
        let cause = Some(Stop::RubyThreadUnreadable);
        let samples = [
            ("[unknown];vm_exec", 90, cause),
            ("[truncated]", 5, Some(Stop::CodeGone)),
            ("m:f/0", 3, None),
            ("[runtime]", 2, None),
        ];
        assert_eq!(walks(&samples).failure(Some(PERIOD)), Some(WalkFailure { failed: 95, total: 100, cause }));
    }

    #[test]
    fn short_deep_idle_and_partly_cut_recordings_do_not() {
        let gone = Some(Stop::CodeGone);
        for samples in [
            &[][..],
            &[("[unknown]", 9, gone)],
            &[("m:f/0;[truncated];m:f/0", 1000, Some(Stop::ErlangTooDeep))],
            &[("[runtime];native-gap;jitted", 1000, Some(Stop::UnknownMapping))],
            &[("[scheduler]", 1000, None), ("[unknown]", 50, gone)],
            &[("m:f/0", 100, None), ("[unknown]", 900, gone)],
            &[("[truncated];[scheduler]", 1000, Some(Stop::ProfileFull))],
        ] {
            assert_eq!(walks(samples).failure(Some(PERIOD)), None, "{samples:?}");
        }
        // At 10 kHz, these are the last 5 ms of a VM.
        assert_eq!(walks(&[("[unknown]", 50, gone)]).failure(Some(PERIOD / 100)), None);
    }
}
