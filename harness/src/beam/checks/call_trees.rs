//! Workloads whose every legal stack, and whose shares, are known from their source.
//!
//! No function in them is its own caller, so a lost caller and an invented one both make a stack illegal.

use super::{Check, Session};
use crate::checks::recording::frequency;
use crate::checks::score::is_within_sampling_error;
use crate::folded::{Folded, Stack};
use anyhow::Result;

const BAR: f64 = 0.999;

pub struct CallTree {
    pub module: &'static str,
    /// Each function, from the root on, with what it may call. `*` is any BIF.
    calls: &'static [(&'static str, &'static [&'static str])],
    /// Functions, and how the time divides between them.
    shares: &'static [(&'static str, f64)],
}

pub(super) const CALLS: CallTree = CallTree {
    module: "calls",
    calls: &[
        ("run/1", &["once/1", "twice/1", "thrice/1"]),
        ("once/1", &["work/2"]),
        ("twice/1", &["work/2"]),
        ("thrice/1", &["work/2"]),
        ("work/2", &["top/1"]),
        ("top/1", &["middle/1", "bottom/1"]),
        ("middle/1", &["bottom/1", "leaf/1"]),
        ("bottom/1", &["leaf/1"]),
    ],
    shares: &[("once/1", 1.0 / 6.0), ("twice/1", 2.0 / 6.0), ("thrice/1", 3.0 / 6.0)],
};

pub const WIDE: CallTree = CallTree {
    module: "wide",
    calls: &[
        ("run/1", &["once/1", "thrice/1"]),
        ("once/1", &["work/2"]),
        ("thrice/1", &["work/2"]),
        ("work/2", &["first/1", "outer/1"]),
        ("outer/1", &["first/1", "inner/1"]),
        ("inner/1", &["fourth/1"]),
        ("first/1", &["second/1"]),
        ("second/1", &["third/1"]),
        ("third/1", &["fourth/1"]),
    ],
    shares: &[("once/1", 0.25), ("thrice/1", 0.75)],
};

const CONSTRUCTS: CallTree = CallTree {
    module: "constructs",
    calls: &[
        (
            "run/1",
            &[
                "catches/1",
                "selects/1",
                "closures/1",
                "applies/1",
                "receives/1",
                "maps/1",
                "binaries/1",
                "numbers/1",
                "guards/1",
            ],
        ),
        ("catches/1", &["raises/1", "leaf/1"]),
        ("raises/1", &["leaf/1", "*"]),
        ("selects/1", &["leaf/1"]),
        ("closures/1", &["leaf/1", "opaque/1", "'-closures/1-fun-0-'/3"]),
        ("'-closures/1-fun-0-'/3", &["leaf/1"]),
        ("applies/1", &["leaf/1", "opaque/1"]),
        ("receives/1", &["leaf/1", "*"]),
        ("maps/1", &["leaf/1", "opaque/1", "*"]),
        ("binaries/1", &["leaf/1", "opaque/1", "*"]),
        ("numbers/1", &["leaf/1", "*"]),
        ("guards/1", &["leaf/1", "opaque/1", "*"]),
    ],
    shares: &[],
};

const RETURNS: CallTree = CallTree {
    module: "returns",
    calls: &[("run/1", &["outer/1"]), ("outer/1", &["inner/1"]), ("inner/1", &["leaf/1"])],
    shares: &[],
};

impl CallTree {
    /// `frames` are Erlang frames, root first.
    pub fn allows(&self, frames: &[&str]) -> bool {
        // Any function may be interrupted by a collection, or by signals.
        let frames = frames.strip_suffix(&["[gc]"]).or(frames.strip_suffix(&["[signals]"])).unwrap_or(frames);
        let frames = match frames {
            [.., "constructs:receives/1", "[mailbox scan]"] => &frames[..frames.len() - 1],
            _ => frames,
        };
        let own =
            |frame: &'_ str| frame.strip_prefix(self.module).and_then(|rest| rest.strip_prefix(':')).map(String::from);
        let may_call = |pair: &[&str]| {
            let callees = self
                .calls
                .iter()
                .find(|(caller, _)| own(pair[0]).as_deref() == Some(caller))
                .map_or(&[][..], |(_, callees)| callees);
            callees.contains(&own(pair[1]).as_deref().unwrap_or(if pair[1].starts_with("erlang:") { "*" } else { "" }))
        };
        frames.first().and_then(|root| own(root)).as_deref() == Some(self.calls[0].0) && frames.windows(2).all(may_call)
    }

