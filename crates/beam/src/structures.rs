//! Reading the VM's terms, atoms and module ranges, once their places are known.

use beamsight_offsets::{Field, Offsets};
use beamsight_process::Memory;
use std::ops::Range;

// offsets/src/beam/probe.c asserts each of these against every source tree that a table is made from.
/// `ERTS_PSFLG_GC`
pub(super) const COLLECTING_BIT: u64 = 1 << 17;
/// `ERTS_PSFLG_FREE` and `ERTS_PSFLG_EXITING`
pub(super) const EXITING_BITS: u64 = 1 << 10 | 1 << 11;
/// `ERTS_PSFLG_RUNNING`, with its forms for system work and for dirty schedulers.
pub(super) const RUNNING_BITS: u64 = 1 << 15 | 1 << 21 | 1 << 29 | 1 << 30;
pub(super) const CODE_INDICES: u64 = 3;
pub(super) const MFA_BYTES: u32 = 24;
const ATOM_SEGMENT_BITS: u32 = 10;
pub(super) const LONGEST_HEAP_BINARY: usize = 64;

pub(super) const NIL: u64 = 0x3b;
/// In one module.
pub(super) const MAX_FUNCTIONS: u64 = 1 << 20;
/// 255 characters.
const MAX_ATOM_BYTES: usize = 1020;
/// `PATH_MAX`
const MAX_STRING_CHARACTERS: usize = 4096;

pub(super) fn is_atom(term: u64) -> bool {
    term & 63 == 11 && term >> 37 == 0
}

pub(super) fn atom_term(index: u64) -> u64 {
    index << 6 | 11
}

pub(super) fn is_pid(term: u64) -> bool {
    term & 15 == 3
}

pub(super) fn is_port(term: u64) -> bool {
    term & 15 == 7
}

/// How a pid holds the numbers that it is printed with.
#[derive(Clone, Copy, Debug)]
pub(super) enum PidForm {
    /// In its lower half, with its index in the process table above them.
    Plain,
    /// Their lowest bits are rearranged into that index.
    Permuted { index_bits: u32 },
}

/// A small integer that is a character's code.
pub(super) fn character(term: u64) -> Option<char> {
    char::from_u32((term & 15 == 15).then_some(term >> 4)?.try_into().ok()?)
}

/// A list of character codes.
pub(super) fn string(memory: &dyn Memory, mut list: u64) -> Option<String> {
    let mut text = String::new();
    for _ in 0..MAX_STRING_CHARACTERS {
        if list == NIL {
            return Some(text);
        }
        let cell = (list & 3 == 1).then(|| list - 1)?;
        text.push(character(memory.word(cell, 0)?)?);
        list = memory.word(cell, 8)?;
    }
    None
}

/// `ErtsCodeMFA`: two atoms and an arity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Mfa {
    pub module: u64,
    pub function: u64,
    pub arity: u8,
}

impl Mfa {
    pub fn new([module, function, arity]: [u64; 3]) -> Option<Self> {
        // In the table of BIFs the arity is an int, with padding above it.
        (is_atom(module) && is_atom(function)).then_some(Self {
            module,
            function,
            arity: (arity as u32).try_into().ok()?,
        })
    }

    pub fn read(memory: &dyn Memory, base: u64, offset: u32) -> Option<Self> {
        Self::new(memory.words(base.checked_add(offset.into())?, 3)?.try_into().ok()?)
    }
}

/// How an atom holds its text.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(super) enum AtomText {
    Pointer,
    /// A binary: on the heap if short, with its bytes at `data`, or else pointing to them from `large_data`.
    Binary {
        data: u32,
        large_data: Option<u32>,
    },
}

/// The atom table. Atoms are never freed or changed.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(super) struct Atoms {
    /// `seg_table`
    pub segments: u64,
    pub length: u32,
    pub text: u32,
    pub form: AtomText,
}

impl Atoms {
    pub fn address(memory: &dyn Memory, segments: u64, term: u64) -> Option<u64> {
        let index = is_atom(term).then_some((term >> 6) as u32)?;
        let segment = memory.word(segments, (index >> ATOM_SEGMENT_BITS) * 8)?;
        memory.word(segment, index % (1 << ATOM_SEGMENT_BITS) * 8)
    }

    pub fn length(&self, memory: &dyn Memory, atom: u64) -> Option<usize> {
        Some(memory.number(atom, self.length, 2)? as usize).filter(|&length| length <= MAX_ATOM_BYTES)
    }

    pub fn text(&self, memory: &dyn Memory, term: u64) -> Option<String> {
        let atom = Self::address(memory, self.segments, term)?;
        let (length, word) = (self.length(memory, atom)?, memory.word(atom, self.text)?);
        let address = match self.form {
            AtomText::Pointer => word,
            AtomText::Binary { .. } if word & 3 != 2 => return None,
            AtomText::Binary { data, .. } if length <= LONGEST_HEAP_BINARY => (word & !7).checked_add(data.into())?,
            AtomText::Binary { large_data, .. } => memory.word(word & !7, large_data?)? & !3,
        };
        String::from_utf8(memory.bytes(address, length)?).ok()
    }
}

/// The code index, and the ranges of loaded modules that each of its values has.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(super) struct CodeIndex {
    /// `the_active_code_index`
    pub active: u64,
    /// `r[0].modules`
    pub ranges: u64,
    pub count: u32,
    pub size: u32,
}

impl CodeIndex {
    /// The address and length of the active array.
    pub fn active_ranges(&self, memory: &dyn Memory) -> Option<(u64, u32)> {
        let index = memory.number(self.active, 0, 4).filter(|&index| index < CODE_INDICES)?;
        let table = self.ranges + index * u64::from(self.size);
        Some((memory.word(table, 0)?, memory.word(table, self.count).filter(|count| count >> 24 == 0)? as u32))
    }

    pub fn range(memory: &dyn Memory, array: u64, index: u32) -> Option<Range<u64>> {
        let bounds = memory.words(array.checked_add(u64::from(index) * 16)?, 2)?;
        Some(bounds[0]..bounds[1])
    }

    /// The range of the module that now holds `address`.
    pub fn live_range(&self, memory: &dyn Memory, address: u64) -> Option<Range<u64>> {
        let (array, count) = self.active_ranges(memory)?;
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

/// Offsets that have been proved against the VM.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layout(pub Offsets);

impl Layout {
    /// For a field that may be unproved.
    pub fn get(&self, field: Field) -> Option<u32> {
        self.0.get(&field).copied()
    }
}

/// For a field without which attaching fails.
impl std::ops::Index<Field> for Layout {
    type Output = u32;

    fn index(&self, field: Field) -> &u32 {
        &self.0[&field]
    }
}
