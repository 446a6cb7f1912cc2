//! Finds what is wrong with a VM.
//!
//! The engine records [`Facts`] and profiles, which together are a [`Case`]. Each of the `rules` is a pure function from a
//! case to [`Finding`]s, so it gives the same on a capture as it did live. `ranking` then puts causes before their symptoms.
//! Nothing here reads a process or a clock.

mod activity;
mod case;
pub mod facts;
mod finding;
mod of_profile;
mod page;
mod ranking;
mod rules;
pub mod trend;
mod vital_signs;
mod words;

pub use case::Case;
pub use facts::Facts;
pub use finding::{Finding, Kind, Severity};
pub use page::page;
pub use ranking::{findings, verdict};
pub use vital_signs::vital_signs;
