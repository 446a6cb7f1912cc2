//! Reads the names of the JIT's global code from the list that the VM always keeps for GDB
//! (jit/beam_jit_metadata.cpp).
//!
//! Each entry of the list points to a *blob* with the symbols of one piece of code. Modules have entries too, but those
//! go stale after a purge, so modules are found through the ranges instead.

use crate::structures::little_endian;
use beamsight_process::{Globals, Mappings, Memory};
use std::collections::VecDeque;
use std::ffi::CStr;
use std::ops::Range;

/// Before OTP 27.3 the list never shrinks, so it has an entry for every load ever made.
const MAX_ENTRIES: usize = 4 << 20;

/// The fragments, the stubs and a description of the emulator are the first to be registered.
const OLDEST_ENTRIES: usize = 4;
const MAX_BLOB_BYTES: usize = 1 << 20;

/// `jit_descriptor.first_entry`
const FIRST_ENTRY: u32 = 16;

/// Names, each with the addresses of its code.
pub(super) type Symbols = Vec<(String, Range<u64>)>;

pub(super) struct GlobalSymbols {
    pub fragments: Symbols,
    pub stubs: Symbols,
}

/// Finds the list by the shape of its descriptor, which is a global variable, and reads its oldest entries.
pub(super) fn global_symbols(memory: &dyn Memory, globals: &Globals, mappings: &Mappings) -> Option<GlobalSymbols> {
    // A `struct jit_descriptor` starts with two 32-bit fields: the version, which is 1, and an action from 0 to 2.
    let descriptors = globals.iter().filter(|&(_, word)| word as u32 == 1 && word >> 32 <= 2);
    let heads = descriptors
        .filter_map(|(address, _)| globals.word(address, FIRST_ENTRY))
        .filter(|&head| mappings.is_readable(head));
    heads.filter_map(|head| oldest_blobs(memory, head)).find_map(|blobs| {
        let tables: Vec<Symbols> =
            blobs.iter().filter_map(|blob| symbols(blob).or_else(|| symbols_of_24(blob))).collect();
        let table_with =
            |wanted: &str| tables.iter().find(|table| table.iter().any(|(name, _)| name.ends_with(wanted))).cloned();
        Some(GlobalSymbols { fragments: table_with("::process_main")?, stubs: table_with(":continue_exit/0")? })
    })
}

/// The blobs at the end of the list that starts at `head`, oldest first. `None` unless it is a doubly linked list.
fn oldest_blobs(memory: &dyn Memory, head: u64) -> Option<Vec<Vec<u8>>> {
    let mut oldest = VecDeque::new();
    let mut previous = None;
    let mut address = head;
    for _ in 0..MAX_ENTRIES {
        // A `struct jit_code_entry`. The list starts with the newest.
        let [next, back, blob, size] = memory.words(address, 4)?[..] else { return None };
        if previous.is_some_and(|previous| previous != back) || next == head {
            return None;
        }
        oldest.push_front((blob, size as usize));
        oldest.truncate(OLDEST_ENTRIES);
        if next == 0 {
            oldest.retain(|&(_, size)| size <= MAX_BLOB_BYTES);
            return Some(oldest.into_iter().filter_map(|(blob, size)| memory.bytes(blob, size)).collect());
        }
        previous = Some(address);
        address = next;
    }
    None
}

fn number(blob: &[u8], at: usize, width: usize) -> Option<u64> {
    Some(little_endian(blob.get(at..)?.get(..width)?))
}

fn text(blob: &[u8], at: usize) -> Option<&str> {
    CStr::from_bytes_until_nul(blob.get(at..)?).ok()?.to_str().ok()
}

/// Parses a blob of OTP 25 or later. It has a `debug_info`, and then a `range_info` for each symbol, each followed by
/// its `line_info`s. Each of the three ends in a name, whose length it gives.
fn symbols(blob: &[u8]) -> Option<Symbols> {
    /// The kind of blob that describes code. The other kind describes the emulator.
    const MODULE_KIND: u64 = 1;
    // The sizes of the three structures, without their names.
    const DEBUG_INFO_BYTES: usize = 32;
    const RANGE_INFO_BYTES: usize = 16;
    const LINE_INFO_BYTES: usize = 12;

    if number(blob, 0, 4)? != MODULE_KIND {
        return None;
    }
    let base = number(blob, 8, 8)?;
    let range_count = number(blob, 16, 4)?;
    let name_length = number(blob, 24, 2)? as usize;
    let mut at = DEBUG_INFO_BYTES + name_length;
    let mut result = Vec::new();
    for _ in 0..range_count {
        let start = base.checked_add(number(blob, at, 4)?)?;
        let end = base.checked_add(number(blob, at + 4, 4)?)?;
        let line_count = number(blob, at + 8, 4)?;
        let name_length = number(blob, at + 12, 2)? as usize;
        result.push((text(blob, at + 14)?.into(), start..end));
        at += RANGE_INFO_BYTES + name_length;
        for _ in 0..line_count {
            let file_length = number(blob, at + 8, 2)? as usize;
            at += LINE_INFO_BYTES + file_length;
        }
    }
    Some(result)
}

/// Parses a blob of OTP 24. It has the number of symbols, a base, a size and a name, and then for each symbol a start,
/// an end and a name. Each number takes a word, each name ends in a NUL, and nothing is aligned.
fn symbols_of_24(blob: &[u8]) -> Option<Symbols> {
    const HEADER_BYTES: usize = 24;
    const BOUNDS_BYTES: usize = 16;

    let mut at = HEADER_BYTES + text(blob, HEADER_BYTES)?.len() + 1;
    let mut result = Vec::new();
    for _ in 0..number(blob, 0, 8)? {
        let name = text(blob, at + BOUNDS_BYTES)?;
        result.push((name.into(), number(blob, at, 8)?..number(blob, at + 8, 8)?));
        at += BOUNDS_BYTES + name.len() + 1;
    }
    Some(result)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn no_blob_gives_more_symbols_than_it_has_room_for(blob in prop::collection::vec(prop_oneof![0..3u8, any::<u8>()], 0..200)) {
            for table in [symbols(&blob), symbols_of_24(&blob)].into_iter().flatten() {
                prop_assert!(table.len() * 14 <= blob.len());
            }
        }
    }
}
