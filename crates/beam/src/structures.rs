//! Reads the VM's terms, atoms and module ranges, once attaching has found where they are.

use beamsight_offsets::{Field, Offsets};
use beamsight_process::Memory;
use std::ops::Range;

// offsets/src/beam/probe.c asserts each of these against every source tree that a table is made from.
/// `ERTS_PSFLG_GC`
pub(crate) const COLLECTING_BIT: u64 = 1 << 17;
/// `ERTS_PSFLG_FREE` and `ERTS_PSFLG_EXITING`
pub(crate) const EXITING_BITS: u64 = 1 << 10 | 1 << 11;
/// `ERTS_PSFLG_RUNNING`, with its forms for system work and for dirty schedulers.
pub(crate) const RUNNING_BITS: u64 = 1 << 15 | 1 << 21 | 1 << 29 | 1 << 30;
/// `ERTS_NUM_CODE_IX`: how many versions of its tables of code the VM rotates through.
pub(crate) const CODE_INDICES: u64 = 3;
/// The size of a `Range`, which is a module's start and end.
pub(crate) const RANGE_BYTES: u64 = 16;
/// The size of an `ErtsCodeMFA`.
pub(crate) const MFA_BYTES: u32 = 24;
/// The distance in a process from its registration to the root of its tree of links.
pub(crate) const LINKS_AFTER_REGISTRATION: u32 = 8;
/// `ErlNode.sysname`
pub(crate) const NODE_NAME: u32 = 24;
/// `INDEX_PAGE_SHIFT`: each segment of the atom table has 2 to this power of atoms.
const ATOM_SEGMENT_BITS: u32 = 10;
/// `ERL_ONHEAP_BINARY_LIMIT`, in bytes.
pub(crate) const LONGEST_HEAP_BINARY: usize = 64;

// A term's lowest two bits are its primary tag. An immediate term has a longer tag, with its value above that.
pub(crate) const PRIMARY_TAG_MASK: u64 = 3;
pub(crate) const LIST_TAG: u64 = 1;
pub(crate) const BOXED_TAG: u64 = 2;
pub(crate) const IMMEDIATE_TAG_BITS: u32 = 4;
const IMMEDIATE_TAG_MASK: u64 = 15;
const PID_TAG: u64 = 3;
const PORT_TAG: u64 = 7;
const SMALL_INTEGER_TAG: u64 = 15;
const ATOM_TAG_BITS: u32 = 6;
const ATOM_TAG_MASK: u64 = 63;
const ATOM_TAG: u64 = 11;

/// The empty list.
pub(crate) const NIL: u64 = 0x3b;

/// OTP 27 replaced the three kinds of binary term with two kinds of bitstring.
pub(crate) const FIRST_RELEASE_WITH_BITSTRINGS: u32 = 27;

// The limits on what is read. Anything larger is taken to be garbage.
pub(crate) const MAX_MODULES: u64 = 1 << 24;
/// An atom's index has at most this many bits.
const ATOM_INDEX_BITS: u32 = 31;
/// In one module.
pub(crate) const MAX_FUNCTIONS: u64 = 1 << 20;
/// 255 characters of UTF-8.
const MAX_ATOM_BYTES: usize = 1020;
/// `PATH_MAX`, since the only strings that are read are file names.
const MAX_STRING_CHARACTERS: usize = 4096;

pub(crate) fn is_atom(term: u64) -> bool {
    term & ATOM_TAG_MASK == ATOM_TAG && term >> (ATOM_TAG_BITS + ATOM_INDEX_BITS) == 0
}

/// The atom that has this index in the atom table.
pub(crate) fn atom_term(index: u64) -> u64 {
    index << ATOM_TAG_BITS | ATOM_TAG
}

pub(crate) fn atom_index(term: u64) -> u64 {
    term >> ATOM_TAG_BITS
}

pub(crate) fn is_pid(term: u64) -> bool {
    term & IMMEDIATE_TAG_MASK == PID_TAG
}

pub(crate) fn is_port(term: u64) -> bool {
    term & IMMEDIATE_TAG_MASK == PORT_TAG
}

