//! The stacks of the processes that were on a thread, whose saved state may be stale.
//!
//! There are three sources, each of which is tried only for the processes that still lack a stack:
//!
//! 1. The registers in `/proc`, for a process whose native thread is blocked.
//! 2. A short recording, for a process that is on a CPU. Only this needs eBPF.
//! 3. The saved state after all, where the runtime vouches for it.

use super::Rows;
use crate::attached::{AttachedVm, BlockedStack};
use crate::sampler::{Capacity, Sampler, Transport, Trigger, USUAL_TABLE_CHUNKS};
use crate::sweep::ProcessReader;
use beamsight_native::{KernelSymbols, Libraries};
use beamsight_process::{Result, Target};
use beamsight_profile::{FrameId, Frames, GVL, Kind, Process, UNKNOWN};
use beamsight_runtime::{Activity, GvlUse, ProcessTable};
use foldhash::HashMap;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread::spawn;
use std::time::{Duration, Instant};

/// In Hz, for the processes that are on a CPU.
const SAMPLING_FREQUENCY: u32 = 997;
const LONGEST_SAMPLING: Duration = Duration::from_millis(200);
/// How often that recording is checked for the stacks that are lacking.
const SAMPLING_POLL: Duration = Duration::from_millis(2);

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

    /// It reads the files of the VM's native code into `libraries`.
    pub fn fill_from_blocked_threads(&mut self, vm: &mut AttachedVm<impl Target>, libraries: &mut Libraries) {
        vm.read_mappings(libraries);
        for BlockedStack { stack, origin, .. } in vm.blocked_stacks(self.frames) {
            self.fill(origin.process.as_ref(), stack.frames);
        }
    }

    /// Uses the first two sources. Only the kernel can see the registers of a thread that is running.
    pub fn fill_from_live_threads(&mut self, vm: &mut AttachedVm) -> Result<()> {
        let (walk, trigger) = (vm.symbolizer.vm.info().walk, Trigger::Timer(SAMPLING_FREQUENCY));
        let load = move |table_chunks| {
            Sampler::load(trigger, Capacity { targets: 1, table_chunks }, vec![walk], Transport::Best)
        };
        let is_on_a_cpu = |&thread: &u32| vm.target.blocked_registers(thread).is_none();
        let early = vm.target.threads().iter().any(is_on_a_cpu).then(|| spawn(move || load(USUAL_TABLE_CHUNKS)));
        // No C frame of a live VM is shown.
        let mut libraries = Libraries::with_only_small_dwarf();
        self.fill_from_blocked_threads(vm, &mut libraries);
        let early = early.map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
        if self.is_empty() {
            return Ok(());
        }
        let chunks = libraries.chunks_used();
        let mut sampler = early.filter(|_| chunks <= USUAL_TABLE_CHUNKS).unwrap_or_else(|| load(chunks))?;
        sampler.support.check(vm.target.pid, vm.symbolizer.vm.info())?;
        sampler.upload(libraries.chunks_from(0))?;
        sampler.set_config(&vm.target, &vm.walk_config())?;
        sampler.start()?;
        let start = Instant::now();
        while !self.is_empty() && start.elapsed() < LONGEST_SAMPLING {
            sampler.wait(Vec::new(), SAMPLING_POLL);
            sampler.drain(|raw| {
                let (stack, origin) = vm.resolve(raw, &mut KernelSymbols::default(), self.frames);
                self.fill(origin.process.as_ref(), stack.frames);
            });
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
