//! What each of Ruby's steps keeps between two of its programs.

use super::LEAF_FRAMES;
use crate::memory::{Memory, Span};

#[derive(Default)]
#[repr(C)]
pub(crate) struct Cursors {
    pub gather: GatherCursor,
    /// How many of the record's frames have been given their fingerprints.
    pub fingerprinted: u64,
    pub epochs: Epochs,
    /// The thread that the search through the list of threads has come to.
    pub thread: u64,
}

/// For [`crate::Step::Gather`]: how much of the Ruby stack has been read.
///
/// The stack is one block. Values, among them most environments, grow up from its start, and control frames grow down
/// from its end.
#[derive(Default)]
#[repr(C)]
pub(crate) struct GatherCursor {
    /// The start of the block.
    pub stack: u64,
    /// The control frames that are still to be read.
    pub frames: Span,
    /// The control frames that are in the chunk.
    pub copied: Span,
    /// The values that are in the chunk.
    pub values: Span,
    /// How many frames the record may have.
    pub limit: u64,

    /// The program counter of the current frame: the one whose method is being looked for.
    pub pc: u64,
    pub iseq: u64,
    /// The environment to look at next, with a tag in its low bits. 0 when there is no current frame.
    pub environment: u64,
    /// How many environments outwards from the frame's own that one is.
    pub level: u64,
    /// The environment's last three words: its method, the environment around it, and its flags.
    pub words: [u64; 3],
}

impl GatherCursor {
    /// Starts on the control frames from `top` to `end`, in the block that starts at `stack`.
    #[inline(always)]
    pub fn reset<M: Memory>(&mut self, stack: u64, top: u64, end: u64) {
        (self.stack, self.frames, self.limit) = (stack, Span { start: top, end }, LEAF_FRAMES);
        (self.environment, self.values.end) = (M::opaque(0), M::opaque(0));
    }
}

/// The epochs of the present sample, as digests. An epoch is a span of time within which no live object's address
/// passes to another object, so that a cached fingerprint stays valid.
///
/// Only a sweep frees objects, and only those that were dead when marking ended. So an epoch is either a collection's
/// marking, or the time from the end of marking to the next collection. For old objects only major collections count.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Epochs {
    /// The epoch that a cached fingerprint must have in order to be used: first for young objects, then for old ones.
    pub valid: [u64; 2],
    /// The epoch under which a new fingerprint is cached, in the same order.
    pub given: [u64; 2],
    /// The sample's [`crate::record::Fork::id`]. It is part of each epoch, since a fork's heap diverges from its
    /// parent's while their counts of collections may be equal.
    pub fork: u64,
}
