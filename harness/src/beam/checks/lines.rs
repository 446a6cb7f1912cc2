//! Time must not be given to a line that never runs. See `clauses.erl`.

use super::{Check, Session};
use crate::checks::recording::fold;
use crate::folded::Stack;
use anyhow::Result;
use beamsight_profile::View;

const FUNCTION: &str = "clauses:choose/3";
/// The function's head, which stands in for a line that is not known.
const FIRST_LINE: u32 = 1002;
/// The one line that runs and has an entry in the line table.
const LENGTH_LINE: u32 = 1014;
/// The guards, and the calls after them. Some releases give those entries too.
const OTHERS_THAT_RUN: [u32; 7] = [1005, 1006, 1010, 1011, 1012, 1015, 1020];

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    session.run("clauses")?;
    let mut view = View::default();
    view.lines = true;
    let profile = fold(&session.profile(session.wanted() / 5)?, view)?;
    let inside = profile.filter(|stack| stack.0.iter().any(|frame| frame.starts_with(FUNCTION)));
    let runs = |line| [FIRST_LINE, LENGTH_LINE].contains(&line) || OTHERS_THAT_RUN.contains(&line);
    // Giving every sample the first line would otherwise be a way to pass.
    let in_length = inside.count(|stack| line(stack) == Some(LENGTH_LINE));
    Ok(vec![
        Check::share("lines: none that never runs", &inside, 1.0, |stack| line(stack).is_some_and(runs)),
        Check::of("lines: one that runs is kept", 50 * in_length >= inside.total(), inside.examples()),
    ])
}

fn line(stack: &Stack) -> Option<u32> {
    let location = stack.0.iter().find_map(|frame| frame.strip_prefix(FUNCTION))?;
    location.strip_suffix(')')?.rsplit_once(':')?.1.parse().ok()
}
