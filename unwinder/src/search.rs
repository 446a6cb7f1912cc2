//! Binary search without data-dependent branches, so that the verifier follows a single path.

use crate::Memory;

/// The index of the last of `length` ascending keys that is at most `wanted`, or 0 if none is.
///
/// `length` is at most `16.pow(ROUNDS)`, and keys are below 2^63. An ordinary binary search branches at each halving,
/// and the verifier would follow it to every possible result. This one halves four times a round by arithmetic, and its
/// only branch is the exit between rounds.
#[inline(always)]
pub(crate) fn last_at_most<M: Memory, const ROUNDS: usize>(
    mut length: u64,
    wanted: u64,
    key: impl Fn(usize) -> u64,
) -> usize {
    let mut base = 0;
    for _ in 0..ROUNDS {
        if M::opaque(length) <= 1 {
            break;
        }
        for _ in 0..4 {
            let half = length / 2;
            // 1 if the middle key is above `wanted`: only then does the subtraction wrap, and set the top bit.
            let above = M::opaque(wanted.wrapping_sub(key((base + half) as usize))) >> 63;
            // `if above == 0 { base += half }`, since 0 - 1 is all ones and 1 - 1 is all zeros. Without `opaque`, LLVM
            // would see that too, and bring the branch back.
            base += half & M::opaque(above).wrapping_sub(1);
            length -= half;
        }
    }
    base as usize
}
