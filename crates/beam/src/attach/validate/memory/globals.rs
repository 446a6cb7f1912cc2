//! Finds the VM's tables of atoms, code, ETS names and persistent terms among its globals.

use super::super::only;
use super::{LITERALS_START, View};
use crate::allocators::block_bytes;
use crate::ets::Table;
use crate::processes::dictionary::tuple;
use crate::structures::{BOXED_TAG, Layout, NIL, atom_index};
use beamsight_process::Memory;
use std::collections::BTreeMap;

/// What an [`IndexTable`] has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entries {
    Atoms,
    Modules,
    /// Exports, or from OTP 28 funs.
    Staged,
    /// Up to OTP 27 the table of funs has no index, and its entries count for nothing.
    Unindexed,
}

/// Each table points to its name. OTP 28 renamed two.
pub(super) const TABLE_NAMES: [(&str, Entries); 6] = [
    ("atom_tab", Entries::Atoms),
    ("module_code", Entries::Modules),
    ("export_list", Entries::Staged),
    ("fun_table", Entries::Unindexed),
    ("export_staged_index", Entries::Staged),
    ("fun_staged_index", Entries::Staged),
];

/// A hash table with an index (index.h). Those of code come in threes, one for each code index.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IndexTable {
    pub name: &'static str,
    pub entries: Entries,
    /// The addresses of its pointer to its name, and of its `seg_table`.
    pub name_field: u64,
    pub segments_field: u64,
}

impl IndexTable {
    /// Its number of buckets. After its name it has the shift that gives that, and a larger shift for its least size.
    pub fn buckets(&self, memory: &dyn Memory) -> Option<u64> {
        let [shift, max_shift] = [8, 12].map(|distance| memory.number(self.name_field, distance, 4));
        let (shift, max_shift) = shift.zip(max_shift)?;
        (32 <= shift && shift <= max_shift && max_shift < 64).then(|| 1 << (64 - shift))
    }
}

/// The hash table of the names of ETS tables (erl_db.c).
#[derive(Clone, Copy, Debug)]
pub(crate) struct NameTable {
    pub bytes: u64,
    /// `erlang:system_info(ets_limit)`
    pub limit: Option<u64>,
}

/// `DB_DEF_MAX_TABS`: the fewest buckets that the table of names has.
const LEAST_BUCKETS: u64 = 8192;
/// The size of a bucket, before OTP 29 and from then on.
const BUCKET_BYTES: [u64; 2] = [16, 32];
/// A block is less than this much larger than what was asked for.
const BLOCK_SLACK: u64 = 256;
/// The slots of the table of persistent terms start within this many words, of which the first three are its size, its
/// count and its mask.
const PERSISTENT_HEAD_WORDS: usize = 16;

/// Other globals may point to the same names.
pub(super) fn index_tables(memory: &dyn Memory, pointers: &[(u64, &str)], segments_distance: u32) -> Vec<IndexTable> {
    let table = |&(name_field, text): &(u64, &str)| {
        let (name, entries) = TABLE_NAMES.into_iter().find(|(name, _)| *name == text)?;
        Some(IndexTable { name, entries, name_field, segments_field: name_field + u64::from(segments_distance) })
    };
    pointers.iter().filter_map(table).filter(|table| table.buckets(memory).is_some()).collect()
}

/// What the globals point to outside the program, each with the first global that does.
pub(super) fn blocks(view: &View) -> BTreeMap<u64, u64> {
    let is_data = |word| view.mappings.find(word).is_some_and(|it| it.readable && !it.executable && !it.is_file());
    let mut blocks = BTreeMap::new();
    for (global, word) in view.globals.iter().filter(|&(_, word)| word >> 16 != 0 && word % 8 == 0) {
        if !view.globals.contains(word) && is_data(word) {
            blocks.entry(word).or_insert(global);
        }
    }
    blocks
}

/// It is the block in which named `tables` are in the buckets of their names.
pub(super) fn name_table(
    view: &View,
    blocks: &BTreeMap<u64, u64>,
    layout: &Layout,
    tables: &[u64],
) -> Option<NameTable> {
    let memory = view.memory;
    let tables = Vec::from_iter(tables.iter().filter_map(|&address| Table::read(memory, layout, address)));
    let (bytes, buckets) = only(blocks.keys().filter_map(|&block| {
        let bytes = block_bytes(memory, block).filter(|&bytes| bytes > LEAST_BUCKETS * BUCKET_BYTES[0])?;
        let bytes = Some(1 << bytes.ilog2()).filter(|whole| bytes - whole < BLOCK_SLACK)?;
        let holds = |bucket_bytes: u64, table: &Table| {
            let bucket = block + atom_index(table.name()) % (bytes / bucket_bytes) * bucket_bytes;
            let words = memory.words(bucket, bucket_bytes as usize / 8).unwrap_or_default();
            words.ends_with(&[table.name(), table.address])
        };
        // Any one table may lie at the right place for the other size by chance.
        let held = BUCKET_BYTES.map(|size| (tables.iter().filter(|table| holds(size, table)).count(), size));
        held.into_iter().max().filter(|&(count, _)| count > 0).map(|(_, size)| (bytes, bytes / size))
    }))?;
    // The limit and the mask are declared together. The number of buckets is the limit, rounded up to a power of two.
    let mut halves = view.globals.iter().flat_map(|(_, word)| [word & u64::from(u32::MAX), word >> 32]);
    let neighbours = std::iter::successors(halves.next().zip(halves.next()), |&(_, last)| Some((last, halves.next()?)));
    let limits = neighbours.flat_map(|(one, other)| [(one, other), (other, one)]);
    let limits = limits.filter(|&(mask, limit)| mask == buckets - 1 && limit > buckets / 2 && limit <= buckets);
    let limits = std::collections::BTreeSet::from_iter(limits.map(|(_, limit)| limit).filter(|&it| it != buckets - 1));
    Some(NameTable { bytes, limit: only(limits.into_iter()) })
}

/// The global that points to the table of persistent terms (erl_bif_persistent.c), and the place of that table's slots.
pub(super) fn persistent_terms(memory: &dyn Memory, blocks: &BTreeMap<u64, u64>) -> Option<(u64, u32)> {
    only(blocks.iter().filter_map(|(&table, &global)| {
        let [slots, count, mask] = memory.array(table)?;
        (slots >= 8 && slots.is_power_of_two() && mask == slots - 1 && (1..slots).contains(&count)).then_some(())?;
        // Each term is a `{Key, Value}` at the start of a literal area of its own.
        let is_term = |term: u64| {
            let end = || memory.word(term.checked_sub(BOXED_TAG + LITERALS_START)?, 8);
            tuple::<2>(memory, term).is_some() && end().is_some_and(|end| end > term && (end - term) >> 40 == 0)
        };
        let words = memory.words(table, PERSISTENT_HEAD_WORDS + slots.min(256) as usize)?;
        let first = (3..PERSISTENT_HEAD_WORDS).find(|&first| {
            let examined = &words[first..][..slots.min(256) as usize];
            examined.iter().all(|&slot| slot == NIL || is_term(slot))
        })?;
        Some((global, 8 * first as u32))
    }))
}
