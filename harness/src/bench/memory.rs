//! What `memory` costs, beside recon, which RabbitMQ bundles. And how it stands up to churn.

use super::cost::{Cost, measure};
use super::{heading, node, row};
use crate::beam::node::Node;
use crate::supply::conda;
use crate::turnover;
use anyhow::{Context, Result};
use std::path::Path;
use std::time::Duration;

const ROUNDS: usize = 3;
const RUNS_UNDER_CHURN: usize = 1000;

pub fn run(beamsight: &Path) -> Result<()> {
    let plugins = conda::environment(&["rabbitmq-server=4.2"])?.join("lib/rabbitmq/plugins");
    let is_recon =
        |path: &&std::path::PathBuf| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with("recon-"));
    let plugins = xshell::Shell::new()?.read_dir(plugins)?;
    let recon = plugins.iter().find(is_recon).context("RabbitMQ has no recon")?.join("ebin");

    heading(&["`memory`", "CPU time", "`proc_count` and `bin_leak`", "Ratio", "The VM's CPU time meanwhile"]);
    for workload in ["bulk processes 100000", "traffic servers 100000"] {
        let mut vm = node(&format!("+P 2000000 -pa {}", recon.display()), &[workload])?;
        let mut round = |_| {
            let inside = from_inside(&mut vm)?;
            let before = Cost::of(vm.pid())?;
            let [time, ..] = measure(beamsight, &format!("memory --pid {}", vm.pid()))?;
            Ok([time, inside, time / inside, Cost::of(vm.pid())?.since(before).process * 1e3])
        };
        row(workload, &(0..ROUNDS).map(&mut round).collect::<Result<Vec<_>>>()?, [" ms", " ms", "", " ms"]);
    }

    heading(&["`memory`", "CPU time", "At ten times that", "Ratio", "Peak memory then", "With `--json`"]);
    for (workload, count) in [("bulk processes", 100_000), ("bulk rows", 1_000_000), ("bulk messages", 1_000_000)] {
        let [small, large] = [count, 10 * count].map(|count| node("+P 2000000", &[&format!("{workload} {count}")]));
        let (small, large) = (small?, large?);
        let round = |_| {
            let [time, ..] = measure(beamsight, &format!("memory --pid {}", small.pid()))?;
            let [large_time, _, memory] = measure(beamsight, &format!("memory --pid {}", large.pid()))?;
            let [.., json_memory] = measure(beamsight, &format!("memory --json --pid {}", large.pid()))?;
            Ok([time, large_time, large_time / time, memory, json_memory])
        };
        let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
        row(&format!("{workload} {count}"), &rounds, [" ms", " ms", "", " MiB", " MiB"]);
    }
    Ok(())
}

/// Milliseconds of the VM's CPU time.
fn from_inside(vm: &mut Node) -> Result<f64> {
    let before = Cost::of(vm.pid())?;
    vm.run("bulk recon")?;
    let time = Cost::of(vm.pid())?.since(before).process;
    // Its schedulers spin for a moment, and then free what it has left.
    std::thread::sleep(Duration::from_millis(500));
    Ok(time * 1e3)
}

pub fn under_churn(beamsight: &Path) -> Result<()> {
    let [incomplete, with_shapes] =
        turnover::survey_repeatedly(beamsight, &node("", &["turnover"])?, RUNS_UNDER_CHURN)?;
    println!(
        "{RUNS_UNDER_CHURN} runs passed. Of those in JSON, {incomplete} left something out, and {with_shapes} had shapes"
    );
    Ok(())
}
