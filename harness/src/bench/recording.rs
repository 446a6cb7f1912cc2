//! A whole recording of OTP's compiler, beside perf's: CPU time, memory, and the time to the first sample.

use super::cost::{Cost, time_programs};
use super::{heading, node, row};
use crate::footprint::Footprint;
use crate::supply::host::{self, quietly};
use crate::supply::scratch;
use anyhow::{Context, Result, ensure};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};
use xshell::{Shell, cmd};

const ROUNDS: usize = 3;
const SECONDS: u64 = 20;
const FREQUENCY: u32 = 997;
const STARTS: usize = 9;

pub fn run(beamsight: &Path) -> Result<()> {
    let (_timing, perf, work) = (time_programs()?, host::require("perf", "linux-perf")?, scratch()?);
    let (mut ours, mut theirs, mut ratios) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let stock = node("", &["compiling"])?;
        let arguments = format!("record -p {} -F {FREQUENCY} -d {SECONDS} -o profile.svg", stock.pid());
        let own = measure(beamsight, &arguments, work.path(), true)?;
        drop(stock);
        let prepared = node("+JPperf true", &["compiling"])?;
        let arguments =
            format!("record -N -e cpu-clock --call-graph fp -p {} -F {FREQUENCY} -- sleep {SECONDS}", prepared.pid());
        let record = measure(&perf, &arguments, work.path(), false)?;
        let script = measure(&perf, "script", work.path(), false)?;
        ratios.push([own[0] / (record[0] + script[0]), own[1] / record[1].max(script[1])]);
        theirs.push([record[0] + script[0], record[1].max(script[1])]);
        ours.push(own);
    }
    heading(&["", "CPU time", "Peak memory"]);
    row("`beamsight record`", &ours, [" s", " MiB"]);
    row("`perf record` and `perf script`", &theirs, [" s", " MiB"]);
    row("Ratio", &ratios, [""; _]);

    let stock = node("", &["compiling"])?;
    heading(&["", "Time to the first sample"]);
    let starts = (0..STARTS).map(|_| Ok([first_sample(beamsight, stock.pid(), work.path())?]));
    row("`beamsight record`", &starts.collect::<Result<Vec<_>>>()?, [" ms"]);
    Ok(())
}

/// Seconds and MiB. Those of eBPF are added if the program `samples` for [`SECONDS`].
fn measure(program: &Path, arguments: &str, folder: &Path, samples: bool) -> Result<[f64; 2]> {
    let mut command = Command::new(host::require("time", "time")?);
    command.args(["-f", "%U %S %M", "-o", "usage"]).arg(program).args(arguments.split(' ')).current_dir(folder);
    let mut timer = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    let mut kernel = [0.0; 2];
    if samples {
        std::thread::sleep(Duration::from_secs(SECONDS));
        let pid = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", timer.id()))?.trim().parse()?;
        kernel = [Cost::of(pid)?.programs, Footprint::of(pid)?.in_kernel];
        ensure!(kernel[0] > 0.0, "the recording ended early");
    }
    ensure!(timer.wait()?.success(), "{} {arguments} failed", program.display());
    let usage = std::fs::read_to_string(folder.join("usage"))?;
    let usage = usage.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    Ok([usage[0] + usage[1] + kernel[0], usage[2] / 1024.0 + kernel[1]])
}

/// Milliseconds from the program's start, by the times in its capture.
fn first_sample(beamsight: &Path, pid: u32, folder: &Path) -> Result<f64> {
    let (shell, path, pid) = (Shell::new()?, folder.join("first.beamsight"), pid.to_string());
    let start = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos();
    quietly(cmd!(shell, "{beamsight} record -p {pid} -d 200ms -o {path}"))?;
    let capture = String::from_utf8_lossy(&std::fs::read(path)?).into_owned();
    let after = |text| capture.split_once(text)?.1.split(',').next()?.parse::<u128>().ok();
    let (began, first) = after("\"start_unix_ns\":").zip(after("\"sample\":[")).context("the capture has no sample")?;
    Ok((began + first - start) as f64 / 1e6)
}
