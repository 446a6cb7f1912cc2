//! The throughput that each probe leaves to a workload built to be its worst case, with default settings.

use super::cost::spread;
use crate::beam::node::Node;
use crate::beam::workloads;
use anyhow::{Context, Result, ensure};
use beamsight_offsets::Arch;
use rustix::process::{Pid, Signal, kill_process};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const ROUNDS: usize = 3;
const UNTRACED: Duration = Duration::from_millis(500);
const TRACED: Duration = Duration::from_secs(3);
const BAR: f64 = 0.85;

/// A kind of `storm.erl`, and the command that it is the worst case of.
const CASES: [(&str, &str); 12] = [
    ("call", "trace calls storm:called/1"),
    ("read", "trace calls storm:cold/0"),
    ("native", "trace calls harness_*"),
    ("send", "trace sends"),
    ("send", "trace sends --min-bytes 100000"),
    ("copy", "trace copies"),
    ("gc", "trace gc"),
    ("yield", "trace schedules"),
    ("syscall", "trace syscalls getpid"),
    ("syscall", "trace syscalls fsync"),
    ("allocate", "trace allocations"),
    ("read", "record --off-cpu -f capture -o -"),
];

#[derive(Clone, Copy, PartialEq)]
enum Circumstance {
    Usual,
    /// Its output is a pipe that nobody reads.
    Blocked,
    /// It gets SIGSTOP as soon as its probes are in.
    Stopped,
}

pub fn run(beamsight: &Path) -> Result<()> {
    let mut node = super::node("", &[&format!("natives load {}", workloads::nif(Arch::HOST, true)?.display())])?;
    super::heading(&["Command", "Workload", "Throughput kept", "With the output blocked", "With beamsight stopped"]);
    let mut least: f64 = 1.0;
    for (kind, arguments) in CASES {
        node.run(&format!("storm start {kind}"))?;
        let round = |_| {
            let [usual, blocked, stopped] = [Circumstance::Usual, Circumstance::Blocked, Circumstance::Stopped]
                .map(|circumstance| kept(beamsight, &mut node, arguments, circumstance));
            Ok([usual?, blocked?, stopped?].map(|share| 100.0 * share))
        };
        let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
        super::row(&format!("`{arguments}` | {kind}"), &rounds, ["%"; 3]);
        let median = |column: usize| spread(rounds.iter().map(|round| round[column] / 100.0).collect())[0];
        least = (0..3).map(median).fold(least, f64::min);
    }
    ensure!(least >= BAR, "a workload kept only {:.0}% of its throughput", 100.0 * least);
    Ok(())
}

/// The throughput while it is traced, beside the mean of that just before and just after.
fn kept(beamsight: &Path, node: &mut Node, arguments: &str, circumstance: Circumstance) -> Result<f64> {
    let before = throughput(node, UNTRACED)?;
    let mut command = Command::new(beamsight);
    command.args(arguments.split(' ')).arg(format!("--pid={}", node.pid())).stderr(Stdio::piped());
    let mut child =
        command.stdout(if circumstance == Circumstance::Blocked { Stdio::piped() } else { Stdio::null() }).spawn()?;
    let mut said = BufReader::new(child.stderr.take().context("the profiler has no standard error")?).lines();
    let first = said.find(|line| !line.as_ref().is_ok_and(|line| line.starts_with("note: "))).transpose()?;
    ensure!(first.as_ref().is_some_and(|line| line.ends_with("until Ctrl-C")), "`{arguments}` said {first:?}");
    if circumstance == Circumstance::Stopped {
        kill_process(Pid::from_child(&child), Signal::STOP)?;
    }
    let traced = throughput(node, TRACED);
    ensure!(child.try_wait()?.is_none(), "`{arguments}` ended by itself");
    child.kill().and(child.wait())?;
    Ok(2.0 * traced? / (before + throughput(node, UNTRACED)?))
}

fn throughput(node: &mut Node, time: Duration) -> Result<f64> {
    let mut count = || Ok::<_, anyhow::Error>((node.run("storm count")?.concat().parse::<f64>()?, Instant::now()));
    let (first, start) = count()?;
    std::thread::sleep(time);
    count().map(|(last, end)| (last - first) / (end - start).as_secs_f64())
}
