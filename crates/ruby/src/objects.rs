//! Reads Ruby's objects from the target's memory: strings, arrays, and the names of symbols.

use beamsight_offsets::ruby::{Field, Offsets};
use beamsight_process::Memory;

// The types of objects, which are in the low bits of an object's flags. offsets/src/ruby/probe.c asserts this group.
pub(crate) const T_OBJECT: u64 = 1;
pub(crate) const T_CLASS: u64 = 2;
pub(crate) const T_MODULE: u64 = 3;
pub(crate) const T_STRING: u64 = 5;
pub(crate) const T_ARRAY: u64 = 7;
pub(crate) const T_DATA: u64 = 12;
/// The types from here on are internal to the VM, such as that of the stub which the collector leaves where it has
/// moved an object.
const T_IMEMO: u64 = 26;
const TYPE_MASK: u64 = 0x1f;
/// The flag of a string whose bytes are outside the object.
const STRING_NOT_EMBEDDED: u64 = 1 << 13;
/// The flag of an array whose elements are inside the object.
const ARRAY_EMBEDDED: u64 = 1 << 13;
/// Where the flags of an embedded array have its length.
const ARRAY_LENGTH_SHIFT: u32 = 15;
/// An `ID` that is not an operator's has its serial number above this many bits.
const ID_SCOPE_BITS: u32 = 4;

const ARRAY_LENGTH_MASK: u64 = 0x7f;
/// Where the flags of an embedded string have its length, up to 3.1.
const STRING_LENGTH_SHIFT: u32 = 14;
const STRING_LENGTH_MASK: u64 = 0x1f;

/// The offset of `RBasic.klass`. Every object starts with its flags and its class.
const CLASS_OFFSET: u32 = 8;
/// The offset of `RTypedData.data`, the pointer to the C structure that an object wraps.
pub(crate) const TYPED_DATA_OFFSET: u32 = 32;

/// `ID_ENTRY_UNIT`, in symbol.c.
const SYMBOLS_PER_CHUNK: u64 = 512;
/// From 4.0, the data of a chunk of symbols starts with its size and capacity.
const CHUNK_HEADER_BYTES: u64 = 16;

/// Longer strings are cut.
const MAX_STRING_BYTES: u64 = 4096;

/// All that is needed to read one Ruby's objects: the offsets of its table, and some values that attaching found.
#[derive(Clone)]
pub(crate) struct Layout {
    pub offsets: Offsets,
    /// The address of `ruby_global_symbols.ids`, once that is found.
    pub symbols: Option<u64>,
    /// The address of the VM's array of shapes in 3.2, and otherwise 0.
    pub shapes: u64,
    pub hidden_variables: HiddenVariables,
}

/// Before 3.3, a class keeps two things in hidden instance variables. These are the `ID`s of those variables.
#[derive(Clone, Copy, Default)]
pub(crate) struct HiddenVariables {
    /// `__classpath__`, which holds the class's name.
    pub class_path: u64,
    /// `__attached__`, which holds the object that a singleton class belongs to.
    pub attached: u64,
}

impl Layout {
    /// A layout in which attaching has found nothing yet.
    pub fn new(offsets: Offsets) -> Self {
        Self { offsets, symbols: None, shapes: 0, hidden_variables: HiddenVariables::default() }
    }

    /// The value of `field` in the table, or `None` if this version lacks the field.
    pub fn get(&self, field: Field) -> Option<u32> {
        self.offsets.get(&field).copied()
    }

    /// The value of `field` in the table, or 0 if this version lacks the field.
    pub fn offset(&self, field: Field) -> u64 {
        self.get(field).map_or(0, u64::from)
    }

    /// Whether the version has Ractors, as all do from 3.0.
    pub fn has_ractors(&self) -> bool {
        self.get(Field::VmRactors).is_some()
    }
}

/// A Ruby's memory, with the layout to read it by. `classes.rs` and `threads.rs` add more methods.
///
/// Each method returns `None` if a read fails, if the version lacks a field, or if an object has the wrong type.
#[derive(Clone, Copy)]
pub(crate) struct Heap<'a> {
    pub layout: &'a Layout,
    pub memory: &'a dyn Memory,
}

/// `nil` is 8 up to 3.1, and 4 from 3.2.
pub(crate) fn is_nil(value: u64) -> bool {
    matches!(value, 4 | 8)
}

/// Decodes a name, which in Ruby may have any encoding. A byte that is not UTF-8 is written as `\xF6`, as in
/// `String#inspect`, so that names which differ only in such bytes stay apart.
pub(crate) fn decode(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02X}")));
    }
    text
}

