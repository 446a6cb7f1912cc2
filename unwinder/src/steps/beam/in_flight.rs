//! Tells whether the collector was interrupted while it was moving a term.
//!
//! `move_boxed` (erl_gc.h) stores the pointers to a term's new place before it copies the term there. Until the copy is
//! done, that place holds whatever an earlier heap left in it, which may be another process's data. Nothing in memory
//! shows this state. But the loop that copies has the place in a register, as its base or as its cursor.

use crate::beam::record::flag;
use crate::memory::WORD;
use crate::{Memory, Walk};

/// 1 if the term of `words` words at `address` may be only partly there, and otherwise 0.
#[inline(always)]
pub(super) fn is_in_flight<M: Memory>(walk: &Walk, address: u64, words: u64) -> u64 {
    if !walk.record.header.has(flag::COLLECTING) {
        return 0;
    }
    let mut found = 0;
    for register in &walk.general_registers {
        // The top bit is set if the distance is from 0 to the term's size. A cursor may be at the end while the last
        // word has yet to be stored. A branch here would multiply the verifier's paths.
        let distance = M::opaque(register.wrapping_sub(address));
        found |= !distance & distance.wrapping_sub(words * WORD + 1);
    }
    M::opaque(found) >> 63
}
