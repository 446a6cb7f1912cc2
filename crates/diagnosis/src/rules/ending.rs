//! A VM that has ended, or has been stopped.

use super::{growth, limits, mailboxes};
use crate::Case;
use crate::facts::{Ending, Source, latest};
use crate::finding::{Finding, Kind, Severity};
use crate::words::size;

/// How many of the newest frames of a crash are given.
const FRAMES: usize = 16;
/// The age of the last sweep is given from this on.
const STALE_SECONDS: f64 = 10.0;

pub(super) fn stopped(case: &Case) -> Vec<Finding> {
    let pid = case.facts.vm.pid;
    Vec::from_iter(case.facts.is_stopped.then(|| {
        let next = format!(
            "`kill -CONT {pid}` resumes it, unless a debugger holds it. TracerPid in /proc/{pid}/status names that."
        );
        Finding::new(
            Kind::Stopped,
            Severity::Critical,
            "the VM",
            "The VM is stopped, by a signal or a debugger".into(),
            next,
        )
    }))
}

pub(super) fn exit(case: &Case) -> Vec<Finding> {
    let Some(ending) = &case.facts.ending else { return Vec::new() };
    let resident = Some(latest(&case.facts.resident)).filter(|&bytes| bytes > 0).map(|bytes| {
        let limit = case.facts.memory_limit.filter(|limit| limit.is_of_cgroup);
        let limit = limit.map_or(String::new(), |it| format!(", and its cgroup's limit is {}", size(it.limit)));
        format!("When it was last seen it had {} resident{limit}.", size(bytes))
    });
    let finding = if ending.is_oom_kill() {
        oom_kill(case)
    } else if ending.stack.is_empty() {
        plain(ending, case.facts.source)
    } else {
        crash(ending)
    };
    let swept = case.holders().filter_map(|holder| Some(holder.bytes.last()?.0)).reduce(f64::max);
    let age = swept.map(|time| case.facts.seconds - time).filter(|&age| age >= STALE_SECONDS);
    let age = age.map(|age| format!("The figures of its processes and tables are from {age:.0} s before the end."));
    vec![finding.because(resident).because(age)]
}

fn oom_kill(case: &Case) -> Finding {
    let rules = [
        mailboxes::backlogs,
        growth::heaps_and_binaries,
        growth::tables,
        growth::processes,
        growth::other_memory,
        growth::resident_size,
    ];
    let grown = rules.iter().flat_map(|rule| rule(case)).filter(|finding| finding.severity == Severity::Critical);
    let culprit = grown.max_by(|one, other| one.clues.bytes_rate.total_cmp(&other.clues.bytes_rate));
    let summary = "The kernel killed the VM for lack of memory".to_owned();
    let counted = "The kernel counted an out-of-memory kill as it ended.".to_owned();
    match culprit {
        Some(it) => {
            let next = format!("See the {} finding below.", it.kind.name());
            Finding::new(Kind::Exit, Severity::Critical, &it.subject, format!("{summary}. {}", it.summary), next)
                .because([counted])
        }
        None => {
            let next = "No one holder was seen to grow by much. One may have taken the memory at once, or other processes share the limit.";
            Finding::new(Kind::Exit, Severity::Critical, "the VM", summary, next)
                .because([counted].into_iter().chain(limits::largest_holders(case)))
        }
    }
}

fn crash(ending: &Ending) -> Finding {
    let mut summary = format!("The VM crashed with {}", ending.signal.as_deref().unwrap_or("a signal"));
    summary.extend(ending.function.as_ref().map(|function| format!(" under `{function}`")));
    summary.extend(ending.process.as_ref().map(|process| format!(", in the process {process}")));
    let more = if ending.stack.len() > FRAMES { " < …" } else { "" };
    let stack =
        format!("Its stack, newest first: {}{more}", ending.stack[..ending.stack.len().min(FRAMES)].join(" < "));
    let next =
        "The fault is in native code, or in what that was given. `beamsight dump --core FILE` has the whole stack.";
    let subject = ending.function.as_ref().unwrap_or(&ending.stack[0]);
    let address = ending.address.map(|address| format!("It touched the address {address:#x}."));
    Finding::new(Kind::Exit, Severity::Critical, subject, summary, next).because([stack].into_iter().chain(address))
}

fn plain(ending: &Ending, source: Source) -> Finding {
    let (summary, next) = match (ending.signal.as_deref(), ending.code) {
        (Some("SIGKILL"), _) if ending.oom_kill == Some(false) => (
            "The VM was killed by SIGKILL, and not by the kernel for lack of memory".into(),
            "Look in the logs of whatever supervises it: a failed health check, a stop that timed out, or systemd-oomd.",
        ),
        (Some(signal), _) if source == Source::Core => (
            format!("The VM was ended by {signal}, which came from outside"),
            "Find who sent it. `beamsight dump --core FILE` shows where each process was.",
        ),
        (Some(signal), _) => (
            format!("The VM was ended by {signal}"),
            "The kernel's log has its own kills. If a core was written, `beamsight diagnose --core FILE` tells where it was.",
        ),
        (_, Some(0)) => ("The VM exited in order".into(), "Its own log says who asked it to."),
        (_, Some(code)) => (
            format!("The VM exited with the status {code}"),
            "Its own log says why, as does the slogan of a crash dump.",
        ),
        _ => (
            "The VM has ended".into(),
            "Before Linux 6.15 only its parent is sure to learn how: look in the logs of that.",
        ),
    };
    Finding::new(
        Kind::Exit,
        if ending.code == Some(0) { Severity::Note } else { Severity::Critical },
        "the VM",
        summary,
        next,
    )
}
