//! The fingerprint of a frame's code. The kernel and user space both make it, by this one function.
//!
//! A freed method's addresses often all go to the next one. A method is therefore known by its serial
//! number. Other code has none, and is known by its label, its path, its place in the source and its lines.

use super::Code;
use crate::fingerprints::digest;
use crate::memory::{WORD, read_prefix};
use crate::{Fault, Memory};

// offsets/src/ruby/probe.c asserts these.
const TYPE_MASK: u64 = 0x1f;
const STRING: u64 = 5;
const ARRAY: u64 = 7;
/// `T_IMEMO`, with the kind of memo from bit 12.
const MEMO_MASK: u64 = 0xf01f;
const SPECIAL_VARIABLES: u64 = 0x201a;
const METHOD_ENTRY: u64 = 0x601a;
const ISEQ: u64 = 0x701a;
const METHOD_TYPE: u32 = 1;
const NOT_EMBEDDED: u64 = 1 << 13;

/// `RUBY_EVENT_COVERAGE_LINE` and `_BRANCH`, in either half of a word. Ruby clears them in a table of lines as it runs.
const COVERAGE_EVENTS: u64 = 0x3_0000 << 32 | 0x3_0000;

/// Of a text or a table of lines only this many words count, from its end.
const TAIL_WORDS: usize = 16;
const SCRATCH_WORDS: usize = 32;

pub type Scratch = [u64; SCRATCH_WORDS];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Examined {
    /// The method entry.
    pub method: u64,
    pub fingerprint: u32,
    /// Whether both objects are old.
    pub is_old: bool,
}

/// `holder` is a method entry, or the special variables that took its place. It or `iseq` may be 0.
///
/// `fork` is a [`super::Fork::id`]. A fork and its parent give out the same serial numbers and addresses next,
/// so in a fork a method too is known by its label, path and lines.
#[inline(always)]
pub fn examine<M: Memory>(
    code: &Code,
    iseq: u64,
    holder: u64,
    fork: u64,
    scratch: &mut Scratch,
    memory: &M,
) -> Result<Examined, Fault> {
    let (mut method, mut sum, mut flags, mut own_iseq) = (holder, 0, u64::MAX, 0);
    if holder != 0 {
        copy_object(scratch, holder, code.entry_owner, memory);
        if scratch[0] & MEMO_MASK == SPECIAL_VARIABLES {
            method = scratch[1];
            copy_object(scratch, method, code.entry_owner, memory);
        }
        flags = scratch[0];
        sum = method_digest(code, scratch, memory)?;
        own_iseq = field::<M>(scratch, code.definition_iseq);
        // For a method in C, that word is its function.
        sum = mix(sum, choose::<M>(iseq, 0, own_iseq));
    }
    // A method's own code lives as long as the method does.
    if iseq != 0 && M::opaque(iseq ^ own_iseq | fork) != 0 {
        copy_object(scratch, iseq, code.iseq_body, memory);
        flags &= scratch[0];
        sum = digest(sum, iseq_digest(code, fork, scratch, memory)?);
    }
    Ok(Examined { method, fingerprint: (sum >> 32) as u32, is_old: flags & code.old_flags == code.old_flags })
}

/// Of the entry in `scratch`, where it leaves the definition.
#[inline(always)]
fn method_digest<M: Memory>(code: &Code, scratch: &mut Scratch, memory: &M) -> Result<u64, Fault> {
    if scratch[0] & MEMO_MASK != METHOD_ENTRY {
        return Err(Fault);
    }
    let owner = field::<M>(scratch, code.entry_owner);
    copy(scratch, field::<M>(scratch, code.entry_definition), code.definition_name + WORD, memory)?;
    let serial = match code.definition_serial {
        0 => memory
            .read_word(memory.read_word(owner.wrapping_add(code.class_extension))?.wrapping_add(code.class_serial))?,
        offset => field::<M>(scratch, offset),
    };
    Ok(digest(digest(owner, serial), field::<M>(scratch, code.definition_name)))
}

