//! Validates the fields that tell who holds the memory, and finds the globals that the VM's own figures come from.
//!
//! This is done when they are first needed, so that a recording does not wait for it. Each of these fields is optional, and is
//! inferred if the table has it wrong or lacks it.

mod allocators;
mod ets;
mod globals;

pub(crate) use globals::{Entries, IndexTable, NameTable};

use super::process_table::{first_processes, most, port_table};
use super::{Validated, Validator, singles, words_below};
use crate::allocators::Allocators;
use crate::attach::executable::Executable;
use crate::references::is_off_heap_header;
use crate::segment_caches::SegmentCaches;
use crate::structures::{CodeIndex, Layout};
use beamsight_offsets::{Field, Table};
use beamsight_process::{Globals, Mappings, Memory};

/// How many modules' literals are looked at.
const MODULES_EXAMINED: u32 = 32;
/// The place of the terms in an `ErtsLiteralArea`, after its off-heap list and its end.
pub(crate) const LITERALS_START: u64 = 16;

/// What has been found. A global that is `None` or missing could not be told from all others.
#[derive(Clone, Default)]
pub(crate) struct MemoryStructures {
    /// All offsets that have been validated, those for stacks too.
    pub layout: Layout,
    pub allocators: Allocators,
    pub segment_caches: Option<SegmentCaches>,
    pub index_tables: Vec<IndexTable>,
    pub name_table: Option<NameTable>,
    /// The address of the pointer to the table of persistent terms, and the offset of that table's slots.
    pub persistent_terms: Option<(u64, u32)>,
    /// The address of the port table's `ErtsPTabReadOnlyData`.
    pub port_table: Option<u64>,
}

/// What the tests can look at.
pub(in crate::attach) struct View<'a> {
    /// Through a cache, so that repeated reads agree with each other.
    pub memory: &'a dyn Memory,
    pub mappings: &'a Mappings,
    pub executable: &'a Executable,
    pub globals: &'a Globals,
}

fn validator<'a>(vm: &Validated, table: Option<&'a Table>) -> Validator<'a> {
    Validator { table: table.map(|table| &table.offsets), infer: true, layout: vm.layout.clone() }
}

/// Validates only the fields of processes and their tables, which takes no search of the globals.
pub(in crate::attach) fn of_processes(memory: &dyn Memory, vm: &Validated, table: Option<&Table>) -> Layout {
    let mut validator = validator(vm, table);
    process_fields(memory, &mut validator, vm);
    validator.layout
}

pub(in crate::attach) fn all(view: &View, vm: &Validated, table: Option<&Table>) -> MemoryStructures {
    let memory = view.memory;
    let mut validator = validator(vm, table);
    let tables = process_fields(memory, &mut validator, vm);
    literals(memory, &mut validator, &vm.code_index);

    let names = allocators::names().chain(globals::TABLE_NAMES.map(|(name, _)| name));
    let strings = view.executable.strings(memory, &Vec::from_iter(names));
    let pointers = Vec::from_iter(view.globals.iter().filter_map(|(at, word)| Some((at, *strings.get(&word)?))));
    let process_bytes = vm.process_table.and_then(|table| memory.word(table, vm.layout[Field::TableElementSize]));
    let allocators = allocators::find(view, &mut validator, &pointers, process_bytes).unwrap_or_default();

    let layout = validator.layout;
    let blocks = globals::blocks(view);
    MemoryStructures {
        allocators,
        segment_caches: SegmentCaches::among(memory, blocks.keys().copied()),
        index_tables: globals::index_tables(memory, &pointers, layout[Field::AtomSegments]),
        name_table: globals::name_table(view, &blocks, &layout, &tables),
        persistent_terms: globals::persistent_terms(memory, &blocks),
        port_table: port_table(memory, view.globals, &layout).map(|(table, _)| table),
        layout,
    }
}

/// Returns the addresses of some ETS tables.
fn process_fields(memory: &dyn Memory, validator: &mut Validator, vm: &Validated) -> Vec<u64> {
    let Some(table) = vm.process_table else { return Vec::new() };
    let processes = first_processes(memory, &vm.layout, table, vm.normal_exit);
    // The off-heap list is between the old heap and the heap fragments.
    if let Some(old_end) = vm.layout.get(Field::ProcessOldHeapEnd) {
        let _ = validator.field(Field::ProcessOffHeap, [old_end + 24, old_end + 32], |offset| {
            let firsts =
                processes.iter().filter_map(|&process| memory.word(process, offset)).filter(|&first| first != 0);
            offset > old_end + 16 && most(firsts.map(|first| memory.word(first, 0).is_some_and(is_off_heap_header)))
        });
    }
    ets::fields(memory, validator, &processes)
}

/// A module's header points to an area that has its own end in its second word. A module with no literals has none.
fn literals(memory: &dyn Memory, validator: &mut Validator, code_index: &CodeIndex) {
    let Some(ranges) = code_index.active_ranges(memory) else { return };
    let modules = (0..ranges.count.min(MODULES_EXAMINED)).filter_map(|at| CodeIndex::range(memory, ranges.array, at));
    let modules = Vec::from_iter(modules.filter(|module| !module.is_empty()));
    let is_area = |area: u64| {
        let bytes = memory.word(area, 8).and_then(|end| end.checked_sub(area.checked_add(LITERALS_START)?));
        bytes.is_some_and(|bytes| bytes % 8 == 0 && bytes >> 30 == 0)
    };
    let candidates = singles(words_below(validator.layout[Field::HeaderFunctions]));
    let _ = validator.fields([Field::HeaderLiterals], candidates, |[offset]| {
        let areas = modules.iter().filter_map(|module| Some((module, memory.word(module.start, offset)?)));
        let present = areas.filter(|&(_, area)| area != 0);
        most(present.map(|(module, area)| !module.contains(&area) && is_area(area))).then_some(())
    });
}
