//! Computes the fingerprint of a frame's code. The kernel and user space both call [`examine`], and user space trusts a
//! name only if the two results agree.
//!
//! When a method is freed, the next one often gets all the same addresses. A method is therefore identified by its
//! serial number. Other code, such as a block, has none, and is identified by its label, its path, its position in the
//! source and its table of lines.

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

/// Only the last this many words of a string or of a table of lines go into a fingerprint.
const TAIL_WORDS: usize = 16;
const SCRATCH_WORDS: usize = 32;

/// The buffer into which [`examine`] copies each object that it looks at.
pub type Scratch = [u64; SCRATCH_WORDS];

/// What [`examine`] found out about a frame's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Examined {
    /// The address of the method entry, or 0 outside any method.
    pub method: u64,
    pub fingerprint: u32,
    /// Whether both the method entry and the iseq are old objects, which only a major collection frees.
    pub is_old: bool,
}

/// Computes the fingerprint of the frame that runs `iseq`.
///
/// `holder` comes from the frame's environment. It is a method entry, or the special variables (`vm_svar`) that took
/// the entry's place and point to it. Either `holder` or `iseq` may be 0.
///
/// `fork` is a [`crate::record::Fork::id`]. After a fork, parent and child give out the same serial numbers and
/// addresses, so in a fork even a method is also identified by its label, path and lines.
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
        // A method in C has no iseq. The same word of its definition is then the C function, which identifies it.
        sum = mix(sum, choose::<M>(iseq, 0, own_iseq));
    }
    // A method's own iseq lives as long as the method does, so it adds nothing outside a fork. The second test is
    // `iseq != own_iseq || fork != 0`, as one branch.
    if iseq != 0 && M::opaque(iseq ^ own_iseq | fork) != 0 {
        copy_object(scratch, iseq, code.iseq_body, memory);
        flags &= scratch[0];
        sum = digest(sum, iseq_digest(code, fork, scratch, memory)?);
    }
    Ok(Examined { method, fingerprint: (sum >> 32) as u32, is_old: flags & code.old_flags == code.old_flags })
}

/// The digest of the method entry that is in `scratch`. On return, `scratch` holds the method's definition.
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

/// The digest of the iseq that is in `scratch`.
#[inline(always)]
fn iseq_digest<M: Memory>(code: &Code, fork: u64, scratch: &mut Scratch, memory: &M) -> Result<u64, Fault> {
    if scratch[0] & MEMO_MASK != ISEQ {
        return Err(Fault);
    }
    copy(scratch, field::<M>(scratch, code.iseq_body), code.body_parent, memory)?;
    // The word that holds the iseq's type also holds its length.
    let kind = field::<M>(scratch, code.body_type);
    let lines = field::<M>(scratch, code.body_lines);
    let mut sum = digest(digest(kind, field::<M>(scratch, code.body_code)), lines);
    // This is enough for the body of a method, except in a fork.
    if M::opaque(u64::from(kind as u32 ^ METHOD_TYPE) | fork) == 0 {
        return Ok(sum);
    }
    // The lines and columns at which the code starts and ends fill three or four words between the label and the table
    // of lines.
    let location_offsets =
        [code.body_label + WORD, code.body_lines - 2 * WORD, code.body_lines - WORD, code.body_parent];
    for offset in location_offsets {
        sum = mix(sum, field::<M>(scratch, offset));
    }
    let (label, path) = (field::<M>(scratch, code.body_label), field::<M>(scratch, code.body_path));
    let line_bytes = u64::from(field::<M>(scratch, code.body_line_count) as u32) * code.line_entry_size;
    let sum = digest(sum, tail_digest(lines, line_bytes, !COVERAGE_EVENTS, scratch, memory)?);
    copy_object(scratch, label, code.string_pointer, memory);
    let sum = digest(sum, text_digest(code, scratch, memory)?);
    copy_object(scratch, path, code.string_pointer, memory);
    // The path may be an array of a path and a real path, whose two elements are always embedded.
    if scratch[0] & TYPE_MASK == ARRAY {
        copy_object(scratch, field::<M>(scratch, code.array_embedded), code.string_pointer, memory);
    }
    Ok(digest(sum, text_digest(code, scratch, memory)?))
}

