//! [`Step::Scan`]: copies the Erlang stack in bulk, and keeps the words that are tagged as continuation pointers.
//!
//! The scan runs from the leaf towards the root, one chunk for each program. If it runs out of room in the record or of
//! programs first, a second scan runs from the root towards the leaf, so that both ends of a deep stack are kept.

use super::place;
use crate::beam::record::{LEAF_POINTERS, MAX_POINTERS, SLOTS_BELOW, flag};
use crate::memory::{WORD, array_at, read_prefix, words_left_in_page};
use crate::steps::native;
use crate::{Chunk, MAX_PROGRAMS, Memory, Step, Stop, Walk};

/// Words are examined in blocks of this many, with no branch inside a block.
const BLOCK: usize = 16;

/// How many words of the stack fit in a chunk, which has a block of padding on each side of them.
const CHUNK_WORDS: u64 = (size_of::<Chunk>() / 8 - 2 * BLOCK) as u64;

/// This many slots at the top are kept whatever their tag, since a fragment's return address need not be aligned.
const UNTAGGED_SLOTS: usize = SLOTS_BELOW as usize + 4;

/// How many programs are reserved for the scan from the root.
const ROOT_PROGRAMS: u64 = 3;
/// The last program that may scan from the leaf, leaving enough to scan the root, place and emit.
const LAST_LEAF_PROGRAM: u64 = MAX_PROGRAMS - ROOT_PROGRAMS - place::PROGRAMS - 1;

// Even after the longest native walk, enough programs are left to scan 1,024 frames of 40 slots, unless a copy has to
// be retried.
const _: () = assert!((LAST_LEAF_PROGRAM - 3 - native::PROGRAMS) * CHUNK_WORDS > 1024 * 42);

/// Copies the next chunk of the stack, and appends its continuation pointers to the record.
#[inline(always)]
pub(crate) fn scan<M: Memory>(walk: &mut Walk, chunk: &mut Chunk, memory: &M) -> Step {
    let open_ended = walk.record.header.has(flag::OPEN_ENDED);
    let from_root = walk.cursors.beam.scan.leaf_pointers != 0;
    let mut words = (walk.cursors.beam.scan.high.wrapping_sub(walk.cursors.beam.scan.low) / WORD).min(CHUNK_WORDS);
    if open_ended {
        // With the end unknown, any page after that of the top slots may be unmapped.
        let top = if walk.cursors.beam.scan.low == walk.cursors.beam.scan.base { UNTAGGED_SLOTS as u64 - 1 } else { 0 };
        words = top + words_left_in_page(walk.cursors.beam.scan.low.wrapping_add(top * WORD));
    }
    let address = if from_root { walk.cursors.beam.scan.high - words * WORD } else { walk.cursors.beam.scan.low };
    let unreadable_slots = core::mem::replace(&mut walk.cursors.beam.scan.unreadable_slots, 0);
    if copy_chunk(chunk, address, words, unreadable_slots, memory).is_none() {
        // The slots below the stack pointer may be in a page that was never touched, and eBPF cannot fault it in. Retry
        // without them.
        if unreadable_slots == 0
            && address == walk.cursors.beam.scan.base
            && words_left_in_page(address) <= SLOTS_BELOW.into()
        {
            walk.cursors.beam.scan.unreadable_slots = words_left_in_page(address);
            return Step::Scan;
        }
        // A collection that shrinks the heap may have moved the stack. Look for it only if the very first read failed,
        // since the record then has no part of the stack yet.
        let flags = walk.record.header.flags & (flag::COLLECTING | flag::OPEN_ENDED | flag::RELOCATED);
        if flags == flag::COLLECTING
            && address == walk.cursors.beam.scan.base
            && !from_root
            && let Some(end) = walk.cursors.beam.scan.heap.shrunk_end(walk.cursors.beam.scan.end, memory)
        {
            walk.record.header.flags |= flag::RELOCATED;
            walk.cursors
                .beam
                .scan
                .reset::<M>(end.wrapping_sub(walk.record.header.vm.beam().stack_words.wrapping_mul(WORD)), end);
            return Step::Scan;
        }
        if !open_ended {
            walk.record.header.vm_stop = Stop::ErlangStackUnreadable.code();
        }
        return Step::Place;
    }

    // The index in the chunk of the first block, the distance to the next, and the most pointers to keep.
    let (first, stride, limit) = if from_root {
        walk.cursors.beam.scan.slot = walk.cursors.beam.scan.end.wrapping_sub(address).wrapping_neg() / WORD;
        (words, (BLOCK as u64).wrapping_neg(), MAX_POINTERS as u64)
    } else {
        walk.cursors.beam.scan.slot = address.wrapping_sub(walk.cursors.beam.scan.base) / WORD;
        let skipped = if address == walk.cursors.beam.scan.base { keep_top_slots::<M>(walk, chunk) } else { 0 };
        (BLOCK as u64 + skipped, BLOCK as u64, LEAF_POINTERS)
    };
    walk.cursors.beam.scan.address = address;
    walk.cursors.beam.scan.words = words;
    walk.cursors.beam.scan.position = first;
    walk.cursors.beam.scan.stride = stride;
    walk.cursors.beam.scan.limit = limit;
    // The branches above leave different constants in the cursor. Unless the verifier forgets them, it simulates the
    // long loop once for each combination, and then the code after it once for each way out of the loop.
    M::forget(walk);
    let full = filter::<M>(walk, chunk);
    M::forget(walk);
    advance(walk, full)
}

