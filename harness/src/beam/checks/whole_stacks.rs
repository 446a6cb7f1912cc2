//! Stacks that must be whole: deep ones, a parked process's own backtrace, and the compiler's.

use super::{Check, Session};
use crate::checks::recording::fold;
use crate::folded::{Folded, Stack};
use anyhow::Result;
use beamsight_profile::View;

/// How many frames `deep.erl` has at each end, and how many of those a cut stack must keep.
const END_FRAMES: usize = 100;
const KEPT_FRAMES: usize = 64;

/// These stacks never change, so few samples do.
const SAMPLES: u64 = 150;

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    for (kind, depth) in [("narrow", 900), ("narrow", 1024), ("wide", 1024)] {
        let expected = deep_stack(kind, depth);
        let own = measure_deep(session, kind, depth)?;
        checks.push(Check::share(&format!("whole: {depth} {kind} frames"), &own, 0.99, |stack| {
            stack.erlang() == expected
        }));
    }

    let expected = deep_stack("narrow", 200_000);
    let own = measure_deep(session, "narrow", 200_000)?;
    checks.push(Check::share("both ends: 200000 frames", &own, 0.99, |stack| {
        let frames = stack.erlang();
        match frames.split(|frame| *frame == "[truncated]").collect::<Vec<_>>()[..] {
            [root, leaf] => {
                root.len().min(leaf.len()) >= KEPT_FRAMES && expected.starts_with(root) && expected.ends_with(leaf)
            }
            _ => false,
        }
    }));

    let backtrace = session.run_unsampled("parked")?;
    let mut view = View::default();
    view.lines = true;
    let own = in_processes(fold(&session.profile(SAMPLES)?, view)?);
    checks.push(Check::share("own backtrace, with lines", &own, 0.99, |stack| {
        stack.erlang().split_last().is_some_and(|(leaf, callers)| {
            leaf.starts_with("parked:spin/1") && backtrace.len() > 4 && callers == backtrace
        })
    }));
    Ok(checks)
}

fn measure_deep(session: &mut Session, kind: &str, depth: usize) -> Result<Folded> {
    session.run_unsampled(&format!("deep {kind} {depth}"))?;
    Ok(in_processes(fold(&session.profile(SAMPLES)?, View::default())?))
}

pub(super) fn compiler(session: &mut Session) -> Result<Vec<Check>> {
    let own = in_processes(session.measure("compiling", 2 * session.wanted())?);
    let is_whole = |stack: &Stack| {
        stack.0[0] == "compiling:run/1"
            && !stack.erlang().iter().any(|frame| ["[truncated]", "[unknown]"].contains(frame))
    };
    // The code server also runs, as the compiler loads its last modules. A cut stack counts against us, whoever's it is.
    let compiling = own.filter(|stack| {
        stack.0[0].starts_with('[')
            || stack.0.iter().any(|frame| {
                ["compiling:", "compile:", "beam_"]
                    .iter()
                    .any(|prefix| frame.starts_with(prefix) && frame.contains('/'))
            })
    });
    Ok(vec![Check::share("root reached: compiler", &compiling, 0.995, |stack| is_whole(stack) || is_deep(stack))])
}

/// Too deep to be whole, and still at its root.
fn is_deep(stack: &Stack) -> bool {
    stack.0[0] == "compiling:run/1" && stack.erlang().len() > 1024
}

fn in_processes(profile: Folded) -> Folded {
    profile.filter(|stack| !stack.is_overhead())
}

fn deep_stack(kind: &str, depth: usize) -> Vec<&'static str> {
    let middle = if kind == "wide" { "deep:wide/2" } else { "deep:narrow/2" };
    let runs = [
        ("deep:run/3", 1),
        ("deep:outer/4", END_FRAMES),
        (middle, depth - 2 * END_FRAMES - 2),
        ("deep:inner/2", END_FRAMES),
        ("deep:spin/1", 1),
    ];
    runs.into_iter().flat_map(|(frame, count)| std::iter::repeat_n(frame, count)).collect()
}
