//! Code that is freed and moved while it is recorded. See `churn.rb` for how a wrong name shows.

use super::session::{Session, parts};
use crate::checks::Check;
use crate::checks::recording::wanted;
use crate::folded::Stack;
use anyhow::Result;
use std::collections::BTreeSet;

const FIRST_GENERATION: u64 = 10_000;

/// What is above `Churn.as_N`, as far as generation `G` has it.
const GENERATION: [(&str, Option<u32>); 7] = [
    ("Kernel#eval", None),
    ("<main>", Some(1)),
    ("<class:GenG>", Some(14)),
    ("GenG#work_G", Some(3)),
    ("GenG#same", Some(7)),
    ("Array#each", Some(7)),
    ("block in GenG#same", None),
];

/// The number in the name of `Churn.as_N`, and the frames above it.
fn split(stack: &Stack) -> Option<(u64, &[String])> {
    let number = |frame: &String| parts(frame).0.strip_prefix("Churn.as_")?.parse().ok();
    stack.0.iter().enumerate().find_map(|(index, frame)| Some((number(frame)?, &stack.0[index + 1..])))
}

/// Every generation that these frames mention, in a label or a path.
fn generations(frames: &[String]) -> BTreeSet<u64> {
    let numbers = |frame: &String| {
        let (label, location) = parts(frame);
        let file = location.and_then(|(file, _)| file.strip_prefix("gen_")).unwrap_or_default();
        Vec::from_iter(
            format!("{label} {file}").split(|it: char| !it.is_ascii_digit()).filter_map(|it| it.parse().ok()),
        )
    };
    frames.iter().flat_map(numbers).filter(|&number| number >= FIRST_GENERATION).collect()
}

/// Whether it has got as far as the block, in which each generation spends its time.
fn is_in_block(frames: &[String]) -> bool {
    frames.len() >= GENERATION.len() && !frames[..GENERATION.len()].iter().any(|frame| frame == "[gc]")
}

fn is_right(stack: &Stack) -> bool {
    let Some((caller, frames)) = split(stack) else { return false };
    let mentioned = generations(frames);
    let number = mentioned.first().map_or(String::new(), u64::to_string);
    let fits = |(frame, &(label, line)): (&String, &(&str, Option<u32>))| {
        let (own, location) = parts(frame);
        let is_placed = line.zip(location).is_none_or(|(line, (_, own))| own == line);
        own == "[unknown]"
            || (own == label.replace("GenG", &format!("Gen{number}")).replace("_G", &format!("_{number}")) && is_placed)
    };
    mentioned.len() <= 1
        && mentioned.iter().all(|number| number % 7 == caller)
        && (!is_in_block(frames) || frames.iter().zip(&GENERATION).all(fits))
}

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    let (_, profile) = session.measure("churn", 2 * wanted(session.job.emulated))?;
    let inside = profile.filter(|stack| split(stack).is_some());
    let seen: BTreeSet<u64> = inside.0.iter().flat_map(|(stack, _)| generations(&stack.0)).collect();
    // While the heap is being compacted, nothing on it need be readable.
    let settled =
        inside.filter(|stack| !stack.0.iter().any(|frame| frame.starts_with("Churn.compact") || frame == "[gc]"));
    Ok(vec![
        Check::share("churn: none misnamed", &inside, 1.0, is_right),
        Check::share("churn: named", &settled, 0.85, |stack| !stack.has("[unknown]")),
        Check::of("churn: many generations", seen.len() >= 8, vec![format!("{seen:?}")]),
    ])
}

/// The line that `reuse.rb` calls its mark from, and the lines of the template's frames.
fn template_lines(stack: &Stack) -> Option<(u32, Vec<u32>)> {
    let mark: u32 = stack.0.iter().find_map(|frame| parts(frame).0.strip_prefix("Reuse.mark_")?.parse().ok())?;
    let line = |frame: &String| parts(frame).1.filter(|(file, _)| *file == "page.erb").map(|(_, line)| line);
    Some((100 * mark, stack.0.iter().filter_map(line).collect()))
}

pub(super) fn lines(session: &mut Session) -> Result<Vec<Check>> {
    let (_, profile) = session.measure("reuse", wanted(session.job.emulated) / 2)?;
    let marked = profile.filter(|stack| template_lines(stack).is_some());
    Ok(vec![
        Check::share("reused addresses: no line of other code", &marked, 1.0, |stack| {
            template_lines(stack).is_some_and(|(right, lines)| lines.iter().all(|&line| line == right))
        }),
        Check::share("reused addresses: with lines", &marked, 0.85, |stack| {
            template_lines(stack).is_some_and(|(_, lines)| lines.len() >= 2)
        }),
    ])
}
