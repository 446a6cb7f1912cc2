//! Whom processes wait on, in `record --wall` and in `dump`, against the workloads' own records.

use super::{Check, Session};
use crate::checks::recording::progress;
use crate::folded::Stack;
use crate::wall_clock;
use anyhow::{Context, Result};
use serde_json::Value;
use std::collections::BTreeSet;
use std::time::Duration;

const RECORDING: Duration = Duration::from_secs(4);
/// A guest's CPU affords fewer ticks in a second.
const RECORDING_IN_A_GUEST: Duration = Duration::from_secs(11);

/// Each kind of request in `chains.erl`, with the frames that its whole chain has of that module. `SIDE` is `left` or
/// `right`.
const CHAINS: [&[&str]; 4] = [
    &["ask_deep/1", "[waiting on SIDE_middle]", "relay_deep/1", "[waiting on SIDE_back]", "serve_deep/0"],
    &["ask_hot/1", "[waiting on SIDE_middle]", "relay_hot/1", "[waiting on SIDE_back]", "serve_hot/0"],
    &["ask_shallow/1", "[waiting on SIDE_middle]", "serve_shallow/0"],
    &["ask_nothing/1", "serve_nothing/0"],
];

/// The only callee of each decoy that has one.
const CALLEES: [(&str, &str); 2] = [("impatient", "[waiting on sluggish]"), ("bereaved", "[waiting on doomed]")];
/// A server that is exiting gives up its name, and then the dictionary that has its initial call. If that happens while it
/// is read, only its pid is known.
const DYING_CALLEE: [&str; 3] = ["[waiting on chains:init/1]", "[waiting on proc_lib:init_p/5]", "[waiting on <0."];

pub(super) fn mailbox_scans(session: &mut Session) -> Result<Vec<Check>> {
    let samples = session.wanted() / 2;
    let mut own = |workload| anyhow::Ok(session.measure(workload, samples)?.filter(|stack| stack.has("scans:take/0")));
    let is_scan = |stack: &Stack| stack.erlang() == ["scans:take/0", "[mailbox scan]"];
    Ok(vec![
        Check::share("[mailbox scan]: a long queue", &own("scans 20000")?, 0.95, is_scan),
        Check::share("[mailbox scan]: none where the first matches", &own("scans 0")?, 1.0, |it| !is_scan(it)),
    ])
}

pub(super) fn chains(session: &mut Session) -> Result<Vec<Check>> {
    progress("chains");
    session.node.run("")?;
    let options = format!("-F 1499 {}", session.job.sampler_option());
    let (record, wall) = wall_clock::record(&session.job.beamsight, session.node.pid(), &options, |_| {
        session.node.run("chains")?;
        std::thread::sleep(if session.job.emulated { RECORDING_IN_A_GUEST } else { RECORDING });
        session.node.run("chains record")
    })?;
    let mut wrong = Vec::new();
    for line in &record {
        let (kind, time) = line.split_once(' ').context("the record is garbled")?;
        wrong.extend(wall.agrees(&format!("chains:{kind}/1"), time.parse()?).err());
    }

    let requests = wall.stacks.filter(|stack| stack.0[0].ends_with("_front") && !steps(stack).is_empty());
    let whole = |stack: &Stack| {
        let side = stack.0[0].trim_end_matches("_front");
        let chain = CHAINS.iter().find(|chain| steps(stack).first() == chain.first());
        Vec::from_iter(chain.into_iter().copied().flatten().map(|step| step.replace("SIDE", side)))
    };
    let is_own_chain = |stack: &Stack| {
        let (steps, whole) = (steps(stack), whole(stack));
        steps.len() <= whole.len() && steps.iter().zip(&whole).all(|(step, own)| step == own)
    };
    // A process that has no CPU has no stack to show, and on a busy machine that is much of the time.
    let served = requests.filter(|stack| !stack.has("[runnable]") && !stack.has("[off-cpu]"));
    let [hot, others] = [true, false].map(|is_hot| served.filter(|stack| stack.has("chains:ask_hot/1") == is_hot));
    let is_whole = |stack: &Stack| steps(stack) == whole(stack);

    let decoys =
        wall.stacks.filter(|stack| ["impatient", "bereaved", "aliased", "castor", "pollux"].contains(&&*stack.0[0]));
    let is_true_edge = |stack: &Stack| {
        let mut edges = stack.0.windows(2).filter(|pair| pair[1].starts_with("[waiting on "));
        edges.all(|pair| {
            let is_dying = stack.0[0] == "bereaved" && DYING_CALLEE.iter().any(|start| pair[1].starts_with(start));
            let is_known = CALLEES.iter().any(|&edge| edge == (&stack.0[0], &pair[1]));
            pair[0] == "gen:do_call/4" && (is_known || is_dying)
        })
    };
    let has_their_calls = CALLEES.iter().all(|(_, callee)| decoys.count(|stack| stack.has(callee)) > 0);
    Ok(vec![
        Check::of("wall: times against the callers' clocks", record.len() == 5 && wrong.is_empty(), wrong),
        Check::share("wall: no chain is crossed", &requests, 1.0, is_own_chain),
        Check::share("wall: chains are whole", &others, 0.9, is_whole),
        Check::share("wall: a callee on a CPU has its stack", &hot, 0.75, is_whole),
        Check::share("wall: decoys are in no call", &decoys, 1.0, |stack| has_their_calls && is_true_edge(stack)),
        Check::share("wall: idle processes are hidden", &wall.stacks, 1.0, |stack| !is_resting(stack)),
    ])
}

