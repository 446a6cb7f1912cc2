//! Reads ETS tables and their rows (erl_db_util.h, erl_db_hash.h, erl_db_tree.h, erl_db_catree.h).
//!
//! ```text
//! Process ─► its rarely used data ─► table ⇄ table ⇄ ...
//!                                      ├─► array of segments ─► segment of buckets ─► row ─► row ─► ...
//!                                      ├─► row ─► two rows ─► ...                     an ordered_set
//!                                      └─► routing nodes ─► base nodes ─► trees       one with write_concurrency
//! ```
//!
//! Nothing here takes a lock: a row may be freed while it is read, and the caller must allow for that.

use crate::allocators;
use crate::processes::header::Header;
use crate::references::CycleCheck;
use crate::structures::{Layout, is_atom};
use beamsight_offsets::Field;
use beamsight_process::{Gathered, Image, Memory};
use std::collections::VecDeque;
use std::ops::Range;

// offsets/src/beam/probe.c asserts these.
/// `ERTS_PSD_ETS_OWNED_TABLES`, in bytes.
pub(crate) const OWNED_TABLES: u32 = 8 * 6;
/// In words from the start of a table: its `fix_count`, and the next table of its owner.
const FIXATIONS: usize = 1;
const NEXT_OWNED: usize = 4;
/// In words from a table's `owner`. Its counters are of its rows and of its bytes, or are a pointer to several such pairs.
pub(crate) const NAME: usize = 4;
const IDENTIFIER: usize = 5;
const COUNTER_FLAGS: usize = 7;
const COUNTERS: usize = 8;
const STATUS: usize = 13;
/// The distance from `owner` back to the start of the table, apart from the two locks that are between them.
const OWNER_WITHOUT_LOCKS: u32 = 56;
// The bits of `status`.
const BEING_DELETED: u64 = 1 << 3;
const SET: u64 = 1 << 4;
const BAG: u64 = 1 << 5;
const DUPLICATE_BAG: u64 = 1 << 6;
const TREE: u64 = 1 << 7;
const CONCURRENT_TREE: u64 = 1 << 8;
/// Where the first pair of decentralized counters is in their array, and how far apart the pairs are.
const FIRST_COUNTERS: u64 = 16;
const COUNTERS_APART: usize = 8;
/// The distance from a hash table's number of buckets to its array of segments.
pub(crate) const BUCKETS_BEFORE_SEGMENTS: u32 = 16;
/// The distance from where a tree has its root to where a hash table has that array: since OTP 25, and before.
const ROOT_BEFORE_SEGMENTS: [u32; 2] = [32, 24];
/// The places of a base node's tree and of a routing node's children, apart from the lock that is before each.
const BASE_ROOT: u32 = 24;
const ROUTE_CHILDREN: u32 = 48;

/// The buckets in the first segment, and in each other one (erl_db_hash.c).
pub(crate) const FIRST_SEGMENT: u64 = 256;
const SEGMENT: u64 = 2048;

/// A table's fields are among this many words.
pub(crate) const TABLE_WORDS: usize = 64;
/// No machine has room for this many rows, or for a row of this many words.
const ABSURD_COUNT: u64 = 1 << 40;
const MAX_ROW_WORDS: u64 = 1 << 32;
const MAX_TREE_NODES: usize = 1 << 16;
/// How many rows are read together.
const BATCH: usize = 512;
/// This much of a row is read with its head.
const ROW_BYTES: u64 = 48;
/// Only this many words of a row are copied.
const MAX_COPIED_WORDS: u64 = 512;

/// A copy of one table's structure.
pub(crate) struct Table<'a> {
    pub address: u64,
    layout: &'a Layout,
    words: [u64; TABLE_WORDS],
    /// The index of `owner` in those.
    owner: usize,
}

/// One row, which is a `DbTerm` after its links to other rows.
pub(crate) struct Row {
    /// Where its tuple is, with all that it holds. In a compressed table that takes less room than this.
    pub terms: Range<u64>,
    pub off_heap: u64,
}

/// The first table of `owner`, or 0.
pub(crate) fn first_owned(memory: &dyn Memory, owner: Header) -> u64 {
    owner.specific_data().and_then(|data| memory.word(data, OWNED_TABLES)).unwrap_or(0)
}

/// Calls `take` with each table of `owner`. Returns false if their ring changed meanwhile, so that some may be missing.
pub(crate) fn owned_by<'a>(
    memory: &dyn Memory,
    layout: &'a Layout,
    owner: Header,
    mut take: impl FnMut(Table<'a>),
) -> bool {
    let first = first_owned(memory, owner);
    let (mut address, mut cycle) = (first, CycleCheck::default());
    while address != 0 && !cycle.has_come_back_to(address) {
        let Some(table) = Table::read(memory, layout, address).filter(|it| it.field(0) == owner.pid()) else { break };
        address = table.words[NEXT_OWNED];
        if table.field(STATUS) & BEING_DELETED == 0 {
            take(table);
        }
        if address == first {
            return true;
        }
    }
    first == 0
}

