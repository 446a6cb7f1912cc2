//! Validates the fields of ETS tables, on those that the VM's first processes own.

use super::super::process_table::most;
use super::super::{Validator, words_below};
use crate::ets::{self, BUCKETS_BEFORE_SEGMENTS, FIRST_SEGMENT, NAME, TABLE_WORDS, Table};
use crate::processes::header::HeaderLayout;
use crate::structures::is_atom;
use beamsight_offsets::Field;
use beamsight_process::Memory;

/// Enough of a process to have its rarely used data.
const PROCESS_BYTES: u64 = 680;
const TABLE_BYTES: u32 = 8 * TABLE_WORDS as u32;
const TABLES_EXAMINED: usize = 256;

/// Returns the addresses of the tables that it has looked at.
pub(super) fn fields(memory: &dyn Memory, validator: &mut Validator, processes: &[u64]) -> Vec<u64> {
    let header_layout = HeaderLayout::new(&validator.layout, PROCESS_BYTES);
    let headers = header_layout.copy(memory, processes);
    let owners = (0..processes.len()).filter_map(|index| headers.get(index));
    let owners = Vec::from_iter(owners.filter(|&owner| ets::first_owned(memory, owner) != 0));
    let _ = validator.field(Field::EtsOwner, words_below(TABLE_BYTES), |offset| {
        most(owners.iter().map(|&owner| {
            let word = |offset| memory.word(ets::first_owned(memory, owner), offset);
            offset % 8 == 0 && word(offset) == Some(owner.pid()) && word(offset + 8 * NAME as u32).is_some_and(is_atom)
        }))
    });

    let layout = &validator.layout.clone();
    let mut tables = Vec::new();
    for &owner in &owners {
        ets::owned_by(memory, layout, owner, |table| tables.extend((tables.len() < TABLES_EXAMINED).then_some(table)));
    }

    // A hash table has its number of buckets, and its array of segments, which starts with the segment that follows.
    let _ = validator.field(Field::EtsSegments, words_below(TABLE_BYTES), |offset| {
        let fits = |table: &Table| {
            let start = table.address + u64::from(offset.checked_sub(BUCKETS_BEFORE_SEGMENTS + 8)?);
            let [mask, buckets, _, segments, first] = memory.array(start)?;
            let is_size = buckets >= FIRST_SEGMENT && buckets.checked_next_power_of_two() == mask.checked_add(1);
            Some(is_size && memory.word(segments, 0) == Some(first))
        };
        most(tables.iter().filter(|table| table.is_hash()).map(|table| fits(table) == Some(true)))
    });

    // These processes may have no ordered_set that has a row. Each tree's root is then looked for when it is read.
    if let Some(segments) = validator.layout.get(Field::EtsSegments) {
        let _ = validator.field(Field::EtsRoot, words_below(segments), |offset| {
            let roots = tables.iter().filter(|it| it.is_plain_tree()).filter_map(|it| memory.word(it.address, offset));
            most(roots.filter(|&root| root != 0).map(|root| ets::is_tree_row(memory, root)))
        });
    }
    tables.iter().map(|table| table.address).collect()
}
