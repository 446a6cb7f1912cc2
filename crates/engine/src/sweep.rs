//! Reads the processes of one VM from their saved state. A pass over some or all of them is a *sweep*.
//!
//! `dump`, `top` and `record --wall` differ in which processes they read and when. All read them through this.

use crate::attached::AttachedVm;
use beamsight_process::{ProcessError, ReadBudget, Result, Target};
use beamsight_profile::{Frames, Process};
use beamsight_runtime::{Activity, Context, Entry, ProcessTable, Reading, Walker};

/// How many pages of the table a sweep of all processes lists at a time.
pub(crate) const PAGES_PER_STEP: u64 = 32;
/// How many processes such a sweep reads together.
const BATCH: usize = 128;
/// How often a process that ran while it was read is read again.
const RETRIES: usize = 3;

/// The budget for the queues, trees and rings of all processes in one sweep, since in corrupt memory they may all share
/// one that is endless. Once it is spent, the sizes of the remaining processes are unknown.
const MAX_READS: u64 = 1 << 26;

pub(crate) fn read_budget() -> ReadBudget {
    ReadBudget::new(MAX_READS)
}

/// Called between two batches of a long sweep, for work that cannot wait until its end.
pub(crate) type Meanwhile<'a, T> = &'a mut dyn FnMut(&mut AttachedVm<T>, &mut ProcessReader, &mut Frames);

/// What it takes to read one VM's processes.
pub(crate) struct ProcessReader {
    pub table: Box<dyn ProcessTable>,
    pub walker: Walker,
}

impl ProcessReader {
    pub fn new(vm: &AttachedVm<impl Target>) -> Result<Self> {
        Ok(Self { table: vm.symbolizer.vm.process_table(&vm.target)?, walker: Walker::new(vm.walk_config()) })
    }

    /// Reads the process at each of `addresses`. See [`beamsight_runtime::Inspect::read_processes`].
    pub fn read(
        &mut self,
        vm: &mut AttachedVm<impl Target>,
        addresses: &[u64],
        sizes: Option<&ReadBudget>,
        frames: &mut Frames,
    ) -> Vec<Option<Reading>> {
        if addresses.is_empty() {
            return Vec::new();
        }
        let symbolizer = &mut vm.symbolizer;
        let context =
            &mut Context { memory: &vm.target, mappings: &symbolizer.mappings, native: &symbolizer.native, frames };
        self.walker.restart_clock();
        let mut readings = symbolizer.vm.read_processes(addresses, sizes, &mut self.walker, context);
        let is_spoilt = |reading: &Reading| {
            reading.stack.is_none() && matches!(reading.vitals.activity, Activity::Waiting | Activity::Runnable)
        };
        for (reading, &address) in readings.iter_mut().zip(addresses) {
            for _ in 0..RETRIES {
                let Some(id) = reading.as_ref().filter(|it| is_spoilt(it)).map(|it| it.vitals.id) else { break };
                let again = symbolizer.vm.read_processes(&[address], sizes, &mut self.walker, context).pop();
                *reading = again.flatten().filter(|again| again.vitals.id == id);
            }
        }
        readings
    }

    /// Reads the process that has `id`, if it is still in its `slot`. Returns its address too.
    pub fn read_by_id(
        &mut self,
        vm: &mut AttachedVm<impl Target>,
        id: u64,
        slot: u64,
        frames: &mut Frames,
    ) -> Option<(u64, Reading)> {
        let address = self.table.look_up(&vm.target, &[slot])[0]?;
        let reading = self.read(vm, &[address], None, frames).pop()??;
        (reading.vitals.id == id).then_some((address, reading))
    }

    /// Reads, with their sizes, the processes of [`PAGES_PER_STEP`] pages from `first_page` on.
    pub fn read_pages(
        &mut self,
        vm: &mut AttachedVm<impl Target>,
        first_page: u64,
        budget: &ReadBudget,
        frames: &mut Frames,
        mut take: impl FnMut(Entry, Reading),
    ) -> Result<()> {
        let pages = first_page..self.table.page_count().min(first_page + PAGES_PER_STEP);
        let entries = self.table.list(&vm.target, pages).ok_or(ProcessError::Exited(vm.target.pid()))?;
        for batch in entries.chunks(BATCH) {
            let addresses = Vec::from_iter(batch.iter().map(|entry| entry.address));
            for (&entry, reading) in batch.iter().zip(self.read(vm, &addresses, Some(budget), frames)) {
                reading.into_iter().for_each(|reading| take(entry, reading));
            }
        }
        Ok(())
    }

    /// A process's names, with its pid.
    pub fn process(&self, reading: &Reading) -> Process {
        Process { pid: self.table.pid(reading.vitals.id), ..(*reading.names).clone() }
    }
}
