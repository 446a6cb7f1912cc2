//! Measures the copies of `trace copies`, in words, with each ETS row counted once and whole.
//!
//! Most copies are one call of `copy_struct_x`, which has the size as an argument. A row may take several such calls or
//! none: from OTP 26 it is copied element by element, and in a compressed table all but its key is encoded. So rows are
//! measured at the functions that write and decode them, and the calls of `copy_struct_x` inside those functions are
//! left out.

use super::{Call, role};
use crate::Memory;

/// The offset of `DbTerm.size`: the words of a row as a term, whether or not it is compressed.
const ROW_WORDS: u64 = 8;
/// The offset of `DbUpdateHandle.new_size`.
const HANDLE_NEW_WORDS: u64 = 24;
/// The frames of the functions that copy a row take less than this much of the C stack.
const ROW_FRAMES_BYTES: u64 = 2048;

/// Which ETS row, if any, the thread is in the middle of writing or decoding.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Progress {
    /// The stack pointer at the entry of the function that is writing a row, or 0.
    writer_sp: u64,
    /// 1 if that function makes one copy, and has no probe at its exits.
    ends_with_copy: u64,
    /// How far the row is from the address that the function returns.
    offset: u64,
    /// The `&heap_top` of the row that is being decoded, until its key has been copied. Otherwise 0.
    decoding_to: u64,
}

/// Handles one hit of a probe. If it completes a copy, returns the copy's size in words.
#[inline(always)]
pub(super) fn advance<M: Memory>(row: &mut Progress, role: u64, call: &Call, memory: &M) -> Option<u64> {
    let [first, second, third, fourth, fifth] = call.arguments;
    match role {
        role::COPY_TERM => {
            let (words, heap_top, off_heap, bottom_words) = (second, third, fourth, fifth);
            let is_key_of_decoded_row = core::mem::take(&mut row.decoding_to) == heap_top;
            // The functions that write a row keep its list of off-heap objects in their own frames.
            let is_part_of_written_row =
                row.writer_sp.wrapping_sub(call.sp) < ROW_FRAMES_BYTES && (call.sp..row.writer_sp).contains(&off_heap);
            if core::mem::take(&mut row.ends_with_copy) != 0 {
                row.writer_sp = 0;
            }
            // Only `copy_shared_perform_x` passes this, for a literal inside a term that has been counted whole.
            let is_part_of_shared_copy = bottom_words != 0;
            (!is_key_of_decoded_row && !is_part_of_written_row && !is_part_of_shared_copy).then_some(words)
        }
        role::STORE_ROW | role::STORE_COMPRESSED_ROW => {
            row.offset = if role == role::STORE_ROW { third } else { fourth };
            (row.writer_sp, row.ends_with_copy) = (call.sp, 0);
            None
        }
        // This function may end in a tail call through a pointer, so its event cannot wait for an exit.
        role::RESIZE_ROW | role::RESIZE_ROW_IN_ONE_COPY => {
            (row.writer_sp, row.ends_with_copy) = (call.sp, u64::from(role == role::RESIZE_ROW_IN_ONE_COPY));
            memory.read_word(first.wrapping_add(HANDLE_NEW_WORDS)).ok()
        }
        role::ROW_RESIZED => {
            row.writer_sp = 0;
            None
        }
        role::ROW_STORED => {
            (core::mem::take(&mut row.writer_sp) == call.sp).then_some(())?;
            // The row is safe to read: it is not yet in its table, or the table is still locked.
            memory.read_word(call.result.wrapping_add(row.offset).wrapping_add(ROW_WORDS)).ok()
        }
        role::DECODE_ROW => {
            let (address, heap_top, off_heap) = (second, third, fourth);
            row.decoding_to = heap_top;
            // A row that is decoded only to be matched or compared goes to no heap, and has its list on the C stack.
            let is_temporary = off_heap.wrapping_sub(call.sp) < ROW_FRAMES_BYTES;
            (!is_temporary).then_some(())?;
            memory.read_word(address.wrapping_add(ROW_WORDS)).ok()
        }
        role::ELEMENT_SIZED => Some(call.result),
        _ => None,
    }
}
