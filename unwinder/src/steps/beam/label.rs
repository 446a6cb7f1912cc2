//! [`Step::Label`]: copies a process's label into the record, in the form that [`crate::beam::label`] describes.
//!
//! The cursor moves through the copy. Each pointer into the VM that it meets has its term appended to the copy, and is
//! replaced by that term's offset.

use super::in_flight::note_if_in_flight;
use crate::beam::Structures;
use crate::beam::label::*;
use crate::beam::record::flag;
use crate::beam::terms::{ARITY_SHIFT, BOXED, HEADER, LIST};
use crate::memory::{WORD, array_at, read_prefix};
use crate::{Fault, MAX_PROGRAMS, Memory, Step, Walk};

const WORDS_PER_PROGRAM: usize = 48;

/// Chooses the step that follows the walk of the stack, and starts the copy if the label is a pointer.
#[inline(always)]
pub(crate) fn after_stack<M: Memory>(walk: &mut Walk) -> Step {
    let label = walk.record.header.vm.beam().identity.label;
    if !walk.record.header.has(flag::PROCESS) || !matches!(label & 3, LIST | BOXED) {
        return Step::Emit;
    }
    let Some([root]) = words_at::<M, 1>(walk, 0) else { return Step::Emit };
    *root = label;
    (walk.cursors.beam.label.next, walk.record.header.vm.beam_mut().label_words) = (0, 1);
    next_step(walk)
}

/// Continues with the label unless only one program is left, which must emit the record. So a label gets only the
/// programs that the stack has left over.
#[inline(always)]
fn next_step(walk: &Walk) -> Step {
    if walk.programs + 1 < MAX_PROGRAMS { Step::Label } else { Step::Emit }
}

/// Moves the cursor over one program's share of the copy.
#[inline(always)]
pub(crate) fn copy_label<M: Memory>(walk: &mut Walk, vm: &Structures, memory: &M) -> Step {
    for _ in 0..WORDS_PER_PROGRAM {
        // Makes each iteration start with nothing known, so that the verifier merges the many paths of the one before.
        M::forget(walk);
        let length = walk.record.header.vm.beam().label_words;
        if walk.cursors.beam.label.next >= length || length >= FULL_WORDS {
            return Step::Emit;
        }
        let Some(&mut [word]) = words_at::<M, 1>(walk, walk.cursors.beam.label.next) else { return Step::Emit };
        walk.cursors.beam.label.term = word;
        match word & 3 {
            // A tuple's elements are terms. What follows any other header is not.
            HEADER if word & TAG_MASK != TUPLE => walk.cursors.beam.label.next += 1 + (word >> ARITY_SHIFT),
            LIST | BOXED => {
                let copied = if word & 3 == LIST { copy_cell(walk, memory) } else { copy_boxed(walk, vm, memory) };
                if copied.is_err() {
                    replace_term::<M>(walk, NOT_COPIED);
                    walk.cursors.beam.label.next += 1;
                }
            }
            _ => walk.cursors.beam.label.next += 1,
        }
    }
    next_step(walk)
}

/// The `N` words from `index` in the copy.
#[inline(always)]
fn words_at<M: Memory, const N: usize>(walk: &mut Walk, index: u64) -> Option<&mut [u64; N]> {
    let record = &mut walk.record;
    array_at::<M, _, N>(&mut record.words, super::pointers_end(&record.header).wrapping_add(index))
}

/// The free space at the end of the copy, which is enough for any one term.
#[inline(always)]
fn free_space<M: Memory>(walk: &mut Walk) -> Result<&mut [u64; MAX_TERM_WORDS], Fault> {
    words_at::<M, _>(walk, walk.record.header.vm.beam().label_words).ok_or(Fault)
}

/// Overwrites the word at the cursor.
#[inline(always)]
fn replace_term<M: Memory>(walk: &mut Walk, term: u64) {
    if let Some([word]) = words_at::<M, 1>(walk, walk.cursors.beam.label.next) {
        *word = term;
    }
}

/// Makes the first `words` words of the free space a part of the copy, points the word at the cursor to them, and moves
/// the cursor on.
#[inline(always)]
fn commit_term<M: Memory>(walk: &mut Walk, words: u64) {
    let length = walk.record.header.vm.beam().label_words;
    walk.record.header.vm.beam_mut().label_words = length + words;
    replace_term::<M>(walk, (length * WORD) | walk.cursors.beam.label.term & 3);
    walk.cursors.beam.label.next += 1;
}

