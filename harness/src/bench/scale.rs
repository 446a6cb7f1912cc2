//! What `serve` costs at 99 Hz while OTP's compiler runs, in a VM of the usual size and at ten times that.

use super::cost::{Cost, time_programs};
use super::{heading, node, row};
use crate::footprint::Footprint;
use crate::serving::Serving;
use anyhow::Result;
use std::path::Path;
use std::time::Duration;

/// A name, how many VMs there are, their flags, what each is given before the first starts to compile,
/// and further options of `serve`.
const SIZES: [(&str, usize, &str, &str, &str); 6] = [
    ("One VM", 1, "", "", ""),
    ("One VM, with `--subprocesses`", 1, "", "", "--subprocesses"),
    ("20,000 more modules", 1, "", "bulk modules 20000", ""),
    ("A million idle processes", 1, "+P 2000000", "bulk processes 1000000", ""),
    ("64 schedulers", 1, "+S 64:64", "", ""),
    ("50 VMs, one of them busy", 50, "", "", ""),
];

const SETTLING: Duration = Duration::from_secs(10);
const ROUNDS: usize = 3;
const ROUND: Duration = Duration::from_secs(5);

pub fn run(beamsight: &Path) -> Result<()> {
    let (_timing, mut usual) = (time_programs()?, None);
    heading(&["", "eBPF", "Process", "Of a core, per busy core", "Ratio", "Peak memory"]);
    for (name, count, flags, bulk, options) in SIZES {
        let mut nodes = (0..count).map(|_| node(flags, &[bulk])).collect::<Result<Vec<_>>>()?;
        nodes[0].run("compiling")?;
        let pids = Vec::from_iter(nodes.iter().map(|node| node.pid().to_string())).join(",");
        let serving = Serving::start(beamsight, &format!("--pid {pids} {options}"))?;
        serving.profile(SETTLING.as_secs_f64())?;
        let mut rounds = (0..ROUNDS).map(|_| round(&serving)).collect::<Result<Vec<_>>>()?;
        let usual = *usual.get_or_insert(super::cost::spread(rounds.iter().map(|round| round[2]).collect())[0]);
        rounds.iter_mut().for_each(|round| round[3] = round[2] / usual);
        row(name, &rounds, [" µs", " µs", "%", "", " MiB"]);
    }
    Ok(())
}

fn round(serving: &Serving) -> Result<[f64; 5]> {
    let samples = || anyhow::Ok(serving.metrics()?["beamsight_samples_total"]);
    let (first, before) = (samples()?, Cost::of(serving.pid())?);
    std::thread::sleep(ROUND);
    let count = samples()? - first;
    let Cost { programs, process } = Cost::of(serving.pid())?.since(before);
    let memory = Footprint::of(serving.pid())?;
    let share = (programs + process) / count * 99.0 * 100.0;
    Ok([programs / count * 1e6, process / count * 1e6, share, 0.0, memory.most_resident + memory.in_kernel])
}
