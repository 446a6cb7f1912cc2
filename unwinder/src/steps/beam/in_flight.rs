//! Detects that the sample interrupted the collector while it was moving a term, which is then *in flight*.
//!
//! `move_boxed` (erl_gc.h) stores the pointers to a term's new place before it copies the term there. Until the copy is
//! done, that place holds whatever an earlier heap left in it, which may be another process's data. Nothing in memory
//! shows this state. But the loop that copies has the new place in a register, as its base or as its cursor.

use crate::beam::record::flag;
use crate::memory::WORD;
use crate::{Memory, Walk};

/// Sets `flag` in the record if the term of `words` words at `address` may be only partly there.
#[inline(always)]
pub(super) fn note_if_in_flight<M: Memory>(walk: &mut Walk, address: u64, words: u64, flag: u32) {
    if !walk.record.header.has(flag::COLLECTING) {
        return;
    }
    let mut found = 0;
    for register in &walk.general_registers {
        // The top bit of `found` gets set if the register is from 0 to the term's size past `address`. The end is
        // included, since the collector's cursor may be there before the last word is stored. A branch here would
        // multiply the verifier's paths.
        let distance = M::opaque(register.wrapping_sub(address));
        found |= !distance & distance.wrapping_sub(words * WORD + 1);
    }
    walk.record.header.flags |= (M::opaque(found) >> 63) as u32 * flag;
}