/// Copies `words` words into the chunk, between blocks of padding. The first `unreadable_slots` words are not read, and
/// become padding too. Padding is the word 1, which is not tagged as a continuation pointer.
#[inline(always)]
fn copy_chunk<M: Memory>(chunk: &mut Chunk, address: u64, words: u64, unreadable_slots: u64, memory: &M) -> Option<()> {
    let padding = M::opaque(1);
    *array_at::<M, _, { SLOTS_BELOW as usize }>(chunk, BLOCK as u64)? = [padding; _];
    let into = array_at::<M, _, { CHUNK_WORDS as usize }>(chunk, BLOCK as u64 + unreadable_slots)?;
    read_prefix(memory, address.wrapping_add(unreadable_slots * WORD), into, words.wrapping_sub(unreadable_slots))
        .ok()?;
    *array_at::<M, _, BLOCK>(chunk, 0)? = [padding; BLOCK];
    *array_at::<M, _, BLOCK>(chunk, BLOCK as u64 + words)? = [padding; BLOCK];
    Some(())
}

/// Appends the first [`UNTAGGED_SLOTS`] slots to the record, and returns how many that is.
#[inline(always)]
fn keep_top_slots<M: Memory>(walk: &mut Walk, chunk: &Chunk) -> u64 {
    let record = &mut walk.record;
    if let Some(out) = array_at::<M, _, { 2 * UNTAGGED_SLOTS }>(&mut record.words, super::pointers_end(&record.header))
    {
        for slot in 0..UNTAGGED_SLOTS {
            out[2 * slot] = chunk[BLOCK + slot];
            out[2 * slot + 1] = slot as u64;
        }
        record.header.vm.beam_mut().pointers += UNTAGGED_SLOTS as u32;
    }
    UNTAGGED_SLOTS as u64
}

/// Appends the chunk's pointers to the record, each with its slot. Says whether room ran out first.
#[inline(always)]
fn filter<M: Memory>(walk: &mut Walk, chunk: &mut Chunk) -> bool {
    let (cursor, record) = (&mut walk.cursors.beam.scan, &mut walk.record);
    for _ in 0..CHUNK_WORDS as usize / BLOCK {
        // Both directions end when a block holds nothing but padding.
        if cursor.position.wrapping_sub(1) >= cursor.words + BLOCK as u64 - 1 {
            return false;
        }
        if u64::from(record.header.vm.beam().pointers) + BLOCK as u64 > cursor.limit {
            return true;
        }
        let block = array_at::<M, _, BLOCK>(chunk, cursor.position);
        let out = array_at::<M, _, { 2 * BLOCK }>(&mut record.words, super::pointers_end(&record.header));
        let (Some(block), Some(out)) = (block, out) else {
            return true;
        };
        let slot = cursor.slot.wrapping_add(cursor.position).wrapping_sub(BLOCK as u64);
        let mut kept = 0;
        // A filter without a branch: every word is written to the next free place, but `kept` moves on only past a
        // continuation pointer, so any other word is overwritten.
        for (index, &word) in block.iter().enumerate() {
            out[2 * (kept % BLOCK)] = word;
            out[2 * (kept % BLOCK) + 1] = slot.wrapping_add(index as u64);
            // No term ends in two zero bits. Continuation pointers do, and so do saved frame pointers, but those point
            // into the stack. Each of these two values has its answer in its top bit.
            let tagged = (word & 3).wrapping_sub(1);
            let inside = word.wrapping_sub(cursor.base) ^ word.wrapping_sub(cursor.end);
            kept += (M::opaque(tagged & !inside) >> 63) as usize;
        }
        record.header.vm.beam_mut().pointers += kept as u32;
        cursor.position = cursor.position.wrapping_add(cursor.stride);
    }
    false
}

/// Notes how far the scan came, and chooses the next step. `full` says that the record ran out of room.
#[inline(always)]
fn advance(walk: &mut Walk, full: bool) -> Step {
    let (cursor, header) = (&mut walk.cursors.beam.scan, &mut walk.record.header);
    let from_root = cursor.leaf_pointers != 0;
    if from_root {
        header.vm.beam_mut().root_pointers = header.vm.beam().pointers - cursor.leaf_pointers as u32;
        cursor.high = cursor.address;
    } else {
        let scanned = if full { cursor.position - BLOCK as u64 } else { cursor.words };
        cursor.low = cursor.address.wrapping_add(scanned * WORD);
    }

    if !full && cursor.low >= cursor.high {
        return Step::Place;
    }
    let last_program = LAST_LEAF_PROGRAM + if from_root { ROOT_PROGRAMS } else { 0 };
    if !full && walk.programs < last_program {
        return Step::Scan;
    }
    if header.has(flag::OPEN_ENDED) {
        return Step::Place;
    }
    if from_root {
        header.vm_stop = Stop::ErlangTooDeep.code();
        return Step::Place;
    }
    cursor.leaf_pointers = u64::from(header.vm.beam().pointers);
    Step::Scan
}
