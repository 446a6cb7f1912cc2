//! A cache of fingerprints, which tell code from whatever else has had or will have its address.

use crate::Memory;

const SLOTS: usize = 1 << 14;

/// Each is in the low half of a word, and the high half is a digest of its place and of the epoch for
/// which it holds. So CPUs can share them without a lock.
#[repr(C)]
pub struct Fingerprints([u64; SLOTS]);

impl Fingerprints {
    pub const EMPTY: Self = Self([0; _]);

    /// `place` is a [`digest`].
    #[inline(always)]
    pub(crate) fn slot<M: Memory>(&mut self, place: u64) -> &mut u64 {
        &mut self.0[M::opaque(place >> 32) as usize % SLOTS]
    }
}

/// Mixes two words into one. The multiplier is 2^64 over the golden ratio.
#[inline(always)]
pub(crate) fn digest(first: u64, second: u64) -> u64 {
    let mixed = (first ^ first >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ second;
    (mixed ^ mixed >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
