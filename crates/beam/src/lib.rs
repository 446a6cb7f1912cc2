//! The Erlang VM: finding its structures, and turning its addresses into frames.

pub mod attach;
mod call_state;
pub mod code;
mod error;
mod info;
mod inventory;
mod label;
mod names;
mod probes;
mod record;
mod resolve;
mod runtime;
mod spellings;
mod structures;
mod terms;
mod vm;

pub use resolve::BeamVm;
pub use runtime::Beam;