/// The frames of a stack that tell which request it is of, and whom it waits on.
fn steps(stack: &Stack) -> Vec<&str> {
    let frames = stack.0.iter().map(|frame| frame.trim_start_matches("chains:"));
    frames.filter(|it| ["ask_", "relay_", "serve_", "[waiting on "].iter().any(|start| it.starts_with(start))).collect()
}

/// Whether a stack is that of a server with nothing to do, and not of a caller that waits on one.
fn is_resting(stack: &Stack) -> bool {
    let is_in_loop =
        matches!(&stack.0[..], [.., function, leaf] if function.starts_with("gen_server:loop/") && leaf == "[receive]");
    is_in_loop && !stack.0.iter().any(|frame| frame.starts_with("[waiting on "))
}

/// The same on a VM that runs and on one that is stopped.
pub(super) fn dump(session: &mut Session) -> Result<Vec<Check>> {
    progress("stuck");
    let record = session.node.run("stuck")?;
    let (rings, edges): (Vec<_>, Vec<_>) = record.iter().partition(|line| line.starts_with("ring "));
    let true_rings = BTreeSet::from_iter(rings.iter().map(|ring| BTreeSet::from_iter(ring.split(' ').skip(1))));
    let mut checks = Vec::new();
    for (how, json) in
        [("running", session.beamsight(&["dump", "--json"])?), ("stopped", session.stopped(&["dump", "--json"])?)]
    {
        let dump: Value = serde_json::from_str(&json)?;
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
        let edge = |it: &Value| {
            format!("{} {}", it["pid"], it["waiting_on"].get("pid").unwrap_or(&"none".into())).replace('"', "")
        };
        let found = BTreeSet::from_iter(list(&dump["processes"]).iter().map(edge));
        let missing =
            Vec::from_iter(edges.iter().filter(|&&edge| !found.contains(edge)).map(|edge| format!("lacks {edge}")));
        checks.push(Check::of(&format!("dump: waiting_on, {how}"), edges.len() == 70 && missing.is_empty(), missing));

        let deadlocks: Vec<Vec<String>> = serde_json::from_value(dump["deadlocks"].clone())?;
        let ours =
            BTreeSet::from_iter(deadlocks.iter().map(|ring| BTreeSet::from_iter(ring.iter().map(String::as_str))));
        let are_right = deadlocks.len() == 3 && ours == true_rings;
        checks.push(Check::of(&format!("dump: deadlocks, {how}"), are_right, vec![format!("{deadlocks:?}")]));
    }
    checks.push(global_names(session)?);
    Ok(checks)
}

/// There are enough for the table to have a second segment.
fn global_names(session: &mut Session) -> Result<Check> {
    // The last workload's callers log their errors as their callees are stopped.
    let printed = session.node.run("stuck global 300")?;
    let record = BTreeSet::from_iter(printed.into_iter().filter(|line| line.contains(" {global,")));
    let dump: Value = serde_json::from_str(&session.stopped(&["dump", "--json"])?)?;
    let line = |it: &Value| Some(format!("{} {}", it["pid"].as_str()?, it["name"].as_str()?));
    let lines = dump["processes"].as_array().into_iter().flatten().filter_map(line);
    let found = BTreeSet::from_iter(lines.filter(|line| line.contains("{global,")));
    let wrong = Vec::from_iter(found.symmetric_difference(&record).cloned());
    Ok(Check::of("dump: names in global", record.len() == 305 && wrong.is_empty(), wrong))
}
