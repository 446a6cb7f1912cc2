//! How much longer OTP's compiler takes under each profiler, by turns with a run under none.

use super::{heading, node, row};
use crate::beam::node::Node;
use crate::serving::Serving;
use crate::supply::{host, scratch};
use anyhow::Result;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

const ROUNDS: usize = 7;

pub fn run(beamsight: &Path) -> Result<()> {
    let (mut stock, mut prepared) = (node("", &["compiling once"])?, node("+JPperf true", &["compiling once"])?);
    let (perf, work) = (host::require("perf", "linux-perf")?, scratch()?);
    let mut ratios: [Vec<[f64; 1]>; 5] = Default::default();
    for _ in 0..ROUNDS {
        let mut compare = |index: usize, measure: &mut dyn FnMut(&mut Node) -> Result<f64>| {
            let alone = time(&mut stock, "once")?;
            measure(&mut stock).map(|profiled| ratios[index].push([profiled / alone]))
        };
        for (index, frequency) in [(0, 99), (2, 997)] {
            compare(index, &mut |stock| {
                let _serving = Serving::start(beamsight, &format!("--pid {} --frequency {frequency}", stock.pid()))?;
                time(stock, "once")
            })?;
            compare(index + 1, &mut |_| {
                let arguments = format!("record -N -e cpu-clock --call-graph fp -F {frequency} -p {}", prepared.pid());
                let mut command = Command::new(&perf);
                let mut child = command.args(arguments.split(' ')).current_dir(&work).stderr(Stdio::null()).spawn()?;
                std::thread::sleep(Duration::from_millis(500));
                let profiled = time(&mut prepared, "once");
                child.kill().and(child.wait())?;
                profiled
            })?;
        }
        compare(4, &mut |stock| time(stock, "tprof"))?;
    }
    heading(&["", "Time, beside that with no profiler"]);
    let names = ["beamsight, 99 Hz", "perf, 99 Hz", "beamsight, 997 Hz", "perf, 997 Hz", "tprof"];
    names
        .iter()
        .zip(&ratios)
        .for_each(|(name, rounds)| row(name, &Vec::from_iter(rounds.iter().map(|[it]| [it * 100.0])), ["%"]));
    Ok(())
}

fn time(node: &mut Node, how: &str) -> Result<f64> {
    Ok(node.run(&format!("compiling {how}"))?.concat().parse()?)
}