/// Copies the list cell that the word at the cursor points to.
#[inline(always)]
fn copy_cell<M: Memory>(walk: &mut Walk, memory: &M) -> Result<(), Fault> {
    let address = walk.cursors.beam.label.term - LIST;
    note_if_in_flight::<M>(walk, address, 2, flag::LABEL_IN_FLIGHT);
    let cell = free_space::<M>(walk)?.first_chunk_mut::<2>().ok_or(Fault)?;
    memory.read_words(address, cell)?;
    match *cell {
        // A collection has moved the cell, and left its new address in the tail. The next iteration follows that.
        [head, moved] if head & 3 == HEADER => replace_term::<M>(walk, moved),
        _ => commit_term::<M>(walk, 2),
    }
    Ok(())
}

/// Copies the tuple, float or binary that the word at the cursor points to. Any other boxed term is an error.
#[inline(always)]
fn copy_boxed<M: Memory>(walk: &mut Walk, vm: &Structures, memory: &M) -> Result<(), Fault> {
    let address = walk.cursors.beam.label.term - BOXED;
    let header = memory.read_word(address)?;
    // If the term is in flight, its header may not be there yet, and this size is wrong. The check below still works,
    // since the collector's register is then still at the term's start.
    let words = 1 + (header >> ARITY_SHIFT).min(MAX_ELEMENTS);
    note_if_in_flight::<M>(walk, address, words, flag::LABEL_IN_FLIGHT);
    if header & 3 == BOXED {
        // A collection has moved the term, and left its new address in place of its header.
        replace_term::<M>(walk, header);
        return Ok(());
    }
    if matches!(header & TAG_MASK, TUPLE | FLOAT) {
        read_prefix(memory, address, free_space::<M>(walk)?, words)?;
        commit_term::<M>(walk, words);
        return Ok(());
    }

    if vm.has_bitstrings != 0 {
        find_bitstring(walk, address, header, memory)?;
    } else {
        find_binary(walk, address, header, memory)?;
    }
    M::forget(walk);
    let (address, bytes) = (walk.cursors.beam.label.address, walk.cursors.beam.label.bytes);
    let words = (bytes.min(MAX_BINARY_BYTES) + WORD - 1) >> 3;
    let [header, size, contents @ ..] = free_space::<M>(walk)?;
    (*header, *size) = ((1 + words) << ARITY_SHIFT | BINARY, bytes);
    read_prefix(memory, address, contents, words)?;
    commit_term::<M>(walk, 2 + words);
    Ok(())
}

/// Puts the address and size of a binary's bytes in the cursor, from OTP 27 (erl_bits.h). The VM's sizes and offsets
/// are in bits, and a bitstring that is not whole bytes is an error.
#[inline(always)]
fn find_bitstring<M: Memory>(walk: &mut Walk, address: u64, header: u64, memory: &M) -> Result<(), Fault> {
    let (base, start, end) = match header & TAG_MASK {
        HEAP_BITS => (address + 2 * WORD, 0, memory.read_word(address + WORD)?),
        SUB_BITS => {
            let fields = walk.window.first_chunk_mut::<3>().ok_or(Fault)?;
            memory.read_words(address + WORD, fields)?;
            let [base_and_flags, start, end] = *fields;
            (base_and_flags & !3, start, end)
        }
        _ => return Err(Fault),
    };
    (walk.cursors.beam.label.address, walk.cursors.beam.label.bytes) =
        (base.wrapping_add(start / 8), end.wrapping_sub(start) / 8);
    if (start | end) % 8 == 0 { Ok(()) } else { Err(Fault) }
}

/// The same up to OTP 26 (erl_binary.h, erl_bits.h and global.h), where sizes and offsets are in bytes.
#[inline(always)]
fn find_binary<M: Memory>(walk: &mut Walk, mut address: u64, mut header: u64, memory: &M) -> Result<(), Fault> {
    (walk.cursors.beam.label.address, walk.cursors.beam.label.bytes) = (0, memory.read_word(address + WORD)?);
    if header & TAG_MASK == SUB_BINARY {
        let fields = walk.window.first_chunk_mut::<3>().ok_or(Fault)?;
        memory.read_words(address + 2 * WORD, fields)?;
        let [offset, extra_bits, whole] = *fields;
        // The two low bytes are `bitsize` and `bitoffs`.
        if extra_bits as u16 != 0 {
            return Err(Fault);
        }
        walk.cursors.beam.label.address = offset;
        address = whole.wrapping_sub(BOXED);
        header = memory.read_word(address)?;
        if header & 3 == BOXED {
            address = header - BOXED;
            header = memory.read_word(address)?;
        }
        note_if_in_flight::<M>(walk, address, 1 + (header >> ARITY_SHIFT).min(MAX_ELEMENTS), flag::LABEL_IN_FLIGHT);
    }
    let base = match header & TAG_MASK {
        HEAP_BINARY => address.wrapping_add(2 * WORD),
        REFC_BINARY => memory.read_word(address.wrapping_add(4 * WORD))?,
        _ => return Err(Fault),
    };
    walk.cursors.beam.label.address = walk.cursors.beam.label.address.wrapping_add(base);
    Ok(())
}
