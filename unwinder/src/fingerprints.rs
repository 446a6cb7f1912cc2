//! A cache of code fingerprints.
//!
//! A VM frees code and reuses its addresses, so by the time that user space symbolizes a sample, an address may belong
//! to other code. The walk therefore records a 32-bit *fingerprint* with each address: a hash of what identifies the
//! code that was there. Computing one costs several reads of the target, so it is cached for an *epoch*: a span of time
//! within which no address can pass to other code.

use crate::Memory;

const SLOTS: usize = 1 << 14;

const SEEN_WORDS: usize = 1 << 14;

/// The cache. One serves all CPUs and all targets.
#[repr(C)]
pub struct Fingerprints {
    /// Each slot has a fingerprint in its low half. Its high half is a tag: a digest of the code's address and of the
    /// epoch in which the fingerprint is valid. A slot is read and written as one word, so CPUs need no lock.
    slots: [u64; SLOTS],
    /// A bit set, indexed by hash, of the code that user space has already been woken for.
    seen: [u64; SEEN_WORDS],
}

impl Fingerprints {
    /// All zeros, as a new eBPF map value is.
    pub const EMPTY: Self = Self { slots: [0; _], seen: [0; _] };

    /// Whether the code with this [`digest`] is seen for the first time. It is then marked as seen.
    ///
    /// Each insertion also clears one pseudo-random word, so that the set never fills up. About one bit in 64 at most
    /// is set, which is also the chance that new code is mistaken for old.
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

    /// The slot for a key. Only the high half of the key selects it.
    #[inline(always)]
    pub(crate) fn slot<M: Memory>(&mut self, key: u64) -> &mut u64 {
        &mut self.slots[M::opaque(key >> 32) as usize % SLOTS]
    }
}

/// Mixes two words into one. The multiplier is 2^64 over the golden ratio.
#[inline(always)]
pub(crate) fn digest(first: u64, second: u64) -> u64 {
    let mixed = (first ^ first >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ second;
    (mixed ^ mixed >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
