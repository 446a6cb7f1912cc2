//! The tables of CRuby, which has one for each minor version. A table serves both architectures.

mod banner;
mod field;
#[cfg(feature = "generate")]
pub mod generate;
mod table;

pub use banner::{Banner, Minor};
pub use field::Field;
pub(crate) use table::RUNTIME;
pub use table::{Offsets, Origin, Route, Table};
