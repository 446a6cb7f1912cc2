//! A module's line table (jit/asm_load.c).

use crate::attach::Attached;
use crate::code::Paths;
use crate::structures::{is_atom, string};
use beamsight_offsets::Field;
use beamsight_process::Memory;
use beamsight_profile::{Location, printable};
use std::collections::BTreeMap;
use std::sync::Arc;

const MAX_ENTRIES: usize = 1 << 24;

/// The first release whose file names are strings, with the module's own among them.
const FILES_ARE_STRINGS: u32 = 25;

#[derive(Default, PartialEq, Eq)]
pub(super) struct Lines {
    /// For each function the index of its first entry, and then their total.
    functions: Vec<u32>,
    /// Where each entry starts, from the module's start.
    offsets: Vec<u32>,
    /// `file << 24 | line`, or 0 for none.
    locations: Vec<u32>,
    files: BTreeMap<u32, Arc<str>>,
}

impl Lines {
    /// Of the module at `start`, whose name is the atom `name`. One with no table has no lines.
    pub fn read(memory: &dyn Memory, vm: &Attached, start: u64, name: u64, functions: usize) -> Option<Self> {
        let (layout, atoms) = (&vm.validated.layout, &vm.validated.atoms);
        let table = layout.get(Field::HeaderLineTable).map_or(Some(0), |offset| memory.word(start, offset))?;
        if table == 0 {
            return Some(Self::default());
        }
        let starts = memory.words(table.checked_add(layout[Field::LinesFunctions].into())?, functions + 1)?;
        let index = |&start: &u64| u32::try_from(start.checked_sub(starts[0])? / 8).ok();
        let functions: Vec<u32> =
            starts.iter().map(index).collect::<Option<_>>().filter(|indices: &Vec<_>| indices.is_sorted())?;
        let count = Some(*functions.last()? as usize).filter(|&count| count <= MAX_ENTRIES)?;
        let offsets =
            memory.words(starts[0], count)?.into_iter().map(|address| address.wrapping_sub(start) as u32).collect();

        let width =
            memory.number(table, layout[Field::LinesLocationSize], 4).filter(|width| [2, 4].contains(width))? as usize;
        let bytes = memory.bytes(memory.word(table, layout[Field::LinesLocations])?, count * width)?;
        let locations: Vec<u32> = bytes
            .chunks(width)
            .map(|bytes| bytes.iter().rev().fold(0, |value, &byte| value << 8 | u32::from(byte)))
            .collect();

        let names = memory.word(table, layout[Field::LinesFiles])?;
        let file = |number: u32| match number.checked_sub(u32::from(vm.banner.release < FILES_ARE_STRINGS)) {
            None => Some(atoms.text(memory, name)? + ".erl"),
            Some(index) => match memory.word(names, 8 * index)? {
                term if is_atom(term) => atoms.text(memory, term),
                list => string(memory, list),
            },
        };
        let mut files = BTreeMap::new();
        for number in locations.iter().filter(|&&location| location != 0).map(|location| location >> 24) {
            files.entry(number).or_insert_with(|| file(number));
        }
        let files = files.into_iter().filter_map(|(number, name)| Some((number, printable(&name?).into()))).collect();
        Some(Self { functions, offsets, locations, files })
    }

    /// The line of the instruction at `address`, in the module at `start`.
    ///
    /// The table has an entry only for code that can raise an exception, and the VM gives any other code the
    /// line of the entry before it, which may be in a clause that did not run. So with the function's `paths`,
    /// an instruction that can be reached without passing that entry gets the function's first line.
    pub fn location(&self, start: u64, function: usize, address: u64, paths: Option<&Paths>) -> Option<Location> {
        let entries = *self.functions.get(function)? as usize..*self.functions.get(function + 1)? as usize;
        let (offsets, locations) = (&self.offsets[entries.clone()], &self.locations[entries]);
        let first_location = *locations.first()?;
        let entry_before = |address: u64| {
            // The first entry is the function's own line, which also serves for the code before it.
            let index = offsets.partition_point(|&offset| start + u64::from(offset) <= address).saturating_sub(1);
            (start + u64::from(offsets[index]), locations[index])
        };
        let is_certain = paths.is_none_or(|paths| paths.always_pass_marker(address, entry_before));
        let location = if is_certain { entry_before(address).1 } else { first_location };
        (location != 0).then_some(())?;
        Some(Location { file: self.files.get(&(location >> 24))?.clone(), line: location & 0xff_ffff })
    }
}
