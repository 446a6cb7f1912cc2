//! Compact tables by which C frames are unwound, with no need for frame pointers.

mod cursor;
mod rule;
mod table;

pub use crate::memory::{CHUNK_WORDS, TableChunk};
pub(crate) use cursor::Cursor;
pub(crate) use rule::Packed;
pub use rule::{Base, LOST, MAX_SPAN_WORDS, Rule, UNCHANGED};
pub use table::{MAX_MAPPINGS, Mapping, Mappings, PAGE_BITS, RULE_BITS};