/// The unsigned number in `bytes`, of which there are at most eight.
pub(crate) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// How a pid holds the number and the serial that it is printed with, as in `<0.NUMBER.SERIAL>`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum PidForm {
    /// Up to OTP 25: both are in the term's lower half, and the index in the process table is in its upper half.
    Plain,
    /// From OTP 26: their lowest `index_bits` bits are rearranged to form the index in the process table.
    Permuted { index_bits: u32 },
}

impl PidForm {
    /// The index in its table of the process or port with this id.
    pub fn slot(self, id: u64) -> u64 {
        match self {
            Self::Plain => id >> 32,
            Self::Permuted { index_bits } => id >> IMMEDIATE_TAG_BITS & ((1 << index_bits) - 1),
        }
    }

    /// The number that the VM counts up to make the id of a process or a port. erl_ptab.h has the layouts.
    pub fn number(self, id: u64) -> u64 {
        let value = id >> IMMEDIATE_TAG_BITS;
        match self {
            Self::Plain => value & 0xfff_ffff,
            // The index is rotated by three bits, to put consecutive processes in different cache lines.
            Self::Permuted { index_bits } => {
                let index = self.slot(id);
                (value - index) | index >> 3 | (index & 7) << (index_bits - 3)
            }
        }
    }

    /// A local pid as the shell prints it. `None` if `term` is no pid.
    pub fn pid_text(self, term: u64) -> Option<String> {
        let number_bits = if let Self::Plain = self { 15 } else { 28 };
        let number = self.number(term);
        is_pid(term).then(|| format!("<0.{}.{}>", number & ((1 << number_bits) - 1), number >> number_bits))
    }
}

/// The character whose code is the small integer `term`.
pub(crate) fn character(term: u64) -> Option<char> {
    if term & IMMEDIATE_TAG_MASK != SMALL_INTEGER_TAG {
        return None;
    }
    char::from_u32((term >> IMMEDIATE_TAG_BITS).try_into().ok()?)
}

/// The text of a proper list of character codes.
pub(crate) fn string(memory: &dyn Memory, mut list: u64) -> Option<String> {
    let mut text = String::new();
    for _ in 0..MAX_STRING_CHARACTERS {
        if list == NIL {
            return Some(text);
        }
        let cell = (list & PRIMARY_TAG_MASK == LIST_TAG).then(|| list - LIST_TAG)?;
        text.push(character(memory.word(cell, 0)?)?);
        list = memory.word(cell, 8)?;
    }
    None
}

/// `ErtsCodeMFA`: a function's module and name, as atoms, and its arity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Mfa {
    pub module: u64,
    pub function: u64,
    pub arity: u8,
}

impl Mfa {
    /// `None` unless these three words can be an MFA.
    pub fn new([module, function, arity]: [u64; 3]) -> Option<Self> {
        // In the table of BIFs the arity is an int, with padding above it.
        let arity = (arity as u32).try_into().ok()?;
        (is_atom(module) && is_atom(function)).then_some(Self { module, function, arity })
    }

    pub fn read(memory: &dyn Memory, base: u64, offset: u32) -> Option<Self> {
        Self::new(memory.words(base.checked_add(offset.into())?, 3)?.try_into().ok()?)
    }
}

/// How an atom holds its text.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) enum AtomText {
    /// Up to OTP 27: as a pointer to its bytes.
    Pointer,
    /// From OTP 28: as a binary term. A short one has its bytes at the offset `data`. A long one has a pointer to them
    /// at the offset `large_data`, if that is known.
    Binary { data: u32, large_data: Option<u32> },
}

/// The atom table. Atoms are never freed or changed, so they can be read at any time after a sample.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Atoms {
    /// The address of `seg_table`: an array of segments, each an array of pointers to atoms.
    pub segments: u64,
    /// The offset in an atom of its length in bytes.
    pub length: u32,
    /// The offset in an atom of its text, which has the form `form`.
    pub text: u32,
    pub form: AtomText,
}

