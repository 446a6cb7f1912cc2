//! Time in C must stand under the Erlang function that caused it.

use super::{Check, Session};
use crate::folded::{Folded, Stack};
use anyhow::Result;

const BAR: f64 = 0.99;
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

    // While a heap is resized its stack cannot be read, so the root is not asked for here.
    let profile = session.measure("garbage", 2 * samples)?;
    checks.push(under_caller("gc by allocation", &profile, is_collecting, |stack| {
        let legal = ["garbage:run/1", "garbage:caller/1", "garbage:build/2"];
        match stack.erlang()[..] {
            ["[truncated]", "garbage:build/2", GC] => true,
            [ref callers @ .., GC] => !callers.is_empty() && legal.starts_with(callers),
            _ => false,
        }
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
