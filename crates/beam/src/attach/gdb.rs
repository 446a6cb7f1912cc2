//! The names of the JIT's own code, from the list that the VM always keeps for GDB
//! (jit/beam_jit_metadata.cpp). Modules are in it too, but it goes stale: they come from the ranges.

use beamsight_process::Globals;
use beamsight_process::{Mappings, Memory};
use std::ffi::CStr;
use std::ops::Range;

/// Before OTP 27.3 the list never shrinks, so it has an entry for every load ever made.
const MAX_ENTRIES: usize = 4 << 20;

/// The fragments, the stubs and a description of the emulator are the first to be registered.
const OLDEST_ENTRIES: usize = 4;
const MAX_BLOB_BYTES: usize = 1 << 20;

pub(super) type Symbols = Vec<(String, Range<u64>)>;

/// The global fragments, and the stubs such as `normal_exit`.
pub(super) fn own_code(memory: &dyn Memory, globals: &Globals, mappings: &Mappings) -> Option<(Symbols, Symbols)> {
    // struct jit_descriptor: version 1, an action, the relevant entry, and the first entry.
    let descriptors = globals.iter().filter(|&(_, word)| word as u32 == 1 && word >> 32 <= 2);
    let heads =
        descriptors.filter_map(|(address, _)| globals.word(address, 16)).filter(|&head| mappings.is_readable(head));
    heads.filter_map(|head| oldest_blobs(memory, head)).find_map(|blobs| {
        let tables: Vec<Symbols> =
            blobs.iter().filter_map(|blob| symbols(blob).or_else(|| symbols_of_24(blob))).collect();
        let with =
            |wanted: &str| tables.iter().find(|table| table.iter().any(|(name, _)| name.ends_with(wanted))).cloned();
        Some((with("::process_main")?, with(":continue_exit/0")?))
    })
}

fn oldest_blobs(memory: &dyn Memory, head: u64) -> Option<Vec<Vec<u8>>> {
    // struct jit_code_entry: next, previous, blob, size. The newest is first.
    let mut last = std::collections::VecDeque::new();
    let (mut previous, mut address) = (None, head);
    for _ in 0..MAX_ENTRIES {
        let [next, back, blob, size] = memory.words(address, 4)?[..] else { return None };
        if previous.is_some_and(|previous| previous != back) || next == head {
            return None;
        }
        last.push_front((blob, size as usize));
        last.truncate(OLDEST_ENTRIES);
        if next == 0 {
            return Some(
                last.iter()
                    .filter(|(_, size)| *size <= MAX_BLOB_BYTES)
                    .filter_map(|&(blob, size)| memory.bytes(blob, size))
                    .collect(),
            );
        }
        (previous, address) = (Some(address), next);
    }
    None
}

fn number(blob: &[u8], at: usize, width: usize) -> Option<u64> {
    Some(blob.get(at..)?.get(..width)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

fn text(blob: &[u8], at: usize) -> Option<&str> {
    CStr::from_bytes_until_nul(blob.get(at..)?).ok()?.to_str().ok()
}

/// `struct debug_info` for a module, then a `range_info` for each range, each followed by its `line_info`s.
fn symbols(blob: &[u8]) -> Option<Symbols> {
    (number(blob, 0, 4)? == 1).then_some(())?;
    let (base, count) = (number(blob, 8, 8)?, number(blob, 16, 4)?);
    let mut at = 32 + number(blob, 24, 2)? as usize;
    let mut result = Vec::new();
    for _ in 0..count {
        let span = base.checked_add(number(blob, at, 4)?)?..base.checked_add(number(blob, at + 4, 4)?)?;
        result.push((text(blob, at + 14)?.into(), span));
        let lines = number(blob, at + 8, 4)?;
        at += 16 + number(blob, at + 12, 2)? as usize;
        for _ in 0..lines {
            at += 12 + number(blob, at + 8, 2)? as usize;
        }
    }
    Some(result)
}

/// A count, a base, a size and a name, then a start, an end and a name for each range.
fn symbols_of_24(blob: &[u8]) -> Option<Symbols> {
    let mut at = 24 + text(blob, 24)?.len() + 1;
    let mut result = Vec::new();
    for _ in 0..number(blob, 0, 8)? {
        let name = text(blob, at + 16)?;
        result.push((name.into(), number(blob, at, 8)?..number(blob, at + 8, 8)?));
        at += 16 + name.len() + 1;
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
