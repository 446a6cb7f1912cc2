//! [`Step::Identify`]: reads the running process's registered name, and `$initial_call` and `$process_label` from its
//! dictionary. This cannot be left to user space, since many processes live for less than a millisecond.

use super::in_flight::note_if_in_flight;
use crate::beam::record::flag;
use crate::beam::terms::{ARITY_SHIFT, BOXED, DICTIONARY_SLOTS, HEADER, LIST};
use crate::beam::{Key, Structures};
use crate::memory::WORD;
use crate::{Fault, Memory, Step, Walk};

/// How many entries of one hash chain are searched. A dictionary grows when it has more entries than slots, so chains
/// are short.
const LONGEST_CHAIN: usize = 12;

/// Fills in the record's identity as far as it can be read. The stack is scanned either way.
#[inline(always)]
pub(crate) fn identify<M: Memory>(walk: &mut Walk, vm: &Structures, memory: &M) -> Step {
    if read_identity(walk, vm, memory).is_err() {
        walk.record.header.flags |= flag::PARTLY_IDENTIFIED;
    }
    Step::Scan
}

#[inline(always)]
fn read_identity<M: Memory>(walk: &mut Walk, vm: &Structures, memory: &M) -> Result<(), Fault> {
    if walk.cursors.beam.identity.registration != 0 {
        walk.record.header.vm.beam_mut().identity.name =
            memory.read_word(walk.cursors.beam.identity.registration + vm.registered_name)?;
    }
    if walk.cursors.beam.identity.dictionary == 0 {
        return Ok(());
    }
    walk.cursors.beam.identity.sizes = memory.read_word(walk.cursors.beam.identity.dictionary)?;

    look_up(walk, &vm.initial_call_key, memory)?;
    if walk.cursors.beam.identity.value & 3 == BOXED {
        read_boxed::<M, 4>(walk, walk.cursors.beam.identity.value, memory)?;
        if walk.window[0] == 3 << ARITY_SHIFT {
            for index in 0..3 {
                walk.record.header.vm.beam_mut().identity.dictionary_call[index] = M::opaque(walk.window[index + 1]);
            }
        }
    }

    look_up(walk, &vm.label_key, memory)?;
    walk.record.header.vm.beam_mut().identity.label = walk.cursors.beam.identity.value;
    Ok(())
}

/// Looks `key` up in the dictionary, and leaves its value in the cursor, or 0 if it is absent.
///
/// The dictionary (erl_process_dict.c) uses linear hashing. Each slot is NIL, a `{Key, Value}` or a list of them.
#[inline(always)]
fn look_up<M: Memory>(walk: &mut Walk, key: &Key, memory: &M) -> Result<(), Fault> {
    walk.cursors.beam.identity.value = 0;
    if key.atom == 0 {
        return Ok(());
    }
    let (mask, used) = (walk.cursors.beam.identity.sizes & u64::from(u32::MAX), walk.cursors.beam.identity.sizes >> 32);
    let index = key.hash & if key.hash & mask < used { mask } else { mask >> 1 };
    walk.cursors.beam.identity.rest =
        memory.read_word(walk.cursors.beam.identity.dictionary + DICTIONARY_SLOTS + index * WORD)?;
    for _ in 0..LONGEST_CHAIN {
        let mut entry = core::mem::replace(&mut walk.cursors.beam.identity.rest, 0);
        if entry & 3 == LIST {
            read_heap_words::<M, 2>(walk, entry - LIST, memory)?;
            // A collection has moved the cell, and left its new address in the tail.
            if walk.window[0] & 3 == HEADER {
                read_heap_words::<M, 2>(walk, walk.window[1].wrapping_sub(LIST), memory)?;
            }
            (entry, walk.cursors.beam.identity.rest) = (walk.window[0], walk.window[1]);
        }
        if entry & 3 != BOXED {
            return Ok(());
        }
        read_boxed::<M, 3>(walk, entry, memory)?;
        if walk.window[0] != 2 << ARITY_SHIFT {
            return Err(Fault);
        }
        if walk.window[1] == key.atom {
            walk.cursors.beam.identity.value = walk.window[2];
            return Ok(());
        }
    }
    Err(Fault)
}

/// Copies the first `N` words of a boxed term into the window. If a collection has moved the term, its header is a
/// pointer to the new place, which is followed.
#[inline(always)]
fn read_boxed<M: Memory, const N: usize>(walk: &mut Walk, term: u64, memory: &M) -> Result<(), Fault> {
    read_heap_words::<M, N>(walk, term - BOXED, memory)?;
    let moved = walk.window[0];
    if moved & 3 == BOXED { read_heap_words::<M, N>(walk, moved - BOXED, memory) } else { Ok(()) }
}

/// Copies `N` words of the process's heap into the window, and notes if a collection may still be writing them.
#[inline(always)]
fn read_heap_words<M: Memory, const N: usize>(walk: &mut Walk, address: u64, memory: &M) -> Result<(), Fault> {
    note_if_in_flight::<M>(walk, address, N as u64, flag::ENTRY_IN_FLIGHT);
    memory.read_words(address, walk.window.first_chunk_mut::<N>().ok_or(Fault)?)
}
