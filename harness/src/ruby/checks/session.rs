//! One Ruby under one recording.

use super::Job;
use crate::checks::recording::{Recording, details, discard, fold, progress};
use crate::driven::Node;
use crate::folded::{Folded, Stack};
use anyhow::{Context, Result};
use beamsight_offsets::ruby::Minor;
use beamsight_profile::{GroupBy, Profile, View};
use std::time::Duration;

pub(super) struct Session<'a> {
    pub job: &'a Job,
    pub node: Node,
    pub recording: Recording,
    pub version: Minor,
}

impl<'a> Session<'a> {
    pub fn start(job: &'a Job) -> Result<Self> {
        progress("starting the VM");
        let node = job.vm.start(&job.workloads, &job.flags)?;
        let recording = Recording::attach(node.pid(), job.fault, job.ptrace)?;
        let version = details(&recording.recorder)["version"].as_str().and_then(|version| version.parse().ok());
        Ok(Self { job, node, recording, version: version.context("the VM has no version")? })
    }

    /// Starts a workload. Returns what it printed, and that many samples with their lines.
    pub fn measure(&mut self, workload: &str, samples: u64) -> Result<(Vec<String>, Folded)> {
        progress(workload);
        let printed = self.node.run(workload)?;
        self.recording.settle()?;
        Ok((printed, ruby_frames(&self.recording.profile(samples)?, None)?))
    }

    /// Records a workload that ends by itself. Returns what it printed.
    pub fn whole(&mut self, workload: &str) -> Result<(Vec<String>, Profile)> {
        progress(workload);
        self.node.run("")?;
        discard(&mut self.recording.recorder);
        let printed = std::thread::scope(|scope| {
            let running = scope.spawn(|| self.node.run(workload));
            while !running.is_finished() && self.recording.recorder.poll(Duration::from_millis(20))? {}
            self.recording.recorder.poll(Duration::ZERO)?;
            running.join().ok().context("the workload was lost")?
        })?;
        Ok((printed, self.recording.profile(0)?))
    }
}

/// With lines, and without the VM's own threads.
pub(super) fn ruby_frames(profile: &Profile, group_by: Option<GroupBy>) -> Result<Folded> {
    let mut view = View::default();
    (view.lines, view.vm_frames_only, view.group_by) = (true, true, group_by);
    Ok(fold(profile, view)?.filter(|stack| !stack.is_overhead()))
}

/// A frame's label, and its file and line.
pub(super) fn parts(frame: &str) -> (&str, Option<(&str, u32)>) {
    let split = || {
        let (label, location) = frame.strip_suffix(')')?.rsplit_once(" (")?;
        let (file, line) = location.rsplit_once(':')?;
        Some((label, Some((file, line.parse().ok()?))))
    };
    split().unwrap_or((frame, None))
}

pub(super) fn labels(stack: &Stack) -> Vec<&str> {
    stack.0.iter().map(|frame| parts(frame).0).collect()
}