impl Atoms {
    /// The address of the `Atom` that `term` stands for.
    pub fn address(memory: &dyn Memory, segments: u64, term: u64) -> Option<u64> {
        let index = is_atom(term).then_some((term >> ATOM_TAG_BITS) as u32)?;
        let segment = memory.word(segments, (index >> ATOM_SEGMENT_BITS) * 8)?;
        memory.word(segment, index % (1 << ATOM_SEGMENT_BITS) * 8)
    }

    /// The length in bytes of the `Atom` at the address `atom`.
    pub fn length(&self, memory: &dyn Memory, atom: u64) -> Option<usize> {
        Some(memory.number(atom, self.length, 2)? as usize).filter(|&length| length <= MAX_ATOM_BYTES)
    }

    /// `None` if `term` is no atom, or cannot be read.
    pub fn text(&self, memory: &dyn Memory, term: u64) -> Option<String> {
        let atom = Self::address(memory, self.segments, term)?;
        let length = self.length(memory, atom)?;
        let word = memory.word(atom, self.text)?;
        // A boxed term's address is in all but its lowest three bits. A long binary's pointer has flags in its lowest
        // two.
        let address = match self.form {
            AtomText::Pointer => word,
            AtomText::Binary { .. } if word & PRIMARY_TAG_MASK != BOXED_TAG => return None,
            AtomText::Binary { data, .. } if length <= LONGEST_HEAP_BINARY => (word & !7).checked_add(data.into())?,
            AtomText::Binary { large_data, .. } => memory.word(word & !7, large_data?)? & !3,
        };
        String::from_utf8(memory.bytes(address, length)?).ok()
    }
}

/// One version of the VM's array of loaded modules, in which each has its start and end, by ascending address.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Ranges {
    /// The address of the array.
    pub array: u64,
    pub count: u32,
}

/// Where the VM lists its loaded modules (beam_ranges.c).
///
/// It has [`CODE_INDICES`] versions of the list. A load prepares the next version, and then makes that the active one.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct CodeIndex {
    /// The address of `the_active_code_index`.
    pub active: u64,
    /// The address of `r[0].modules`, where `r` has one `struct ranges` for each code index.
    pub ranges: u64,
    /// The distance in a `struct ranges` from `modules` to their number.
    pub count: u32,
    /// The size of a `struct ranges`.
    pub size: u32,
}

impl CodeIndex {
    pub fn active_ranges(&self, memory: &dyn Memory) -> Option<Ranges> {
        let index = memory.number(self.active, 0, 4).filter(|&index| index < CODE_INDICES)?;
        let table = self.ranges + index * u64::from(self.size);
        let array = memory.word(table, 0)?;
        let count = memory.word(table, self.count).filter(|&count| count < MAX_MODULES)? as u32;
        Some(Ranges { array, count })
    }

    /// The addresses of the module at `index` in `array`. A purged module's range is empty.
    pub fn range(memory: &dyn Memory, array: u64, index: u32) -> Option<Range<u64>> {
        let bounds = memory.words(array.checked_add(u64::from(index) * RANGE_BYTES)?, 2)?;
        Some(bounds[0]..bounds[1])
    }

    /// The range of the module that now holds `address`.
    pub fn live_range(&self, memory: &dyn Memory, address: u64) -> Option<Range<u64>> {
        let Ranges { array, count } = self.active_ranges(memory)?;
        let mut candidates = 0..count;
        while !candidates.is_empty() {
            let middle = candidates.start.midpoint(candidates.end);
            let range = Self::range(memory, array, middle)?;
            if range.contains(&address) {
                return Some(range);
            }
            candidates = if address < range.start { candidates.start..middle } else { middle + 1..candidates.end };
        }
        None
    }
}

/// Offsets that have been validated against the VM.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layout(pub Offsets);

impl Layout {
    /// The offset of an optional field, which may not have been validated.
    pub fn get(&self, field: Field) -> Option<u32> {
        self.0.get(&field).copied()
    }
}

/// The offset of a field without which attaching fails. Indexing by a missing field panics.
impl std::ops::Index<Field> for Layout {
    type Output = u32;

    fn index(&self, field: Field) -> &u32 {
        &self.0[&field]
    }
}
