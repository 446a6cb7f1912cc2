//! Reads the bytes of a binary in the VM's memory (erl_bits.h, erl_binary.h). offsets/src/beam/probe.c asserts the layouts.

use crate::structures::BOXED_TAG;
use beamsight_process::Memory;
use beamsight_unwinder::beam::label::TAG_MASK;

// The tags of headers from OTP 27, where sizes and offsets are in bits.
const HEAP_BITS: u64 = 0x20;
const SUB_BITS: u64 = 0x24;
// Up to OTP 26, where they are in bytes.
const REFC_BINARY: u64 = 0x20;
const HEAP_BINARY: u64 = 0x24;
const SUB_BINARY: u64 = 0x28;

/// At most `limit` bytes of the binary whose header is at `address`. `None` for any other term, and for a bitstring.
pub(crate) fn read(memory: &dyn Memory, address: u64, has_bitstrings: bool, limit: u64) -> Option<Vec<u8>> {
    let word = |index: u32| memory.word(address, 8 * index);
    let inline = address.checked_add(16)?;
    let (start, bytes) = if has_bitstrings {
        let (base, start, end) = match word(0)? & TAG_MASK {
            HEAP_BITS => (inline, 0, word(1)?),
            // The low bits of the base are flags.
            SUB_BITS => (word(1)? & !3, word(2)?, word(3)?),
            _ => return None,
        };
        ((start | end) % 8 == 0).then_some((base.checked_add(start / 8)?, end.checked_sub(start)? / 8))?
    } else {
        let start_of = |whole: u64| match memory.word(whole, 0)? & TAG_MASK {
            HEAP_BINARY => whole.checked_add(16),
            REFC_BINARY => memory.word(whole, 32),
            _ => None,
        };
        let start = match word(0)? & TAG_MASK {
            // The two low bytes of its fourth word are `bitsize` and `bitoffs`.
            SUB_BINARY if word(3)? as u16 == 0 => start_of(word(4)?.checked_sub(BOXED_TAG)?)?.checked_add(word(2)?)?,
            _ => start_of(address)?,
        };
        (start, word(1)?)
    };
    memory.bytes(start, bytes.min(limit) as usize)
}
