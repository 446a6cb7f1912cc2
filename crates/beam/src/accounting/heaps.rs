//! Follows the terms that a process can reach, as a collection would, but without moving them.
//!
//! That shows which of its binaries are garbage, and of which it has only small pieces. Where the layout of a term differs between
//! releases, more is taken to be reachable than is. So garbage may be missed, but is never made up.

use super::BeamAccounting;
use super::shapes::Boxed;
use crate::processes::binaries::{self, Reach};
use crate::processes::header::Header;
use crate::processes::messages::{self, QUEUES};
use crate::references::{BinaryForm, CycleCheck, Reference};
use crate::structures::{BOXED_TAG, LIST_TAG, PRIMARY_TAG_MASK};
use beamsight_offsets::Field;
use beamsight_process::{CachedMemory, Memory};
use beamsight_runtime::Activity;
use beamsight_runtime::accounting::{HeapTrace, ProcessAt};
use beamsight_unwinder::beam::DICTIONARY_SLOTS;
use foldhash::HashMap;
use std::ops::Range;

// The tags of headers whose terms are more than raw words (erl_term.h).
/// Up to OTP 26: a binary that is being matched. Its first word is that binary.
const MATCH_STATE: u64 = 0x04;
const FUN: u64 = 0x14;
/// From OTP 29: a native record, all of whose words are terms.
const RECORD: u64 = 0x1c;
/// `ProcDict.usedSlots` and `ProcDict.numElements`
const DICTIONARY_USED: u32 = 4;
const DICTIONARY_ENTRIES: u32 = 16;

/// The most that a fun can have in its environment, with its own words.
const MAX_FUN_WORDS: u64 = 264;
/// A process is not traced if it can reach more words than this, or has more references or heap fragments.
const MAX_WORDS: u64 = 16 << 20;
const MAX_REFERENCES: usize = 1 << 18;
const MAX_FRAGMENTS: usize = 1 << 16;
const MAX_PENDING: usize = 1 << 20;
/// A binary counts as pinned if it is this many times the size of the pieces that are in use.
const PINNED_RATIO: u64 = 4;
const ATTEMPTS: usize = 3;

/// The terms that have been reached within some ranges of memory. What lies outside those is a literal.
pub(super) struct Marks<'a> {
    memory: &'a dyn Memory,
    form: BinaryForm,
    /// By ascending address.
    heaps: Vec<Range<u64>>,
    /// A bit for each word, by the number of a run of 64 words and by the tag that led there. A stale root may point to a live
    /// term with the wrong tag, and must not hide what that holds.
    bits: HashMap<u64, u64>,
    /// By the address of a reference: the summed sizes of the pieces that lead to it.
    pieces: HashMap<u64, u64>,
    /// `None` once the limit has been passed.
    words_left: Option<u64>,
}

impl<'a> Marks<'a> {
    pub fn new(memory: &'a dyn Memory, form: BinaryForm, mut heaps: Vec<Range<u64>>, max_words: u64) -> Self {
        heaps.sort_by_key(|heap| heap.start);
        Self { memory, form, heaps, bits: HashMap::default(), pieces: HashMap::default(), words_left: Some(max_words) }
    }

    /// Whether some terms were left out, because there were too many or they could not be read.
    pub fn is_cut(&self) -> bool {
        self.words_left.is_none()
    }

    /// The end of the heap that has `address`.
    fn end_of_heap(&self, address: u64) -> Option<u64> {
        let heap = &self.heaps[self.heaps.partition_point(|heap| heap.start <= address).checked_sub(1)?];
        heap.contains(&address).then_some(heap.end)
    }

    /// Marks all that `roots` lead to, and returns the size of what was not marked before.
    pub fn mark(&mut self, roots: impl IntoIterator<Item = u64>) -> u64 {
        let mut words = 0;
        let mut pending = Vec::new();
        for root in roots {
            pending.push(root);
            while let Some(term) = pending.pop().filter(|_| !self.is_cut()) {
                let visited = self.visit(term, &mut pending).filter(|_| pending.len() < MAX_PENDING);
                words += visited.unwrap_or(0);
                self.words_left = self.words_left.and_then(|left| left.checked_sub(visited?));
            }
        }
        8 * words
    }

