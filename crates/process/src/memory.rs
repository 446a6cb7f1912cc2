//! The one trait through which a process's memory is read. A failed read is an error, never zeros.

use foldhash::HashMap;
use std::cell::RefCell;
use std::ops::Range;

/// No single read is larger, whatever length the target claims.
pub(crate) const MAX_READ_BYTES: usize = 256 << 20;
/// A buffer for a longer read is allocated only after the read's last byte has been found readable.
const MAX_UNCHECKED_BYTES: usize = 1 << 20;

/// The smallest size of a page, in bytes.
pub(crate) const PAGE: u64 = 4096;
/// A [`CachedMemory`] is emptied when it grows past this many pages, which is 16 MiB.
const MAX_CACHED_PAGES: usize = 4096;
/// The same for [`CachedMemory::small`].
const SMALL_CACHE_PAGES: usize = 64;

/// Why memory could not be read. It leaves out the address, which may be any word of the target's data, and so must not
/// reach a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    /// The kernel's errno. An address that is not mapped gives `EIO`.
    #[error("the kernel answered: {0}")]
    Os(#[source] rustix::io::Errno),
    #[error("it has exited, or has become another program")]
    Gone,
    #[error("that part of its memory was not copied")]
    NotCopied,
    #[error("that is past the limit on reading")]
    OverLimit,
}

/// A process's memory, or a copy of a part of it.
///
/// Most reads follow a pointer that may be stale, or test whether a word is a pointer at all. Failure is an ordinary
/// answer to those, so most methods return an `Option`. Use [`Self::read`] or [`Self::try_bytes`] where the cause
/// matters.
pub trait Memory {
    /// Fills `into` from `address`.
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError>;

    /// Fills `into`, which has room for all of `ranges`, with one after the other. Says for each whether it was read.
    /// [`Gathered`](crate::Gathered) is the way to call this.
    fn read_ranges(&self, ranges: &[Range<u64>], mut into: &mut [u8]) -> Vec<bool> {
        let read = |range: &Range<u64>| {
            let part = into.split_off_mut(..(range.end - range.start) as usize);
            part.is_some_and(|part| self.read(range.start, part).is_ok())
        };
        ranges.iter().map(read).collect()
    }

    /// Whether reads are costly, and any page that can be read at all can be read whole, as in a live process. Only
    /// then does [`CachedMemory`] cache.
    fn is_paged(&self) -> bool {
        false
    }

    /// Copies `length` bytes from `address`. The length may come from the target: an absurd one is an error.
    fn try_bytes(&self, address: u64, length: usize) -> Result<Vec<u8>, ReadError> {
        if length > MAX_READ_BYTES {
            return Err(ReadError::OverLimit);
        }
        if length > MAX_UNCHECKED_BYTES {
            self.read(address.checked_add(length as u64 - 1).ok_or(ReadError::OverLimit)?, &mut [0])?;
        }
        let mut bytes = vec![0; length];
        self.read(address, &mut bytes).map(|()| bytes)
    }

    /// Like [`Self::try_bytes`], without the cause of a failure.
    fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        self.try_bytes(address, length).ok()
    }

    /// The unsigned field of `width` bytes, at most 8, at `offset` in the structure at `base`.
    fn number(&self, base: u64, offset: u32, width: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        self.read(base.checked_add(offset.into())?, bytes.get_mut(..width)?).ok()?;
        Some(u64::from_le_bytes(bytes))
    }

    /// The field of 8 bytes at `offset` in the structure at `base`.
    fn word(&self, base: u64, offset: u32) -> Option<u64> {
        self.number(base, offset, 8)
    }

    /// `count` words of 8 bytes from `address`.
    fn words(&self, address: u64, count: usize) -> Option<Vec<u64>> {
        let bytes = self.bytes(address, count.checked_mul(8)?)?;
        Some(bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect())
    }
}

impl dyn Memory + '_ {
    /// `N` words of 8 bytes from `address`, with no allocation.
    pub fn array<const N: usize>(&self, address: u64) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.read(address, words.as_flattened_mut()).ok()?;
        Some(words.map(u64::from_le_bytes))
    }
}

/// A copy of one range of memory, which is read by the addresses that it had in the target.
pub struct Image {
    pub start: u64,
    pub bytes: Vec<u8>,
}

impl Image {
    /// Copies the range `start..end`.
    pub fn copy(memory: &dyn Memory, start: u64, end: u64) -> Option<Self> {
        Some(Self { start, bytes: memory.bytes(start, end.checked_sub(start)? as usize)? })
    }

    /// The address just after its last byte.
    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn contains(&self, address: u64) -> bool {
        (self.start..self.end()).contains(&address)
    }
}

impl Memory for Image {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError> {
        let rest = address.checked_sub(self.start).and_then(|offset| self.bytes.get(offset as usize..));
        into.copy_from_slice(rest.and_then(|rest| rest.get(..into.len())).ok_or(ReadError::NotCopied)?);
        Ok(())
    }
}

/// Reads each page only once, for work that makes many small reads within a moment. It never notices that a page has
/// changed, so it must be short-lived.
pub struct CachedMemory<'a> {
    memory: &'a dyn Memory,
    /// By the page's number. A failure to read a page is cached too.
    pages: RefCell<HashMap<u64, Result<Vec<u8>, ReadError>>>,
    max_pages: usize,
}

impl<'a> CachedMemory<'a> {
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self { memory, pages: RefCell::default(), max_pages: MAX_CACHED_PAGES }
    }

    /// A cache of few pages, for a single pass over a list whose length grows with the VM.
    pub fn small(memory: &'a dyn Memory) -> Self {
        Self { max_pages: SMALL_CACHE_PAGES, ..Self::new(memory) }
    }

    /// The memory that this is a cache of.
    pub fn uncached(&self) -> &'a dyn Memory {
        self.memory
    }
}

impl Memory for CachedMemory<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError> {
        if into.len() as u64 >= PAGE || !self.memory.is_paged() {
            return self.memory.read(address, into);
        }
        let mut pages = self.pages.borrow_mut();
        if pages.len() > self.max_pages {
            pages.clear();
        }
        // The read is shorter than a page, so it touches at most two.
        let (first, second) = into.split_at_mut(into.len().min((PAGE - address % PAGE) as usize));
        let next_page = (address | (PAGE - 1)).checked_add(1).ok_or(ReadError::OverLimit)?;
        for (at, part) in [(address, first), (next_page, second)] {
            if !part.is_empty() {
                let page =
                    pages.entry(at / PAGE).or_insert_with(|| self.memory.try_bytes(at / PAGE * PAGE, PAGE as usize));
                part.copy_from_slice(&page.as_ref().map_err(|&error| error)?[(at % PAGE) as usize..][..part.len()]);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    struct Paged(Image);

    impl Memory for Paged {
        fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError> {
            self.0.read(address, into)
        }

        fn is_paged(&self) -> bool {
            true
        }
    }

    proptest! {
        #[test]
        fn a_cache_reads_what_its_source_does(reads in prop::collection::vec((0..5 * PAGE, 1..5000usize), 1..8)) {
            let memory = Paged(Image { start: PAGE, bytes: (0..3 * PAGE).map(|at| (at % 251) as u8).collect() });
            let cached = CachedMemory::new(&memory);
            for (address, length) in reads {
                prop_assert_eq!(cached.bytes(address, length), memory.bytes(address, length));
            }
            prop_assert_eq!(cached.word(u64::MAX - 3, 0), None);
        }
    }
}
