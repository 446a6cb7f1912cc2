//! The checks of a cell with a Ruby.

mod backtraces;
mod calls;
mod churn;
mod session;
mod shares;

use crate::checks::Outcome;
use anyhow::Result;
use session::Session;

type Job = crate::checks::Job<super::Ruby>;

pub(crate) fn run(job: &Job, outcome: &mut Outcome) -> Result<()> {
    let mut session = Session::start(job)?;
    outcome.identify(&session.recording.recorder);
    // Shares come last, since a second Ractor changes how the VM works for good.
    for group in [backtraces::check, calls::check, calls::deep, churn::check, backtraces::dump, shares::check] {
        outcome.checks.extend(group(&mut session)?);
    }
    session.recording.finish(outcome);
    Ok(())
}