/// The address and length of the bytes of the string in `scratch`.
#[inline(always)]
pub(crate) fn string_bytes<M: Memory>(code: &Code, scratch: &Scratch) -> Result<(u64, u64), Fault> {
    let (flags, length) = (scratch[0], field::<M>(scratch, code.string_length));
    if flags & TYPE_MASK != STRING {
        return Err(Fault);
    }
    let (not_embedded, embedded) =
        (flags & NOT_EMBEDDED, scratch[SCRATCH_WORDS - 1].wrapping_add(code.string_embedded));
    let start = choose::<M>(not_embedded, field::<M>(scratch, code.string_pointer), embedded);
    // Where embedded bytes start at the offset of the length, they overlay it, and the length is in the flags.
    Ok((start, choose::<M>(not_embedded | (code.string_embedded ^ code.string_length), length, flags >> 14 & 0x1f)))
}

/// `if bits != 0 { first } else { second }`, without a branch. The top bit of `bits` must be clear.
#[inline(always)]
fn choose<M: Memory>(bits: u64, first: u64, second: u64) -> u64 {
    // Negating any such number but 0 sets the top bit, which the signed shift copies to all the others.
    let mask = M::opaque((M::opaque(bits).wrapping_neg() as i64 >> 63) as u64);
    first & mask | second & !mask
}

/// The digest of the string that is in `scratch`.
#[inline(always)]
fn text_digest<M: Memory>(code: &Code, scratch: &mut Scratch, memory: &M) -> Result<u64, Fault> {
    let (start, length) = string_bytes::<M>(code, scratch)?;
    // A text such as `<main>` is a constant in the VM's own file, so its address identifies it and it is not read. Its
    // page may not be mapped, as in any new fork, and eBPF cannot take a page fault.
    // This is `code.constants.contains(start)` as 1 or 0, without a branch.
    let is_constant = (start.wrapping_sub(code.constants.end) & !start.wrapping_sub(code.constants.start)) >> 63;
    let sum = tail_digest(start, choose::<M>(is_constant, 0, length), u64::MAX, scratch, memory)?;
    Ok(mix(sum, choose::<M>(is_constant, start, 0)))
}

/// The digest of the last [`TAIL_WORDS`] words of the `length` bytes at `start`. Only the bits of `mask` count in each
/// word.
#[inline(always)]
fn tail_digest<M: Memory>(start: u64, length: u64, mask: u64, scratch: &mut Scratch, memory: &M) -> Result<u64, Fault> {
    const MAX_BYTES: u64 = TAIL_WORDS as u64 * WORD;
    let kept = choose::<M>(length / MAX_BYTES, MAX_BYTES, length);
    let words = (kept + WORD - 1) >> WORD.ilog2();
    let text = scratch.first_chunk_mut::<TAIL_WORDS>().ok_or(Fault)?;
    *text = [M::opaque(0); _];
    // The read is of whole words, and ends exactly where the text does, since what follows may be unmapped. The few
    // bytes before the text belong to its object or its allocator, so they are readable. They are shifted out.
    read_prefix(memory, start.wrapping_add(length).wrapping_sub(words * WORD), text, words)?;
    text[0] >>= kept.wrapping_neg() % WORD * 8;
    let mut sum = length;
    for word in text {
        sum = mix(sum, *word & mask);
    }
    Ok(sum)
}

/// A cheaper [`digest`], for a sequence of words.
#[inline(always)]
fn mix(sum: u64, word: u64) -> u64 {
    (sum.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Copies a structure into `scratch`, up to and including its word at the offset `last`. The last word of `scratch`
/// gets the structure's address, from which [`string_bytes`] finds an embedded text.
#[inline(always)]
pub(crate) fn copy<M: Memory>(scratch: &mut Scratch, address: u64, last: u64, memory: &M) -> Result<(), Fault> {
    scratch[SCRATCH_WORDS - 1] = address;
    // The length is bounded by `%` and not by a comparison. If LLVM copies the register and compares only one of the
    // two, the verifier of Linux 5.4 does not know that the bound holds for the other.
    memory.read_words(address, &mut scratch[..=M::opaque(last / WORD) as usize % SCRATCH_WORDS])
}

/// Like [`copy`], but an unreadable object is left with flags of 0, which is no type. Every caller checks the type
/// anyway, and one branch fewer here saves the verifier many paths.
#[inline(always)]
fn copy_object<M: Memory>(scratch: &mut Scratch, address: u64, last: u64, memory: &M) {
    scratch[0] = 0;
    let _ = copy(scratch, address, last, memory);
}

/// The word at the byte offset `offset` of the structure that is in `scratch`.
#[inline(always)]
fn field<M: Memory>(scratch: &Scratch, offset: u64) -> u64 {
    scratch[M::opaque(offset / WORD) as usize % SCRATCH_WORDS]
}
