//! Adds up the classes as `erlang:memory/0` does (erlang.erl, erl_alloc.c), and reads the VM's limits.
//!
//! Most of that is the allocators' statistics. The rest is in counters that a stripped VM gives no way to find, so those are
//! worked out from the tables that they count.

use super::BeamAccounting;
use crate::allocators::{BINARIES, HEAPS, KINDS, Statistics, TABLES, TEMPORARY};
use crate::attach::{Entries, IndexTable};
use crate::structures::{AtomText, Atoms, CODE_INDICES, RANGE_BYTES, atom_term};
use beamsight_offsets::Field;
use beamsight_process::{CachedMemory, Mappings, Memory};
use beamsight_runtime::accounting::{Classes, Limit, Part, Totals};
use std::ops::Range;

// offsets/src/beam/probe.c asserts these.
/// The distance from the number of processes, or of ports, to their table's read-only part.
const COUNT_BEFORE_TABLE: u64 = 56;
/// The sizes of a `Hash` and of an `IndexTable`, which starts with one.
const HASH_BYTES: u64 = 104;
const INDEX_TABLE_BYTES: u64 = 128;
/// An entry of a table of exports or funs is an `IndexSlot`, and then a pointer to what it is an entry for.
const SLOT_BYTES: u32 = 24;
const STAGED_ENTRY_BYTES: u64 = 32;
const ENTRIES_EXAMINED: u64 = 16;

/// Each slot of the process table is a word, and counts for four bytes in the list of free pids.
const PROCESS_SLOT_BYTES: u64 = 12;
/// The size of a `Module` in OTP 27. It is a little less before, which makes a difference of 0.2% to the class `code`.
const MODULE_BYTES: u64 = 168;
/// Up to OTP 27 the texts of atoms are in blocks of this size (atom.c).
const TEXT_BLOCK_BYTES: u64 = 32_776;

const DISABLED: &str = "an allocator is turned off, as by +Mea min, so the VM has no such figures itself";
const UNPROVED: &str = "the layout of this build's allocators could not be proved";
const NO_TABLES: &str = "the VM's tables of atoms, code and ETS names could not all be found";

/// The room that the texts of atoms take. Atoms are never freed, so only the new ones need to be read.
pub(super) struct AtomTexts {
    /// The mappings of files. The texts of the atoms that are built in are in the program, and count for nothing.
    files: Vec<Range<u64>>,
    counted: u64,
    used: u64,
    reserved: u64,
    /// Where the next text goes, unless that starts a new block.
    next: u64,
}

impl AtomTexts {
    pub fn new(mappings: &Mappings) -> Self {
        let files = mappings.0.iter().filter(|region| region.is_file()).map(|region| region.start..region.end);
        Self { files: files.collect(), counted: 0, used: 0, reserved: 0, next: 0 }
    }

    fn catch_up(&mut self, memory: &dyn Memory, atoms: &Atoms, count: u64) -> Option<()> {
        let memory = &CachedMemory::small(memory);
        for index in self.counted..count {
            let atom = Atoms::address(memory, atoms.segments, atom_term(index))?;
            let (length, text) = (atoms.length(memory, atom)? as u64, memory.word(atom, atoms.text)?);
            match atoms.form {
                AtomText::Binary { .. } => (self.used, self.reserved) = (self.used + length, self.used + length),
                AtomText::Pointer if self.reserved == 0 && self.files.iter().any(|file| file.contains(&text)) => {}
                AtomText::Pointer => {
                    self.reserved += if text == self.next { 0 } else { TEXT_BLOCK_BYTES };
                    (self.used, self.next) = (self.used + length, text.wrapping_add(length));
                }
            }
            self.counted = index + 1;
        }
        Some(())
    }
}

impl IndexTable {
    /// The numbers before `seg_table`: how many entries it has room for, may have, and has.
    fn counts(&self, memory: &dyn Memory) -> Option<[u64; 3]> {
        let [room, limit, entries] = [12, 8, 4].map(|distance| memory.number(self.segments_field - distance, 0, 4));
        Some([room?, limit?, entries?]).filter(|[room, _, entries]| entries <= room && *room < 1 << 31)
    }

    /// As `index_table_sz` or `hash_table_sz` has it.
    fn own_bytes(&self, memory: &dyn Memory) -> Option<u64> {
        let rest = 8 * self.buckets(memory)? + self.name.len() as u64 + 1;
        Some(match self.entries {
            Entries::Unindexed => HASH_BYTES + rest,
            _ => INDEX_TABLE_BYTES + 8 * self.counts(memory)?[0] + rest,
        })
    }

    /// The least distance from the start of an export or a fun to its entry in this table, of the first few.
    fn entry_offset(&self, memory: &dyn Memory) -> Option<u64> {
        let first_segment = memory.word(memory.word(self.segments_field, 0)?, 0)?;
        let entries = memory.words(first_segment, self.counts(memory)?[2].min(ENTRIES_EXAMINED) as usize)?;
        let offset = |entry: u64| entry.checked_sub(memory.word(entry, SLOT_BYTES)?).filter(|&offset| offset < 1024);
        entries.into_iter().filter_map(offset).min()
    }
}

