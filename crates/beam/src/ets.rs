//! Reads the rows of the ETS sets that a process owns (erl_db_util.h, erl_db_hash.h).
//!
//! ```text
//! Process ─► its rarely used data ─► table ⇄ table ⇄ ...
//!                                      └─► array of segments ─► segment of buckets ─► row ─► row ─► ...
//! ```
//!
//! A table's locks differ in size between builds, so the fields after them are found by their contents. Nothing here
//! takes a lock: a row may be freed while it is read, and the caller must allow for that.

use crate::processes::header::Header;
use beamsight_process::{Image, Memory};

// offsets/src/beam/probe.c asserts these.
/// `ERTS_PSD_ETS_OWNED_TABLES`, in bytes.
const OWNED_TABLES: u32 = 8 * 6;
/// In words from the start of a table: its `fix_count`, and the next table of its owner.
const FIXATIONS: usize = 1;
const NEXT_OWNED: usize = 4;
/// In words, from a table's `owner` to its name.
const NAME_AFTER_OWNER: usize = 4;
/// `DB_SET`, in the table's `type`, which is the four bytes before `owner`.
const SET: u64 = 1 << 4;
/// In words from the start of a row: the size of its term, and the term.
const TERM_SIZE: usize = 3;
const TERM: u64 = 4;

/// The buckets in the first segment, and in each other one (erl_db_hash.c).
const FIRST_SEGMENT: u64 = 256;
const SEGMENT: u64 = 2048;

/// A table's fields are among this many words.
const TABLE_WORDS: usize = 64;
const MAX_TABLES: usize = 64;
const MAX_BUCKETS: u64 = 1 << 20;
/// A table grows when its chains are a few rows long.
const LONGEST_CHAIN: usize = 64;
/// Only this many words of a row are copied.
const MAX_ROW_WORDS: u64 = 512;

/// A table of the type `set`.
pub(crate) struct Set {
    /// An atom.
    pub name: u64,
    /// The address of the array of segments, and the number of buckets in all of those that are in use.
    segments: u64,
    buckets: u64,
}

/// The sets that `owner` has. One that is fixed for a traversal is left out, since it keeps its deleted rows.
pub(crate) fn sets(memory: &dyn Memory, owner: Header) -> Vec<Set> {
    let first = owner.specific_data().and_then(|data| memory.word(data, OWNED_TABLES)).unwrap_or(0);
    let next = |table: &Vec<u64>| memory.words(Some(table[NEXT_OWNED]).filter(|&it| it != first)?, TABLE_WORDS);
    let tables = std::iter::successors(memory.words(first, TABLE_WORDS), next).take(MAX_TABLES);
    tables.filter_map(|table| Set::new(memory, &table, owner.pid())).collect()
}

impl Set {
    fn new(memory: &dyn Memory, table: &[u64], owner: u64) -> Option<Self> {
        let owner_at = NEXT_OWNED + table[NEXT_OWNED..].iter().position(|&word| word == owner)?;
        if table[FIXATIONS] != 0 || table[owner_at - 1] >> 32 & SET == 0 {
            return None;
        }
        let name = *table.get(owner_at + NAME_AFTER_OWNER)?;
        table[owner_at..].array_windows().find_map(|&[mask, buckets, _, segments, first_segment]| {
            let is_size = (FIRST_SEGMENT..=MAX_BUCKETS).contains(&buckets) && mask == buckets.next_power_of_two() - 1;
            (is_size && memory.word(segments, 0) == Some(first_segment)).then_some(Self { name, segments, buckets })
        })
    }

    /// A copy of each row, which starts with the header of its tuple. What the tuple holds follows, but for large binaries.
    pub fn rows<'a>(&'a self, memory: &'a dyn Memory) -> impl Iterator<Item = Image> + 'a {
        let segment = move |index: u64| {
            let address = memory.word(self.segments, 8 * index as u32)?;
            memory.words(address, if index == 0 { FIRST_SEGMENT } else { SEGMENT } as usize)
        };
        let buckets = (0..=(self.buckets - FIRST_SEGMENT).div_ceil(SEGMENT)).filter_map(segment).flatten();
        let head = move |row: u64| Some((row, memory.array::<{ TERM as usize }>(Some(row).filter(|&it| it != 0)?)?));
        let chain = move |first| std::iter::successors(head(first), move |(_, [next, ..])| head(*next));
        buckets.flat_map(move |first| chain(first).take(LONGEST_CHAIN)).filter_map(move |(row, head)| {
            let start = row.checked_add(8 * TERM)?;
            Image::copy(memory, start, start.checked_add(8 * head[TERM_SIZE].min(MAX_ROW_WORDS))?)
        })
    }
}
