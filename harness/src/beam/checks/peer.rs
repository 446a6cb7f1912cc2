//! perf on the same call trees, for comparison. It needs a VM that was restarted with `+JPperf true`.

use super::Job;
use super::call_trees::{CALLS, WIDE};
use crate::beam::node::Node;
use crate::checks::recording::FREQUENCY;
use anyhow::Result;
use std::collections::BTreeMap;
use xshell::{Shell, cmd};

/// Empty where perf does not run.
pub(super) fn perf(job: &Job) -> Result<BTreeMap<String, f64>> {
    let shell = Shell::new()?;
    let folder = shell.create_temp_dir()?;
    let data = folder.path().join("perf.data");
    let mut node = Node::start(&job.vm.erlang, &job.workloads, &["+JPperf".into(), "true".into()])?;
    let (pid, frequency) = (node.pid().to_string(), FREQUENCY.to_string());
    let mut shares = BTreeMap::new();
    for tree in [CALLS, WIDE] {
        node.run(tree.module)?;
        let record =
            cmd!(shell, "perf record -q -N -e cpu-clock -F {frequency} --call-graph fp -p {pid} -o {data} -- sleep 1");
        if record.quiet().ignore_stderr().run().is_err() {
            break;
        }
        let script = cmd!(shell, "perf script -i {data} -F ip,sym").quiet().ignore_stderr().read()?;
        let prefix = format!("{}:", tree.module);
        // A sample is a paragraph, leaf first, and a frame is an address and a symbol.
        let frames = |sample: &str| -> Vec<String> {
            let symbols = sample.lines().rev().filter_map(|line| line.trim().split_once(' '));
            let names = symbols.map(|(_, symbol)| symbol.trim_start_matches('$').trim_end_matches("-CodeInfoPrologue"));
            names.filter(|name| name.starts_with(&prefix)).map(String::from).collect()
        };
        let stacks: Vec<_> = script.split("\n\n").map(frames).filter(|frames| !frames.is_empty()).collect();
        let legal =
            stacks.iter().filter(|frames| tree.allows(&frames.iter().map(String::as_str).collect::<Vec<_>>())).count();
        if !stacks.is_empty() {
            shares.insert(format!("legal stacks: {}", tree.module), legal as f64 / stacks.len() as f64);
        }
    }
    Ok(shares)
}
