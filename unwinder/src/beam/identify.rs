//! Who the running Erlang process is. Only the kernel can tell for one that lives under a millisecond.

use super::record::flag;
use super::{Key, Structures};
use crate::memory::WORD;
use crate::{Fault, Memory, Step, Walk};

// offsets/src/beam/probe.c asserts these.
/// `ProcDict.data`. The first word is `sizeMask` and `usedSlots`.
pub const DICTIONARY_SLOTS: u64 = 24;
pub(super) const HEADER: u64 = 0;
pub(super) const LIST: u64 = 1;
pub(super) const BOXED: u64 = 2;
pub(super) const ARITY_SHIFT: u32 = 6;

/// A dictionary grows when it has more entries than slots, so chains are short.
const LONGEST_CHAIN: usize = 12;

/// What the process pointed to.
#[derive(Default)]
#[repr(C)]
pub(crate) struct IdentityCursor {
    pub registration: u64,
    pub dictionary: u64,
    sizes: u64,
    /// The rest of the chain, and the value that was found in it, or 0.
    rest: u64,
    value: u64,
}

#[inline(always)]
pub(crate) fn identify<M: Memory>(walk: &mut Walk, vm: &Structures, memory: &M) -> Step {
    if read(walk, vm, memory).is_err() {
        walk.record.header.flags |= flag::PARTLY_IDENTIFIED;
    }
    Step::Scan
}

#[inline(always)]
fn read<M: Memory>(walk: &mut Walk, vm: &Structures, memory: &M) -> Result<(), Fault> {
    if walk.identity.registration != 0 {
        walk.record.header.beam.identity.name = memory.read_word(walk.identity.registration + vm.registered_name)?;
    }
    if walk.identity.dictionary == 0 {
        return Ok(());
    }
    walk.identity.sizes = memory.read_word(walk.identity.dictionary)?;

    look_up(walk, &vm.initial_call_key, memory)?;
    if walk.identity.value & 3 == BOXED {
        read_boxed::<M, 4>(walk, walk.identity.value, memory)?;
        if walk.window[0] == 3 << ARITY_SHIFT {
            for index in 0..3 {
                walk.record.header.beam.identity.dictionary_call[index] = M::opaque(walk.window[index + 1]);
            }
        }
    }

    look_up(walk, &vm.label_key, memory)?;
    walk.record.header.beam.identity.label = walk.identity.value;
    Ok(())
}

/// erl_process_dict.c: linear hashing, and each slot is NIL, a `{Key, Value}` or a list of them.
#[inline(always)]
fn look_up<M: Memory>(walk: &mut Walk, key: &Key, memory: &M) -> Result<(), Fault> {
    walk.identity.value = 0;
    if key.atom == 0 {
        return Ok(());
    }
    let (mask, used) = (walk.identity.sizes & u64::from(u32::MAX), walk.identity.sizes >> 32);
    let index = key.hash & if key.hash & mask < used { mask } else { mask >> 1 };
    walk.identity.rest = memory.read_word(walk.identity.dictionary + DICTIONARY_SLOTS + index * WORD)?;
    for _ in 0..LONGEST_CHAIN {
        let mut entry = core::mem::replace(&mut walk.identity.rest, 0);
        if entry & 3 == LIST {
            read_into::<M, 2>(walk, entry - LIST, memory)?;
            // A collection has moved the cell, and left its new address in the tail.
            if walk.window[0] & 3 == HEADER {
                read_into::<M, 2>(walk, walk.window[1].wrapping_sub(LIST), memory)?;
            }
            (entry, walk.identity.rest) = (walk.window[0], walk.window[1]);
        }
        if entry & 3 != BOXED {
            return Ok(());
        }
        read_boxed::<M, 3>(walk, entry, memory)?;
        if walk.window[0] != 2 << ARITY_SHIFT {
            return Err(Fault);
        }
        if walk.window[1] == key.atom {
            walk.identity.value = walk.window[2];
            return Ok(());
        }
    }
    Err(Fault)
}

/// Copies a term's first words into the window, from where a collection may have moved it to.
#[inline(always)]
fn read_boxed<M: Memory, const N: usize>(walk: &mut Walk, term: u64, memory: &M) -> Result<(), Fault> {
    read_into::<M, N>(walk, term - BOXED, memory)?;
    let moved = walk.window[0];
    if moved & 3 == BOXED { read_into::<M, N>(walk, moved - BOXED, memory) } else { Ok(()) }
}

#[inline(always)]
fn read_into<M: Memory, const N: usize>(walk: &mut Walk, address: u64, memory: &M) -> Result<(), Fault> {
    memory.read_words(address, walk.window.first_chunk_mut::<N>().ok_or(Fault)?)
}
