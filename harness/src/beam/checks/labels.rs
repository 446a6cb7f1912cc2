//! Labels of short requests, whose memory has gone to another process by the time that their samples are read.

use super::{Check, Session};
use crate::checks::recording::fold;
use crate::folded::{Folded, Stack};
use anyhow::Result;
use beamsight_profile::{GroupBy, View};

/// The initial calls of the processes that serve requests. One is a sample's root if it has no label.
const UNLABELLED: [&str; 3] = ["requests:serve/1", "requests:loop/1", "requests:collect/1"];

/// As few as 2% of the samples of a process that only collects fall outside its collections. So a workload is recorded
/// again, up to `MOST_ROUNDS` times, until this many have.
const FEWEST_RUNNING: u64 = 200;
const MOST_ROUNDS: usize = 20;

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    let mut view = View::default();
    (view.group_by, view.vm_frames_only) = (Some(GroupBy::Process), true);
    let mut checks = Vec::new();
    // During a collection a label that may be half moved is left out. The last workload does little else than collect.
    for (how, bar) in [("spawned", 0.95), ("reused", 0.95), ("collected", 0.8)] {
        let printed = session.run(&format!("requests {how}"))?;
        let labels = Vec::from_iter(printed.iter().filter_map(|line| line.split_once(' ')));
        let true_label = |stack: &Stack| {
            labels.iter().find(|(kind, _)| stack.has(&format!("requests:{kind}/0"))).map(|&(_, label)| label)
        };
        let is_running = |stack: &Stack| true_label(stack).is_some() && !stack.has("[gc]");
        let samples = if how == "collected" { session.wanted() } else { session.wanted() / 4 };
        let mut all = Folded::default();
        for _ in 0..MOST_ROUNDS {
            all.0.extend(fold(&session.profile(samples)?, view)?.0);
            if all.count(is_running) >= FEWEST_RUNNING {
                break;
            }
        }
        let requests = all.filter(|stack| true_label(stack).is_some());
        let is_true = |stack: &Stack| true_label(stack) == Some(&stack.0[0]);
        checks.push(Check::share(&format!("labels: {how} processes have theirs"), &requests, bar, is_true));
        let running = all.filter(is_running);
        checks.push(Check::share(&format!("labels: {how} processes, outside collections"), &running, 0.99, is_true));

        let is_false =
            |stack: &Stack| true_label(stack).is_some() && !is_true(stack) && !UNLABELLED.contains(&&*stack.0[0]);
        let is_sound = |stack: &Stack| !is_false(stack) && !stack.0[0].contains("secret");
        checks.push(Check::share(&format!("labels: {how} processes have no other text"), &all, 1.0, is_sound));
    }
    Ok(checks)
}
