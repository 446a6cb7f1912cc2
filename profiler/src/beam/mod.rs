//! The Erlang VM: finding its structures, and turning its addresses into frames.

mod attach;
mod code;
mod inventory;
mod label;
mod names;
mod probes;
mod record;
mod resolve;
mod runtime;
mod structures;
mod terms;

pub(crate) use attach::{Hints, Tables, try_attach};
pub(crate) use resolve::Resolver;
pub(crate) use runtime::LOOKS;
#[cfg(feature = "proof")]
pub(crate) use {attach::description::Description, code::deepest_frames, record::Record};