impl<'a> Table<'a> {
    /// `None` if no table is at `address` any more.
    pub fn read(memory: &dyn Memory, layout: &'a Layout, address: u64) -> Option<Self> {
        let owner = Some(layout.get(Field::EtsOwner)? as usize / 8).filter(|owner| owner + STATUS < TABLE_WORDS)?;
        let table = Self { address, layout, words: memory.array(address)?, owner };
        (is_atom(table.name()) && table.kind().is_some()).then_some(table)
    }

    fn field(&self, words_after_owner: usize) -> u64 {
        self.words[self.owner + words_after_owner]
    }

    fn word_at(&self, offset: u32) -> Option<u64> {
        self.words.get(offset as usize / 8).copied()
    }

    /// An atom.
    pub fn name(&self) -> u64 {
        self.field(NAME)
    }

    /// The address of the binary that references to it point to.
    pub fn identifier(&self) -> u64 {
        self.field(IDENTIFIER)
    }

    /// As `ets:info(Table, type)` words it.
    pub fn kind(&self) -> Option<&'static str> {
        match self.field(STATUS) & (SET | BAG | DUPLICATE_BAG | TREE | CONCURRENT_TREE) {
            SET => Some("set"),
            BAG => Some("bag"),
            DUPLICATE_BAG => Some("duplicate_bag"),
            TREE | CONCURRENT_TREE => Some("ordered_set"),
            _ => None,
        }
    }

    pub fn is_hash(&self) -> bool {
        self.field(STATUS) & (SET | BAG | DUPLICATE_BAG) != 0
    }

    pub fn is_plain_tree(&self) -> bool {
        self.field(STATUS) & TREE != 0
    }

    /// Whether it is fixed for a traversal, and so keeps its deleted rows.
    pub fn is_fixed(&self) -> bool {
        self.words[FIXATIONS] != 0
    }

    /// The number of its rows, and its bytes. With `decentralized_counters` these are spread over `pairs` pairs.
    pub fn counters(&self, memory: &dyn Memory, pairs: usize) -> Option<[u64; 2]> {
        let sums = if self.field(COUNTER_FLAGS) >> 32 & 0xff == 0 {
            [self.field(COUNTERS), self.field(COUNTERS + 1)]
        } else {
            let array = self.field(COUNTERS);
            let words = memory.words(array.checked_add(FIRST_COUNTERS)?, pairs * COUNTERS_APART)?;
            // `ets:info` replaces the array, and frees the old one.
            (memory.word(self.address, 8 * (self.owner + COUNTERS) as u32)? == array).then_some(())?;
            [0, 1].map(|at| words[at..].iter().step_by(COUNTERS_APART).fold(0, |sum: u64, &it| sum.wrapping_add(it)))
        };
        let [rows, bytes] = sums;
        // A row takes more than a word. Sums are too low for a moment while `ets:info` moves them to the new array.
        (bytes < ABSURD_COUNT && rows < bytes / 8).then(|| [rows, bytes.next_multiple_of(8)])
    }

    /// Calls `take` with at most `limit` rows, from all over the table, which has about `count`. `None` if the place of its
    /// rows is not known.
    pub fn rows(&self, memory: &dyn Memory, count: u64, limit: u64, take: &mut dyn FnMut(Row)) -> Option<()> {
        // A hash table's rows have one link and their hash. A tree's have two links and their balance.
        let links = if self.is_hash() { 1 } else { 2 };
        let mut walk = RowWalk { memory, links, is_sample: limit < count, left: limit, take };
        if self.is_hash() {
            let offset = self.layout.get(Field::EtsSegments)?;
            let buckets = self.word_at(offset.checked_sub(BUCKETS_BEFORE_SEGMENTS)?)?.min(ABSURD_COUNT);
            let stride = count.div_ceil(limit.max(1)).max(1);
            walk.follow_buckets(self.word_at(offset)?, buckets, stride, count)?;
            // The rows of a bag with few keys may all be in buckets that the sample has passed over.
            if walk.left == limit && stride > 1 {
                walk.follow_buckets(self.word_at(offset)?, buckets, 1, count)?;
            }
        } else {
            walk.follow(if count == 0 { Vec::new() } else { self.trees(memory)? });
        }
        Some(())
    }

    /// The roots of an ordered_set that has rows.
    fn trees(&self, memory: &dyn Memory) -> Option<Vec<u64>> {
        let roots_at = |offset: u32| match self.word_at(offset)? {
            root if self.is_plain_tree() => is_tree_row(memory, root).then(|| vec![root]),
            root => self.trees_under(memory, root),
        };
        if let Some(offset) = self.layout.get(Field::EtsRoot) {
            return roots_at(offset);
        }
        let segments = self.layout.get(Field::EtsSegments)?;
        ROOT_BEFORE_SEGMENTS.iter().find_map(|&distance| roots_at(segments.checked_sub(distance)?))
    }

    /// The root of each base node's tree.
    fn trees_under(&self, memory: &dyn Memory, root: u64) -> Option<Vec<u64>> {
        let mutex = allocators::mutex_bytes(self.layout)?;
        let shared_lock = (8 * self.owner as u32).checked_sub(OWNER_WITHOUT_LOCKS + mutex)?;
        let (mut nodes, mut trees) = (vec![root], Vec::new());
        for _ in 0..MAX_TREE_NODES {
            let Some(node) = nodes.pop() else { return Some(trees) };
            match memory.number(node, 0, 1)? {
                0 => nodes.extend(memory.array::<2>(node.checked_add((ROUTE_CHILDREN + mutex).into())?)?),
                1 => trees.push(memory.word(node, BASE_ROOT + shared_lock)?),
                _ => return None,
            }
        }
        None
    }
}

