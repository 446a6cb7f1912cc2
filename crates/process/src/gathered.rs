//! Copies of many small ranges of memory, made with few system calls.
//!
//! A read costs about a microsecond for the system call, a third of that for each range, and little for each byte. So
//! ranges that lie close together are read as one, and all are handed to the kernel at once.

use crate::memory::{Memory, ReadError};
use std::cell::RefCell;
use std::ops::Range;

/// Copying a gap of this many bytes costs about as much as starting a new range. It is less than a page, so no page is
/// touched that was not asked for.
const MAX_GAP: u64 = 1024;

/// A longer range is not read. Its bounds may come from the target.
const MAX_RANGE_BYTES: u64 = 1 << 20;

/// The limits on the buffers that are kept for reuse.
const MAX_SPARE_BUFFERS: usize = 4;
const MAX_SPARE_BYTES: usize = 2 << 20;

thread_local! {
    /// Faulting in a new buffer, and clearing it, would take longer than filling it does.
    static SPARE_BUFFERS: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// The result of reading a list of ranges. They are not of one moment: the target may run while they are copied.
pub struct Gathered {
    bytes: Vec<u8>,
    /// For each range that was asked for, where it is in `bytes`. `None` if it is empty, too long or unreadable.
    places: Vec<Option<Range<usize>>>,
}

impl Gathered {
    /// The ranges may be in any order, and may overlap.
    pub fn read(memory: &dyn Memory, ranges: &[Range<u64>]) -> Self {
        let is_wanted = |range: &Range<u64>| !range.is_empty() && range.end - range.start <= MAX_RANGE_BYTES;
        let wanted = ranges.iter().enumerate().filter(|(_, range)| is_wanted(range));
        let mut order = Vec::from_iter(wanted.map(|(index, range)| (range.start, index)));
        order.sort_unstable_by_key(|&(start, _)| start);

        let mut merged: Vec<Range<u64>> = Vec::new();
        // Where the last of `merged` starts in `bytes`.
        let mut position = 0;
        let mut places = vec![None; ranges.len()];
        let mut merged_into = vec![0; ranges.len()];
        for &(_, index) in &order {
            let range = &ranges[index];
            match merged.last_mut() {
                Some(last) if range.start <= last.end.saturating_add(MAX_GAP) => last.end = last.end.max(range.end),
                last => {
                    position += last.map_or(0, |last| length(last));
                    merged.push(range.clone());
                }
            }
            merged_into[index] = merged.len() - 1;
            let start = position + (range.start - merged[merged.len() - 1].start) as usize;
            places[index] = Some(start..start + length(range));
        }

        let total = position + merged.last().map_or(0, length);
        let mut bytes = SPARE_BUFFERS.with_borrow_mut(Vec::pop).unwrap_or_default();
        bytes.resize(total.max(bytes.len()), 0);
        let was_read = memory.read_ranges(&merged, &mut bytes[..total]);
        // One unreadable range fails all that it was merged with, so those are read again one by one.
        for (_, index) in order.into_iter().filter(|&(_, index)| !was_read[merged_into[index]]) {
            places[index].take_if(|place| memory.read(ranges[index].start, &mut bytes[place.clone()]).is_err());
        }
        Self { bytes, places }
    }

    /// Reads `length` bytes at each address.
    pub fn read_at(memory: &dyn Memory, addresses: impl IntoIterator<Item = u64>, length: u64) -> Self {
        Self::read(memory, &Vec::from_iter(addresses.into_iter().map(|at| at..at.saturating_add(length))))
    }

    /// The bytes of the range that had this index.
    pub fn get(&self, index: usize) -> Option<&[u8]> {
        Some(&self.bytes[self.places.get(index)?.clone()?])
    }

    /// That range as an unsigned number, if it has at most 8 bytes.
    pub fn number(&self, index: usize) -> Option<u64> {
        let bytes = self.get(index)?;
        let mut number = [0; 8];
        number.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(u64::from_le_bytes(number))
    }
}

impl Drop for Gathered {
    fn drop(&mut self) {
        SPARE_BUFFERS.with_borrow_mut(|spare| {
            if spare.len() < MAX_SPARE_BUFFERS && self.bytes.len() <= MAX_SPARE_BYTES {
                spare.push(std::mem::take(&mut self.bytes));
            }
        });
    }
}

pub(crate) fn length(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}

/// Serves reads from a few copies that are at hand, and any other read from `rest`.
pub struct Overlay<'a> {
    /// Each with the address of its first byte.
    pub copies: &'a [(u64, &'a [u8])],
    pub rest: &'a dyn Memory,
}

impl Memory for Overlay<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError> {
        let copied = self.copies.iter().find_map(|&(start, bytes)| {
            bytes.get(usize::try_from(address.checked_sub(start)?).ok()?..)?.get(..into.len())
        });
        let Some(bytes) = copied else { return self.rest.read(address, into) };
        into.copy_from_slice(bytes);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Image, LiveProcess};
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn each_range_is_what_a_read_of_its_own_gives(reads in prop::collection::vec((0..20_000u64, 0..900u64), 0..30)) {
            let memory = Image { start: 4096, bytes: (0..12_000).map(|at| (at % 251) as u8).collect() };
            let ranges = Vec::from_iter(reads.iter().map(|&(start, length)| start..start + length));
            let gathered = Gathered::read(&memory, &ranges);
            for (index, &(start, length)) in reads.iter().enumerate() {
                let alone = memory.bytes(start, length as usize).filter(|bytes| !bytes.is_empty());
                prop_assert_eq!(gathered.get(index), alone.as_deref());
            }
        }
    }

    #[test]
    fn a_live_process_is_read_past_its_holes_and_past_the_kernels_limit_on_ranges() {
        let own = LiveProcess::open(std::process::id()).unwrap();
        let words = Vec::from_iter(0..3000 * 512u64);
        let address = |index: usize| match index % 100 {
            0 => 8 + 4096 * index as u64 / 100,
            99 => u64::MAX - 20 - 4096 * index as u64,
            _ => (&raw const words[512 * index]).addr() as u64,
        };
        let gathered = Gathered::read_at(&own, (0..3000).map(address), 8);
        for index in 0..3000 {
            assert_eq!(gathered.number(index), (1..99).contains(&(index % 100)).then_some(512 * index as u64));
        }
    }
}
