//! `trace`, with each way of running a probe: a uprobe, a breakpoint and a tracepoint. And each kind of message and of copy.

use super::{Check, Session};
use crate::checks::recording::progress;
use crate::messages::{wrong_copies, wrong_sends};
use crate::tracing::{Line, Tracing, durations_agree};
use anyhow::Result;

/// What the profiler says where this kernel, emulator or VM has no such probe.
const UNSUPPORTED: [&str; 3] = ["a hardware breakpoint can hang", "does without the native stack", "has no symbol"];

type Oracle = fn(&[Line], &[String]) -> bool;

const PROBES: [(&str, &str, Oracle); 3] = [
    ("sends --min-bytes 1000", "sends", |events, printed| {
        let is_it = |it: &&Line| {
            it.has("events:send_large/2")
                && printed[..3] == [it.process.clone().unwrap_or_default(), it.to.clone(), it.bytes.to_string()]
        };
        events.iter().filter(is_it).count() == 200
    }),
    ("calls events:tail/1 --min-duration 20ms", "tail", durations_agree),
    ("syscalls fdatasync", "syscalls", |events, _| {
        events.len() == 200 && events.iter().all(|it| it.has("events:write/1"))
    }),
];

/// Describes each line that the workload printed and the events do not bear out.
type Mistakes = fn(&[Line], &[String]) -> Vec<String>;

/// The probes that read the VM's own structures, each with its check's name and its workload.
const KINDS: [(&str, &str, &str, Mistakes); 2] = [
    ("sends", "trace: each kind of message", "messages", wrong_sends),
    ("copies", "trace: each kind of copy", "copying", wrong_copies),
];

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    let mut checks = hooks(session)?;
    for (probe, name, workload, mistakes) in KINDS {
        progress(name);
        let tracing = match Tracing::start(&session.job.beamsight, &format!("{probe} --json"), session.node.pid()) {
            Err(error) if UNSUPPORTED.iter().any(|cause| error.to_string().contains(cause)) => {
                checks.push(Check::not_run(name, &error.to_string()));
                continue;
            }
            tracing => tracing?,
        };
        let printed = session.node.run(&format!("{workload} {}", if session.job.emulated { "few" } else { "all" }))?;
        let wrong = mistakes(&tracing.lines()?.0, &printed);
        checks.push(Check::of(name, !printed.is_empty() && wrong.is_empty(), wrong));
    }
    Ok(checks)
}

fn hooks(session: &mut Session) -> Result<Vec<Check>> {
    session.node.run("events")?;
    let run = |(arguments, part, is_right): (&str, &str, Oracle)| {
        let name = format!("trace: {}", arguments.split(' ').next().unwrap_or_default());
        progress(&name);
        let tracing = match Tracing::start(&session.job.beamsight, &format!("{arguments} --json"), session.node.pid()) {
            Err(error) if UNSUPPORTED.iter().any(|cause| error.to_string().contains(cause)) => {
                return Ok(Check::not_run(&name, &error.to_string()));
            }
            tracing => tracing?,
        };
        let printed = session.node.run(&format!("events {part}"))?;
        let (events, _) = tracing.lines()?;
        Ok(Check::of(
            &name,
            is_right(&events, &printed),
            vec![format!("{} events for {printed:?}; the first is {:?}", events.len(), events.first())],
        ))
    };
    PROBES.into_iter().map(run).collect()
}
