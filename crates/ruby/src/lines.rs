//! Maps a pc to a line, by the table of lines of an iseq (see iseq.c).
//!
//! A *position* is the index of a word in the iseq's instructions. The table has an entry wherever the line changes,
//! but the entries do not hold their positions. A succinct index gives the *rank* of each position: how many entries
//! start at or before it.

use crate::objects::Heap;
use beamsight_offsets::ruby::Field;
use std::ops::RangeInclusive;

/// The index starts with the ranks of the first positions themselves, packed into words.
const DIRECT_WORDS: usize = 6;
const RANKS_PER_WORD: u64 = 9;
const RANK_BITS: u64 = 7;
const DIRECT_POSITIONS: u64 = DIRECT_WORDS as u64 * RANKS_PER_WORD;
/// The rest of the index is blocks. A block has the rank before its first position, a word that we do not need, and
/// then a bitmap, in which a position's bit is set if an entry starts there.
const BLOCK_POSITIONS: u64 = 512;
const BLOCK_HEADER_WORDS: usize = 2;
const BLOCK_WORDS: usize = BLOCK_HEADER_WORDS + BLOCK_POSITIONS as usize / 64;

/// An entry starts with a 32-bit line and ends with 32 bits of events. A table that gives it another size is wrong.
const ENTRY_BYTES: RangeInclusive<u64> = 4..=64;
/// All the events that an entry can have: those of tracing and of coverage.
const VALID_EVENTS: u32 = 0x3_ffff;
const CALL_EVENT: u32 = 8;

/// An iseq that is longer than this gets no lines.
const MAX_POSITIONS: u64 = 1 << 22;

/// A copy of one iseq's table of lines.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Lines {
    /// The address of the instructions.
    start: u64,
    /// How many words the instructions take.
    length: u64,
    /// The line of each entry.
    lines: Vec<i32>,
    /// The succinct index. It is empty if there is only one entry.
    index: Vec<u64>,
    /// The union of the events of all entries.
    events: u32,
}

impl Lines {
    /// `body` is the address of the iseq's body.
    pub fn read(heap: Heap, body: u64) -> Option<Self> {
        let start = heap.word(body, Field::BodyCode)?;
        let length = heap.half_word(body, Field::BodyLength)?;
        let count = heap.half_word(body, Field::BodyLineCount)?;
        let entry_bytes = heap.layout.offset(Field::LineEntrySize);
        if length > MAX_POSITIONS {
            return Some(Self::default());
        }
        if count > length + 1 || !ENTRY_BYTES.contains(&entry_bytes) {
            return None;
        }
        let table = heap.memory.bytes(heap.word(body, Field::BodyLines)?, (count * entry_bytes) as usize)?;
        let entries = table.chunks(entry_bytes as usize);
        let lines = entries.clone().filter_map(|entry| entry.first_chunk().copied().map(i32::from_le_bytes));
        let events = entries.filter_map(|entry| entry.last_chunk().copied().map(u32::from_le_bytes));
        let index_words = match length.checked_sub(DIRECT_POSITIONS) {
            _ if count <= 1 => 0,
            Some(in_blocks) => DIRECT_WORDS + BLOCK_WORDS * in_blocks.div_ceil(BLOCK_POSITIONS) as usize,
            None => length.div_ceil(RANKS_PER_WORD) as usize,
        };
        Some(Self {
            start,
            length,
            lines: lines.collect(),
            events: events.fold(0, |union, events| union | events),
            index: heap.memory.words(heap.word(body, Field::BodyLineIndex)?, index_words)?,
        })
    }

