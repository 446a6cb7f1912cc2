//! A cache of fingerprints, which tell code from whatever else has had or will have its address.

use crate::Memory;

const SLOTS: usize = 1 << 14;

const SEEN_WORDS: usize = 1 << 14;

#[repr(C)]
pub struct Fingerprints {
    /// Each is in the low half of a word, and the high half is a digest of its place and of the epoch for
    /// which it holds. So CPUs can share them without a lock.
    slots: [u64; SLOTS],
    /// A bit for each code that user space has been woken for.
    seen: [u64; SEEN_WORDS],
}

impl Fingerprints {
    pub const EMPTY: Self = Self { slots: [0; _], seen: [0; _] };

    /// Whether the code with this [`digest`] is new. Each that is clears a word, so that at most one
    /// bit in 64 is set, and as few are mistaken for old.
    #[inline(always)]
    pub(crate) fn is_new<M: Memory>(&mut self, code: u64) -> bool {
        let (word, bit) = (M::opaque(code >> 32) as usize % SEEN_WORDS, 1 << (code >> 58));
        if self.seen[word] & bit != 0 {
            return false;
        }
        self.seen[M::opaque(code >> 16) as usize % SEEN_WORDS] = 0;
        self.seen[word] |= bit;
        true
    }

    /// The high half of `place` chooses it.
    #[inline(always)]
    pub(crate) fn slot<M: Memory>(&mut self, place: u64) -> &mut u64 {
        &mut self.slots[M::opaque(place >> 32) as usize % SLOTS]
    }
}

/// Mixes two words into one. The multiplier is 2^64 over the golden ratio.
#[inline(always)]
pub(crate) fn digest(first: u64, second: u64) -> u64 {
    let mixed = (first ^ first >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ second;
    (mixed ^ mixed >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
