//! Reading Ruby's objects: strings, arrays, and the names of symbols.

use super::classes::HiddenNames;
use beamsight_offsets::ruby::{Field, Offsets};
use beamsight_process::Memory;

// offsets/src/ruby/probe.c asserts these.
pub(super) const OBJECT: u64 = 1;
pub(super) const CLASS: u64 = 2;
pub(super) const MODULE: u64 = 3;
pub(super) const STRING: u64 = 5;
pub(super) const ARRAY: u64 = 7;
pub(super) const DATA: u64 = 12;
/// The types from here on are the VM's own, such as what a collection leaves where it moved an object.
const MEMO: u64 = 26;
const TYPE_MASK: u64 = 0x1f;
/// Set in a string that is not embedded, and in an array that is.
const EMBEDDING: u64 = 1 << 13;
const ID_SCOPE_BITS: u32 = 4;

/// `ID_ENTRY_UNIT`, in symbol.c.
const SYMBOLS_PER_CHUNK: u64 = 512;
/// `RTypedData.data`
pub(super) const TYPED_DATA: u32 = 32;
/// From 4.0, the data of a chunk of symbols starts with its size and capacity.
const CHUNK_HEADER: u64 = 16;

/// Longer texts are cut.
const MAX_TEXT_BYTES: u64 = 4096;

/// A table's offsets, and what attaching found.
#[derive(Clone)]
pub(super) struct Layout {
    pub offsets: Offsets,
    /// The address of `ruby_global_symbols.ids`, once that is found.
    pub symbols: Option<u64>,
    /// The address of the VM's list of shapes, in 3.2.
    pub shapes: u64,
    pub hidden_names: HiddenNames,
}

impl Layout {
    pub fn get(&self, field: Field) -> Option<u32> {
        self.offsets.get(&field).copied()
    }

    /// 0 for a field that this version lacks.
    pub fn offset(&self, field: Field) -> u64 {
        self.get(field).map_or(0, u64::from)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Heap<'a> {
    pub layout: &'a Layout,
    pub memory: &'a dyn Memory,
}

/// `nil` is 8 up to 3.1, and 4 from 3.2.
pub(super) fn is_nil(value: u64) -> bool {
    matches!(value, 4 | 8)
}

/// Ruby's names may be in any encoding. A byte that is not UTF-8 becomes `\xF6`, as in `String#inspect`,
/// so that names that differ only in such bytes stay apart.
pub(super) fn decode(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02X}")));
    }
    text
}

impl Heap<'_> {
    pub fn word(self, base: u64, field: Field) -> Option<u64> {
        self.memory.word(base, self.layout.get(field)?)
    }

    pub fn half(self, base: u64, field: Field) -> Option<u64> {
        self.memory.number(base, self.layout.get(field)?, 4)
    }

    /// Element `index` of the words at `start`.
    pub fn nth(self, start: u64, index: u64) -> Option<u64> {
        self.memory.word(start.checked_add(index.checked_mul(8)?)?, 0)
    }

    /// An object's flags, if it is of one of these types.
    pub fn flags(self, value: u64, types: &[u64]) -> Option<u64> {
        (value.is_multiple_of(8) && value > 8).then_some(())?;
        self.memory.word(value, 0).filter(|flags| types.contains(&(flags & TYPE_MASK)))
    }

    /// The type of an object that is alive.
    pub fn kind(self, value: u64) -> Option<u64> {
        Some(self.memory.word(value, 0)? & TYPE_MASK).filter(|kind| (OBJECT..MEMO).contains(kind))
    }

    pub fn class_of(self, value: u64) -> Option<u64> {
        self.memory.word(value, 8)
    }

    pub fn text(self, string: u64) -> Option<String> {
        let flags = self.flags(string, &[STRING])?;
        let embedded = self.layout.offset(Field::StringEmbedded);
        let (start, length) = if flags & EMBEDDING != 0 {
            (self.word(string, Field::StringPointer)?, self.word(string, Field::StringLength)?)
        } else if embedded == self.layout.offset(Field::StringLength) {
            (string.checked_add(embedded)?, flags >> 14 & 0x1f)
        } else {
            (string.checked_add(embedded)?, self.word(string, Field::StringLength)?)
        };
        Some(decode(&self.memory.bytes(start, length.min(MAX_TEXT_BYTES) as usize)?))
    }

    pub fn element(self, array: u64, index: u64) -> Option<u64> {
        let flags = self.flags(array, &[ARRAY])?;
        let (start, length) = match flags & EMBEDDING {
            0 => (self.word(array, Field::ArrayPointer)?, self.word(array, Field::ArrayLength)?),
            _ => (array.checked_add(self.layout.offset(Field::ArrayLength))?, flags >> 15 & 0x7f),
        };
        self.nth(start, (index < length).then_some(index)?)
    }

    /// The name of an `ID`.
    pub fn symbol(self, id: u64) -> Option<String> {
        self.symbol_in(self.memory.word(self.layout.symbols?, 0)?, id)
    }

    /// `chunks` is an array of them. Up to 3.4 each is an array in which a name comes before its symbol.
    /// From 4.0 it is C data, in which it comes after.
    pub fn symbol_in(self, chunks: u64, id: u64) -> Option<String> {
        let serial = if id <= self.layout.offset(Field::LastOperator) { id } else { id >> ID_SCOPE_BITS };
        let (chunk, index) = (self.element(chunks, serial / SYMBOLS_PER_CHUNK)?, 2 * (serial % SYMBOLS_PER_CHUNK));
        self.text(match self.flags(chunk, &[DATA]) {
            Some(_) => self.nth(self.memory.word(chunk, TYPED_DATA)?.checked_add(CHUNK_HEADER)?, index + 1)?,
            None => self.element(chunk, index)?,
        })
    }
}