    /// How many entries start at or before `position`.
    fn rank(&self, position: u64) -> Option<u64> {
        let Some(in_blocks) = position.checked_sub(DIRECT_POSITIONS) else {
            let ranks = self.index.get((position / RANKS_PER_WORD) as usize)?;
            return Some(ranks >> (position % RANKS_PER_WORD * RANK_BITS) & ((1 << RANK_BITS) - 1));
        };
        let block_start = DIRECT_WORDS + BLOCK_WORDS * (in_blocks / BLOCK_POSITIONS) as usize;
        let block = self.index.get(block_start..)?.get(..BLOCK_WORDS)?;
        let before_block = block[0] as u32;
        let bitmap = &block[BLOCK_HEADER_WORDS..];
        let word = (in_blocks % BLOCK_POSITIONS / 64) as usize;
        let before_word: u32 = bitmap[..word].iter().map(|bits| bits.count_ones()).sum();
        // The shift drops the bits of later positions.
        let in_word = (bitmap[word] << (63 - in_blocks % 64)).count_ones();
        Some(u64::from(before_block) + u64::from(before_word + in_word))
    }

    /// The pc of a frame that has not run an instruction yet.
    pub fn start(&self) -> u64 {
        self.start
    }

    /// Whether `pc` is in this iseq's instructions, or just past the last.
    pub fn holds(&self, pc: u64) -> bool {
        pc.checked_sub(self.start).is_some_and(|bytes| bytes / 8 <= self.length)
    }

    /// The line of a frame with this `pc`, which points past the instruction that is running. `None` if `pc` is not in
    /// this iseq.
    pub fn at(&self, pc: u64) -> Option<u32> {
        if !self.holds(pc) {
            return None;
        }
        let position = ((pc - self.start) / 8).saturating_sub(1);
        let entry = if self.lines.len() == 1 { 0 } else { self.rank(position)?.checked_sub(1)? };
        u32::try_from(*self.lines.get(entry as usize)?).ok()
    }

    /// The line of the first instruction.
    pub fn first(&self) -> Option<u32> {
        self.at(self.start)
    }

    /// Whether some entry has the `call` event, as one does in the body of every method.
    pub fn has_call_event(&self) -> bool {
        self.events & CALL_EVENT != 0
    }

    /// Whether the index counts exactly as many entries as there are, and all their events are valid. Attaching takes
    /// this as a sign that the offsets of both the entries and the index are right.
    pub fn is_consistent(&self) -> bool {
        let counted =
            if self.lines.len() == 1 { Some(1) } else { self.length.checked_sub(1).and_then(|last| self.rank(last)) };
        counted == Some(self.lines.len() as u64) && self.events & !VALID_EVENTS == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// A table in which entry `n` starts at the position `starts[n]`, and has the line `n + 1`.
    fn lines(starts: &[u64], length: u64) -> Lines {
        let count = |position: u64| starts.partition_point(|&start| start <= position) as u64;
        let mut index =
            Vec::from_iter((0..6).map(|word| (0..9).map(|at| count(9 * word + at) << (7 * at)).sum::<u64>()));
        for first in (54..length).step_by(512) {
            let bits = |word: u64| {
                (0..64).filter(|bit| starts.contains(&(first + 64 * word + bit))).map(|bit| 1 << bit).sum::<u64>()
            };
            index.extend([count(first - 1) | 0xdead << 32, 0].into_iter().chain((0..8).map(bits)));
        }
        Lines { start: 0x1000, length, lines: (1..=starts.len() as i32).collect(), index, events: 1 }
    }

    proptest! {
        #[test]
        fn each_position_has_the_line_of_the_last_entry_before_it(later in prop::collection::btree_set(1..1200u64, 0..60)) {
            let starts = Vec::from_iter([0].into_iter().chain(later));
            let length = starts[starts.len() - 1] + 2;
            let lines = lines(&starts, length);
            prop_assert!(lines.is_consistent());
            for position in 0..length {
                let line = starts.partition_point(|&start| start <= position) as u32;
                prop_assert_eq!(lines.at(0x1000 + 8 * (position + 1)), Some(line));
            }
            prop_assert_eq!([0, 0xff8, 0x1000 + 8 * (length + 1)].map(|pc| lines.at(pc)), [None; 3]);
        }
    }
}
