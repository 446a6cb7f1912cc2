//! A run of `beamsight record --wall` that lasts for as long as its caller's workload does.

use crate::checks::recording::fold;
use crate::folded::Folded;
use anyhow::{Context, Result, ensure};
use beamsight_profile::formats::capture;
use beamsight_profile::{GroupBy, Profile, View};
use rustix::process::{Pid, Signal, kill_process};
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::process::{Command, Stdio};

pub struct WallClock {
    pub profile: Profile,
    /// With only the VM's frames, under the name of each process. Counts are microseconds.
    pub stacks: Folded,
    /// What it printed at the end.
    pub summary: String,
}

/// Records the VM `pid`, with these further `options`, while `work` runs. That is given the profiler's pid.
pub fn record<T>(
    beamsight: &Path,
    pid: u32,
    options: &str,
    work: impl FnOnce(u32) -> Result<T>,
) -> Result<(T, WallClock)> {
    let file = tempfile::Builder::new().suffix(".beamsight").tempfile()?;
    let mut command = Command::new(beamsight);
    command.args(["record", "--wall", &format!("--pid={pid}"), "-o"]).arg(file.path()).args(options.split_whitespace());
    let mut child = command.env_remove("SUDO_UID").env_remove("SUDO_GID").stderr(Stdio::piped()).spawn()?;
    let mut errors = BufReader::new(child.stderr.take().context("it has no standard error")?);
    let mut said = String::new();
    while !said.contains("Recording ") && errors.read_line(&mut said)? > 0 {}
    ensure!(said.contains("Recording "), "beamsight failed: {said}");

    let result = work(child.id());
    kill_process(Pid::from_child(&child), Signal::INT)?;
    let mut summary = String::new();
    errors.read_to_string(&mut summary)?;
    ensure!(child.wait()?.success(), "beamsight failed: {summary}");
    let selection = capture::Selection { keeps_timeline: true, ..Default::default() };
    let profile = capture::read(&std::fs::read(file.path())?[..], 0, selection)?.profiles.remove(0);
    let mut view = View::default();
    (view.group_by, view.vm_frames_only) = (Some(GroupBy::Process), true);
    Ok((result?, WallClock { stacks: fold(&profile, view)?, profile, summary }))
}

impl WallClock {
    /// Whether the time of the stacks that have all of `frames`, with `;` between them, is within sampling error of `truth_us`.
    ///
    /// Each sample is an independent draw with a weight, so the variance of their sum is at most about the sum of the
    /// squared weights. At 4.5 standard deviations, chance alone fails one test in 150,000.
    pub fn agrees(&self, frames: &str, truth_us: u64) -> Result<(), String> {
        let has_frames = |place| frames.split(';').all(|name| self.profile.stack(place).any(|own| &*own.name == name));
        let samples = self.profile.in_order().into_iter().filter(|sample| has_frames(sample.place));
        let weights_us = Vec::from_iter(samples.map(|sample| sample.weight as f64 / 1e3));
        let sum: f64 = weights_us.iter().sum();
        let error = 4.5 * weights_us.iter().map(|weight| weight * weight).sum::<f64>().sqrt();
        let text = format!("{frames}: {:.0} ± {:.0} ms, for {} ms", sum / 1e3, error / 1e3, truth_us / 1000);
        println!("{text}");
        // An error of more than half would let almost anything pass.
        if (sum - truth_us as f64).abs() <= error && 2.0 * error <= sum { Ok(()) } else { Err(text) }
    }
}
