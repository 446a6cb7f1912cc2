//! Reading memory, live or copied. A failed read is `None`, never zeros.

use foldhash::HashMap;
use std::cell::RefCell;

/// No single read is larger, whatever length the target claims.
const MAX_READ_BYTES: usize = 256 << 20;
/// Room for more is made only if the last byte can be read.
const UNCHECKED_BYTES: usize = 1 << 20;

const PAGE: u64 = 4096;
/// A cache that grows past this many pages, 16 MiB, starts again.
const MAX_CACHED_PAGES: usize = 4096;

pub(crate) trait Source {
    /// Fills `into` from `address`.
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()>;

    /// Whether it is a live process, where any page that can be read at all can be read whole.
    fn is_paged(&self) -> bool {
        false
    }

    fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        (length <= MAX_READ_BYTES).then_some(())?;
        if length > UNCHECKED_BYTES {
            self.number(address.checked_add(length as u64 - 1)?, 0, 1)?;
        }
        let mut bytes = vec![0; length];
        self.read(address, &mut bytes).map(|()| bytes)
    }

    /// The unsigned field of `width` bytes at `offset` in the structure at `base`.
    fn number(&self, base: u64, offset: u32, width: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        self.read(base.checked_add(offset.into())?, bytes.get_mut(..width)?)?;
        Some(u64::from_le_bytes(bytes))
    }

    fn word(&self, base: u64, offset: u32) -> Option<u64> {
        self.number(base, offset, 8)
    }

    fn words(&self, address: u64, count: usize) -> Option<Vec<u64>> {
        let bytes = self.bytes(address, count.checked_mul(8)?)?;
        Some(bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect())
    }
}

/// A copy of one range.
pub(crate) struct Image {
    pub start: u64,
    pub bytes: Vec<u8>,
}

impl Image {
    pub fn copy(memory: &dyn Source, start: u64, end: u64) -> Option<Self> {
        Some(Self { start, bytes: memory.bytes(start, end.checked_sub(start)? as usize)? })
    }

    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn contains(&self, address: u64) -> bool {
        (self.start..self.end()).contains(&address)
    }
}

impl Source for Image {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        into.copy_from_slice(self.bytes.get(address.checked_sub(self.start)? as usize..)?.get(..into.len())?);
        Some(())
    }
}

/// Reads each page once, for work that makes many small reads within a moment.
pub(crate) struct Cached<'a> {
    memory: &'a dyn Source,
    pages: RefCell<HashMap<u64, Option<Vec<u8>>>>,
    room: usize,
}

impl<'a> Cached<'a> {
    pub fn new(memory: &'a dyn Source) -> Self {
        Self { memory, pages: RefCell::default(), room: MAX_CACHED_PAGES }
    }

    /// For one pass over a list that grows with the VM.
    pub fn in_passing(memory: &'a dyn Source) -> Self {
        Self { room: 64, ..Self::new(memory) }
    }
}

impl Source for Cached<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        if into.len() as u64 >= PAGE || !self.memory.is_paged() {
            return self.memory.read(address, into);
        }
        let mut pages = self.pages.borrow_mut();
        if pages.len() > self.room {
            pages.clear();
        }
        let (first, second) = into.split_at_mut(into.len().min((PAGE - address % PAGE) as usize));
        for (at, part) in [(address, first), ((address | (PAGE - 1)).checked_add(1)?, second)] {
            if !part.is_empty() {
                let page = pages.entry(at / PAGE).or_insert_with(|| self.memory.bytes(at / PAGE * PAGE, PAGE as usize));
                part.copy_from_slice(&page.as_ref()?[(at % PAGE) as usize..][..part.len()]);
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    struct Paged(Image);

    impl Source for Paged {
        fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
            self.0.read(address, into)
        }

        fn is_paged(&self) -> bool {
            true
        }
    }

    #[test]
    fn no_room_is_made_for_a_large_range_that_ends_nowhere() {
        let (memory, reads) = (&Image { start: 0, bytes: vec![0; 8] }, &crate::target::Ration::new(2));
        let memory = crate::target::Rationed { memory, reads };
        assert_eq!((memory.bytes(0, MAX_READ_BYTES), memory.word(0, 0)), (None, Some(0)));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_cache_reads_what_its_source_does(reads in prop::collection::vec((0..5 * PAGE, 1..5000usize), 1..8)) {
            let memory = Paged(Image { start: PAGE, bytes: (0..3 * PAGE).map(|at| (at % 251) as u8).collect() });
            let cached = Cached::new(&memory);
            for (address, length) in reads {
                prop_assert_eq!(cached.bytes(address, length), memory.bytes(address, length));
            }
            prop_assert_eq!(cached.word(u64::MAX - 3, 0), None);
        }
    }
}
