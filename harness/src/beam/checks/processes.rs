//! Whose a sample is: which Erlang process's, and which VM's.

use super::{Check, Session, container};
use crate::beam::node::Node;
use crate::checks::recording::{discard, fold, progress};
use crate::checks::score::is_within_sampling_error;
use crate::folded::Folded;
use anyhow::{Context, Result, ensure};
use beamsight_engine::recorder::Recorder;
use beamsight_profile::{GroupBy, Profile, View};
use std::collections::BTreeMap;

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    let idle = if session.job.emulated { 500 } else { 100_000 };
    let pair = shares(session, "pair", "3 to 1 by registered name", ["heavy", "light"], 0.75)?;
    let workers =
        shares(session, &format!("workers {idle}"), "short-lived workers", ["crowd:worker/1", "boss"], 2.0 / 3.0)?;

    // By now pids are large, and in older releases have a serial number.
    let printed = session.run("crowd named")?;
    let known_by: BTreeMap<_, _> = printed.iter().filter_map(|line| line.split_once(' ')).collect();
    let profile = session.profile(session.wanted() / 2)?;
    let (by_pid, by_name) = (working(&profile, GroupBy::Pid)?, working(&profile, GroupBy::Process)?);
    let mut expected = BTreeMap::<&str, u64>::new();
    for (pid, name) in &known_by {
        *expected.entry(name).or_default() += by_pid.count(|stack| stack.0[0] == *pid);
    }
    let agreeing = expected.iter().map(|(name, &count)| count.min(by_name.count(|stack| stack.0[0] == *name))).sum();
    let agreeing = if expected.values().all(|&count| count > 0) { agreeing } else { 0 };
    let notes =
        [printed.clone(), by_pid.examples(), by_name.filter(|stack| !expected.contains_key(&*stack.0[0])).examples()];
    Ok(vec![
        pair,
        workers,
        Check::ratio("processes: pids, names and labels", agreeing, by_pid.total(), 0.995, notes.concat()),
    ])
}

fn working(profile: &Profile, group: GroupBy) -> Result<Folded> {
    let mut view = View::default();
    (view.group_by, view.vm_frames_only) = (Some(group), true);
    Ok(fold(profile, view)?.filter(|stack| stack.has("crowd:work/1")))
}

/// All work is one of two roots', and the first has `share` of it.
fn shares(session: &mut Session, workload: &str, name: &str, roots: [&str; 2], share: f64) -> Result<Check> {
    session.run(&format!("crowd {workload}"))?;
    let samples = working(&session.profile(session.wanted() / 4)?, GroupBy::Process)?;
    let [first, second] = roots.map(|root| samples.count(|stack| stack.0[0] == root));
    let passed = first + second == samples.total() && is_within_sampling_error(first, samples.total(), share);
    Ok(Check::of(&format!("processes: {name}"), passed, samples.examples()))
}

/// Ends the VM, and has a busy process take its pid before the recorder has had a chance to look.
pub(super) fn reused_pid(node: Node, recorder: Option<Recorder>) -> Result<Check> {
    const NAME: &str = "a reused pid is not sampled";
    const LAST_PID: &str = "/proc/sys/kernel/ns_last_pid";
    let Some(mut recorder) = recorder.filter(|_| std::fs::exists(LAST_PID).unwrap_or(false)) else {
        return Ok(Check::not_run(NAME, "it needs a guest whose kernel lets the next pid be chosen"));
    };
    progress("reusing the pid");
    let pid = node.pid();
    drop(node);
    discard(&mut recorder);
    std::fs::write(LAST_PID, (pid - 1).to_string())?;
    let mut successor = container::helper_command("spin")?.spawn().context("cannot start a busy process")?;
    ensure!(successor.id() == pid && successor.wait()?.success(), "the pid was not reused");
    let samples = recorder.into_parts().0.samples;
    Ok(Check::of(NAME, samples == 0, vec![format!("{samples} samples of another process")]))
}
