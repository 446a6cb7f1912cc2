//! Bounds on the sum of many steps. A limit on each length or chain does not bound their product.

use crate::memory::{Memory, ReadError};
use object::{ReadCache, ReadRef};
use std::cell::Cell;
use std::fs::File;
use std::ops::Range;

/// What one ELF file may have read of it. A sparse file claims any size at no cost.
const MAX_FILE_BYTES: u64 = 512 << 20;
/// What keeping a name costs beside its bytes, and the most that is read in search of its end.
const NAME_BYTES: Range<u64> = 64..4096;

/// What is left to spend on one piece of work.
pub struct ReadBudget(Cell<Option<u64>>);

impl ReadBudget {
    pub fn new(amount: u64) -> Self {
        Self(Some(amount).into())
    }

    /// Once this fails, it always does.
    pub fn spend(&self, amount: u64) -> Option<()> {
        self.0.set(self.0.get()?.checked_sub(amount));
        self.0.get().map(drop)
    }

    pub fn is_exhausted(&self) -> bool {
        self.0.get().is_none()
    }
}

/// Memory that becomes unreadable after so many reads. A long read counts once more for each 64 bytes.
pub struct BudgetedMemory<'a> {
    pub memory: &'a dyn Memory,
    pub reads: &'a ReadBudget,
}

impl Memory for BudgetedMemory<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError> {
        self.reads.spend(1 + into.len() as u64 / 64).ok_or(ReadError::OverLimit)?;
        self.memory.read(address, into)
    }
}

/// A target's file, as `object` reads it.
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
        // One section that is too large costs the others nothing.
        (size <= MAX_FILE_BYTES / 2).then(|| self.bytes.spend(size)).flatten().ok_or(())?;
        self.cache.read_bytes_at(offset, size)
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        self.bytes.spend(NAME_BYTES.start).ok_or(())?;
        let name = self.cache.read_bytes_at_until(range, delimiter);
        self.bytes.spend(name.map_or(NAME_BYTES.end, |name| name.len() as u64)).ok_or(())?;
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
