//! The tables of the Erlang VM, which has one for each release and architecture.

mod banner;
mod field;
#[cfg(feature = "generate")]
pub mod generate;
mod table;

pub use banner::Banner;
pub use field::Field;
pub(crate) use table::RUNTIME;
pub use table::{Method, Offsets, Origin, Table};
