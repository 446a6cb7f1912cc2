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

/// For [`crate::Step::Identify`]: the way to the process's name and dictionary.
#[derive(Default)]
#[repr(C)]
pub(crate) struct IdentityCursor {
    /// The address of the process's `RegProc`, or 0 if it has no registered name.
    pub registration: u64,
    /// The address of its `ProcDict`, or 0.
    pub dictionary: u64,
    /// The dictionary's first word: `sizeMask` in the low half, and `usedSlots` in the high half.
    pub sizes: u64,
    /// The part of the hash chain that is still to be searched.
    pub rest: u64,
    /// The value that the last lookup found, or 0.
    pub value: u64,
}

/// For [`crate::Step::Scan`]: how much of the Erlang stack has been scanned.
#[derive(Default)]
#[repr(C)]
pub(crate) struct ScanCursor {
    /// The address of slot 0, which is [`SLOTS_BELOW`] words below the stack pointer.
    pub base: u64,
    /// The address just past the stack's root.
    pub end: u64,
    /// The addresses from `low` to `high` are still to be scanned.
    pub low: u64,
    pub high: u64,
    /// How many pointers the scan from the leaf left in the record. 0 until the scan from the root takes over.
    pub leaf_pointers: u64,
    /// How many of the first slots are in a page that cannot be read.
    pub unreadable_slots: u64,
    /// The block that holds the stack, in case a collection is shrinking it.
    pub heap: Heap,

    /// The address from which the present chunk was copied.
    pub address: u64,
    /// How many words of the stack the chunk has.
    pub words: u64,
    /// The slot number of the first of them.
    pub slot: u64,
    /// The index in the chunk of the next block to scan.
    pub position: u64,
    /// What to add to `position` after each block. It is negative in the scan from the root.
    pub stride: u64,
    /// How many pointers the record may have after this scan.
    pub limit: u64,
}

impl ScanCursor {
    /// Starts a scan of the stack whose pointer is `top`.
    #[inline(always)]
    pub fn reset<M: Memory>(&mut self, top: u64, end: u64) {
        let base = top.wrapping_sub(u64::from(SLOTS_BELOW) * WORD);
        (self.base, self.low) = (base, base);
        (self.end, self.high) = (end, end);
        self.leaf_pointers = M::opaque(0);
        self.unreadable_slots = M::opaque(0);
    }
}

/// For [`crate::Step::Place`]: which of the record's pointers have been given their modules.
#[derive(Default)]
#[repr(C)]
pub(crate) struct PlaceCursor {
    /// The index of the next pointer.
    pub next: u64,
    /// The module that was found last. The next pointer is often in the same one.
    pub module: Span,
    /// That module's fingerprint, in the low half.
    pub fingerprint: u64,
}

impl PlaceCursor {
    #[inline(always)]
    pub fn reset(&mut self, zero: u64) {
        (self.next, self.module.end) = (zero, zero);
    }
}

/// For [`crate::Step::Label`]: how far the copy of the label has come.
#[derive(Default)]
#[repr(C)]
pub(crate) struct LabelCursor {
    /// The index of the first word of the copy that may still point into the VM.
    pub next: u64,
    /// The term at `next`.
    pub term: u64,
    /// Where the bytes of the binary that is being copied are.
    pub address: u64,
    /// How many bytes that binary has.
    pub bytes: u64,
}