    /// Marks one term, and adds what it holds to `pending`. Returns its size in words, or 0 if it is nothing new.
    fn visit(&mut self, term: u64, pending: &mut Vec<u64>) -> Option<u64> {
        let address = term & !7;
        let is_pointer = |term: &u64| matches!(term & PRIMARY_TAG_MASK, LIST_TAG | BOXED_TAG);
        let Some(end) = self.end_of_heap(address).filter(|_| is_pointer(&term)) else { return Some(0) };
        let (bits, bit) =
            (self.bits.entry(address / 512 * 4 + (term & PRIMARY_TAG_MASK)).or_default(), 1 << (address / 8 % 64));
        if std::mem::replace(bits, *bits | bit) & bit != 0 {
            return Some(0);
        }
        if term & PRIMARY_TAG_MASK == LIST_TAG {
            let [head, tail] = self.memory.array(address)?;
            pending.extend([tail, head].into_iter().filter(is_pointer));
            return Some(2);
        }
        let header = self.memory.word(address, 0)?;
        let room = (end - address) / 8;
        // The indices of the words that are terms. A stale root may point into the middle of a term.
        let terms = match Boxed::of(header, self.form.has_bitstrings) {
            _ if header & PRIMARY_TAG_MASK != 0 => 1..1,
            Boxed::Tuple(arity) => 1..1 + arity,
            Boxed::FlatMap => 2..self.memory.word(address, 8)?.saturating_add(3),
            Boxed::Trie { skipped, children } => 1 + skipped..1 + skipped + children,
            Boxed::Other if header & 63 == RECORD => 1..1 + (header >> 6),
            Boxed::Other if header & 63 == MATCH_STATE && !self.form.has_bitstrings => 1..2,
            Boxed::Other if header & 63 == FUN => {
                // Its environment follows its own words, and ends before the next header if not sooner.
                let own = 1 + (header >> 6 & if self.form.has_bitstrings { 3 } else { 0xff });
                let words = self.memory.words(address, room.min(MAX_FUN_WORDS) as usize)?;
                let rest = words.iter().skip(own as usize).take_while(|&word| word & PRIMARY_TAG_MASK != 0);
                own..own + rest.count() as u64
            }
            Boxed::Other => {
                self.note_binary(address, header);
                1 + (header >> 6)..1 + (header >> 6)
            }
        };
        let terms = terms.start.min(room)..terms.end.min(room);
        (terms.end <= self.words_left?).then_some(())?;
        for first in terms.clone().step_by(256) {
            let words = self.memory.words(address + 8 * first, 256.min(terms.end - first) as usize)?;
            pending.extend(words.into_iter().filter(is_pointer).take(MAX_PENDING.saturating_sub(pending.len())));
        }
        Some(terms.end)
    }

    /// If the term at `address` is a piece of a large binary, or the whole of one, notes that it is in use.
    fn note_binary(&mut self, address: u64, header: u64) {
        let piece = || self.form.piece(self.memory.array(address)?);
        let whole = || Some((address, self.form.reference_at(self.memory, address)?.piece_bytes?));
        if let Some((reference, bytes)) = self.form.is_binary(header).then(|| piece().or_else(whole)).flatten() {
            let used = self.pieces.entry(reference).or_default();
            *used = used.saturating_add(bytes);
            self.words_left.take_if(|_| self.pieces.len() > MAX_REFERENCES);
        }
    }

    /// The summed shares of the binaries that the marked terms use.
    pub fn binary_shares(&self) -> u64 {
        let references = self.pieces.keys().filter(|&&address| self.end_of_heap(address).is_some());
        let binaries =
            Vec::from_iter(references.filter_map(|&it| Some(self.form.reference_at(self.memory, it)?.binary)));
        self.form.read(self.memory, binaries.into_iter()).into_iter().flatten().map(|binary| binary.share()).sum()
    }
}

impl BeamAccounting {
    /// See [`beamsight_runtime::accounting::Accounting::trace_heap`].
    pub(super) fn trace(&self, live: &dyn Memory, process: ProcessAt) -> Option<HeapTrace> {
        for _ in 0..ATTEMPTS {
            let traced = self.with_header(live, process, |before| {
                let trace = has_all_roots(before).then(|| self.trace_once(&CachedMemory::new(live), before))?;
                // What it could not reach then it can never reach again. So it may have run since, if its terms have not moved
                // and its roots were read before it did.
                let is_proved = self.with_header(live, process, |after| match trace {
                    Some((_, are_roots_proved)) => are_roots_proved && !before.was_collected_by(after),
                    None => after.vitals() == before.vitals(),
                });
                (is_proved == Some(true)).then_some(trace.map(|(trace, _)| trace))
            })?;
            if let Some(trace) = traced {
                return trace;
            }
        }
        None
    }

