//! The copy of a process's label that a record carries.
//!
//! A label is a term on the process's heap. Soon after the sample, a collection moves it or the process exits, and
//! the memory goes to another process. So all of it is copied now, and user space never follows a heap pointer.
//!
//! The copy is a small heap of its own, made breadth first as in Cheney's collector. Word 0 is the label. A pointer
//! keeps its tag, and its address becomes an offset in bytes from word 0. Cells, tuples and floats look as they do in
//! the VM, and every kind of binary becomes a [`BINARY`]. Any other term becomes [`NOT_COPIED`].

use crate::memory::WORD;

/// No term is added to a copy that has this many words. A string takes two for each character.
pub(crate) const FULL_WORDS: u64 = 512;
/// Only this many elements of a tuple are copied.
pub const MAX_ELEMENTS: u64 = 16;
/// Only this many bytes of a binary are copied: enough for 201 characters of UTF-8, which is one more than is shown.
pub const MAX_BINARY_BYTES: u64 = 804;
/// The largest term in a copy is a binary: its header, its size and its bytes.
pub(crate) const MAX_TERM_WORDS: usize = 2 + MAX_BINARY_BYTES.div_ceil(WORD) as usize;
pub(crate) const MAX_LABEL_WORDS: usize = FULL_WORDS as usize + MAX_TERM_WORDS;

// The tags of headers. offsets/src/beam/probe.c asserts these, and the layouts below.
pub const TAG_MASK: u64 = 63;
pub const TUPLE: u64 = 0;
pub const FLOAT: u64 = 0x18;
// From OTP 27.
pub(crate) const HEAP_BITS: u64 = 0x20;
pub(crate) const SUB_BITS: u64 = 0x24;
// Up to OTP 26.
pub(crate) const REFC_BINARY: u64 = 0x20;
pub(crate) const HEAP_BINARY: u64 = 0x24;
pub(crate) const SUB_BINARY: u64 = 0x28;

/// The header tag of a binary in a copy. The header is followed by the whole binary's size in bytes, and then by at
/// most [`MAX_BINARY_BYTES`] of its contents.
pub const BINARY: u64 = 0x24;
/// Stands in for a term that was not copied. It has the tag of a header, so it cannot be mistaken for a term.
pub const NOT_COPIED: u64 = 0;
