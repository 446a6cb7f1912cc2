//! Reads a module's line table (jit/asm_load.c), and finds the file and line of an address.

use crate::attach::Attached;
use crate::code::Paths;
use crate::structures::{is_atom, little_endian, string};
use beamsight_offsets::Field;
use beamsight_process::{Gathered, Memory, ReadError};
use beamsight_profile::{Location, printable};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hasher};
use std::ops::Range;
use std::sync::Arc;

const MAX_ENTRIES: usize = 1 << 24;
/// A table that is in more pieces than this has no [`Source`].
const MAX_SOURCE_RANGES: usize = 1024;

/// From this release the table's file names are strings, and include the module's own file. Before it they are atoms,
/// and file 0 is implicitly `MODULE.erl`.
const FIRST_RELEASE_TO_LIST_OWN_FILE: u32 = 25;

/// A location is `file << LINE_BITS | line`, where `file` is a number.
const LINE_BITS: u32 = 24;
/// `LINE_INVALID_LOCATION`
const NO_LOCATION: u32 = 0;

/// A copy of one module's line table. The entries of each function ascend by address.
#[derive(Default, PartialEq, Eq)]
pub(super) struct Lines {
    /// The index of each function's first entry, and then the number of entries.
    first_entries: Vec<u32>,
    /// For each entry, where its code starts, in bytes from the module's start.
    offsets: Vec<u32>,
    /// For each entry, its location.
    locations: Vec<u32>,
    /// The names of the files that `locations` refers to, by number.
    files: BTreeMap<u32, Arc<str>>,
}

/// The memory from which a table's lines and files were read. One system call can show that it is as it was.
///
/// The table's addresses are left out. They follow from the code, which the module's fingerprint vouches for.
#[derive(PartialEq)]
pub(super) struct Source {
    ranges: Vec<Range<u64>>,
    digest: u64,
}

impl Source {
    /// The purge epoch now, if the memory is unchanged.
    pub fn epoch_if_unchanged(&self, memory: &dyn Memory, vm: &Attached) -> Option<u64> {
        let address = vm.validated.epoch?;
        // The epoch is read first, so that no load in an epoch up to this one can come after the comparison.
        let epoch = memory.word(address, 0)?;
        let copies = Gathered::read(memory, &self.ranges);
        let bytes = (0..self.ranges.len()).map(|index| copies.get(index)).collect::<Option<Vec<_>>>()?;
        (digest(bytes) == self.digest).then_some(epoch)
    }
}

fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u64 {
    let mut hasher = foldhash::quality::FixedState::default().build_hasher();
    parts.into_iter().for_each(|part| hasher.write(part));
    hasher.finish()
}

/// Keeps all that is read through it. Reads that follow one another in memory, as of a list's cells, become one.
struct Logged<'a> {
    memory: &'a dyn Memory,
    reads: RefCell<Vec<(u64, Vec<u8>)>>,
}

impl Memory for Logged<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError> {
        self.memory.read(address, into)?;
        let reads = &mut *self.reads.borrow_mut();
        match reads.last_mut() {
            Some((start, bytes)) if *start + bytes.len() as u64 == address => bytes.extend(&*into),
            _ if into.is_empty() => {}
            _ => reads.push((address, into.into())),
        }
        Ok(())
    }
}

impl Logged<'_> {
    fn source(&self) -> Option<Source> {
        let reads = self.reads.borrow();
        let ranges = reads.iter().map(|(start, bytes)| *start..start + bytes.len() as u64).collect();
        (reads.len() <= MAX_SOURCE_RANGES).then(|| Source { ranges, digest: digest(reads.iter().map(|it| &*it.1)) })
    }
}

impl Lines {
    /// Reads the table of the module at `start`, whose name is the atom `name`. It is empty if the module has none.
    pub fn read(
        memory: &dyn Memory,
        vm: &Attached,
        start: u64,
        name: u64,
        function_count: usize,
    ) -> Option<(Self, Option<Source>)> {
        let logged = &Logged { memory, reads: RefCell::default() };
        let layout = &vm.validated.layout;
        let atoms = &vm.validated.atoms;
        let table = layout.get(Field::HeaderLineTable).map_or(Some(0), |offset| logged.word(start, offset))?;
        if table == 0 {
            return Some((Self::default(), logged.source()));
        }

        // `func_tab` has a pointer for each function, into one array that has a code address for each entry.
        let pointers = memory.words(table.checked_add(layout[Field::LinesFunctions].into())?, function_count + 1)?;
        let index = |&pointer: &u64| u32::try_from(pointer.checked_sub(pointers[0])? / 8).ok();
        let first_entries: Vec<u32> = pointers.iter().map(index).collect::<Option<_>>()?;
        let count = *first_entries.last()? as usize;
        if !first_entries.is_sorted() || count > MAX_ENTRIES {
            return None;
        }
        let addresses = memory.words(pointers[0], count)?;
        let offsets = addresses.into_iter().map(|address| address.wrapping_sub(start) as u32).collect();

        let width =
            logged.number(table, layout[Field::LinesLocationSize], 4).filter(|width| [2, 4].contains(width))? as usize;
        let bytes = logged.bytes(logged.word(table, layout[Field::LinesLocations])?, count * width)?;
        let locations: Vec<u32> = bytes.chunks(width).map(|bytes| little_endian(bytes) as u32).collect();

        let file_names = logged.word(table, layout[Field::LinesFiles])?;
        let first_listed_file = u32::from(vm.banner.release < FIRST_RELEASE_TO_LIST_OWN_FILE);
        let file_name = |number: u32| match number.checked_sub(first_listed_file) {
            None => Some(atoms.text(memory, name)? + ".erl"),
            Some(index) => match logged.word(file_names, 8 * index)? {
                term if is_atom(term) => atoms.text(memory, term),
                list => string(logged, list),
            },
        };
        let mut files = BTreeMap::new();
        for &location in locations.iter().filter(|&&location| location != NO_LOCATION) {
            let number = location >> LINE_BITS;
            files.entry(number).or_insert_with(|| file_name(number));
        }
        let files = files.into_iter().filter_map(|(number, name)| Some((number, printable(&name?).into()))).collect();
        Some((Self { first_entries, offsets, locations, files }, logged.source()))
    }

    /// The file and line of the instruction at `address`, in `function` of the module at `start`.
    ///
    /// The table has an entry only for code that can raise an exception. The VM gives any other code the line of the
    /// entry before it, and so does this function if `paths` is `None`. But that entry may be in a clause that did not
    /// run. So with the function's `paths`, an instruction that can be reached without passing the entry gets the
    /// function's first line instead.
    pub fn location(&self, start: u64, function: usize, address: u64, paths: Option<&Paths>) -> Option<Location> {
        let entries = *self.first_entries.get(function)? as usize..*self.first_entries.get(function + 1)? as usize;
        let offsets = &self.offsets[entries.clone()];
        let locations = &self.locations[entries];
        let first_location = *locations.first()?;
        let entry_before = |address: u64| {
            // The first entry is the function's own line, which also serves for the code before it.
            let index = offsets.partition_point(|&offset| start + u64::from(offset) <= address).saturating_sub(1);
            (start + u64::from(offsets[index]), locations[index])
        };
        let is_certain = paths.is_none_or(|paths| paths.always_pass_marker(address, entry_before));
        let location = if is_certain { entry_before(address).1 } else { first_location };
        if location == NO_LOCATION {
            return None;
        }
        let file = self.files.get(&(location >> LINE_BITS))?.clone();
        Some(Location { file, line: location & ((1 << LINE_BITS) - 1) })
    }
}