    /// Also returns whether the process stood still while its roots were read.
    fn trace_once(&self, memory: &CachedMemory, header: Header) -> Option<(HeapTrace, bool)> {
        let words_of = |range: Range<u64>| {
            let count = Some(range.end.checked_sub(range.start)? / 8).filter(|&count| count <= MAX_PENDING as u64)?;
            memory.words(range.start, count as usize)
        };
        let mut roots = Vec::from_iter(header.bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)));
        roots.extend(words_of(header.stack())?);
        let mut trace = HeapTrace::default();
        let mut slots = Vec::new();
        if let dictionary @ 1.. = header.or_zero(Field::ProcessDictionary) {
            trace.dictionary_entries = memory.word(dictionary, DICTIONARY_ENTRIES)?;
            let start = dictionary.checked_add(DICTIONARY_SLOTS)?;
            slots = words_of(start..start.checked_add(8 * memory.number(dictionary, DICTIONARY_USED, 4)?)?)?;
        }
        for queue in QUEUES {
            let is_whole = messages::walk(memory, header, queue, |message| {
                roots.extend(message.terms.is_empty().then_some(message.term));
                roots.len() < 2 * MAX_PENDING
            });
            is_whole.then_some(())?;
        }
        let heaps = heaps(memory, header)?;
        let mut references = Vec::new();
        let reach = binaries::follow(memory, self.form, header, |it| {
            references.extend((references.len() <= MAX_REFERENCES).then_some(it))
        });
        (reach != Reach::Broken && references.len() <= MAX_REFERENCES).then_some(())?;
        let at = ProcessAt { id: header.pid(), address: header.address };
        let has_stood_still =
            self.with_header(memory.uncached(), at, |now| now.vitals().stamp == header.vitals().stamp)?;

        let mut marks = Marks::new(memory, self.form, heaps, MAX_WORDS);
        let outside_dictionary = marks.mark(roots);
        trace.dictionary_terms = marks.mark(slots);
        trace.live_terms = outside_dictionary + trace.dictionary_terms;
        (!marks.is_cut()).then_some(())?;
        self.weigh(memory.uncached(), references, &marks.pieces, &mut trace);
        Some((trace, has_stood_still))
    }

    /// `pieces` has how much is in use of each reference that can be reached.
    fn weigh(
        &self,
        memory: &dyn Memory,
        mut references: Vec<Reference>,
        pieces: &HashMap<u64, u64>,
        trace: &mut HeapTrace,
    ) {
        references.sort_unstable_by_key(|reference| reference.binary);
        let by_binary = Vec::from_iter(references.chunk_by(|one, other| one.binary == other.binary));
        for batch in by_binary.chunks(1024) {
            for (own, binary) in batch.iter().zip(self.form.read(memory, batch.iter().map(|own| own[0].binary))) {
                let Some(binary) = binary else { continue };
                let share = binary.share() * binary.references.min(own.len() as u64);
                match own.iter().filter_map(|it| pieces.get(&it.address).copied()).reduce(u64::saturating_add) {
                    None => trace.garbage += share,
                    Some(used) if used < share / PINNED_RATIO => {
                        trace.pinned += share;
                        trace.pinned_used += used;
                    }
                    Some(_) => {}
                }
            }
        }
    }
}

/// Whether its header and its stack have all of its roots. A process that was preempted has saved its registers, but in its
/// header only if they are few. There they come just after the pointer to them.
fn has_all_roots(header: Header) -> bool {
    let words = header.bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
    let has_registers =
        || words.zip((header.address..).step_by(8)).any(|(word, at)| matches!(word.wrapping_sub(at), 8 | 16));
    !header.has_abandoned_heap()
        && header.is_state_saved()
        && (header.activity() == Activity::Waiting || header.activity() == Activity::Runnable && has_registers())
}

/// Every range that has terms of the process: its heaps, its heap fragments, and the messages that it has received since it was
/// last collected.
fn heaps(memory: &dyn Memory, header: Header) -> Option<Vec<Range<u64>>> {
    let mut heaps = Vec::from(header.used_heaps());
    let mut firsts = vec![header.first_fragment()];
    let (mut received, mut cycle) = (header.first_received(), CycleCheck::default());
    while received != 0 {
        (!cycle.has_come_back_to(received) && firsts.len() < MAX_FRAGMENTS).then_some(())?;
        firsts.push(messages::own_fragment(received));
        received = memory.word(received, 0)?;
    }
    for mut fragment in firsts {
        while fragment != 0 {
            let (terms, _, next) = messages::fragment(memory, fragment).filter(|_| heaps.len() < 2 * MAX_FRAGMENTS)?;
            heaps.push(terms);
            fragment = next;
        }
    }
    heaps.retain(|heap| !heap.is_empty());
    Some(heaps)
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_process::Image;

    #[test]
    fn a_stale_root_with_the_wrong_tag_hides_nothing() {
        // A list of one tuple, whose second element is a piece of 10 bytes.
        let words = [0x110 + BOXED_TAG, 0x3b, 2 << 6, 0x3b, 0x128 + BOXED_TAG, 0x124, 0, 0, 80, 0x900 + BOXED_TAG];
        let heap = &Image { start: 0x100, bytes: object::pod::bytes_of_slice(&words).into() };
        let form = BinaryForm { has_bitstrings: true, max_bytes: 0 };
        let mut marks = Marks::new(heap, form, Vec::from_iter(Some(0x100..heap.end())), 100);
        marks.mark([0x100 + BOXED_TAG, 0x110 + LIST_TAG, 0x100 + LIST_TAG]);
        assert_eq!(Vec::from_iter(marks.pieces), [(0x900, 10)]);
    }
}
