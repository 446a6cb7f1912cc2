//! Measures the copied and the referenced bytes of a message.
//!
//! The referenced bytes are those of the message's binaries that live outside the heap, and are shared and not copied.
//! A slice counts with its own length, and not with that of the binary which it is a part of.

use super::{ARITY_SHIFT, BOXED, HEADER_TAG_MASK, LIST, Outcome, Site, TUPLE_TAG, accuracy, untagged};
use crate::memory::{WORD, read_prefix};
use crate::{Fault, Memory, Span};

// The limits of the loops below. Each iteration costs the sender up to a few tenths of a microsecond.
const MAX_FRAGMENTS: usize = 16;
const MAX_OFF_HEAP_OBJECTS: usize = 128;
const MAX_TERM_OBJECTS: usize = 64;
/// The widest tuple that can be visited. An IPv6 address is the widest that the VM's drivers send.
const MAX_ELEMENTS: usize = 8;

/// The header of a `ProcBin`, up to OTP 26. Then come the size in bytes, the next off-heap object, and three more
/// words.
const PROC_BIN_HEADER: u64 = 5 << ARITY_SHIFT | 0x20;
/// The header of a `BinRef`, from OTP 27. Then come a pointer to a `Binary`, and the next off-heap object.
const BIN_REF_HEADER: u64 = 2 << ARITY_SHIFT | 0x28;
const BIN_REF_WORDS: u64 = 3;
/// The header of an `ErlSubBits`, from OTP 27. Then come the address of the bytes, the first bit, the end in bits, and
/// the `BinRef`.
const SUB_BITS_HEADER: u64 = 4 << ARITY_SHIFT | 0x24;
const SUB_BITS_WORDS: usize = 5;
/// The offset of `Binary.orig_size`, from OTP 27.
const BINARY_BYTES: u64 = 24;
/// The set of header tags whose objects hold no terms, with bit `tag / 4` for each: bignums, references, floats, the
/// two tags that binaries have when they are whole, and the pids, ports and references of other nodes.
const FLAT_TAGS: u64 = 0b111_0011_0101_1100;

/// The ways to measure a message: the values of [`Cursor::method`].
mod method {
    /// Nothing is left to measure.
    pub const DONE: u64 = 0;
    /// Add up a chain of heap fragments, and then their off-heap objects.
    pub const FRAGMENTS: u64 = 1;
    /// Follow a list of off-heap objects.
    pub const OFF_HEAP: u64 = 2;
    /// Visit the term itself, for both its words and its binaries.
    pub const TERM: u64 = 3;
    /// Visit the term only for its binaries, since its words are known.
    pub const TERM_BINARIES: u64 = 4;
}

/// Which message to measure, and the state of the loops that do so. It is kept in a map, whose contents the verifier
/// does not track, so that the paths through each iteration are merged. See [`Memory::forget`].
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Cursor {
    method: u64,
    /// The fragment, the off-heap object or the term to visit next.
    next: u64,
    /// The copied words, if they are known without visiting the term.
    words: u64,
    /// The addresses of this message's own off-heap objects. A heap's list goes on with those of older terms.
    block: Span,
    /// The VM's own count of the words that all of this message's off-heap objects refer to.
    overhead: u64,
    /// The part of `overhead` that the visited objects account for.
    visited_overhead: u64,
    /// The words that a visit of the term has seen.
    visited_words: u64,
    /// An upper bound on the message's size, for when it can be measured only in part.
    max_bytes: u64,
    /// How many terms are on `stack`.
    depth: u64,
    /// The terms that are still to be visited.
    stack: [u64; 2 * MAX_ELEMENTS],
    /// A copy of the object that is being looked at.
    window: [u64; MAX_ELEMENTS],
}

impl Cursor {
    #[inline(always)]
    fn select<M: Memory>(&mut self, method: u64, next: u64, words: u64) {
        // Adjacent stores of a known 0 would be merged into a call to `memset`.
        (self.method, self.next, self.words) = (M::opaque(method), M::opaque(next), M::opaque(words));
        self.max_bytes = u64::MAX;
    }

    /// Selects a message for which nothing is copied.
    #[inline(always)]
    pub fn select_nothing<M: Memory>(&mut self) {
        self.select::<M>(method::DONE, 0, 0);
    }

    /// Selects a finished copy in `block`, which added its off-heap objects to the front of `off_heap`'s list.
    #[inline(always)]
    pub fn select_copy<M: Memory>(&mut self, words: u64, block: Span, off_heap: u64, overhead_before: u64, memory: &M) {
        let is_read = words != 0 && self.read::<M, 2>(off_heap, memory).is_ok();
        let [first, overhead, ..] = self.window;
        self.select::<M>(if is_read { method::OFF_HEAP } else { method::DONE }, first, words);
        (self.block, self.overhead) = (block, overhead.saturating_sub(overhead_before));
    }

