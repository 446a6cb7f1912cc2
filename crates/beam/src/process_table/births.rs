//! Tells which slots new processes have taken, without reading the table, which may have millions of slots.
//!
//! The VM hands out pids from a ring of free ones (erl_ptab.c). A spawn advances a counter, takes the entry at that
//! index and overwrites it. So the ring is read *ahead* of the counter, and when the counter has moved, the entries that
//! it has passed are the new processes.
//!
//! The result only steers where a sweep looks. A slot that is missed here, or wrongly named, costs precision and never
//! gives a wrong answer.

use beamsight_process::{Gathered, Memory};
use beamsight_runtime::Births;
use std::collections::VecDeque;

// These are the same in every release. offsets/src/beam/probe.c asserts that.
/// `ErtsPTabReadOnlyData.free_id_data`
const RING: u32 = 8;
/// The distance from `aid_ix`, the index of the entry that was taken last, to the table's read-only part.
const COUNTER_BEFORE_TABLE: u64 = 52;
/// The distance from `invalid_data`, which marks an entry that has been taken, to `element_size`.
const TAKEN_BEFORE_ELEMENT_SIZE: u32 = 16;
const CACHE_LINE_BYTES: u64 = 64;

/// The bounds on how many entries are read ahead. The lower one allows for a burst that comes while a tick is late.
const LEAST_AHEAD: usize = 1 << 15;
const MOST_AHEAD: usize = 1 << 17;
/// Topping up takes a system call, so it waits until this many entries are missing.
const TOP_UP: usize = 512;

#[derive(Clone)]
pub(super) struct FreeIds {
    /// The addresses of the ring and of its counter.
    ring: u64,
    counter: u64,
    /// The number of entries in the ring, which is also the number of slots in the table.
    capacity: u64,
    /// 4 while pids had 28 bits, and then 8.
    entry_bytes: u64,
    taken: u64,
    /// The counter at the last call.
    last_taken: Option<u32>,
    /// The slots of the entries that follow that one.
    ahead: VecDeque<u64>,
    /// How many of those are wanted.
    wanted: usize,
}

impl FreeIds {
    /// `table` is the address of the table's read-only part, and `element_size` the offset of that field.
    pub fn find(memory: &dyn Memory, table: u64, element_size: u32, capacity: u64) -> Option<Self> {
        let taken = memory.word(table, element_size.checked_sub(TAKEN_BEFORE_ELEMENT_SIZE)?)?;
        Some(Self {
            ring: memory.word(table, RING).filter(|&ring| ring != 0 && capacity >= CACHE_LINE_BYTES)?,
            counter: table.checked_sub(COUNTER_BEFORE_TABLE)?,
            capacity,
            entry_bytes: if taken >> 32 == 0 { 4 } else { 8 },
            taken,
            last_taken: None,
            ahead: VecDeque::new(),
            wanted: LEAST_AHEAD,
        })
    }

    /// `None` if the VM cannot be read.
    pub fn births(&mut self, memory: &dyn Memory) -> Option<Births> {
        let counter = memory.number(self.counter, 0, 4)? as u32;
        let count = self.last_taken.replace(counter).map_or(0, |last| counter.wrapping_sub(last) as usize);
        let born = Vec::from_iter(self.ahead.drain(..count.min(self.ahead.len())));
        self.wanted = self.wanted.max(4 * count).min(MOST_AHEAD);
        if self.ahead.len() + TOP_UP < self.wanted {
            self.read_ahead(memory, counter);
        }
        Some(Births { born, upcoming: self.ahead.iter().copied().take(count / 16 + 2).collect() })
    }

    fn read_ahead(&mut self, memory: &dyn Memory, counter: u32) {
        let distances = self.ahead.len() + 1..=self.wanted.min(self.capacity as usize);
        let address = |distance: usize| {
            let index = u64::from(counter) + distance as u64;
            self.ring.wrapping_add(self.entry_bytes * self.spread(index, self.entry_bytes))
        };
        let entries = Gathered::read_at(memory, distances.clone().map(address), self.entry_bytes);
        let mut ids =
            Vec::from_iter((0..distances.count()).map(|at| entries.number(at).filter(|&id| id != self.taken)));
        // The last ones may lie past the end of the free entries, and are read again later.
        while ids.pop_if(|id| id.is_none()).is_some() {}
        // The first ones may have been taken since the counter was read. Slot 0, which is `init`'s, keeps their place.
        let slots = Vec::from_iter(ids.into_iter().map(|id| id.map_or(0, |id| self.spread(id, 8))));
        self.ahead.extend(slots);
    }

    /// Where a number goes in an array of [`Self::capacity`] entries of `entry_bytes`. The VM puts consecutive numbers
    /// in consecutive cache lines.
    fn spread(&self, number: u64, entry_bytes: u64) -> u64 {
        let per_line = CACHE_LINE_BYTES / entry_bytes;
        let lines = self.capacity / per_line;
        number % lines * per_line + number / lines % per_line
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_process::Snapshot;

    #[test]
    fn the_entries_that_the_counter_passes_are_births_although_the_vm_has_overwritten_them() {
        let (table, ring, taken) = (0x1000, 0x10_000, u64::MAX >> 4);
        let mut vm = Snapshot::default();
        vm.write(table - 64, &[0; 256]);
        vm.write(table + 8, &u64::to_le_bytes(ring));
        vm.write(table + 88, &taken.to_le_bytes());
        vm.write(ring, &[taken.to_le_bytes(); 1024].concat());
        // 128 cache lines of 8 entries. The entries 127 to 130 are free, and have the ids 5, 6, 129 and 1031.
        let places = [127 * 8, 1, 9, 17];
        for (place, id) in places.into_iter().zip([5u64, 6, 129, 1031]) {
            vm.write(ring + 8 * place, &id.to_le_bytes());
        }
        vm.write(table - 52, &126u32.to_le_bytes());
        let mut free_ids = FreeIds::find(&vm, table, 104, 1024).unwrap();
        assert_eq!(free_ids.births(&vm), Some(Births { born: vec![], upcoming: vec![40, 48] }));

        vm.write(table - 52, &129u32.to_le_bytes());
        places[..3].iter().for_each(|place| vm.write(ring + 8 * place, &taken.to_le_bytes()));
        assert_eq!(free_ids.births(&vm), Some(Births { born: vec![40, 48, 9], upcoming: vec![56] }));
    }
}
