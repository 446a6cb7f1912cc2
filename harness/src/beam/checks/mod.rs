//! The checks of a cell with an Erlang VM.

mod call_trees;
pub mod container;
mod dump;
pub(crate) mod hot_loading;
mod in_c;
mod labels;
mod lines;
mod memory;
mod names;
mod off_cpu;
mod peer;
mod processes;
mod session;
mod signals;
pub mod stepping;
mod trace;
mod unseen_ends;
mod waits;
mod whole_stacks;

pub use call_trees::WIDE;

use super::node::Erlang;
use crate::checks::{Check, Fault, Outcome};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use session::Session;
use std::path::PathBuf;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Vm {
    pub erlang: Erlang,
    /// Without its `.so`.
    pub nif: PathBuf,
}

type Job = crate::checks::Job<Vm>;

/// Runs only the checks that are meant to notice `fault`.
fn run_with_fault(job: &Job, fault: Fault, outcome: &mut Outcome) -> Result<()> {
    type Group = fn(&mut Session) -> Result<Vec<Check>>;
    let groups: &[Group] = match fault {
        Fault::WrongOffset => &[call_trees::check, whole_stacks::check, in_c::check, whole_stacks::compiler],
        Fault::BrokenWalk => &[call_trees::check, whole_stacks::compiler],
        Fault::StaleNames => &[hot_loading::check],
    };
    let mut session = Session::start(job)?;
    session.attach()?;
    outcome.identify(session.recorder()?);
    for group in groups {
        outcome.checks.extend(group(&mut session)?);
    }
    session.detach()?.finish(outcome);
    if fault != Fault::StaleNames {
        outcome.checks.push(stepping::check(&mut session)?);
    }
    if fault == Fault::WrongOffset {
        outcome.checks.push(names::against_perf_map(job)?);
    }
    Ok(())
}

pub(crate) fn run(job: &Job, outcome: &mut Outcome) -> Result<()> {
    if let Some(fault) = job.fault {
        return run_with_fault(job, fault, outcome);
    }
    let mut session = Session::start(job)?;
    outcome.checks.push(call_trees::through_command_line(&mut session)?);
    session.attach()?;
    outcome.identify(session.recorder()?);
    let groups = [
        call_trees::check,
        call_trees::traced,
        whole_stacks::check,
        lines::check,
        in_c::check,
        signals::check,
        hot_loading::check,
        names::odd,
        processes::check,
        labels::check,
    ];
    for group in groups {
        outcome.checks.extend(group(&mut session)?);
    }
    if job.wall {
        outcome.checks.extend(waits::mailbox_scans(&mut session)?);
    }
    // Last, since the single-step oracle takes over its workload.
    outcome.checks.extend(whole_stacks::compiler(&mut session)?);
    let recorder = session.detach()?.finish(outcome);
    if job.ptrace {
        drop(recorder);
        outcome.checks.extend(job.wall.then(|| waits::chains(&mut session)).transpose()?.into_iter().flatten());
        return Ok(());
    }
    // A guest keeps the recorder for the check of a reused pid. The checks in between do not mind it there.
    let mut recorder = job.emulated.then_some(recorder);
    outcome.checks.push(stepping::check(&mut session)?);
    outcome.checks.push(dump::check(&mut session)?);
    outcome.checks.push(off_cpu::at_rest(&mut session)?);
    // A guest's CPU has no time for that recorder's samples beside the work that follows.
    recorder.iter_mut().for_each(|recorder| recorder.sampler.stop());
    if job.memory {
        outcome.checks.extend(memory::check(&mut session)?);
    }
    if job.wall {
        outcome.checks.extend(waits::chains(&mut session)?);
        outcome.checks.extend(waits::dump(&mut session)?);
    }
    recorder.iter_mut().try_for_each(|recorder| recorder.sampler.start())?;
    if job.thorough {
        outcome.checks.extend(off_cpu::check(&mut session)?);
    }
    if job.trace {
        outcome.checks.extend(trace::check(&mut session)?);
        outcome.checks.extend(unseen_ends::check(&mut session, &outcome.checks)?);
    }
    outcome.checks.push(processes::reused_pid(session.node, recorder)?);
    if job.thorough {
        outcome.checks.extend(container::check(job)?);
    }

    outcome.checks.push(names::against_perf_map(job)?);
    if job.peer {
        outcome.perf = peer::perf(job)?;
    }
    Ok(())
}
