//! What `serve` costs at 99 Hz after a minute and while it is scraped: beside the floor program, and on a restless node.

use super::cost::{Cost, spread, time_programs};
use super::floor::Floor;
use super::{heading, node, row};
use crate::serving::{Serving, body};
use anyhow::Result;
use std::path::Path;
use std::time::Duration;

const FREQUENCY: u32 = 99;
const SETTLING_SCRAPES: usize = 6;
const SCRAPE: &str = "/debug/pprof/profile?seconds=10";
const ROUNDS: usize = 3;
const FLOOR_ROUND: Duration = Duration::from_secs(5);

/// A name, a workload, and the index of the plain one that it is compared with.
const LOADS: [(&str, &str, usize); 5] = [
    ("The compiler", "compiling", 0),
    ("with 100 `persistent_term` updates a second", "restless terms", 0),
    ("with 100 reloads a second", "restless reloads", 0),
    ("Small compilations, as requests", "restless requests", 3),
    ("with a label on each", "restless labelled", 3),
];

pub fn run(beamsight: &Path) -> Result<()> {
    let (_timing, mut node) = (time_programs()?, node("", &["compiling"])?);
    let floor = (0..ROUNDS).map(|_| Ok([floor_round(node.pid())?])).collect::<Result<Vec<_>>>()?;
    let [least, ..] = spread(floor.iter().map(|[time]| *time).collect());

    let serving = Serving::start(beamsight, &format!("--pid {} --frequency {FREQUENCY}", node.pid()))?;
    (0..SETTLING_SCRAPES).try_for_each(|_| scrape(&serving).map(drop))?;
    let mut rounds = LOADS.map(|_| Vec::new());
    for round in 0..ROUNDS {
        for (index, (_, workload, plain)) in LOADS.into_iter().enumerate() {
            node.run(workload)?;
            let [programs, process] = scrape(&serving)?;
            let plain = rounds[plain].get(round).map_or(programs + process, |plain: &[f64; 5]| plain[0] + plain[1]);
            rounds[index].push([programs, process, programs / least, process / least, (programs + process) / plain]);
        }
    }
    heading(&["", "eBPF", "Process", "eBPF, in floors", "Process, in floors", "Both, beside the plain load"]);
    row("The floor", &floor, [" µs"]);
    for ((name, ..), rounds) in LOADS.iter().zip(&rounds) {
        row(name, rounds, [" µs", " µs", "", "", ""]);
    }
    Ok(())
}

/// The mean microseconds of a sample.
fn floor_round(pid: u32) -> Result<f64> {
    let mut floor = Floor::start(pid, FREQUENCY)?;
    let before = Cost::of(std::process::id())?;
    std::thread::sleep(FLOOR_ROUND);
    Ok(Cost::of(std::process::id())?.since(before).programs / floor.discard() as f64 * 1e6)
}

/// Asks for one profile and the metrics, as a store and Prometheus would. Returns the microseconds for each sample, in
/// eBPF and in the process.
fn scrape(serving: &Serving) -> Result<[f64; 2]> {
    let samples = || anyhow::Ok(serving.metrics()?["beamsight_samples_total"]);
    let (first, before) = (samples()?, Cost::of(serving.pid())?);
    body(serving.ask(SCRAPE)?)?;
    let count = samples()? - first;
    let Cost { programs, process } = Cost::of(serving.pid())?.since(before);
    Ok([programs, process].map(|seconds| seconds / count * 1e6))
}
