//! What each of the Erlang VM's steps keeps between two of its programs.

use super::record::SLOTS_BELOW;
use super::shrunk::Heap;
use crate::memory::{Memory, Span, WORD};

#[derive(Default)]
#[repr(C)]
pub(crate) struct Cursors {
    pub identity: IdentityCursor,
    pub scan: ScanCursor,
    pub place: PlaceCursor,
    pub label: LabelCursor,
}

/// What the process pointed to.
#[derive(Default)]
#[repr(C)]
pub(crate) struct IdentityCursor {
    pub registration: u64,
    pub dictionary: u64,
    pub sizes: u64,
    /// The rest of the chain, and the value that was found in it, or 0.
    pub rest: u64,
    pub value: u64,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct ScanCursor {
    /// The address of slot 0, and the stack's end.
    pub base: u64,
    pub end: u64,
    /// What is left to scan.
    pub low: u64,
    pub high: u64,
    /// How many pointers the scan from the leaf left in the record. 0 while it is running.
    pub leaf_pointers: u64,
    /// How many of the first slots are in a page that cannot be read.
    pub absent: u64,
    /// The block that holds the stack, in case a collection is shrinking it.
    pub heap: Heap,

    /// The chunk: where its words came from, how many there are, and the slot of the first.
    pub address: u64,
    pub words: u64,
    pub slot: u64,
    /// The next block's position in the chunk, and the way to the one after.
    pub position: u64,
    pub stride: u64,
    /// How many pointers the record may have after this scan.
    pub limit: u64,
}

impl ScanCursor {
    #[inline(always)]
    pub fn reset<M: Memory>(&mut self, top: u64, end: u64) {
        let base = top.wrapping_sub(u64::from(SLOTS_BELOW) * WORD);
        (self.base, self.low) = (base, base);
        (self.end, self.high) = (end, end);
        self.leaf_pointers = M::opaque(0);
        self.absent = M::opaque(0);
    }
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct PlaceCursor {
    pub next: u64,
    /// The module of the last pointer placed, which the next is often in too.
    pub module: Span,
    pub fingerprint: u64,
}

impl PlaceCursor {
    #[inline(always)]
    pub fn reset(&mut self, zero: u64) {
        (self.next, self.module.end) = (zero, zero);
    }
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct LabelCursor {
    /// The first word of the copy that may still point into the VM.
    pub next: u64,
    /// The term at `next`.
    pub term: u64,
    /// Where the bytes of a binary are, and how many it has.
    pub address: u64,
    pub bytes: u64,
}
