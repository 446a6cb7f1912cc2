//! A whole recording of OTP's compiler, beside perf's: CPU time, memory, and the time to the first sample.

use super::cost::{Cost, time_programs};
use super::{heading, node, row};
use crate::footprint::Footprint;
use crate::supply::host::{self, quietly};
use crate::supply::scratch;
use anyhow::{Context, Result, ensure};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};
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
        let peer = [record[0] + script[0], record[1] + script[1], record[2].max(script[2])];
        ratios.push(std::array::from_fn(|column| own[column] / peer[column]));
        theirs.push(peer);
        ours.push(own);
    }
    heading(&["", "User space and system calls", "With eBPF", "Peak memory"]);
    row("`beamsight record`", &ours, [" s", " s", " MiB"]);
    row("`perf record` and `perf script`", &theirs, [" s", " s", " MiB"]);
    row::<3>("Ratio", &ratios, [""; _]);

    let (idle, busy) = (node("", &[])?, node("", &["compiling"])?);
    let times = |time: &dyn Fn() -> Result<f64>| (0..STARTS).map(|_| Ok([time()?])).collect::<Result<Vec<_>>>();
    heading(&["", "From the program's start"]);
    row("The first sample of `record`", &times(&|| first_sample(beamsight, busy.pid(), work.path()))?, [" ms"]);
    row("The end of `dump`, of the compiler", &times(&|| dump(beamsight, busy.pid()))?, [" ms"]);
    drop(busy);
    row("The end of `dump`, of an idle node", &times(&|| dump(beamsight, idle.pid()))?, [" ms"]);
    Ok(())
}

/// Milliseconds from the program's start.
fn dump(beamsight: &Path, pid: u32) -> Result<f64> {
    let (shell, pid, start) = (Shell::new()?, pid.to_string(), Instant::now());
    quietly(cmd!(shell, "{beamsight} dump -p {pid}"))?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

/// The process's seconds, the same with those of eBPF, and MiB. eBPF counts if the program `samples` for [`SECONDS`].
fn measure(program: &Path, arguments: &str, folder: &Path, samples: bool) -> Result<[f64; 3]> {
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
    Ok([usage[0] + usage[1], usage[0] + usage[1] + kernel[0], usage[2] / 1024.0 + kernel[1]])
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
