//! Telling a recording in which next to nothing could be walked from one that merely has some cut stacks.

use super::{Frame, Kind, TRUNCATED, UNKNOWN};
use beamsight_unwinder::Stop;
use std::collections::BTreeMap;
use std::time::Duration;

/// Fewer failures than this, or on a CPU less time, prove nothing: a VM that exits leaves a few.
const MIN_FAILURES: u64 = 10;
const MIN_FAILED_CPU_TIME: Duration = Duration::from_millis(100);
/// "Next to nothing" is under one named stack for this many failures.
const FAILURES_FOR_EACH_NAMED: u64 = 20;

/// Samples, by how much of the VM's own stack they have. Missing native frames do not count here.
#[derive(Clone, Debug, Default)]
pub struct Walks {
    /// With at least one Erlang or Ruby function. A stack that was too deep to keep whole is among these.
    named: u64,
    /// With none, and none missing: a scheduler's own work, or another thread's.
    outside_the_language: u64,
    /// With a marker where all their functions should be, by the reason if one is known.
    failed: BTreeMap<Option<Stop>, u64>,
}

/// How a recording failed.
#[derive(Debug, PartialEq)]
pub struct Unwalked {
    pub failed: u64,
    pub total: u64,
    /// The commonest reason.
    pub cause: Option<Stop>,
}

impl Walks {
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

    /// `None` if the recording is of use. `period` is the CPU time of one sample, for samples that a timer took.
    pub fn failure(&self, period: Option<Duration>) -> Option<Unwalked> {
        let failed: u64 = self.failed.values().sum();
        let is_enough = failed >= MIN_FAILURES
            && period.is_none_or(|period| period.as_nanos() * u128::from(failed) >= MIN_FAILED_CPU_TIME.as_nanos());
        // An idle VM has no named stacks either, and its schedulers' samples say that the walk works.
        let dominates = failed > self.outside_the_language && failed > self.named * FAILURES_FOR_EACH_NAMED;
        let (&cause, _) = self.failed.iter().max_by_key(|&(_, count)| count)?;
        let total = failed + self.named + self.outside_the_language;
        (is_enough && dominates).then_some(Unwalked { failed, total, cause })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: Duration = Duration::from_millis(10);

    fn walks(samples: &[(&str, u64, Option<Stop>)]) -> Walks {
        let frame = |name| match name {
            "m:f/0" => Frame::named(Kind::function("erlang"), name),
            "native-gap" => Frame::named(Kind::NativeMarker, TRUNCATED),
            _ if name.starts_with('[') => Frame::named(Kind::Marker, name),
            _ => Frame::named(Kind::Native, name),
        };
        let mut walks = Walks::default();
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
        assert_eq!(walks(&samples).failure(Some(PERIOD)), Some(Unwalked { failed: 95, total: 100, cause }));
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
