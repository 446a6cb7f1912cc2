//! Finds the VM's tables of atoms, code, ETS names and persistent terms among its globals.

use super::super::only;
use super::{LITERALS_START, View};
use crate::allocators::block_bytes;
use crate::ets::Table;
use crate::processes::dictionary::tuple;
use crate::structures::{BOXED_TAG, Layout, NIL, atom_index};
use beamsight_process::Memory;
use std::collections::{BTreeMap, BTreeSet};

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
/// How far the limit lies from the table's mask, in bytes. They are declared in one file. Most builds put them side by
/// side, and gcc on aarch64 puts the file's other variables between them.
const MASK_DISTANCES: [u64; 2] = [4, 1024];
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
    Some(NameTable { bytes, limit: table_limit(view.globals.iter(), buckets) })
}

/// `db_max_tabs`, found among the `globals` by the number of `buckets`, which is that limit rounded up to a power of
/// two.
fn table_limit(globals: impl Iterator<Item = (u64, u64)>, buckets: u64) -> Option<u64> {
    if buckets == LEAST_BUCKETS {
        return Some(LEAST_BUCKETS);
    }
    let halves = globals.flat_map(|(address, word)| [(address, word & u64::from(u32::MAX)), (address + 4, word >> 32)]);
    let (masks, limits): (Vec<_>, Vec<_>) =
        halves.filter(|&(_, value)| value > buckets / 2 && value <= buckets).partition(|it| it.1 == buckets - 1);
    // A limit above the least was asked for, so `user_requested_db_max_tabs` has the same value.
    let is_twice = |limit: u64| limits.iter().filter(|it| it.1 == limit).count() > 1;
    MASK_DISTANCES.into_iter().find_map(|distance| {
        let is_near = |address: u64| masks.iter().any(|mask| mask.0.abs_diff(address) <= distance);
        let near = limits.iter().filter(|&&(address, limit)| is_near(address) && is_twice(limit));
        only(BTreeSet::from_iter(near.map(|it| it.1)).into_iter())
    })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_of_tables_is_found_near_the_mask_or_is_unknown() {
        let limit = |globals: &[(u64, u64)], buckets| table_limit(globals.iter().copied(), buckets);
        let (mask, requested) = (16383, (0x9000, 10_000));
        assert_eq!(limit(&[], 8192), Some(8192));
        assert_eq!(
            limit(&[(0x1000, 10_000 << 32 | mask), (0x1100, 16384), (0x1108, 16384), requested], 16384),
            Some(10_000)
        );
        assert_eq!(limit(&[(0x1000, mask), (0x1100, 9000), (0x1260, 10_000), requested], 16384), Some(10_000));
        assert_eq!(limit(&[(0x1000, mask), (0x1100, 9000 << 32 | 9000), (0x1260, 10_000), requested], 16384), None);
        assert_eq!(limit(&[(0x1000, mask), (0x2000, 10_000), requested], 16384), None);
    }
}
