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

pub const PAGE_BITS: u32 = 12;
pub const RULE_BITS: u32 = 32 - PAGE_BITS;

pub const MAX_MAPPINGS: usize = 512;

/// Native code in the target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    /// The address of the table's first page.
    pub origin: u64,
    /// The table's position in the pool.
    pub table: u32,
    /// The index's position in the table.
    pub index: u32,
    /// How many pages the index covers: 0 for code with no table.
    pub pages: u64,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Mappings {
    /// The bits of a return address that are not a pointer authentication code.
    pub address_mask: u64,
    pub count: u64,
    /// Ascending.
    pub items: [Mapping; MAX_MAPPINGS],
}

impl Mappings {
    /// Makes a walk end where it comes to `code`, which lies within one mapping.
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

    #[inline(always)]
    pub(crate) fn find<M: Memory>(&self, pc: u64) -> Option<&Mapping> {
        let item = |index: usize| &self.items[M::opaque(index as u64) as usize % MAX_MAPPINGS];
        let mapping = item(last_at_most::<M, 3>(self.count, pc, |index| item(index).start));
        (mapping.start <= pc && pc < mapping.end).then_some(mapping)
    }
}

impl Mapping {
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
        let wanted = u64::from((offset as u32) << RULE_BITS | ((1 << RULE_BITS) - 1));
        let rule = row(last_at_most::<M, 3>(u64::from(count), wanted, row)) % (1 << RULE_BITS);
        aligned(table + 4 * rule, memory).map(Packed)
    }
}

/// The `N` words at `position`, which is a multiple of `N`.
#[inline(always)]
fn aligned<M: Memory, const N: usize>(position: u64, memory: &M) -> Option<&[u32; N]> {
    let chunk = memory.table_chunk((position / CHUNK_WORDS as u64) as u32)?;
    chunk.get(M::opaque(position) as usize & (CHUNK_WORDS - N)..)?.first_chunk()
}
