//! `--off-cpu`, on threads that block for known times.

use super::{Check, Session};
use crate::folded::{Folded, Stack};
use anyhow::Result;

/// The threads of an idle VM, which are walked from the two registers that `/proc` shows.
pub(super) fn at_rest(session: &mut Session) -> Result<Check> {
    let name = "off CPU: threads at rest are whole";
    if session.job.emulated && !session.job.thorough {
        return Ok(Check::not_run(name, "attaching a second time is slow under emulation"));
    }
    if cfg!(target_arch = "aarch64") {
        return Ok(Check::not_run(name, "most wait in a leaf function, and /proc does not show the link register"));
    }
    session.node.run("")?;
    let profile = Folded::parse(&session.beamsight(&["record", "--off-cpu", "-d100ms", "-ffolded", "-o-"])?)?;
    // Under its marker each has at least the function that starts a thread, its own loop, and one that waits.
    // musl's code that calls `main` has no unwind information, whether its thread runs or rests.
    let is_whole = |stack: &Stack| (!stack.has("[truncated]") || stack.has("main")) && stack.0.len() >= 4;
    Ok(Check::share(name, &profile, 0.99, is_whole))
}

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    session.node.run("blocking")?;
    let profile = Folded::parse(&session.beamsight(&["record", "--off-cpu", "-d1s", "-ffolded", "-o-"])?)?;
    session.node.run("")?;
    let seconds = |frames: &[&str]| profile.count(|stack| stack.erlang() == frames) as f64 / 1e6;
    let short = seconds(&["blocking:run/0", "blocking:short/0", "natives:sleep/1"]);
    let long = seconds(&["blocking:run/0", "blocking:long/0", "natives:io_sleep/1", "[dirty-io]"]);
    let stuck = seconds(&["blocking:stuck/1", "natives:io_sleep/1", "[dirty-io]"]);
    let notes = [vec![format!("{short} s, {long} s and {stuck} s")], profile.filter(|it| !it.is_overhead()).examples()]
        .concat();
    // One block may be cut at each end of the recording.
    let in_proportion = (long - 3.0 * short).abs() <= 0.1 && (0.3 * stuck..=1.02 * stuck).contains(&(short + long));
    Ok(vec![
        Check::of("off CPU: 10 ms to 30 ms, under their callers", short > 0.0 && in_proportion, notes.clone()),
        Check::of("off CPU: blocked since before the recording", (0.99..1.5).contains(&stuck), notes),
    ])
}
