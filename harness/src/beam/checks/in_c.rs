//! Time in C must stand under the Erlang function that caused it.

use super::{Check, Session};
use crate::folded::{Folded, Stack};
use anyhow::Result;

const BAR: f64 = 0.99;
/// A few collections in a thousand are sampled as they resize the heap, so a walk that loses those must not pass.
const MOVED_BAR: f64 = 0.998;
const GC: &str = "[gc]";

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    session.run(&format!("natives load {}", session.job.vm.nif.display()))?;
    let samples = session.wanted() / 4;
    let mut checks = Vec::new();
    let kinds = [
        ("bif", "erlang:adler32/1"),
        ("match", "ets:select_count/2"),
        ("nif", "natives:spin/1"),
        ("dirty_nif", "natives:dirty_spin/1"),
        ("io_nif", "natives:io_spin/1"),
    ];
    for (kind, function) in kinds {
        let profile = session.measure(&format!("natives {kind}"), samples)?;
        let in_nif = |stack: &Stack| stack.has("harness_spin");
        let is_good = |stack: &Stack| {
            let frames = stack.erlang();
            let under_nif = stack.0.windows(2).any(|pair| pair == ["harness_nif", "harness_spin"]);
            let marker = if kind == "io_nif" { "[dirty-io]" } else { GC };
            let is_marked = kind != "io_nif" || frames.last() == Some(&marker);
            is_marked
                && frames.strip_suffix(&[marker]).unwrap_or(&frames) == ["natives:run/2", "natives:caller/2", function]
                && (under_nif || !in_nif(stack))
        };
        checks.push(under_caller(kind, &profile, |stack| stack.has(function) || in_nif(stack), is_good));
    }

    let is_collecting =
        |stack: &Stack| stack.has(GC) || stack.0.iter().any(|frame| frame.starts_with("erts_garbage_collect"));
    for kind in ["gc", "dirty_gc"] {
        let profile = session.measure(&format!("natives {kind}"), samples)?;
        checks.push(under_caller(kind, &profile, is_collecting, |stack| {
            // `erlang:garbage_collect/0` hands on to a BIF of its own.
            let mut frames = stack.erlang();
            frames.retain(|frame| !frame.contains(":garbage_collect/"));
            frames == ["natives:run/2", "natives:caller/2", GC]
        }));
    }

    let profile = session.measure("garbage", 4 * samples)?;
    let collecting = profile.filter(|stack| is_collecting(stack) || stack.0[0] == "[truncated]");
    checks.push(Check::share("under its caller: gc by allocation", &collecting, MOVED_BAR, |stack| {
        let legal = [["garbage:builder/1", "garbage:build/2"], ["garbage:extender/1", "garbage:extend/2"]];
        match stack.erlang()[..] {
            // A collection on a dirty scheduler is a system task just before it starts and after it ends.
            ["garbage:run/1", ref callees @ .., GC | "[signals]"] => legal.iter().any(|it| it.starts_with(callees)),
            _ => false,
        }
    }));

    let profile = session.measure("garbage hibernate", samples / 2)?;
    checks.push(under_caller("gc by hibernation", &profile, is_collecting, |stack| {
        // No callers are left. Newer releases hibernate in a BIF, which then is all that runs.
        matches!(stack.erlang()[..], ["garbage:doze/1" | "erlang:hibernate/3", GC] | [GC])
    }));
    Ok(checks)
}

/// Scores the samples that are visibly in the work, and those that are not placed at all.
fn under_caller(
    kind: &str,
    profile: &Folded,
    is_in: impl Fn(&Stack) -> bool,
    is_good: impl Fn(&Stack) -> bool,
) -> Check {
    let samples = profile.filter(|stack| is_in(stack) || matches!(stack.0[0].as_str(), "[truncated]" | "[unknown]"));
    Check::share(&format!("under its caller: {kind}"), &samples, BAR, is_good)
}
