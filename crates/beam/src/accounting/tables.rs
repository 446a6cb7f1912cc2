//! The sizes of ETS tables, as `ets:info/1` has them, and the binaries that their rows hold.

use super::BeamAccounting;
use crate::ets;
use crate::references::Tally;
use beamsight_process::{CachedMemory, Gathered, Memory, Overlay};
use beamsight_runtime::accounting::{HeldBinaries, ProcessAt, Table};

/// `ERTS_MAX_FLXCTR_GROUPS`
const MAX_COUNTER_GROUPS: usize = 256;
/// How often a table's counters are read, if they are being moved.
const ATTEMPTS: usize = 3;
/// How many rows that have binaries are copied together, and how much of the end of each. A copy has its references there.
const BATCH: usize = 512;
const COPIED_BYTES: u64 = 512;
/// In a compressed table a row's references may lie a little past the size that it would have uncompressed.
const COMPRESSED_SLACK: u64 = 256;

/// There is a pair for each group of schedulers, and one for other threads (erl_cpu_topology.c, erl_flxctr.c). `+dcg` limits the
/// number of groups, and reaches the VM as `-dcg`.
pub(super) fn counter_pairs(schedulers: usize, arguments: &[String]) -> usize {
    let own = arguments.split(|argument| argument == "--").next().unwrap_or_default();
    let given = own.iter().enumerate().rev().find_map(|(index, argument)| match argument.strip_prefix("-dcg")? {
        "" => own.get(index + 1)?.parse().ok(),
        number => number.parse().ok(),
    });
    schedulers.min(given.unwrap_or(MAX_COUNTER_GROUPS)) + 1
}

impl BeamAccounting {
    /// See [`beamsight_runtime::accounting::Accounting::tables`].
    pub(super) fn read_tables(&self, live: &dyn Memory, owner: ProcessAt, take: &mut dyn FnMut(Table)) -> bool {
        let atoms = &CachedMemory::small(live);
        let mut has_all_counters = true;
        let mut describe = |table: ets::Table| {
            let (address, serial) = (table.address, table.identifier());
            let again = || self.table_at(live, address, serial)?.counters(live, self.counter_pairs);
            let counters = table.counters(live, self.counter_pairs).or_else(|| (0..ATTEMPTS).find_map(|_| again()));
            let counters = counters.filter(|&[_, memory]| memory <= self.form.max_bytes);
            has_all_counters &= counters.is_some();
            let [rows, memory] = counters?;
            Some(Table {
                address,
                serial,
                name: self.atom(atoms, table.name())?.into(),
                kind: table.kind()?,
                rows,
                memory,
            })
        };
        let each = |table| describe(table).into_iter().for_each(&mut *take);
        // The tables of a process that has exited are gone too.
        let is_whole = self.with_header(live, owner, |header| ets::owned_by(live, &self.found.layout, header, each));
        is_whole != Some(false) && has_all_counters
    }

    fn table_at(&self, memory: &dyn Memory, address: u64, serial: u64) -> Option<ets::Table<'_>> {
        ets::Table::read(memory, &self.found.layout, address).filter(|table| table.identifier() == serial)
    }

    /// See [`beamsight_runtime::accounting::Accounting::binaries_in`].
    pub(super) fn read_binaries_in(&self, live: &dyn Memory, table: &Table, max_rows: u64) -> Option<HeldBinaries> {
        let mut tally = Tally::new(live, self.form, 1);
        let mut is_whole = true;
        let mut add = |rows: &mut Vec<ets::Row>| {
            let end_of =
                |row: &ets::Row| row.terms.start.max(row.terms.end.saturating_sub(COPIED_BYTES))..row.terms.end;
            let (ends, rest) = (Vec::from_iter(rows.iter().map(end_of)), &CachedMemory::small(live));
            let copies = Gathered::read(live, &ends);
            for (index, row) in rows.drain(..).enumerate() {
                let memory = &Overlay { copies: &[(ends[index].start, copies.get(index).unwrap_or_default())], rest };
                let within = |at| (row.terms.start..row.terms.end.saturating_add(COMPRESSED_SLACK)).contains(&at);
                is_whole &= self.form.follow(memory, row.off_heap, true, within, |it| tally.add(0, 0, it));
            }
        };
        // A table that is read whole may have grown since its rows were counted.
        let limit = if table.rows > max_rows { max_rows } else { table.rows + table.rows / 8 + 64 };
        let (mut visited, mut with_lists) = (0, Vec::new());
        self.table_at(live, table.address, table.serial)?.rows(live, table.rows, limit, &mut |row| {
            visited += 1;
            with_lists.extend(Some(row).filter(|row| row.off_heap != 0));
            if with_lists.len() >= BATCH {
                add(&mut with_lists);
            }
        })?;
        add(&mut with_lists);
        let held = tally.finish()[0];
        self.table_at(live, table.address, table.serial)?;

        let scale = |sum: u64| (sum as f64 * table.rows as f64 / visited.max(1) as f64) as u64;
        if visited >= table.rows {
            return Some(HeldBinaries { is_estimate: held.is_estimate || !is_whole, ..held });
        }
        // The rows that were not visited may have the same binaries, so only their shares can be scaled.
        let (share, used) = (scale(held.share), scale(held.used));
        let references = scale(held.references);
        let held = HeldBinaries { references, bytes: held.bytes.max(share), share, used, is_estimate: true };
        (visited > 0 && share <= self.form.max_bytes).then_some(held)
    }
}

#[cfg(test)]
mod tests {
    use super::counter_pairs;

    #[test]
    fn the_flag_that_limits_counter_groups_is_read_in_both_spellings_and_only_among_the_vms_own() {
        let pairs = |line: &str| counter_pairs(8, &Vec::from_iter(line.split(' ').map(String::from)));
        assert_eq!(["beam -- -dcg 2", "beam -dcg 2 -- x", "beam -dcg 2 -dcg4", "beam -dcg 0"].map(pairs), [9, 3, 5, 1]);
    }
}