impl BeamAccounting {
    pub(super) fn read_totals(&mut self, memory: &dyn Memory) -> Totals {
        let statistics = self.found.allocators.statistics(memory, &self.found.layout);
        let atom_table = self.found.index_tables.iter().find(|table| table.entries == Entries::Atoms).copied();
        let atoms = atom_table.and_then(|table| table.counts(memory)).map(|[_, limit, count]| Limit { count, limit });
        let limit = |table: u64| {
            let count = memory.number(table.checked_sub(COUNT_BEFORE_TABLE)?, 0, 4)?;
            let limit = memory.number(table, self.found.layout.get(Field::TableCapacity)?, 4)?;
            (count <= limit).then_some(Limit { count, limit })
        };
        let (processes, ports) = (limit(self.process_table), self.found.port_table.and_then(limit));
        let classes = match &statistics {
            _ if (1..KINDS.len()).contains(&self.found.allocators.kinds.len()) => Err(DISABLED),
            Some(statistics) => self.classes(memory, statistics, atom_table.zip(atoms), processes),
            None => Err(UNPROVED),
        };
        let allocators = statistics.map_or(Vec::new(), |statistics| statistics.allocators);
        Totals {
            classes,
            allocators,
            atoms,
            processes,
            ports,
            table_limit: self.found.name_table.and_then(|it| it.limit),
        }
    }

    fn classes(
        &mut self,
        memory: &dyn Memory,
        statistics: &Statistics,
        atoms: Option<(IndexTable, Limit)>,
        processes: Option<Limit>,
    ) -> Part<Classes> {
        let layout = &self.found.layout;
        let link_bytes = layout.get(Field::LinkSize).ok_or(UNPROVED)?.into();
        let [fixed, fixed_used] =
            self.found.allocators.fixed_for_processes(memory, layout, link_bytes).ok_or(UNPROVED)?;
        let heaps_and_table = statistics.blocks_of(HEAPS) + PROCESS_SLOT_BYTES * processes.ok_or(NO_TABLES)?.limit;

        let (atom_table, atoms) = atoms.ok_or(NO_TABLES)?;
        // The newest atom is counted a moment before it can be found.
        self.atom_texts.catch_up(memory, &self.atoms, atoms.count);
        (self.atom_texts.counted + 1 >= atoms.count).then_some(()).ok_or(NO_TABLES)?;
        let atom_table = atom_table.own_bytes(memory).ok_or(NO_TABLES)?;

        let (jit_code, code_tables) = self.code(memory).ok_or(NO_TABLES)?;
        let temporary = statistics.blocks_of(TEMPORARY);
        let blocks: u64 = statistics.allocators.iter().map(|allocator| allocator.blocks).sum();
        Ok(Classes {
            total: blocks - temporary + jit_code,
            processes: heaps_and_table + fixed,
            processes_used: heaps_and_table + fixed_used,
            atom: atom_table + self.atom_texts.reserved,
            atom_used: atom_table + self.atom_texts.used,
            binary: statistics.blocks_of(BINARIES),
            code: jit_code + code_tables,
            // The VM counts the table of names here, although that is a block of another allocator.
            ets: statistics.blocks_of(TABLES) + self.found.name_table.ok_or(NO_TABLES)?.bytes,
            jit_code,
            temporary,
        })
    }

    /// The size of the modules' machine code, and that of the tables of modules, exports, funs and ranges.
    fn code(&self, memory: &dyn Memory) -> Option<(u64, u64)> {
        let modules = self.module_ranges(memory)?;
        let mut bytes = CODE_INDICES * RANGE_BYTES * modules.len() as u64;
        let mut tables = Vec::from_iter(self.found.index_tables.iter().filter(|table| table.entries != Entries::Atoms));
        tables.sort_by_key(|table| table.name);
        let kinds = tables.chunk_by(|one, other| one.name == other.name);
        (kinds.clone().count() == 3).then_some(())?;
        for versions in kinds {
            bytes += versions.iter().map(|table| table.own_bytes(memory)).sum::<Option<u64>>()?;
            let counts = versions.iter().filter_map(|table| Some(table.counts(memory)?[2]));
            bytes += match versions[0].entries {
                Entries::Modules => MODULE_BYTES * counts.sum::<u64>(),
                // One block has an export or a fun, and then its entries in all three tables.
                Entries::Staged => {
                    let first_entry = versions.iter().filter_map(|table| table.entry_offset(memory)).min()?;
                    (first_entry + CODE_INDICES * STAGED_ENTRY_BYTES) * counts.max()?
                }
                Entries::Atoms | Entries::Unindexed => 0,
            };
        }
        Some((modules.iter().map(|module| module.end - module.start).sum(), bytes))
    }
}
