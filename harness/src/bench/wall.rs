//! What `record --wall` and `dump` cost, beside asking the VM's processes from inside.

use super::cost::{Cost, measure, time_programs};
use super::{heading, node, row};
use crate::beam::node::Node;
use crate::wall_clock;
use anyhow::Result;
use std::path::Path;
use std::time::{Duration, Instant};

const ROUNDS: usize = 5;
const SETTLING: Duration = Duration::from_secs(3);
const ROUND: Duration = Duration::from_secs(2);
/// How often a second `--wall` ticks by default.
const TICKS_PER_SECOND: u32 = 40;

pub fn run(beamsight: &Path) -> Result<()> {
    throughput(beamsight)?;
    cost(beamsight)?;
    dump(beamsight)
}

/// Of a VM whose schedulers are all busy, with 10,000 idle processes.
fn throughput(beamsight: &Path) -> Result<()> {
    let mut vm = node("", &["traffic servers 10000"])?;
    let pid = vm.pid();
    let mut calls = |rate: u32| {
        anyhow::Ok(vm.run(&format!("traffic count {} {rate}", ROUND.as_millis()))?.concat().parse::<f64>()?)
    };
    let mut round = |_| {
        let alone = calls(0)?;
        let (recorded, _) = wall_clock::record(beamsight, pid, "", |_| calls(0))?;
        Ok([calls(0)?, recorded, calls(TICKS_PER_SECOND)?].map(|count| 100.0 * count / alone))
    };
    let rounds = (0..ROUNDS).map(&mut round).collect::<Result<Vec<_>>>()?;
    heading(&[
        "Calls, beside a run with no profiler",
        "No profiler again",
        "`record --wall`",
        "`process_info` from inside",
    ]);
    row("10,000 processes", &rounds, ["%"; _]);
    Ok(())
}

fn cost(beamsight: &Path) -> Result<()> {
    let _timing = time_programs()?;
    heading(&["`record --wall`", "Start", "Then, of a core"]);
    for count in [10_000, 1_000_000] {
        let mut vm = node("+P 2000000", &[&format!("bulk processes {count}")])?;
        for (name, workload) in [("100 busy callers", "traffic"), ("5,000 requests a second", "chains requests 10")] {
            vm.run(workload)?;
            let (rounds, _) = wall_clock::record(beamsight, vm.pid(), "", |profiler| {
                let start = Cost::of(profiler)?.process * 1e3;
                std::thread::sleep(SETTLING);
                let round = |_| {
                    let (began, before) = (Instant::now(), Cost::of(profiler)?);
                    std::thread::sleep(ROUND);
                    let Cost { process, programs } = Cost::of(profiler)?.since(before);
                    Ok([start, 100.0 * (process + programs) / began.elapsed().as_secs_f64()])
                };
                (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()
            })?;
            row(&format!("{count} idle processes, {name}"), &rounds, [" ms", "%"]);
        }
    }
    Ok(())
}

fn dump(beamsight: &Path) -> Result<()> {
    heading(&["`dump`", "CPU time", "`process_info`", "Ratio", "Lines", "Peak memory", "With `--json`"]);
    for workload in ["bulk processes 100000", "traffic servers 100000", "bulk processes 1000000"] {
        let mut vm = node("+P 2000000", &[workload])?;
        let mut round = |_| {
            let inside = stacks_from_inside(&mut vm)?;
            let [time, lines, memory] = measure(beamsight, &format!("dump --pid {}", vm.pid()))?;
            let [.., json_memory] = measure(beamsight, &format!("dump --json --pid {}", vm.pid()))?;
            Ok([time, inside, time / inside, lines, memory, json_memory])
        };
        row(workload, &(0..3).map(&mut round).collect::<Result<Vec<_>>>()?, [" ms", " ms", "", "", " MiB", " MiB"]);
    }
    Ok(())
}

/// Milliseconds of the VM's CPU time.
fn stacks_from_inside(vm: &mut Node) -> Result<f64> {
    let before = Cost::of(vm.pid())?;
    vm.run("traffic stacks")?;
    let time = Cost::of(vm.pid())?.since(before).process;
    // Its schedulers spin for a moment, and then free what it has left.
    std::thread::sleep(Duration::from_millis(300));
    Ok(time * 1e3)
}