    /// Selects a term of `words` words that is about to be copied.
    #[inline(always)]
    pub fn select_original<M: Memory>(&mut self, term: u64, words: u64) {
        self.select::<M>(method::TERM_BINARIES, term, words);
    }

    /// Selects a term that the VM built on the heap that starts at `heap`. The VM builds the outermost part last, so
    /// the whole term lies between `heap` and that part.
    #[inline(always)]
    pub fn select_built_term<M: Memory>(&mut self, term: u64, heap: u64) {
        self.select::<M>(method::TERM, term, 0);
        self.max_bytes = term.wrapping_sub(heap);
    }

    /// Selects a message that fills a chain of heap fragments.
    #[inline(always)]
    pub fn select_fragments<M: Memory>(&mut self, first: u64) {
        self.select::<M>(method::FRAGMENTS, first, 0);
    }

    #[inline(always)]
    fn read<M: Memory, const N: usize>(&mut self, address: u64, memory: &M) -> Result<(), Fault> {
        memory.read_words(address, self.window.first_chunk_mut::<N>().ok_or(Fault)?)
    }
}

/// Fills in the sizes of the message that the cursor has selected.
#[inline(always)]
pub(super) fn measure<M: Memory>(cursor: &mut Cursor, outcome: &mut Outcome, site: &Site, memory: &M) {
    outcome.details.referenced = 0;
    outcome.details.accuracy = M::opaque(accuracy::EXACT.into()) as u32;
    if cursor.method == method::FRAGMENTS && add_fragments(cursor, memory).is_err() {
        outcome.details.accuracy = accuracy::LOWER_BOUND;
    }
    M::forget(cursor);
    let result = match cursor.method {
        method::OFF_HEAP => add_off_heap(cursor, outcome, memory),
        method::TERM | method::TERM_BINARIES => add_term(cursor, outcome, site, memory),
        _ => Ok(()),
    };
    if result.is_err() {
        outcome.details.accuracy = accuracy::LOWER_BOUND;
    }
    M::forget(cursor);
    M::forget(outcome);
    outcome.copied = WORD.wrapping_mul(if cursor.method == method::TERM { cursor.visited_words } else { cursor.words });
    outcome.weight = outcome.copied.max(outcome.details.referenced);
    if outcome.details.accuracy == accuracy::LOWER_BOUND {
        outcome.weight = outcome.weight.max(cursor.max_bytes);
    }
}

/// Adds up the used words of a chain of heap fragments, and then selects their off-heap objects.
///
/// An `ErlHeapFragment` starts with five words: the next fragment, the list of off-heap objects, that list's overhead,
/// the allocated words and the used words.
#[inline(always)]
fn add_fragments<M: Memory>(cursor: &mut Cursor, memory: &M) -> Result<(), Fault> {
    let mut first_object = 0;
    for _ in 0..MAX_FRAGMENTS {
        cursor.read::<M, 5>(cursor.next, memory)?;
        let [next, objects, overhead, _, used, ..] = cursor.window;
        cursor.words = cursor.words.wrapping_add(used);
        // One fragment of the chain lists the off-heap objects of all. `is_list` is a mask, all ones for that fragment,
        // by which its list and overhead are kept without a branch.
        let is_list = (M::opaque(objects.wrapping_neg()) as i64 >> 63) as u64;
        first_object = first_object & !is_list | objects;
        cursor.overhead = cursor.overhead & !is_list | overhead & is_list;
        cursor.next = next;
        if next == 0 {
            break;
        }
    }
    let is_whole = cursor.next == 0;
    (cursor.method, cursor.next) = (method::OFF_HEAP, first_object);
    cursor.block = Span { start: 1, end: u64::MAX };
    is_whole.then_some(()).ok_or(Fault)
}

/// Adds up the binaries in a list of off-heap objects, which also has funs and foreign pids. Every such object has the
/// address of the next as its third word.
#[inline(always)]
fn add_off_heap<M: Memory>(cursor: &mut Cursor, outcome: &mut Outcome, memory: &M) -> Result<(), Fault> {
    cursor.visited_overhead = 0;
    for _ in 0..MAX_OFF_HEAP_OBJECTS {
        M::forget(cursor);
        let object = cursor.next;
        if !cursor.block.contains(object) {
            return Ok(());
        }
        cursor.read::<M, 3>(object, memory)?;
        let [header, second, next, ..] = cursor.window;
        cursor.next = next;
        let (bytes, accounted) = match header {
            PROC_BIN_HEADER => (second, second),
            BIN_REF_HEADER => {
                let whole = memory.read_word(second.wrapping_add(BINARY_BYTES))?;
                (slice_bytes(cursor, object, memory).unwrap_or(whole), whole)
            }
            _ => continue,
        };
        outcome.details.referenced = outcome.details.referenced.wrapping_add(bytes);
        cursor.visited_overhead = cursor.visited_overhead.wrapping_add(accounted / WORD);
    }
    M::forget(cursor);
    if cursor.block.contains(cursor.next) && cursor.overhead > cursor.visited_overhead {
        // The list is too long, so scale up by the VM's count. That count covers every binary, but is not the answer
        // itself: it is in whole words, and from OTP 27 it counts the whole binary for a slice.
        const FRACTION_BITS: u32 = 10;
        outcome.details.accuracy = accuracy::ESTIMATE;
        outcome.details.referenced = match (cursor.overhead << FRACTION_BITS).checked_div(cursor.visited_overhead) {
            Some(scale) => outcome.details.referenced.wrapping_mul(scale) >> FRACTION_BITS,
            None => cursor.overhead.wrapping_mul(WORD),
        };
    }
    Ok(())
}