impl Heap<'_> {
    /// A 64-bit field of the structure at `base`.
    pub fn word(self, base: u64, field: Field) -> Option<u64> {
        self.memory.word(base, self.layout.get(field)?)
    }

    /// A 32-bit field of the structure at `base`.
    pub fn half_word(self, base: u64, field: Field) -> Option<u64> {
        self.memory.number(base, self.layout.get(field)?, 4)
    }

    /// An element of the C array of words at `start`.
    pub fn nth_word(self, start: u64, index: u64) -> Option<u64> {
        self.memory.word(start.checked_add(index.checked_mul(8)?)?, 0)
    }

    /// The flags of `value`, if it is an object of one of these types.
    pub fn flags(self, value: u64, types: &[u64]) -> Option<u64> {
        // Immediate values, such as integers, `nil` and `false`, are unaligned or at most 8.
        if !value.is_multiple_of(8) || value <= 8 {
            return None;
        }
        self.memory.word(value, 0).filter(|flags| types.contains(&(flags & TYPE_MASK)))
    }

    /// Whether `value` is an object of this type.
    pub fn has_type(self, value: u64, object_type: u64) -> bool {
        self.flags(value, &[object_type]).is_some()
    }

    /// The type of an object. `None` if it has been freed or moved, or is internal to the VM.
    pub fn type_of(self, object: u64) -> Option<u64> {
        let object_type = self.memory.word(object, 0)? & TYPE_MASK;
        (T_OBJECT..T_IMEMO).contains(&object_type).then_some(object_type)
    }

    pub fn class_of(self, object: u64) -> Option<u64> {
        self.memory.word(object, CLASS_OFFSET)
    }

    /// The content of a Ruby `String`, [decoded](decode).
    pub fn string(self, string: u64) -> Option<String> {
        let flags = self.flags(string, &[T_STRING])?;
        let embedded = self.layout.offset(Field::StringEmbedded);
        let (start, length) = if flags & STRING_NOT_EMBEDDED != 0 {
            (self.word(string, Field::StringPointer)?, self.word(string, Field::StringLength)?)
        } else if embedded == self.layout.offset(Field::StringLength) {
            // The bytes take the place of the length, which is therefore in the flags.
            (string.checked_add(embedded)?, flags >> STRING_LENGTH_SHIFT & STRING_LENGTH_MASK)
        } else {
            (string.checked_add(embedded)?, self.word(string, Field::StringLength)?)
        };
        Some(decode(&self.memory.bytes(start, length.min(MAX_STRING_BYTES) as usize)?))
    }

    /// An element of a Ruby `Array`.
    pub fn element(self, array: u64, index: u64) -> Option<u64> {
        let flags = self.flags(array, &[T_ARRAY])?;
        let (start, length) = if flags & ARRAY_EMBEDDED == 0 {
            (self.word(array, Field::ArrayPointer)?, self.word(array, Field::ArrayLength)?)
        } else {
            let start = array.checked_add(self.layout.offset(Field::ArrayLength))?;
            (start, flags >> ARRAY_LENGTH_SHIFT & ARRAY_LENGTH_MASK)
        };
        if index < length { self.nth_word(start, index) } else { None }
    }

    /// The name of an `ID`.
    pub fn symbol(self, id: u64) -> Option<String> {
        self.symbol_in(self.memory.word(self.layout.symbols?, 0)?, id)
    }

    /// The name of an `ID`, from the symbol table `chunks`.
    ///
    /// The table is an `Array` of chunks, and a chunk has two words for each symbol. Up to 3.4 a chunk is an `Array` in
    /// which each name comes before its symbol. From 4.0 it is C data, in which each name comes after its symbol.
    pub fn symbol_in(self, chunks: u64, id: u64) -> Option<String> {
        let serial = if id <= self.layout.offset(Field::LastOperator) { id } else { id >> ID_SCOPE_BITS };
        let chunk = self.element(chunks, serial / SYMBOLS_PER_CHUNK)?;
        let pair = 2 * (serial % SYMBOLS_PER_CHUNK);
        let name = if self.has_type(chunk, T_DATA) {
            let pairs = self.memory.word(chunk, TYPED_DATA_OFFSET)?.checked_add(CHUNK_HEADER_BYTES)?;
            self.nth_word(pairs, pair + 1)?
        } else {
            self.element(chunk, pair)?
        };
        self.string(name)
    }
}
