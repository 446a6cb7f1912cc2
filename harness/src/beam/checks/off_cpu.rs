//! `--off-cpu`, on threads that block for known times.

use super::{Check, Session};
use crate::folded::Folded;
use anyhow::Result;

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
