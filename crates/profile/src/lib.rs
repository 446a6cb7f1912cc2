//! The model of what a recording found, [`Profile`], and the file [`formats`] that it can be written in.
//!
//! The formats read the model, and the model knows nothing of the formats. Neither knows a particular runtime.

pub mod formats;
mod model;

pub use formats::{Format, GroupBy, View};
pub use model::*;
