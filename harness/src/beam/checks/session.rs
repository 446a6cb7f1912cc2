//! One Erlang VM under one recording.

use super::Job;
use crate::beam::node::Node;
use crate::checks::recording::{Recording, fold, output_of, progress, wanted};
use crate::folded::Folded;
use anyhow::{Context, Result};
use beamsight_engine::recorder::Recorder;
use beamsight_profile::{Profile, View};
use rustix::process::{Pid, Signal, kill_process};
use std::process::Command;

pub(super) struct Session<'a> {
    pub job: &'a Job,
    pub node: Node,
    recording: Option<Recording>,
}

impl<'a> Session<'a> {
    pub fn start(job: &'a Job) -> Result<Self> {
        progress("starting the VM");
        Ok(Self { job, node: Node::start(&job.vm.erlang, &job.workloads, &job.flags)?, recording: None })
    }

    pub fn wanted(&self) -> u64 {
        wanted(self.job.emulated)
    }

    pub fn attach(&mut self) -> Result<()> {
        self.recording = Some(Recording::attach(self.node.pid(), self.job.fault, self.job.ptrace)?);
        Ok(())
    }

    pub fn detach(&mut self) -> Result<Recording> {
        self.recording.take().context("the session is not attached")
    }

    pub fn recording(&mut self) -> Result<&mut Recording> {
        self.recording.as_mut().context("the session is not attached")
    }

    pub fn recorder(&mut self) -> Result<&mut Recorder> {
        Ok(&mut self.recording()?.recorder)
    }

    /// Runs the `beamsight` binary on the VM, and returns its standard output.
    pub fn beamsight(&self, arguments: &[&str]) -> Result<String> {
        Ok(output_of(Command::new(&self.job.beamsight).args(arguments).arg(format!("--pid={}", self.node.pid())))?.0)
    }

    /// Like [`Self::beamsight`], while the VM is stopped.
    pub fn stopped(&self, arguments: &[&str]) -> Result<String> {
        let pid = Pid::from_raw(self.node.pid() as i32).context("the VM has no pid")?;
        kill_process(pid, Signal::STOP)?;
        let output = self.beamsight(arguments);
        kill_process(pid, Signal::CONT)?;
        output
    }

    /// Starts a workload, and throws away what was recorded up to then. Returns what it printed.
    pub fn run(&mut self, workload: &str) -> Result<Vec<String>> {
        progress(workload);
        let printed = self.node.run(workload)?;
        self.recording()?.settle().map(|()| printed)
    }

    /// Like [`Self::run`], with the timer off until the workload has started. In an emulated guest the walk of a deep
    /// stack takes longer than the timer's period, so a VM that has one would take many seconds to answer.
    pub fn run_unsampled(&mut self, workload: &str) -> Result<Vec<String>> {
        self.recorder()?.sampler.stop();
        let printed = self.run(workload)?;
        self.recorder()?.sampler.start()?;
        Ok(printed)
    }

    /// Records until there are `samples`.
    pub fn profile(&mut self, samples: u64) -> Result<Profile> {
        self.recording()?.profile(samples)
    }

    pub fn measure(&mut self, workload: &str, samples: u64) -> Result<Folded> {
        self.run(workload)?;
        fold(&self.profile(samples)?, View::default())
    }
}
