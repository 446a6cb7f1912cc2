//! `record --wall` against threads whose elapsed time is known, and parked fibers in `dump`.

use super::session::{Session, parts};
use crate::checks::Check;
use crate::checks::recording::{output_of, progress};
use crate::folded::Stack;
use crate::wall_clock;
use anyhow::Result;
use beamsight_offsets::ruby::Minor;
use serde_json::Value;
use std::process::Command;

const SECONDS: u64 = 2;

pub(super) fn wall(session: &mut Session) -> Result<Vec<Check>> {
    progress("elapsed");
    session.node.run("")?;
    session.recording.recorder.sampler.stop();
    let options = format!("-F 1999 {}", session.job.sampler_option());
    let work = |_| session.node.run(&format!("elapsed {SECONDS}"));
    let (_, wall) =
        wall_clock::record(&session.job.beamsight, session.recording.recorder.vms[0].target.pid, &options, work)?;
    session.recording.recorder.sampler.start()?;

    // Two threads share the GVL, so at any moment one of them is waiting for it. Others wait for it as they start and end.
    let truths = [("Elapsed.reading", 1), ("Elapsed.checking_out", 1), ("Elapsed.computing;[gvl]", 1)];
    let wrong =
        Vec::from_iter(truths.iter().filter_map(|&(it, threads)| wall.agrees(it, threads * SECONDS * 1_000_000).err()));
    let is_busy = |stack: &Stack| ["first", "second"].contains(&&*stack.0[0]);
    let blocked = wall.stacks.filter(|stack| ["io", "request"].contains(&&*stack.0[0]) && !stack.has("[gvl]"));
    let is_in_its_method =
        |stack: &Stack| stack.0.last().is_some_and(|leaf| leaf == "IO#read" || leaf.ends_with("Queue#pop"));
    let is_pool_at_rest =
        |stack: &Stack| stack.0[0] == "pool" && stack.0.last().is_some_and(|leaf| leaf.ends_with("Queue#pop"));
    let brief_us = wall.stacks.count(|stack| stack.0[0] == "brief");
    Ok(vec![
        Check::of(
            "wall: an ended thread gains no time",
            (1..SECONDS * 750_000).contains(&brief_us),
            vec![format!("{brief_us} µs")],
        ),
        Check::of("wall: times of I/O, a wait and [gvl]", wrong.is_empty(), wrong),
        Check::share("wall: blocked in a method", &blocked, 0.99, is_in_its_method),
        Check::share("wall: at work", &wall.stacks.filter(is_busy), 0.85, |stack| stack.has("Elapsed.computing")),
        Check::share("wall: an idle pool is hidden", &wall.stacks, 1.0, |stack| !is_pool_at_rest(stack)),
    ])
}

pub(super) fn fibers(session: &mut Session) -> Result<Vec<Check>> {
    const NAME: &str = "dump: parked fibers";
    if session.version < Minor(2, 7) {
        return Ok(vec![Check::not_run(NAME, "a fiber has had its two stacks in one mapping since 2.7")]);
    }
    session.node.run("elapsed")?;
    let pid = format!("--pid={}", session.node.pid());
    let (json, _) = output_of(Command::new(&session.job.beamsight).args(["dump", "--json", "--process=fibers", &pid]))?;
    let dump: Value = serde_json::from_str(&json)?;
    let stacks: Vec<Vec<String>> = serde_json::from_value(dump["processes"][0]["fibers"].clone()).unwrap_or_default();
    let methods = |stack: &Vec<String>| {
        Vec::from_iter(stack.iter().map(|frame| parts(frame).0).filter(|name| !name.starts_with("block "))).join(";")
    };
    let mut found = Vec::from_iter(stacks.iter().map(methods));
    found.sort();
    let parked = |depth| "Elapsed.parked;".repeat(depth) + "Fiber.yield";
    let expected = [parked(3), parked(3), parked(2), "Elapsed.resuming;Fiber#resume".into()];
    Ok(vec![Check::of(NAME, found == expected, found)])
}
