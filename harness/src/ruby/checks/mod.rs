//! The checks of a cell with a Ruby.

mod backtraces;
mod calls;
mod churn;
mod elapsed;
mod session;
mod shares;
mod waits;

use crate::checks::Outcome;
use anyhow::Result;
use session::Session;

type Job = crate::checks::Job<super::Ruby>;

pub(crate) fn run(job: &Job, outcome: &mut Outcome) -> Result<()> {
    let mut session = Session::start(job)?;
    outcome.identify(&session.recording.recorder);
    // These two come last, since a second Ractor changes how the VM works for good.
    let with_ractors = [shares::check, waits::check];
    // Compaction leaves a large heap, whose collections would take most samples of `churn::lines`.
    let others = [backtraces::check, calls::check, calls::deep, churn::lines, churn::check, backtraces::dump];
    let of_waits = [elapsed::wall, elapsed::fibers].into_iter().filter(|_| job.wall);
    // The last has `--off-cpu`, which is eBPF's alone.
    let with_ractors = &with_ractors[..with_ractors.len() - usize::from(job.ptrace)];
    for group in others.into_iter().chain(of_waits).chain(with_ractors.iter().copied()) {
        outcome.checks.extend(group(&mut session)?);
    }
    session.recording.finish(outcome);
    Ok(())
}
