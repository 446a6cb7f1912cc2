//! The tags of Erlang terms (erl_term.h), and the layout of a process dictionary.

// offsets/src/beam/probe.c asserts these.
/// `ProcDict.data`. The first word is `sizeMask` and `usedSlots`.
pub const DICTIONARY_SLOTS: u64 = 24;
pub(crate) const HEADER: u64 = 0;
pub(crate) const LIST: u64 = 1;
pub(crate) const BOXED: u64 = 2;
pub(crate) const ARITY_SHIFT: u32 = 6;
