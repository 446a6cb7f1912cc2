//! Limits on the total amount that one piece of work reads from a target.
//!
//! A limit on each length and each chain of pointers is not enough, since nested loops multiply them. A target that is
//! corrupt or hostile could then keep beamsight busy for hours.

use crate::memory::{Memory, ReadError};
use object::{ReadCache, ReadRef};
use std::cell::Cell;
use std::fs::File;
use std::ops::Range;

/// The most that is read of one ELF file. Its size is no bound, since a sparse file can claim any size at no cost.
const MAX_FILE_BYTES: u64 = 512 << 20;
/// What is charged for caching a name, beside its own bytes.
const NAME_OVERHEAD_BYTES: u64 = 64;
/// The most that `object` reads in search of the end of a name. A name that has no end is charged this much.
const MAX_NAME_BYTES: u64 = 4096;
/// A read of memory counts once, and once more for each this many bytes.
const BYTES_PER_EXTRA_READ: u64 = 64;

/// What is left to spend on one piece of work, in a unit of the caller's choice.
pub struct ReadBudget(Cell<Option<u64>>);

impl ReadBudget {
    pub fn new(amount: u64) -> Self {
        Self(Some(amount).into())
    }

    /// Takes `amount` from the budget. `None` if too little is left, and then every later call fails too.
    pub fn spend(&self, amount: u64) -> Option<()> {
        self.0.set(self.0.get()?.checked_sub(amount));
        self.0.get().map(drop)
    }

    /// Whether any call of [`Self::spend`] has failed.
    pub fn is_exhausted(&self) -> bool {
        self.0.get().is_none()
    }
}

/// Memory that becomes unreadable once the budget `reads` is spent. A read costs 1, and 1 more for each 64 bytes.
pub struct BudgetedMemory<'a> {
    pub memory: &'a dyn Memory,
    pub reads: &'a ReadBudget,
}

impl Memory for BudgetedMemory<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError> {
        self.reads.spend(1 + into.len() as u64 / BYTES_PER_EXTRA_READ).ok_or(ReadError::OverLimit)?;
        self.memory.read(address, into)
    }
}

/// A target's file for the `object` crate to parse. It reads and caches only the parts that are asked for, up to a
/// limit.
pub struct BoundedFile {
    cache: ReadCache<File>,
    bytes: ReadBudget,
}

impl BoundedFile {
    pub fn new(file: File) -> Self {
        Self { cache: ReadCache::new(file), bytes: ReadBudget::new(MAX_FILE_BYTES) }
    }
}

impl<'a> ReadRef<'a> for &'a BoundedFile {
    fn len(self) -> Result<u64, ()> {
        self.cache.len()
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        // A single section that is too large is refused without charge, so that the others can still be read.
        if size > MAX_FILE_BYTES / 2 {
            return Err(());
        }
        self.bytes.spend(size).ok_or(())?;
        self.cache.read_bytes_at(offset, size)
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        self.bytes.spend(NAME_OVERHEAD_BYTES).ok_or(())?;
        let name = self.cache.read_bytes_at_until(range, delimiter);
        self.bytes.spend(name.map_or(MAX_NAME_BYTES, |name| name.len() as u64)).ok_or(())?;
        name
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Image;

    #[test]
    fn memory_is_read_until_the_budget_runs_out() {
        let (memory, reads) = (&Image { start: 0, bytes: vec![0; 128] }, &ReadBudget::new(5));
        let lengths =
            [8, 128, 64, 8].map(|length| BudgetedMemory { memory, reads }.bytes(0, length).map(|it| it.len()));
        assert_eq!(lengths, [Some(8), Some(128), None, None]);
    }

    #[test]
    fn no_room_is_made_for_a_large_range_that_ends_nowhere() {
        let (memory, reads) = (&Image { start: 0, bytes: vec![0; 8] }, &ReadBudget::new(2));
        let memory = BudgetedMemory { memory, reads };
        assert_eq!((memory.bytes(0, crate::memory::MAX_READ_BYTES), memory.word(0, 0)), (None, Some(0)));
    }

    #[test]
    fn a_sparse_file_is_read_only_in_part() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(8 << 30).unwrap();
        let file = &BoundedFile::new(file);
        assert!(file.read_bytes_at(0, 4 << 30).is_err());
        assert_eq!((0..1000).take_while(|_| file.read_bytes_at(0, 1 << 20).is_ok()).count(), 512);
    }
}
