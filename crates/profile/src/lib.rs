//! What a recording found, and the files that it can be written to. The model knows nothing of the formats.

pub mod formats;
mod model;

pub use formats::{Format, GroupBy, View};
pub use model::*;
