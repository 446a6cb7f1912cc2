//! Looks up one key in the dictionary of a process that is not being collected.
//!
//! The walk has a lookup of its own, which also follows terms that a collection is moving. This one is for reading very
//! many processes, most of which need no walk.

use super::header::Header;
use crate::structures::{BOXED_TAG, IMMEDIATE_TAG_BITS, LIST_TAG, Mfa, PRIMARY_TAG_MASK};
use beamsight_offsets::Field;
use beamsight_process::Memory;
use beamsight_unwinder::beam::{DICTIONARY_SLOTS, Key};

/// A dictionary grows when it has more entries than slots, so its hash chains are short.
const LONGEST_CHAIN: usize = 32;
/// A tuple's header is its arity, shifted by this many bits.
const ARITY_SHIFT: u32 = 6;

/// The value of `key`, or 0 if it has none. `None` if the dictionary cannot be read.
pub(crate) fn get(memory: &dyn Memory, dictionary: u64, key: Key) -> Option<u64> {
    if dictionary == 0 || key.atom == 0 {
        return Some(0);
    }
    // erl_process_dict.c uses linear hashing. Each slot is NIL, a `{Key, Value}` or a list of them.
    let sizes = memory.word(dictionary, 0)?;
    let (mask, used) = (sizes & u64::from(u32::MAX), sizes >> 32);
    let index = key.hash & if key.hash & mask < used { mask } else { mask >> 1 };
    let mut rest = memory.word(dictionary.checked_add(DICTIONARY_SLOTS + 8 * index)?, 0)?;
    for _ in 0..LONGEST_CHAIN {
        let mut entry = std::mem::take(&mut rest);
        if entry & PRIMARY_TAG_MASK == LIST_TAG {
            [entry, rest] = memory.array(entry - LIST_TAG)?;
        }
        if entry & PRIMARY_TAG_MASK != BOXED_TAG {
            return Some(0);
        }
        let [own_key, value] = tuple(memory, entry)?;
        if own_key == key.atom {
            return Some(value);
        }
    }
    None
}

/// The function that a process started in. For one of `proc_lib`'s that is in its dictionary, under `key`. `None` if the
/// dictionary cannot be read.
pub(crate) fn initial_call(memory: &dyn Memory, process: Header, key: Key) -> Option<Mfa> {
    let dictionary = if process.is_collecting() { 0 } else { process.or_zero(Field::ProcessDictionary) };
    let translated = tuple(memory, get(memory, dictionary, key)?)
        .and_then(|[module, function, arity]| Mfa::new([module, function, arity >> IMMEDIATE_TAG_BITS]));
    translated.or(Mfa::new(process.initial_call()))
}

/// The elements of `term`, if it is a tuple of that many.
pub(crate) fn tuple<const N: usize>(memory: &dyn Memory, term: u64) -> Option<[u64; N]> {
    let address = (term & PRIMARY_TAG_MASK == BOXED_TAG).then(|| term - BOXED_TAG)?;
    (memory.word(address, 0)? == (N as u64) << ARITY_SHIFT).then(|| memory.array(address.checked_add(8)?))?
}
