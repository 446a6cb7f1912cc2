//! CRuby: finding its structures, and turning its control frames into frames as Ruby 3.4 prints them.

mod attach;
mod classes;
mod code;
mod forks;
mod lines;
mod objects;
mod resolve;
mod runtime;
mod threads;
mod top_frame;

pub(crate) use attach::try_attach;
#[cfg(feature = "proof")]
pub(crate) use attach::{accessor::last_load, program::accessors};
#[cfg(feature = "proof")]
pub use resolve::Defect;
pub(crate) use resolve::Resolver;
pub(crate) use runtime::LOOKS;
