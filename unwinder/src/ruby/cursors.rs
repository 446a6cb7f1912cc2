//! What each of Ruby's steps keeps between two of its programs.

use super::LEAF_FRAMES;
use crate::memory::{Memory, Span};

#[derive(Default)]
#[repr(C)]
pub(crate) struct Cursors {
    pub gather: GatherCursor,
    /// How many frames have their fingerprints.
    pub stamped: u64,
    pub epochs: Epochs,
    /// The thread that the search through the list of threads has come to.
    pub thread: u64,
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct GatherCursor {
    /// The start of the thread's values.
    pub stack: u64,
    /// The frames that are left, and those of them that are in the chunk.
    pub frames: Span,
    pub copied: Span,
    pub values: Span,
    /// How many frames the record may have.
    pub limit: u64,

    /// The frame in hand. Its environment has a tag in the low bits, and is 0 when there is none.
    pub pc: u64,
    pub iseq: u64,
    pub environment: u64,
    pub level: u64,
    /// The environment's last three words: its method, the environment around it, and its flags.
    pub words: [u64; 3],
}

impl GatherCursor {
    #[inline(always)]
    pub fn reset<M: Memory>(&mut self, stack: u64, top: u64, end: u64) {
        (self.stack, self.frames, self.limit) = (stack, Span { start: top, end }, LEAF_FRAMES);
        (self.environment, self.values.end) = (M::opaque(0), M::opaque(0));
    }
}

/// Digests of the spans of time within which no live object's address passes to another.
///
/// Only a sweep frees objects, and only those that were dead when marking ended. So an epoch is a
/// collection's marking, or the time from there to the next collection. For old objects only major
/// collections count.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Epochs {
    /// For young and for old objects: the epoch that a cached fingerprint must have.
    pub valid: [u64; 2],
    /// And the one that a new fingerprint gets.
    pub given: [u64; 2],
    /// See [`crate::record::Fork::id`]. A fork's heap goes its own way, with the same counts of collections.
    pub fork: u64,
}
