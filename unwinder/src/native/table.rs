//! The pool of unwind tables, and the mappings that lead into it.
//!
//! A file's table is a run of 32-bit words that starts on a chunk boundary:
//!
//! - its distinct rules, four words each;
//! - an index, with two words for each 4 KiB page of code: where its rows are, and how many;
//! - rows, `offset in the page << RULE_BITS | rule number`, ascending from offset 0.
//!
//! Positions count from the table's start. No page's rows cross a chunk boundary.

use super::rule::Packed;
use crate::memory::CHUNK_WORDS;
use crate::search::last_at_most;
use crate::{Memory, Span};

/// A table's index has an entry for each `1 << PAGE_BITS` bytes of code.
pub const PAGE_BITS: u32 = 12;
/// How many low bits of a row hold the number of its rule.
pub const RULE_BITS: u32 = 32 - PAGE_BITS;

/// The most mappings of native code in one target.
pub const MAX_MAPPINGS: usize = 512;

/// One range of native code in the target, and where its unwind table is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    /// The address in the target of the first page of code that the table covers.
    pub origin: u64,
    /// The table's position in the pool.
    pub table: u32,
    /// The index's position in the table.
    pub index: u32,
    /// How many pages the index covers: 0 for code with no table.
    pub pages: u64,
}

/// All the native code of one target.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Mappings {
    /// The bits of a return address that are not a pointer authentication code.
    pub address_mask: u64,
    /// How many of `items` are in use.
    pub count: u64,
    /// Sorted by address.
    pub items: [Mapping; MAX_MAPPINGS],
}

impl Mappings {
    /// Cuts `code` out of the mapping that contains it, so that the native walk ends when it reaches that code. Does
    /// nothing unless one mapping contains all of it.
    pub fn leave_out(&mut self, code: Span) {
        let count = (self.count as usize).min(MAX_MAPPINGS - 1);
        if let Some(index) =
            self.items[..count].iter().position(|item| item.start <= code.start && code.end <= item.end)
        {
            self.items.copy_within(index..count, index + 1);
            (self.items[index].end, self.items[index + 1].start) = (code.start, code.end);
            self.count = count as u64 + 1;
        }
    }

    /// The mapping that holds `pc`.
    #[inline(always)]
    pub(crate) fn find<M: Memory>(&self, pc: u64) -> Option<&Mapping> {
        let item = |index: usize| &self.items[M::opaque(index as u64) as usize % MAX_MAPPINGS];
        let mapping = item(last_at_most::<M, 3>(self.count, pc, |index| item(index).start));
        (mapping.start <= pc && pc < mapping.end).then_some(mapping)
    }
}

impl Mapping {
    /// The unwind rule for `pc`, or `None` if the table does not cover it.
    #[inline(always)]
    pub(crate) fn rule<'a, M: Memory>(&self, pc: u64, memory: &'a M) -> Option<Packed<'a>> {
        let offset = pc.wrapping_sub(self.origin);
        let page = offset >> PAGE_BITS;
        if page >= self.pages {
            return None;
        }
        let table = u64::from(self.table);
        let [rows, count] = *aligned::<M, 2>(table + u64::from(self.index) + 2 * page, memory)?;

        let rows = table + u64::from(rows);
        let chunk = memory.table_chunk((rows / CHUNK_WORDS as u64) as u32)?;
        let row = |index: usize| u64::from(chunk[M::opaque(rows + index as u64) as usize % CHUNK_WORDS]);
        // The largest row that this offset could have. The shift drops the page's number.
        let wanted = u64::from((offset as u32) << RULE_BITS | ((1 << RULE_BITS) - 1));
        let rule = row(last_at_most::<M, 3>(u64::from(count), wanted, row)) % (1 << RULE_BITS);
        aligned(table + 4 * rule, memory).map(Packed)
    }
}

/// The `N` words at `position` in the pool. `position` is a multiple of `N`, so they lie within one chunk.
#[inline(always)]
fn aligned<M: Memory, const N: usize>(position: u64, memory: &M) -> Option<&[u32; N]> {
    let chunk = memory.table_chunk((position / CHUNK_WORDS as u64) as u32)?;
    chunk.get(M::opaque(position) as usize & (CHUNK_WORDS - N)..)?.first_chunk()
}
