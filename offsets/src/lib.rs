//! Where the fields of a VM's structures are: generated tables, their format, and their generators.
//!
//! The types at the root are the Erlang VM's, and [`ruby`] has their counterparts.

#![forbid(unsafe_code)]

#[macro_use]
mod fields;

mod any_table;
mod arch;
mod beam;
mod document;
#[cfg(feature = "generate")]
pub mod dwarf;
pub mod ruby;

pub use any_table::AnyTable;
pub use arch::Arch;
#[cfg(feature = "generate")]
pub use beam::generate;
pub use beam::{Banner, Field, Method, Offsets, Origin, Table};
pub use document::{MAX_TABLE_BYTES, TableError, runtime_of};