    /// Whatever is not the VM's own work is the workload's, since nothing else runs.
    fn score(&self, name: &str, profile: &Folded) -> Check {
        let own = profile.filter(|stack| !stack.is_overhead());
        let check = Check::share(name, &own, BAR, |stack| self.allows(&stack.erlang()));
        // Calling the workload's samples overhead would otherwise be a way to pass.
        if 2 * own.total() < profile.total() { Check::of(name, false, profile.examples()) } else { check }
    }

    fn shares(&self, profile: &Folded) -> Check {
        let counts: Vec<u64> = self
            .shares
            .iter()
            .map(|(name, _)| profile.count(|stack| stack.has(&format!("{}:{name}", self.module))))
            .collect();
        let fits = counts
            .iter()
            .zip(self.shares)
            .all(|(&count, &(_, share))| is_within_sampling_error(count, counts.iter().sum(), share));
        Check::of(&format!("shares: {}", self.module), fits, vec![format!("{counts:?} against {:?}", self.shares)])
    }
}

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    let mut all = Folded::default();
    for tree in [CALLS, WIDE, CONSTRUCTS] {
        let profile = session.measure(tree.module, session.wanted())?;
        checks.push(tree.score(&format!("legal stacks: {}", tree.module), &profile));
        checks.extend((!tree.shares.is_empty()).then(|| tree.shares(&profile)));
        all.0.extend(profile.0);
    }
    let is_scheduling = |stack: &Stack| stack.has("erts_schedule") || stack.has("global::process_main");
    checks.push(Check::share("scheduler work is no process's", &all, 1.0, |stack| {
        !is_scheduling(stack) || stack.is_overhead()
    }));
    Ok(checks)
}

/// While the VM traces calls and returns, it keeps frames of its own on the stack.
pub(super) fn traced(session: &mut Session) -> Result<Vec<Check>> {
    let profile = session.measure(RETURNS.module, session.wanted() / 2)?;
    // When the tracer is collected on a dirty scheduler, a process of the VM's takes in its signals.
    let is_tracer = |stack: &Stack| stack.has("returns:discard/0") || stack.0[0].starts_with("erts_dirty_process_");
    // Under emulation the driver may still be finishing its answer.
    let own = profile.filter(|stack| !stack.is_overhead() && !is_tracer(stack) && !stack.has("driver:serve/1"));
    Ok(vec![Check::share("legal stacks: traced by the VM", &own, 0.995, |stack| {
        let mut frames = stack.erlang();
        // A traced function returns to a stub, which reports that.
        frames.retain(|frame| !frame.ends_with("_trace/0") && *frame != "erts_beamasm:call_trace_return/0");
        RETURNS.allows(&frames)
    })])
}

/// The same through the binary, as a user runs it.
pub(super) fn through_command_line(session: &mut Session) -> Result<Check> {
    let name = "legal stacks: command line";
    if session.job.emulated {
        return Ok(Check::not_run(name, "attaching a second time is slow under emulation"));
    }
    session.node.run(CALLS.module)?;
    let frequency = frequency(session.job.ptrace);
    let duration = format!("--duration={}ms", session.wanted() * 1000 / u64::from(frequency));
    let folded = session.beamsight(&[
        "record",
        &duration,
        &format!("--frequency={frequency}"),
        session.job.sampler_option(),
        "--format=folded",
        "--output=-",
    ])?;
    Ok(CALLS.score(name, &Folded::parse(&folded)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lost_and_invented_callers_are_illegal() {
        let allows = |stack: &str| CALLS.allows(&stack.split(';').collect::<Vec<_>>());
        assert!(allows("calls:run/1;calls:once/1;calls:work/2;calls:top/1;[gc]"));
        assert!(!allows("calls:run/1;calls:once/1;calls:top/1"));
        assert!(!allows("calls:run/1;calls:once/1;calls:work/2;calls:work/2"));
        assert!(!allows("calls:once/1;calls:work/2"));
        assert!(!allows("[truncated];calls:run/1"));
        assert!(!allows("calls:run/1;erlang:send/2"));
    }
}
