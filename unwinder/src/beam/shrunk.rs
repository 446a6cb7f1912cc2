//! Finds the stack of a process whose heap a collection is shrinking (`resize_new_heap` in erl_gc.c).
//!
//! The collector copies the stack down to the heap's new end, gives the rest of the block back, and only
//! then updates the process. Giving back a large block unmaps it, so meanwhile `stop` leads nowhere. The new
//! end is in no field yet, but heaps have only certain sizes, and every stack ends in `normal_exit`.

use crate::Memory;
use crate::memory::WORD;

/// The VM's `heap_sizes`, in words, start 12, 38, 51, 90: each is the sum of the two before it, plus 1. This many sizes
/// follow that rule, and each later one is a fifth larger than the last.
const FIBONACCI_SIZES: u64 = 23;
/// How many sizes are tried, which covers heaps of up to 10 GiB.
const SIZES: u64 = 64;

/// A heap that is being collected, as its process still describes it.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Heap {
    pub start: u64,
    /// The bytes that its terms and its stack take.
    pub used: u64,
    /// The last word of every stack: the address of `normal_exit`.
    pub root: u64,
}

impl Heap {
    /// Finds the heap's new end, below `old_end`, by looking for `normal_exit` at the end of each possible size.
    ///
    /// An earlier heap in the same place may have left its own last word behind, so the match must be the only one.
    #[inline(always)]
    pub fn shrunk_end<M: Memory>(&self, old_end: u64, memory: &M) -> Option<u64> {
        let (mut matches, mut found) = (0, 0);
        let (mut previous, mut size) = (M::opaque(12), M::opaque(38));
        for next in 2..SIZES {
            let end = self.start.wrapping_add(size * WORD);
            if end >= old_end {
                break;
            }
            let mut last_word = [M::opaque(0)];
            // A word that cannot be read stays 0.
            let _ = memory.read_words(end.wrapping_sub(WORD), &mut last_word);
            // The `is_` values are 1 or 0, and are computed without branches, which would multiply the verifier's
            // paths. `(x - 1) & !x` has its top bit set only if `x` is 0.
            let difference = last_word[0] ^ self.root;
            let is_root = M::opaque(difference.wrapping_sub(1) & !difference) >> 63;
            // A heap is shrunk to at least twice what it holds.
            let is_large_enough = M::opaque(!(size * WORD).wrapping_sub(self.used.wrapping_mul(2))) >> 63;
            let is_match = M::opaque(is_root & is_large_enough);
            matches += is_match;
            // `if is_match == 1 { found |= end }`, since -1 is all ones.
            found |= end & is_match.wrapping_neg();
            (previous, size) = (size, size + if next < FIBONACCI_SIZES { previous + 1 } else { size / 5 });
        }
        (matches == 1).then_some(found)
    }
}
