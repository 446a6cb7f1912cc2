//! Downloads and builds what the harness runs, into a cache outside the checkout.

mod cache;
pub mod conda;
pub mod debian;
pub mod host;
pub mod npm;
pub mod programs;
pub mod pypi;

pub use cache::{cached, digest, root, scratch};
pub use tempfile::TempDir;
