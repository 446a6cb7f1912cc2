//! Offset tables, which say where the fields of a VM's C structures are in one release.
//!
//! A table is a JSON file. `cargo xtask offsets` generates it from DWARF, with the `generate` feature of this crate,
//! and every file in `tables/` is built into the profiler. docs/offsets.md says how a table is made and validated.
//!
//! [`Table`], [`Field`] and [`Banner`] at the root are those of the Erlang VM, and [`ruby`] has their counterparts.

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
