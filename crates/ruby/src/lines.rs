//! The lines of an instruction sequence (iseq.c).
//!
//! It has an entry wherever the line changes, and a succinct index that counts the entries up to each position.

use super::objects::Heap;
use beamsight_offsets::ruby::Field;

/// The counts for the first positions are spelt out: nine of seven bits to a word.
const DIRECT_POSITIONS: u64 = 54;
const DIRECT_WORDS: usize = 6;
/// Then come blocks: the count so far, a word that is not needed, and a bit for each position.
const BLOCK_POSITIONS: u64 = 512;
const BLOCK_WORDS: usize = 10;

/// Those of tracing and of coverage.
const EVENTS: u32 = 0x3_ffff;
const CALL_EVENT: u32 = 8;

/// Longer code has no lines.
const MAX_POSITIONS: u64 = 1 << 22;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Lines {
    /// The address of the instructions, and how many words they take.
    start: u64,
    length: u64,
    lines: Vec<i32>,
    index: Vec<u64>,
    /// The union of the events with which each entry ends.
    events: u32,
}

impl Lines {
    pub fn read(heap: Heap, body: u64) -> Option<Self> {
        let (start, length) = (heap.word(body, Field::BodyCode)?, heap.half(body, Field::BodyLength)?);
        let (count, size) = (heap.half(body, Field::BodyLineCount)?, heap.layout.offset(Field::LineEntrySize));
        if length > MAX_POSITIONS {
            return Some(Self::default());
        }
        (count <= length + 1 && (4..=64).contains(&size)).then_some(())?;
        let entries = heap.memory.bytes(heap.word(body, Field::BodyLines)?, (count * size) as usize)?;
        let lines =
            entries.chunks(size as usize).filter_map(|entry| entry.first_chunk().copied().map(i32::from_le_bytes));
        let words = match length.checked_sub(DIRECT_POSITIONS) {
            _ if count <= 1 => 0,
            Some(rest) => DIRECT_WORDS + BLOCK_WORDS * rest.div_ceil(BLOCK_POSITIONS) as usize,
            None => length.div_ceil(9) as usize,
        };
        Some(Self {
            start,
            length,
            lines: lines.collect(),
            events: entries
                .chunks(size as usize)
                .filter_map(|entry| entry.last_chunk())
                .fold(0, |all, &own| all | u32::from_le_bytes(own)),
            index: heap.memory.words(heap.word(body, Field::BodyLineIndex)?, words)?,
        })
    }

    /// How many entries start at or before `position`.
    fn rank(&self, position: u64) -> Option<u64> {
        let Some(rest) = position.checked_sub(DIRECT_POSITIONS) else {
            return Some(self.index.get(position as usize / 9)? >> (position % 9 * 7) & 0x7f);
        };
        let block =
            self.index.get(DIRECT_WORDS + BLOCK_WORDS * (rest / BLOCK_POSITIONS) as usize..)?.get(..BLOCK_WORDS)?;
        let (word, bit) = ((rest % BLOCK_POSITIONS / 64) as usize, rest % 64);
        let before: u32 = block[2..2 + word].iter().map(|bits| bits.count_ones()).sum();
        Some(u64::from(block[0] as u32) + u64::from(before + (block[2 + word] << (63 - bit)).count_ones()))
    }

    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn holds(&self, pc: u64) -> bool {
        pc.checked_sub(self.start).is_some_and(|bytes| bytes / 8 <= self.length)
    }

    /// `None` if `pc` is not in this code. It points past the instruction that is running.
    pub fn at(&self, pc: u64) -> Option<u32> {
        let position = self.holds(pc).then(|| (pc - self.start) / 8)?;
        let entry = if self.lines.len() == 1 { 0 } else { self.rank(position.saturating_sub(1))?.checked_sub(1)? };
        u32::try_from(*self.lines.get(entry as usize)?).ok()
    }

    pub fn first(&self) -> Option<u32> {
        self.at(self.start)
    }

    /// As the body of every method does.
    pub fn has_call(&self) -> bool {
        self.events & CALL_EVENT != 0
    }

    /// Whether the index counts all entries and each has only real events, which shows that both were read rightly.
    pub fn is_whole(&self) -> bool {
        let counted =
            if self.lines.len() == 1 { Some(1) } else { self.length.checked_sub(1).and_then(|last| self.rank(last)) };
        counted == Some(self.lines.len() as u64) && self.events & !EVENTS == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// Entry `n`, at `starts[n]`, has the line `n + 1`.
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
            prop_assert!(lines.is_whole());
            for position in 0..length {
                let line = starts.partition_point(|&start| start <= position) as u32;
                prop_assert_eq!(lines.at(0x1000 + 8 * (position + 1)), Some(line));
            }
            prop_assert_eq!([0, 0xff8, 0x1000 + 8 * (length + 1)].map(|pc| lines.at(pc)), [None; 3]);
        }
    }
}
