//! The stacks of the processes that were on a thread, whose saved state may be stale.
//!
//! There are three sources, each of which is tried only for the processes that still lack a stack:
//!
//! 1. The registers in `/proc`, for a process whose native thread is blocked.
//! 2. A short recording, for a process that is on a CPU. Only this needs eBPF.
//! 3. The saved state after all, where the runtime vouches for it.

use super::Rows;
use crate::attached::{AttachedVm, BlockedStack};
use crate::recorder::{Mode, Recorder, Scope};
use crate::registry::Registry;
use crate::sampler::Transport;
use crate::sweep::ProcessReader;
use beamsight_native::Libraries;
use beamsight_process::{Result, Target};
use beamsight_profile::{Frame, FrameId, Frames, GVL, Kind, Process, UNKNOWN};
use beamsight_runtime::{Activity, GvlUse, ProcessTable};
use foldhash::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// In Hz, for the processes that are on a CPU.
const SAMPLING_FREQUENCY: u32 = 997;
const LONGEST_SAMPLING: Duration = Duration::from_millis(200);
/// How often that recording is checked for the stacks that are lacking.
const SAMPLING_POLL: Duration = Duration::from_millis(10);

/// The rows that lack a stack.
pub(super) struct Lacking<'a> {
    rows: &'a mut Rows,
    frames: &'a mut Frames,
    /// The index of each, by the pid of its process.
    indices: HashMap<Option<Arc<str>>, usize>,
}

impl<'a> Lacking<'a> {
    pub fn new(rows: &'a mut Rows, table: &dyn ProcessTable, frames: &'a mut Frames) -> Self {
        let lacking = rows.iter().enumerate().filter(|(_, row)| {
            matches!(row.activity, Activity::Running | Activity::OnThread) || rows.stack(row).is_empty()
        });
        let indices = lacking.map(|(index, row)| (table.pid(row.id), index)).collect();
        Self { rows, frames, indices }
    }

    pub fn is_empty(&self) -> bool {
        self.indices.is_empty()
    }

    pub fn fill_from_blocked_threads(&mut self, vm: &mut AttachedVm<impl Target>) {
        if self.is_empty() {
            return;
        }
        vm.read_mappings(&mut Libraries::default());
        for BlockedStack { stack, origin, .. } in vm.blocked_stacks(self.frames) {
            self.fill(origin.process.as_ref(), stack.frames);
        }
    }

    /// Records the VM until no stack is lacking. Only the kernel can see the registers of a thread that is running.
    pub fn fill_by_sampling(&mut self, pid: u32, registry: &Registry) -> Result<()> {
        let mut recorder = Recorder::start(
            &Scope::Pids(vec![pid]),
            Mode::LeanCpu(SAMPLING_FREQUENCY),
            registry.clone(),
            Transport::Best,
        )?;
        let start = Instant::now();
        while !self.is_empty() && start.elapsed() < LONGEST_SAMPLING && recorder.poll(SAMPLING_POLL)? {
            let profile = recorder.profile.take();
            for sample in profile.sums() {
                let stack =
                    profile.stack(sample.place).map(|frame: &Frame| self.frames.intern(frame.clone())).collect();
                self.fill(profile.origin(sample.place).process.as_ref(), stack);
            }
        }
        Ok(())
    }

    /// Gives the VM's frames in `stack` to the row of `process`, if that row has no stack yet.
    fn fill(&mut self, process: Option<&Process>, mut stack: Vec<FrameId>) {
        let Some(process) = process else { return };
        let Some(index) = self.indices.remove(&process.pid) else { return };
        stack.retain(|&frame| self.frames.get(frame).kind.is_vm() && &*self.frames.get(frame).name != GVL);
        self.rows.set_stack(index, stack.into());
        // The first reading may lack the process's label, if its heap was changing then.
        self.rows.set_names(index, process);
    }

    /// Reads each process that still has no stack once more, since it may have been scheduled out by now. Then ends the
    /// stack of each that waits for the GVL with that marker.
    pub fn finish(self, reader: &mut ProcessReader, vm: &mut AttachedVm<impl Target>) {
        let Self { rows, frames, indices } = self;
        for index in indices.into_values() {
            if rows.stack(&rows[index]).is_empty() {
                let again = reader.read_by_id(vm, rows[index].id, rows[index].slot, frames);
                let stack = again.and_then(|(_, reading)| reading.stack).filter(|stack| !stack.is_empty());
                rows.set_stack(index, stack.unwrap_or_else(|| [frames.named(Kind::Marker, UNKNOWN)].into()));
            }
        }
        for index in 0..rows.len() {
            if matches!(rows.gvl(&rows[index]), Some(GvlUse::Waits(_))) {
                rows.set_stack(index, [rows.stack(&rows[index]), &[frames.named(Kind::Marker, GVL)]].concat().into());
            }
        }
    }
}
