//! `trace`, on what its probes alone would miss or mistake: calls that never return, an address that has passed to
//! other code, and work that a scheduler does for a process without running it.

use super::{Check, Session};
use crate::checks::Verdict;
use crate::checks::recording::progress;
use crate::tracing::{Line, Tracing};
use anyhow::Result;

struct Case {
    name: &'static str,
    /// The check that shows whether this kernel and VM have the same kind of probe.
    needs: &'static str,
    before: &'static str,
    arguments: &'static str,
    workload: &'static str,
    /// Takes the events and the histograms.
    is_right: fn(&[Line], &[Line]) -> bool,
}

const CASES: [Case; 3] = [
    Case {
        name: "trace: calls that do not return",
        needs: "trace: calls",
        before: "incident",
        arguments: "calls incident:request --min-duration 100ms",
        workload: "incident calls",
        is_right: |events, _| {
            let mut found = Vec::from_iter(events.iter().map(|it| (it.name.as_deref(), it.unfinished.as_deref())));
            found.sort();
            let aborted = |name| (Some(name), Some("aborted"));
            let others = [(Some("open"), Some("open")), (Some("returns"), None)];
            let expected =
                [aborted("killed"), others[0], aborted("raises"), aborted("retries"), others[1], aborted("spins")];
            let has_stack = |it: &Line| it.has("incident:request/1") && it.function == "incident:request/1";
            found == expected && events.iter().all(|it| has_stack(it) && it.duration_ns >= 100_000_000)
        },
    },
    Case {
        name: "trace: none of the next code at the same address",
        needs: "trace: calls",
        before: "swaps succession 0",
        arguments: "calls swapped:g00001/1 --min-duration 0",
        workload: "swaps succession 1",
        is_right: |events, histograms| {
            matches!(histograms, [Line { count: 1, .. }]) && events.iter().all(|it| it.has("swapped:g00001/1"))
        },
    },
    Case {
        name: "trace: a run that only handles signals",
        needs: "trace: sends",
        before: "incident",
        arguments: "schedules --min-duration 200us",
        workload: "incident signals",
        is_right: |events, _| {
            events.iter().filter(|it| it.name.as_deref() == Some("asked") && it.has("[signals]")).count() >= 3
        },
    },
];

/// `earlier` are the checks of each kind of probe.
pub(super) fn check(session: &mut Session, earlier: &[Check]) -> Result<Vec<Check>> {
    let run = |Case { name, needs, before, arguments, workload, is_right }: Case| {
        if let Some(lacking) = earlier.iter().find(|it| it.name == needs && it.verdict == Verdict::NotRun) {
            return Ok(Check::not_run(name, &lacking.notes.concat()));
        }
        progress(name);
        session.node.run(before)?;
        let tracing = Tracing::start(&session.job.beamsight, &format!("{arguments} --json"), session.node.pid())?;
        session.node.run(workload)?;
        let (events, histograms) = tracing.lines()?;
        let notes = events.iter().take(10).chain(&histograms).map(|line| format!("{line:?}")).collect();
        Ok(Check::of(name, is_right(&events, &histograms), notes))
    };
    CASES.into_iter().map(run).collect()
}
