//! The Erlang VM: finding its structures, and turning its addresses into frames.

mod attach;
mod call_state;
mod code;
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

pub(crate) use attach::{Hints, Tables, try_attach};
pub(crate) use resolve::Resolver;
pub(crate) use runtime::LOOKS;
pub(crate) use spellings::is_erlang_function;
#[cfg(feature = "proof")]
pub(crate) use {attach::description::Description, code::deepest_frames, record::Record};
