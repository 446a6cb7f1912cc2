//! The time in which a scheduler handles a process's signals is that process's.

use super::{Check, Session};
use anyhow::Result;

const STACK: [&str; 3] = ["signals:outer/0", "signals:inner/0", "[signals]"];

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    let profile = session.measure("signals", session.wanted() / 5)?;
    // Nearly all the work is the answer. How long schedulers spin between answers depends on the machine's load.
    let working = profile.filter(|stack| !["[busy-wait]", "[runtime]"].contains(&stack.0[0].as_str()));
    let marked = profile.filter(|stack| stack.has("[signals]") && !stack.has("signals:ask/1"));
    Ok(vec![
        Check::share("signals: not the scheduler's", &working, 0.6, |stack| stack.has("[signals]")),
        Check::share("signals: under the saved stack", &marked, 0.99, |stack| stack.erlang() == STACK),
        in_dump(session)?,
    ])
}

/// The process is on a scheduler nearly all the time, and never runs.
fn in_dump(session: &Session) -> Result<Check> {
    let name = "signals: in a dump";
    if session.job.emulated {
        return Ok(Check::not_run(name, "attaching a second time is slow under emulation"));
    }
    let dump: serde_json::Value = serde_json::from_str(&session.beamsight(&["dump", "--json"])?)?;
    let target = dump["processes"].as_array().into_iter().flatten().find(|process| process["name"] == "target");
    let stack = target.map(|process| process["stack"].clone()).unwrap_or_default();
    // It may be caught between two requests.
    let is_right = [&STACK[..], &STACK[..2]].iter().any(|&frames| stack == serde_json::json!(frames));
    Ok(Check::of(name, is_right, vec![stack.to_string()]))
}
