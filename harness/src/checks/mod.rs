//! The checks of one cell: one VM, a series of workloads, and an oracle for each.

mod machine;
pub(crate) mod recording;
pub(crate) mod score;

pub use score::{Check, Verdict};

use crate::{beam, ruby};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// A deliberate defect, which must turn some check red.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// Offsets are changed after the check at attach, so that only the oracles can notice.
    WrongOffset,
    /// Stale pointers in the top Erlang frame are kept. In Ruby, compiled code keeps a stale line.
    BrokenWalk,
    /// Code is named by its address alone.
    StaleNames,
}

impl std::str::FromStr for Fault {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "wrong-offset" => Ok(Fault::WrongOffset),
            "broken-walk" => Ok(Fault::BrokenWalk),
            "stale-names" => Ok(Fault::StaleNames),
            _ => Err("expected wrong-offset, broken-walk or stale-names"),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Vm {
    Beam(beam::checks::Vm),
    Ruby(ruby::Ruby),
}

/// All that a cell needs, with paths as it sees them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job<V> {
    pub vm: V,
    pub flags: Vec<String>,
    pub workloads: PathBuf,
    pub beamsight: PathBuf,
    /// Emulated cells take fewer samples, and leave out single-stepping and perf.
    pub emulated: bool,
    /// Also profile the call trees with perf, for comparison.
    pub peer: bool,
    /// Also run the binary off CPU and across namespaces, which is slow under emulation.
    pub thorough: bool,
    /// Also run `trace`, which is slow to start under emulation.
    pub trace: bool,
    /// Also check `record --wall`, and whom `dump` says that processes wait on.
    pub wall: bool,
    /// Also check `memory`.
    pub memory: bool,
    /// Run the checks of CPU hotplug and lockdown, in place of all others.
    pub machine: bool,
    /// Sample with ptrace, and run only the checks of stacks and of `wall`.
    pub ptrace: bool,
    pub fault: Option<Fault>,
}

impl<V> Job<V> {
    /// For the command line of a recording.
    pub(crate) fn sampler_option(&self) -> &'static str {
        if self.ptrace { "--sampler=ptrace" } else { "--sampler=ebpf" }
    }
}

impl Job<Vm> {
    fn with<V>(&self, vm: V) -> Job<V> {
        let Job {
            flags,
            workloads,
            beamsight,
            emulated,
            peer,
            thorough,
            trace,
            wall,
            memory,
            machine,
            ptrace,
            fault,
            ..
        } = self.clone();
        Job { vm, flags, workloads, beamsight, emulated, peer, thorough, trace, wall, memory, machine, ptrace, fault }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// As `uname -r` gives it.
    pub kernel: String,
    /// The version of erts, or of Ruby.
    pub erts: String,
    pub stack: String,
    /// The table that fitted, or `inferred`.
    pub offsets: String,
    pub checks: Vec<Check>,
    pub samples: u64,
    pub stop_reasons: BTreeMap<String, u64>,
    /// perf's share of legal stacks, by check.
    pub perf: BTreeMap<String, f64>,
    /// What kept the checks from running to their end.
    pub error: Option<String>,
}

impl Outcome {
    /// Notes which VM the recorder found.
    pub(crate) fn identify(&mut self, recorder: &beamsight_engine::recorder::Recorder) {
        let details = recording::details(recorder);
        let text = |name: &str| details[name].as_str().map(String::from);
        self.erts = text("erts").or(text("version")).unwrap_or_default();
        (self.stack, self.offsets) = (text("stack").unwrap_or_default(), text("table").unwrap_or("inferred".into()));
    }

    pub fn passed(&self) -> bool {
        let has = |verdict| self.checks.iter().any(|check| check.verdict == verdict);
        self.error.is_none() && has(Verdict::Passed) && !has(Verdict::Failed)
    }
}

pub fn run(job: &Job<Vm>) -> Outcome {
    let mut outcome =
        Outcome { kernel: rustix::system::uname().release().to_string_lossy().into(), ..Outcome::default() };
    let result = match &job.vm {
        Vm::Beam(vm) => beam::checks::run(&job.with(vm.clone()), &mut outcome),
        Vm::Ruby(ruby) if job.machine => machine::run(&job.with(ruby.clone()), &mut outcome),
        Vm::Ruby(ruby) => ruby::checks::run(&job.with(ruby.clone()), &mut outcome),
    };
    outcome.error = result.err().map(|error| format!("{error:#}"));
    outcome
}
