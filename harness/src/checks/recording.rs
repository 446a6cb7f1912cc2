//! One recording of a VM, which is cut into a profile for each workload.
//!
//! Attaching is slow under emulation. It also means that each workload's code and libraries are
//! loaded while the recording is under way.

use super::{Fault, Outcome};
use crate::faults::{self, SampleLog};
use crate::folded::Folded;
use anyhow::{Result, ensure};
use beamsight_engine::recorder::{Method, Mode, Recorder, Scope};
use beamsight_engine::registry::Registry;
use beamsight_engine::sampler::verifier_log;
use beamsight_profile::{Format, Profile, View};
use std::collections::BTreeMap;
use std::process::Command;
use std::time::{Duration, Instant};

/// A prime, so that no loop keeps step with the timer.
pub(crate) const FREQUENCY: u32 = 4999;

/// The ptrace sampler has a lower one, at which a thread still runs for most of the time.
pub(crate) fn frequency(ptrace: bool) -> u32 {
    if ptrace { 2999 } else { FREQUENCY }
}

const SETTLING: Duration = Duration::from_millis(50);

/// A workload that yields too few samples in this time fails its checks.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) struct Recording {
    pub recorder: Recorder,
    pub log: SampleLog,
    samples: u64,
    stop_reasons: BTreeMap<String, u64>,
}

impl Recording {
    pub fn attach(pid: u32, fault: Option<Fault>, ptrace: bool) -> Result<Self> {
        progress("attaching");
        let log = SampleLog::default();
        let method = if ptrace { Method::Ptrace(Default::default()) } else { Method::default() };
        let recorder = start(pid, Mode::Cpu(frequency(ptrace)), faults::runtimes(fault, &log), method)?;
        progress(&format!("attached; the verifier went through {:?} instructions", verified_instructions()));
        Ok(Self { recorder, log, samples: 0, stop_reasons: BTreeMap::new() })
    }

    /// Throws away what was recorded up to a moment after a workload has started.
    pub fn settle(&mut self) -> Result<()> {
        // Drain the last workload's samples first, so that they do not use up `SETTLING`.
        discard(&mut self.recorder);
        // The driver is still finishing, and a new library has yet to be noticed.
        let start = Instant::now();
        while start.elapsed() < SETTLING {
            self.recorder.poll(Duration::from_millis(10))?;
        }
        discard(&mut self.recorder);
        Ok(())
    }

    /// Records until there are `samples`.
    pub fn profile(&mut self, samples: u64) -> Result<Profile> {
        let start = Instant::now();
        while self.recorder.profile.samples < samples && start.elapsed() < PATIENCE {
            ensure!(self.recorder.poll(Duration::from_millis(25))?, "the VM died");
        }
        let profile = self.recorder.profile.take();
        self.samples += profile.samples;
        for (stop, count) in &profile.cut_short {
            *self.stop_reasons.entry(stop.text().into()).or_default() += count;
        }
        Ok(profile)
    }

    /// Notes how many samples were scored, and why any were cut short.
    pub fn finish(self, outcome: &mut Outcome) -> Recorder {
        (outcome.samples, outcome.stop_reasons) = (self.samples, self.stop_reasons);
        self.recorder
    }
}

/// If the kernel refuses a program, its reasons go to the console.
pub(crate) fn start(pid: u32, mode: Mode, registry: Registry, method: Method) -> Result<Recorder> {
    let recorder = Recorder::start(&Scope::Pids(vec![pid]), mode, registry, method);
    Ok(recorder.inspect_err(|error| println!("{}", verifier_log(error).unwrap_or_default()))?)
}

/// Throws away what has been recorded, and what is waiting in the kernel's buffer.
pub(crate) fn discard(recorder: &mut Recorder) {
    while recorder.sampler.drain(|_| ()) {}
    recorder.profile.take();
}

/// What `beamsight info --json` says of the VM.
pub(crate) fn details(recorder: &Recorder) -> serde_json::Value {
    recorder.vms[0].symbolizer.vm.details(&recorder.vms[0].target).json
}

/// How many samples most checks take.
pub(crate) fn wanted(emulated: bool) -> u64 {
    if emulated { 2000 } else { 5000 }
}

/// The standard output and standard error of a run of `beamsight`, which must succeed.
pub(crate) fn output_of(command: &mut Command) -> Result<(String, String)> {
    progress("running the binary");
    let output = command.env("BEAMSIGHT_VERIFIER_LOG", "1").output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        eprint!("{errors}");
    }
    ensure!(output.status.success(), "beamsight failed: {}", errors.lines().last().unwrap_or_default());
    Ok((String::from_utf8(output.stdout)?, errors.into()))
}

pub(crate) fn fold(profile: &Profile, view: View) -> Result<Folded> {
    let mut text = Vec::new();
    profile.write(Format::Folded, view, &mut text)?;
    Folded::parse(str::from_utf8(&text)?)
}

/// Shows on the console how far a cell came, should it hang.
pub(crate) fn progress(step: &str) {
    static START: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
    println!("{:7.2} s  {step}", START.elapsed().as_secs_f64());
}

/// For each of our programs, from Linux 5.16. The limit is a million.
fn verified_instructions() -> Vec<u32> {
    let files = std::fs::read_dir("/proc/self/fdinfo").into_iter().flatten().flatten();
    let count = |text: String| text.lines().find_map(|line| line.strip_prefix("verified_insns:")?.trim().parse().ok());
    files.filter_map(|file| count(std::fs::read_to_string(file.path()).ok()?)).collect()
}
