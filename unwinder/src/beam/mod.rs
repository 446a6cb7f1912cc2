//! The data of an Erlang VM's walk: its configuration, its state and its part of a record. The steps that use them are
//! in `steps/beam/`.

mod config;
pub(crate) mod cursors;
pub mod label;
mod ranges;
pub mod record;
pub(crate) mod shrunk;
pub(crate) mod terms;

pub use config::{Config, Key, MAX_PROCESS_BYTES, MAX_SCHEDULERS, Pattern, Scheduler, Structures};
pub use ranges::{MAX_RANGES, Ranges};
pub use record::{LEAF_POINTERS, ROOT_POINTERS};
pub use terms::DICTIONARY_SLOTS;
