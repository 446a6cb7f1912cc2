//! Threads, Ractors and the collector, against the CPU time that each took by the VM's own clocks.

use super::session::{Session, labels, ruby_frames};
use crate::checks::Check;
use crate::checks::score::is_within_sampling_error;
use crate::folded::{Folded, Stack};
use anyhow::{Context, Result};
use beamsight_offsets::ruby::Minor;
use beamsight_profile::GroupBy;

/// The two times that a part of `shares.rb` printed, and its stacks under their threads' names.
fn measure(session: &mut Session, part: &str) -> Result<([f64; 2], Folded)> {
    let seconds = if session.job.emulated { 0.15 } else { 0.25 };
    let (printed, profile) = session.whole(&format!("shares {part} {seconds}"))?;
    let times = printed.iter().map(|line| line.parse()).collect::<Result<Vec<f64>, _>>()?;
    Ok((
        times.try_into().ok().context("the workload did not print two times")?,
        ruby_frames(&profile, Some(GroupBy::Process))?,
    ))
}

fn is_in(stack: &Stack, method: &str) -> bool {
    labels(stack).contains(&method)
}

fn shares(name: &str, times: [f64; 2], counts: [u64; 2]) -> Check {
    let is_true = is_within_sampling_error(counts[0], counts[0] + counts[1], times[0] / (times[0] + times[1]));
    Check::of(name, is_true, vec![format!("{counts:?} samples for {times:?} s")])
}

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    let (times, profile) = measure(session, "threads")?;
    let parts = [("holds the GVL\\x{3B} a long näme", "Shares.heavy"), ("free", "Shares.outside_the_gvl")];
    let working = profile.filter(|stack| parts.iter().any(|(_, method)| is_in(stack, method)));
    let mut checks = vec![
        shares(
            "shares: two threads, one outside the GVL",
            times,
            parts.map(|(_, method)| profile.count(|it| is_in(it, method))),
        ),
        Check::share("threads have their names", &working, 0.999, |stack| {
            parts.iter().any(|(name, method)| stack.0[0] == *name && is_in(stack, method))
        }),
    ];

    let ([collecting, total], profile) = measure(session, "garbage")?;
    let (own, free) =
        (profile.filter(|it| is_in(it, "Shares.collecting")), profile.filter(|it| is_in(it, "IO#sysread")));
    let collections = own.filter(|stack| stack.has("[gc]"));
    let (ours, theirs) = (collections.total() as f64 / own.total() as f64, collecting / total);
    checks.extend([
        Check::share("[gc] is under the code that allocated", &collections, 0.99, |it| is_in(it, "Shares.allocate")),
        Check::share("[gc] is not on a thread outside the GVL", &free, 0.995, |stack| !stack.has("[gc]")),
    ]);
    let name = "[gc] is within 3 points of GC.total_time";
    checks.push(match session.version < Minor(3, 1) {
        true => Check::not_run(name, "GC.total_time came with 3.1"),
        false => Check::of(name, (ours - theirs).abs() <= 0.03, vec![format!("{ours:.3} for {theirs:.3}")]),
    });
    println!("[gc] has a share of {ours:.3}, and GC.total_time of {theirs:.3}");

    let (name, own_garbage) = ("shares: two Ractors", "[gc] is only in the Ractor that collects");
    if session.version < Minor(3, 0) {
        checks.extend([name, own_garbage].map(|name| Check::not_run(name, "Ractors came with 3.0")));
    } else {
        let (times, profile) = measure(session, "ractors")?;
        checks.push(shares(
            name,
            times,
            ["Shares.heavy", "Shares.light"].map(|method| profile.count(|it| is_in(it, method))),
        ));
        let (_, profile) = measure(session, "garbage_in_a_ractor")?;
        // Making the Ractor allocates too, so only its two loops have a known truth.
        let collections =
            profile.filter(|it| it.has("[gc]") && (is_in(it, "Shares.litter") || is_in(it, "Shares.light")));
        checks.push(Check::share(own_garbage, &collections, 0.99, |it| is_in(it, "Shares.litter")));
    }
    Ok(checks)
}
