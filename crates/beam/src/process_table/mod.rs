//! The VM's table of processes. [`births`] tells which of its slots new processes take.

mod births;

use crate::attach::Attached;
use crate::error::BeamError;
use crate::processes::header::HeaderLayout;
use crate::structures::{Layout, PidForm};
use beamsight_offsets::Field;
use beamsight_process::{Gathered, Memory, Result};
use beamsight_runtime::{Births, Entry, ProcessTable, Vitals};
use births::FreeIds;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

/// The VM's own limit.
const MAX_PROCESSES: u64 = 1 << 27;
const MAX_PROCESS_BYTES: u64 = 4096;
/// One page of the table is a page of memory.
const SLOTS_PER_PAGE: u64 = 512;
const SLOTS_PER_READ: u64 = 1 << 14;

/// A reader of the VM's process table.
#[derive(Clone)]
pub(crate) struct ErlangProcesses {
    pub layout: Rc<HeaderLayout>,
    /// The same offsets, in the form that readers of other structures take.
    pub offsets: Rc<Layout>,
    pids: PidForm,
    /// The address of the table's array, and the number of slots in that.
    slots: u64,
    capacity: u64,
    /// `None` if the VM does not hand out its pids from a list.
    free_ids: Option<FreeIds>,
}

impl ErlangProcesses {
    pub fn new(vm: &Attached, memory: &dyn Memory) -> Result<Self> {
        let read = || {
            let layout = &vm.validate_process_memory(memory);
            let table = vm.validated.process_table?;
            let capacity = memory.number(table, layout[Field::TableCapacity], 4)?.min(MAX_PROCESSES);
            let process_bytes = memory.word(table, layout[Field::TableElementSize])?.min(MAX_PROCESS_BYTES);
            Some(Self {
                layout: HeaderLayout::new(layout, process_bytes).into(),
                offsets: layout.clone().into(),
                pids: vm.validated.pids?,
                slots: memory.word(table, 0)?,
                capacity,
                free_ids: FreeIds::find(memory, table, layout[Field::TableElementSize], capacity),
            })
        };
        Ok(read().ok_or(BeamError::NoProcessTable)?)
    }

    fn slot_address(&self, slot: u64) -> u64 {
        self.slots.wrapping_add(8 * slot.min(self.capacity))
    }
}

impl ProcessTable for ErlangProcesses {
    fn noun(&self) -> &'static str {
        "processes"
    }

    fn pid(&self, id: u64) -> Option<Arc<str>> {
        self.pids.pid_text(id).map(Arc::from)
    }

    fn slot_of(&self, id: u64) -> Option<u64> {
        crate::structures::is_pid(id).then(|| self.pids.slot(id))
    }

    fn page_count(&self) -> u64 {
        self.capacity / SLOTS_PER_PAGE
    }

    fn page_of(&self, slot: u64) -> u64 {
        slot / SLOTS_PER_PAGE
    }

    /// By ascending address, so that neighbours are read together.
    fn list(&self, memory: &dyn Memory, pages: Range<u64>) -> Option<Vec<Entry>> {
        let slots = pages.start * SLOTS_PER_PAGE..(pages.end * SLOTS_PER_PAGE).min(self.capacity);
        let mut entries = Vec::new();
        for first in slots.clone().step_by(SLOTS_PER_READ as usize) {
            let part = first..slots.end.min(first + SLOTS_PER_READ);
            let copy = Gathered::read_at(memory, [self.slot_address(first)], 8 * (part.end - first));
            let entry = |(slot, &word)| Entry { slot, address: u64::from_le_bytes(word) };
            entries.extend(part.zip(copy.get(0)?.as_chunks().0).map(entry).filter(|entry| entry.address != 0));
        }
        entries.sort_unstable_by_key(|entry| entry.address);
        entries.dedup_by_key(|entry| entry.address);
        Some(entries)
    }

    fn look_up(&self, memory: &dyn Memory, slots: &[u64]) -> Vec<Option<u64>> {
        let words = Gathered::read_at(memory, slots.iter().map(|&slot| self.slot_address(slot)), 8);
        (0..slots.len()).map(|index| words.number(index).filter(|&address| address != 0)).collect()
    }

    fn vitals(&self, memory: &dyn Memory, addresses: &[u64]) -> Vec<Option<Vitals>> {
        let headers = self.layout.copy(memory, addresses);
        (0..addresses.len()).map(|index| Some(headers.get(index)?.vitals())).collect()
    }

    fn births(&mut self, memory: &dyn Memory) -> Births {
        self.free_ids.as_mut().and_then(|free_ids| free_ids.births(memory)).unwrap_or_default()
    }
}