/// Of the iseq in `scratch`.
#[inline(always)]
fn iseq_digest<M: Memory>(code: &Code, fork: u64, scratch: &mut Scratch, memory: &M) -> Result<u64, Fault> {
    if scratch[0] & MEMO_MASK != ISEQ {
        return Err(Fault);
    }
    copy(scratch, field::<M>(scratch, code.iseq_body), code.body_parent, memory)?;
    // The type's word has the length too.
    let kind = field::<M>(scratch, code.body_type);
    let lines = field::<M>(scratch, code.body_lines);
    let mut sum = digest(digest(kind, field::<M>(scratch, code.body_code)), lines);
    if M::opaque(u64::from(kind as u32 ^ METHOD_TYPE) | fork) == 0 {
        return Ok(sum);
    }
    // The lines and columns at which it starts and ends fill three or four words between the label and the lines.
    let place = [code.body_label + WORD, code.body_lines - 2 * WORD, code.body_lines - WORD, code.body_parent];
    for offset in place {
        sum = mix(sum, field::<M>(scratch, offset));
    }
    let (label, path) = (field::<M>(scratch, code.body_label), field::<M>(scratch, code.body_path));
    let line_bytes = u64::from(field::<M>(scratch, code.body_line_count) as u32) * code.line_entry_size;
    let sum = digest(sum, tail_digest(lines, line_bytes, !COVERAGE_EVENTS, scratch, memory)?);
    copy_object(scratch, label, code.string_pointer, memory);
    let sum = digest(sum, text_digest(code, scratch, memory)?);
    copy_object(scratch, path, code.string_pointer, memory);
    // A path and a real path, which an array always embeds.
    if scratch[0] & TYPE_MASK == ARRAY {
        copy_object(scratch, field::<M>(scratch, code.array_embedded), code.string_pointer, memory);
    }
    Ok(digest(sum, text_digest(code, scratch, memory)?))
}

/// The address and length of the bytes of the string in `scratch`.
#[inline(always)]
pub(crate) fn bytes<M: Memory>(code: &Code, scratch: &Scratch) -> Result<(u64, u64), Fault> {
    let (flags, length) = (scratch[0], field::<M>(scratch, code.string_length));
    if flags & TYPE_MASK != STRING {
        return Err(Fault);
    }
    let (apart, embedded) = (flags & NOT_EMBEDDED, scratch[SCRATCH_WORDS - 1].wrapping_add(code.string_embedded));
    let start = choose::<M>(apart, field::<M>(scratch, code.string_pointer), embedded);
    Ok((start, choose::<M>(apart | (code.string_embedded ^ code.string_length), length, flags >> 14 & 0x1f)))
}

/// `first` if `bits` has any, without a branch. Its highest must be clear.
#[inline(always)]
fn choose<M: Memory>(bits: u64, first: u64, second: u64) -> u64 {
    let mask = M::opaque((M::opaque(bits).wrapping_neg() as i64 >> 63) as u64);
    first & mask | second & !mask
}

#[inline(always)]
fn text_digest<M: Memory>(code: &Code, scratch: &mut Scratch, memory: &M) -> Result<u64, Fault> {
    let (start, length) = bytes::<M>(code, scratch)?;
    // A text such as `<main>` is in the VM's own file, where its address tells it. Its page may not be mapped,
    // as in any new fork, and eBPF cannot take a page fault.
    let is_constant = (start.wrapping_sub(code.constants.end) & !start.wrapping_sub(code.constants.start)) >> 63;
    let sum = tail_digest(start, choose::<M>(is_constant, 0, length), u64::MAX, scratch, memory)?;
    Ok(mix(sum, choose::<M>(is_constant, start, 0)))
}

/// Of the last of `length` bytes at `start`. Only the bits of `mask` count in each word.
#[inline(always)]
fn tail_digest<M: Memory>(start: u64, length: u64, mask: u64, scratch: &mut Scratch, memory: &M) -> Result<u64, Fault> {
    const MOST: u64 = TAIL_WORDS as u64 * WORD;
    let kept = choose::<M>(length / MOST, MOST, length);
    let words = (kept + WORD - 1) >> WORD.ilog2();
    let text = scratch.first_chunk_mut::<TAIL_WORDS>().ok_or(Fault)?;
    *text = [M::opaque(0); _];
    // What follows a text may be unmapped, and what comes before it is its object's or its allocator's.
    read_prefix(memory, start.wrapping_add(length).wrapping_sub(words * WORD), text, words)?;
    text[0] >>= kept.wrapping_neg() % WORD * 8;
    let mut sum = length;
    for word in text {
        sum = mix(sum, *word & mask);
    }
    Ok(sum)
}

/// A cheaper [`digest`], for a row of words.
#[inline(always)]
fn mix(sum: u64, word: u64) -> u64 {
    (sum.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Copies a structure, up to its word at the offset `last`. The scratch's own last word gets the address.
#[inline(always)]
pub(crate) fn copy<M: Memory>(scratch: &mut Scratch, address: u64, last: u64, memory: &M) -> Result<(), Fault> {
    scratch[SCRATCH_WORDS - 1] = address;
    // A mask, since the verifier of Linux 5.4 forgets a comparison when the register is copied first.
    memory.read_words(address, &mut scratch[..=M::opaque(last / WORD) as usize % SCRATCH_WORDS])
}

/// An object that cannot be read has no type, which the caller checks anyway. Each branch saved is much to the verifier.
#[inline(always)]
fn copy_object<M: Memory>(scratch: &mut Scratch, address: u64, last: u64, memory: &M) {
    scratch[0] = 0;
    let _ = copy(scratch, address, last, memory);
}

#[inline(always)]
fn field<M: Memory>(scratch: &Scratch, offset: u64) -> u64 {
    scratch[M::opaque(offset / WORD) as usize % SCRATCH_WORDS]
}