/// Follows the links between rows, many at a time.
struct RowWalk<'a> {
    memory: &'a dyn Memory,
    links: usize,
    is_sample: bool,
    left: u64,
    take: &'a mut dyn FnMut(Row),
}

impl RowWalk<'_> {
    /// Follows the chains of every `stride`th run of buckets, in a hash table that has about `count` rows.
    fn follow_buckets(&mut self, segments: u64, buckets: u64, stride: u64, count: u64) -> Option<()> {
        // A table that has emptied is slow to shrink, but no table has far more buckets than rows.
        let runs = (0..buckets).step_by((FIRST_SEGMENT * stride) as usize).take((count / 4 / stride) as usize + BATCH);
        for first in runs {
            // The second segment has the buckets from 256 on, at the places that the low bits of their numbers give.
            let (segment, index) = ((first + SEGMENT - FIRST_SEGMENT) / SEGMENT, first % SEGMENT);
            let segment = self.memory.word(segments.wrapping_add(8 * segment), 0)?;
            let length = FIRST_SEGMENT.min(buckets - first) as usize;
            self.follow(self.memory.words(segment.wrapping_add(8 * index), length)?);
            if self.left == 0 {
                break;
            }
        }
        Some(())
    }

    fn follow(&mut self, firsts: Vec<u64>) {
        let mut pending = VecDeque::from_iter(firsts.into_iter().filter(|&row| row != 0));
        while !pending.is_empty() && self.left > 0 {
            let count = pending.len().min(BATCH).min(self.left as usize);
            self.left -= count as u64;
            // The upper levels of a tree are spread evenly over its keys. Going deep first takes far less room, though.
            let batch = if self.is_sample { 0..count } else { pending.len() - count..pending.len() };
            let batch = Vec::from_iter(pending.drain(batch));
            let copies = Gathered::read_at(self.memory, batch.iter().copied(), ROW_BYTES);
            for (index, address) in batch.into_iter().enumerate() {
                let Some((words, row)) = copies.get(index).and_then(|bytes| row(address, bytes, self.links)) else {
                    continue;
                };
                pending.extend(words[..self.links].iter().filter(|&&row| row != 0));
                (self.take)(row);
            }
        }
    }
}

/// The first words of the row that has these `bytes`, and that row. `None` if they are no row's.
pub(crate) fn row(address: u64, bytes: &[u8], links: usize) -> Option<([u64; 6], Row)> {
    let words = bytes.as_chunks().0.first_chunk()?.map(u64::from_le_bytes);
    let [off_heap, size, tuple] = *words[links + 1..].first_chunk()?;
    let start = address.checked_add(8 * (links as u64 + 3))?;
    let is_row = tuple & 63 == 0 && (1..size).contains(&(tuple >> 6)) && size < MAX_ROW_WORDS;
    is_row.then(|| (words, Row { terms: start..start.saturating_add(8 * size), off_heap }))
}

pub(crate) fn is_tree_row(memory: &dyn Memory, address: u64) -> bool {
    memory.bytes(address, 48).is_some_and(|bytes| row(address, &bytes, 2).is_some())
}

impl Row {
    /// A copy of its start, which is the header of its tuple. What the tuple holds follows, but for large binaries.
    pub fn copy(&self, memory: &dyn Memory) -> Option<Image> {
        Image::copy(memory, self.terms.start, self.terms.end.min(self.terms.start.saturating_add(8 * MAX_COPIED_WORDS)))
    }
}
