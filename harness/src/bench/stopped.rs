//! For how much of its time the ptrace sampler keeps a busy thread from running, beside rbspy.

use super::ruby::{DEPTH, RBSPY};
use super::{heading, node, row};
use crate::folded::Folded;
use crate::ruby::{Ruby, workloads};
use crate::supply::{conda, scratch};
use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const ROUNDS: usize = 3;
/// Of each recording, the time in which the profiler attaches, the time that is measured, and the rest.
const MILLISECONDS: [u64; 3] = [1000, 2500, 500];

pub fn run(beamsight: &Path) -> Result<()> {
    let ours = |pid| recorded(beamsight, "--sampler=ptrace --format=folded --frequency=99 --output", pid);
    heading(&["Erlang, at 99 Hz", "Not sampled", "ptrace", "Each sample"]);
    for workload in ["calls", "deep narrow 900", "natives match", "natives gc"] {
        let node = node("+S 1", &[workload])?;
        let round = || Ok((idle_share(node.pid())?, ours(node.pid())?));
        let round =
            |_| round().map(|(alone, sampled)| [100.0 * alone, 100.0 * sampled, (sampled - alone) * 1e6 / 99.0]);
        row(workload, &(0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?, ["%", "%", " µs"]);
    }

    let rbspy = conda::environment(&[RBSPY])?.join("bin/rbspy");
    let theirs = |pid| recorded(&rbspy, "--silent --format=collapsed --rate=99 --file", pid);
    heading(&["Ruby, at 99 Hz", "Not sampled", "ptrace", "rbspy", "Ratio"]);
    let mut node = Ruby(vec![conda::environment(&["ruby=3.4.8"])?.join("bin/ruby")]).start(&workloads()?, &[])?;
    for workload in ["computing", "allocating"] {
        node.run(&format!("tower {DEPTH} {workload}"))?;
        let round = || Ok([idle_share(node.pid())?, ours(node.pid())?, theirs(node.pid())?].map(|share| 100.0 * share));
        let round = |_| round().map(|[alone, ours, theirs]| [alone, ours, theirs, (ours - alone) / (theirs - alone)]);
        row(workload, &(0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?, ["%", "%", "%", ""]);
    }
    Ok(())
}

/// [`idle_share`] during a recording. `options` end in the one for the output.
fn recorded(program: &Path, options: &str, pid: u32) -> Result<f64> {
    let (work, seconds) = (scratch()?, MILLISECONDS.iter().sum::<u64>() / 1000);
    let (mut command, output) = (Command::new(program), work.path().join("profile.folded"));
    command.args(["record", &format!("--pid={pid}"), &format!("--duration={seconds}")]).args(options.split(' '));
    // rbspy keeps its raw data under the home folder.
    command.arg(&output).env("HOME", work.path()).env_remove("XDG_CACHE_HOME");
    let mut profiler = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    std::thread::sleep(Duration::from_millis(MILLISECONDS[0]));
    let share = idle_share(pid)?;
    ensure!(profiler.wait()?.success(), "{} failed", program.display());
    let samples = Folded::parse(&std::fs::read_to_string(output)?)?.total();
    ensure!(samples >= 80 * seconds, "{} took only {samples} samples", program.display());
    Ok(share)
}

/// The share of the time in which the busiest thread of a process is not on a CPU: it is stopped, or waits to run again.
fn idle_share(pid: u32) -> Result<f64> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task"))?.flatten().map(|thread| thread.path());
    let busiest: PathBuf = threads.max_by_key(|thread| cpu_time(thread)).context("it has no thread")?;
    // The kernel adds to a running thread's time only at its tick, so each reading waits for that.
    let reading = || {
        let stale = cpu_time(&busiest)?;
        std::iter::from_fn(|| cpu_time(&busiest)).find(|&time| time != stale).map(|time| (time, Instant::now()))
    };
    let (ran_before, start) = reading().context("it has exited")?;
    std::thread::sleep(Duration::from_millis(MILLISECONDS[1]));
    let (ran, end) = reading().context("it has exited")?;
    Ok(1.0 - (ran - ran_before).as_secs_f64() / (end - start).as_secs_f64())
}

fn cpu_time(thread: &Path) -> Option<Duration> {
    std::fs::read_to_string(thread.join("schedstat")).ok()?.split(' ').next()?.parse().ok().map(Duration::from_nanos)
}
