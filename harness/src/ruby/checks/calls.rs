//! Stacks whose shapes are known from their source: a call tree, a loop, and deep recursion.

use super::session::{Session, labels, parts};
use crate::checks::Check;
use crate::checks::recording::wanted;
use crate::folded::Stack;
use anyhow::{Context, Result};

const DRIVER: [&str; 2] = ["<main>", "Driver.serve"];

/// Each path of `calls.rb` from `Calls#round` to a leaf.
const PATHS: [&[&str]; 6] = [
    &["Calls#left", "Calls#left_inner", "Calls#left_leaf"],
    &["Calls#right", "Calls#yielding", "block in Calls#right", "Calls#right_leaf"],
    &["Calls#right", "Array#each", "block in Calls#right", "Calls#each_leaf", "Math.sqrt"],
    &["Calls#middle", "Calls#by_block", "Calls::Helper.single"],
    &["Calls#middle", "Kernel#catch", "block in Calls#middle", "Calls#thrower", "Kernel#throw"],
    &["Integer#odd?"],
];

fn is_legal(stack: &Stack) -> bool {
    let mut own = labels(stack);
    own.pop_if(|last| *last == "[gc]");
    // Older JITs call this method, where the interpreter has an instruction.
    own.pop_if(|last| *last == "Integer#*");
    let starts = |path: &[&str]| [&DRIVER[..], &["Calls.run", "Calls#round"], path].concat().starts_with(&own);
    own.len() > DRIVER.len() && PATHS.into_iter().any(starts)
}

/// Whether each frame that calls a method of `calls.rb` is on a line that names that method.
fn has_calling_lines(stack: &Stack, source: &[&str]) -> bool {
    stack.0.windows(2).skip(DRIVER.len()).all(|pair| {
        let ((_, location), (callee, _)) = (parts(&pair[0]), parts(&pair[1]));
        let name = callee.strip_prefix("Calls").and_then(|name| name.rsplit(['#', '.']).next());
        let text = location.and_then(|(_, line)| source.get((line as usize).checked_sub(1)?));
        name.is_none_or(|name| text.is_some_and(|text| text.contains(name) && !text.contains("def ")))
    })
}

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    let (_, calls) = session.measure("calls", 2 * wanted(session.job.emulated))?;
    let seen = |path: &&[&str]| calls.count(|stack| labels(stack).contains(&path[path.len().min(3) - 1])) > 0;
    let source = std::fs::read_to_string(session.job.workloads.join("calls.rb"))?;
    let source = Vec::from_iter(source.lines());

    let (_, looping) = session.measure("lines", 1000)?;
    let text = std::fs::read_to_string(session.job.workloads.join("lines.rb"))?;
    let line = text.lines().position(|line| line.contains("while index")).context("the loop is gone")? as u32 + 1;
    let is_compiled = !session.job.flags.is_empty();
    let is_on_its_line = |stack: &Stack| {
        let (label, location) = parts(&stack.0[stack.0.len() - 1]);
        label == "Lines.looping" && location.map_or(is_compiled, |(_, own)| own == line)
    };
    Ok(vec![
        Check::share("legal stacks: calls", &calls, 0.999, is_legal),
        Check::of("each branch of the call tree is seen", PATHS[..5].iter().all(seen), calls.examples()),
        Check::share("lines: of callers", &calls, 0.999, |stack| has_calling_lines(stack, &source)),
        Check::share("lines: of a loop, or none if it is compiled", &looping, 0.98, is_on_its_line),
    ])
}

pub(super) fn deep(session: &mut Session) -> Result<Vec<Check>> {
    let turn = ["Deep.down", "Deep.through", "block in Deep.down"];
    let all = |frames: usize| {
        let turns = (frames - 5) / 3;
        [&DRIVER[..], &["Deep.run"], &turn.repeat(turns), &turn[..1].repeat(frames - 4 - 3 * turns), &["Deep.bottom"]]
            .concat()
    };
    let (whole, deeper) = (all(1024), all(6000));
    let has_both_ends = |stack: &Stack| {
        let own = labels(stack);
        let ends = Vec::from_iter(own.split(|&label| label == "[truncated]"));
        matches!(ends[..], [root, leaf] if root.len() >= 32 && leaf.len() >= 1024 && deeper.starts_with(root) && deeper.ends_with(leaf))
    };
    Ok(vec![
        Check::share("deep: 1024 frames are whole", &session.measure("deep 1024", 150)?.1, 0.99, |it| {
            labels(it) == whole
        }),
        Check::share("deep: both ends of 6000", &session.measure("deep 6000", 150)?.1, 0.99, has_both_ends),
    ])
}
