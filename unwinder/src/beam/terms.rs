//! The tags of Erlang terms (erl_term.h), and the layout of a process dictionary.

// offsets/src/beam/probe.c asserts these.
/// The offset of `ProcDict.data`, the array of slots. The dictionary's first word holds `sizeMask` and `usedSlots`.
pub const DICTIONARY_SLOTS: u64 = 24;
// The primary tags, in the low two bits of a word. The fourth, 3, is that of immediate terms.
pub(crate) const HEADER: u64 = 0;
pub(crate) const LIST: u64 = 1;
pub(crate) const BOXED: u64 = 2;
/// Above this many bits of tag, a header word holds the number of words that follow it.
pub(crate) const ARITY_SHIFT: u32 = 6;
