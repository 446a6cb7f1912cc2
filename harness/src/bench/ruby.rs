//! The CPU time of one sample of a Ruby stack of 50 frames, beside rbspy's.

use super::cost::{Cost, interrupted_share, spread, time_programs};
use crate::folded::Folded;
use crate::ruby::{Ruby, workloads};
use crate::supply::{conda, scratch};
use anyhow::{Result, ensure};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub(super) const RBSPY: &str = "rbspy=0.45.0";
const VERSIONS: [&str; 2] = ["3.1.2", "3.4.8"];
const WORKLOADS: [&str; 2] = ["computing", "allocating"];
pub(super) const DEPTH: usize = 50;

const FREQUENCY: u32 = 100;
const ROUNDS: usize = 3;
/// Of each recording, the time in which the profiler attaches, the time that is measured, and the rest.
const SECONDS: [u64; 3] = [2, 5, 1];

pub fn run(beamsight: &Path) -> Result<()> {
    let (_timing, rbspy) = (time_programs()?, conda::environment(&[RBSPY])?.join("bin/rbspy"));
    super::heading(&["Ruby", "Workload", "eBPF", "Process", "rbspy", "Ratio", "Timer interrupt", "Ratio with it"]);
    for version in VERSIONS {
        let ruby = Ruby(vec![conda::environment(&[&format!("ruby={version}")])?.join("bin/ruby")]);
        let mut node = ruby.start(&workloads()?, &[])?;
        let interrupt = interrupt(beamsight, node.pid())?;
        for workload in WORKLOADS {
            node.run(&format!("tower {DEPTH} {workload}"))?;
            let mut rounds = Vec::new();
            for _ in 0..ROUNDS {
                let ours = per_sample(beamsight, &["--format=folded", "--frequency"], "--output", node.pid())?;
                let theirs = per_sample(&rbspy, &["--silent", "--format=collapsed", "--rate"], "--file", node.pid())?;
                let (sum, peer) = (ours.programs + ours.process, theirs.process);
                rounds.push([ours.programs, ours.process, peer, peer / sum, interrupt, peer / (sum + interrupt)]);
            }
            let cell = |index: usize| match spread(rounds.iter().map(|round| round[index]).collect()) {
                [median, least, most] if [3, 5].contains(&index) => format!("1/{median:.0} ({least:.0} to {most:.0})"),
                [median, ..] => format!("{:.1} µs", median * 1e6),
            };
            println!("| {version} | {workload} | {} |", Vec::from_iter((0..6).map(cell)).join(" | "));
        }
    }
    Ok(())
}

fn record(program: &Path, options: &[&str], frequency: u32, seconds: u64, pid: u32) -> Command {
    let mut command = Command::new(program);
    command.arg("record").args(options).args([
        frequency.to_string(),
        format!("--duration={seconds}"),
        format!("--pid={pid}"),
    ]);
    command.stdout(Stdio::null()).stderr(Stdio::null());
    command
}

fn finish(mut profiler: Child) -> Result<()> {
    ensure!(profiler.wait()?.success(), "a profiler failed");
    Ok(())
}

/// The seconds that one tick of beamsight's timer takes from a thread that is not sampled. `pid` is idle.
fn interrupt(beamsight: &Path, pid: u32) -> Result<f64> {
    const TICKS: u32 = 2000;
    let quiet = interrupted_share();
    let profiler = record(beamsight, &["--output=-", "--frequency"], TICKS, 2, pid).spawn()?;
    std::thread::sleep(Duration::from_millis(700));
    let loud = interrupted_share();
    finish(profiler).map(|()| (loud - quiet) / f64::from(TICKS))
}

/// `options` end in the one for the rate.
fn per_sample(program: &Path, options: &[&str], output_option: &str, pid: u32) -> Result<Cost> {
    let (work, total) = (scratch()?, SECONDS.iter().sum());
    let output = work.path().join("profile.folded");
    // rbspy keeps its raw data under the home folder.
    let mut command = record(program, options, FREQUENCY, total, pid);
    let profiler =
        command.arg(output_option).arg(&output).env("HOME", work.path()).env_remove("XDG_CACHE_HOME").spawn()?;
    std::thread::sleep(Duration::from_secs(SECONDS[0]));
    let before = Cost::of(profiler.id())?;
    std::thread::sleep(Duration::from_secs(SECONDS[1]));
    let cost = Cost::of(profiler.id())?.since(before);
    finish(profiler)?;

    let profile = Folded::parse(&std::fs::read_to_string(output)?)?;
    let deep = profile.count(|stack| stack.0.len() >= DEPTH);
    ensure!(
        deep * 10 >= profile.total() * 9 && deep >= 100,
        "{} did not see the stack: {:?}",
        program.display(),
        profile.examples()
    );
    let samples = profile.total() as f64 * SECONDS[1] as f64 / total as f64;
    Ok(Cost { process: cost.process / samples, programs: cost.programs / samples })
}
