//! A run of `beamsight trace` around a workload.

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;
use std::io::{BufRead, BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};

pub struct Tracing {
    pub child: Child,
    errors: BufReader<ChildStderr>,
    output: std::fs::File,
}

/// A line of `--json`: an event, a histogram or a count of lost events.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Line {
    pub kind: String,
    pub process: Option<String>,
    pub name: Option<String>,
    pub function: String,
    pub duration_ns: u64,
    pub unfinished: Option<String>,
    pub bytes: u64,
    pub referenced_bytes: u64,
    pub inexact: Option<String>,
    pub to: String,
    pub via: String,
    pub stack: Vec<String>,
    pub count: u64,
    pub measured: u64,
    pub traced_ns: Option<u64>,
}

impl Line {
    pub fn has(&self, frame: &str) -> bool {
        self.stack.iter().any(|own| own == frame)
    }
}

impl Tracing {
    /// Returns once the probes are set. The error has what the profiler said.
    pub fn start(beamsight: &Path, arguments: &str, pid: u32) -> Result<Self> {
        let output = tempfile::tempfile()?;
        let mut command = Command::new(beamsight);
        command
            .arg("trace")
            .args(arguments.split_whitespace())
            .arg(format!("--pid={pid}"))
            .env("BEAMSIGHT_VERIFIER_LOG", "1");
        let mut child = command.stdout(output.try_clone()?).stderr(Stdio::piped()).spawn()?;
        let mut errors = BufReader::new(child.stderr.take().context("the profiler has no standard error")?);
        let said = Vec::from_iter(
            errors.by_ref().lines().map_while(Result::ok).take_while(|line| !line.starts_with("Tracing")),
        );
        if said.last().is_some_and(|line| !line.starts_with("note: ")) {
            child.wait()?;
            bail!("{}", said[said.len().saturating_sub(30)..].join("\n"));
        }
        Ok(Self { child, errors, output })
    }

    /// As Ctrl-C does. Returns its standard output.
    pub fn stop(self) -> Result<String> {
        self.end().map(|(printed, _)| printed)
    }

    /// As [`Self::stop`], with its standard error too.
    pub fn end(mut self) -> Result<(String, String)> {
        kill_process(Pid::from_child(&self.child), Signal::INT)?;
        let said = std::io::read_to_string(&mut self.errors)?;
        ensure!(self.child.wait()?.success(), "the trace failed: {said}");
        self.output.rewind()?;
        Ok((std::io::read_to_string(&mut self.output)?, said))
    }

    /// Returns its events, and its histograms. Nothing may have been lost or left out.
    pub fn lines(self) -> Result<(Vec<Line>, Vec<Line>)> {
        let all = self.stop()?.lines().map(serde_json::from_str).collect::<Result<Vec<Line>, _>>()?;
        ensure!(all.iter().all(|line| line.kind != "lost"), "events were lost");
        ensure!(all.iter().all(|line| line.kind != "coverage"), "the budget allowed only a part of the time");
        Ok(all.into_iter().filter(|line| line.kind != "routes").partition(|line| line.kind != "histogram"))
    }
}

/// Whether each duration is within 5% or 50 µs of the one that was printed.
pub fn durations_agree(events: &[Line], printed: &[String]) -> bool {
    let agrees = |(event, own): (&Line, &String)| {
        own.parse().is_ok_and(|own: u64| event.duration_ns.abs_diff(own) <= (own / 20).max(50_000))
    };
    events.len() == printed.len() && events.iter().zip(printed).all(agrees)
}

/// That of `beam.smp`, as the VM has it in memory, where a uprobe shows.
pub fn machine_code(pid: u32) -> Vec<u8> {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).expect("the VM is running");
    let memory = std::fs::File::open(format!("/proc/{pid}/mem")).expect("the VM is running");
    let read = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let (start, end) = (u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
        let mut code = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut code, start).ok().map(|()| code)
    };
    let parts = maps.lines().filter(|line| line.contains("r-xp") && line.ends_with("beam.smp"));
    parts.map(read).collect::<Option<Vec<_>>>().expect("its code can be read").concat()
}