/// The length in bytes of the `ErlSubBits` that refers to a `BinRef`. In a copied term it lies just before the
/// `BinRef`, and in a new binary just after.
#[inline(always)]
fn slice_bytes<M: Memory>(cursor: &mut Cursor, bin_ref: u64, memory: &M) -> Option<u64> {
    for address in [bin_ref.wrapping_sub(SUB_BITS_WORDS as u64 * WORD), bin_ref.wrapping_add(BIN_REF_WORDS * WORD)] {
        cursor.read::<M, SUB_BITS_WORDS>(address, memory).ok()?;
        let [header, _, start, end, owner, ..] = cursor.window;
        // Tests both the header and the owner with one branch.
        if M::opaque(header ^ SUB_BITS_HEADER | owner ^ (bin_ref | BOXED)) == 0 {
            return Some(end.wrapping_sub(start) / 8);
        }
    }
    None
}

/// Visits a term depth first, and adds up its words and binaries. This is meant for the small terms that the VM builds,
/// and fails for a larger one.
#[inline(always)]
fn add_term<M: Memory>(cursor: &mut Cursor, outcome: &mut Outcome, site: &Site, memory: &M) -> Result<(), Fault> {
    (cursor.stack[0], cursor.depth, cursor.visited_words) = (cursor.next, 1, 0);
    for _ in 0..MAX_TERM_OBJECTS {
        M::forget(cursor);
        let top = cursor.depth.wrapping_sub(1);
        let Some(&term) = cursor.stack[..MAX_ELEMENTS].get(M::opaque(top) as usize) else { break };
        cursor.depth = top;
        let words = visit(cursor, outcome, site, term, memory)?;
        cursor.visited_words = cursor.visited_words.wrapping_add(words);
        M::forget(cursor);
        // The last element is pushed first, so that a list's head is visited before its tail. Every element is written,
        // but the depth grows only for a pointer, whose two tag bits differ. That saves a branch.
        for index in (0..MAX_ELEMENTS).rev() {
            let element = cursor.window[index];
            cursor.stack[M::opaque(cursor.depth) as usize % (2 * MAX_ELEMENTS)] = element;
            cursor.depth = cursor.depth.wrapping_add((element ^ element >> 1) & 1);
        }
    }
    (cursor.depth == 0).then_some(()).ok_or(Fault)
}

/// Returns the words of one object, and leaves the terms that it holds in the window, followed by zeros.
#[inline(always)]
fn visit<M: Memory>(
    cursor: &mut Cursor,
    outcome: &mut Outcome,
    site: &Site,
    term: u64,
    memory: &M,
) -> Result<u64, Fault> {
    let address = untagged(term);
    cursor.window = [M::opaque(0); _];
    if term & 3 == LIST {
        return cursor.read::<M, 2>(address, memory).map(|()| 2);
    }
    let header = memory.read_word(address)?;
    let (tag, arity) = (header & HEADER_TAG_MASK, header >> ARITY_SHIFT);
    if tag == TUPLE_TAG {
        return read_prefix(memory, address + WORD, &mut cursor.window, arity).map(|()| 1 + arity);
    }
    if FLAT_TAGS >> (tag / 4) & 1 == 0 {
        return Err(Fault);
    }
    // The release must be checked, since each of these headers is that of a heap binary in the other releases.
    let (bytes, extra_words) = match header {
        PROC_BIN_HEADER if site.has_bin_refs == 0 => (memory.read_word(address + WORD)?, 0),
        SUB_BITS_HEADER if site.has_bin_refs != 0 => {
            let (start, end) = (memory.read_word(address + 2 * WORD)?, memory.read_word(address + 3 * WORD)?);
            (end.wrapping_sub(start) / 8, BIN_REF_WORDS)
        }
        _ => (0, 0),
    };
    outcome.details.referenced = outcome.details.referenced.wrapping_add(bytes);
    Ok(1 + arity + extra_words)
}
