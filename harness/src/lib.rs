//! Proves beamsight's stacks against ground truth.
//!
//! [`beam`] and [`ruby`] each supply a runtime, and score it against oracles that share no code with
//! the walk. [`matrix`] runs those [`checks`] on the host and in guests.

pub mod beam;
pub mod bench;
pub mod cgroup;
pub mod checks;
pub mod driven;
pub mod endurance;
mod faults;
pub mod folded;
pub mod footprint;
pub mod fuzz;
pub mod incidents;
pub mod inspector;
pub mod matrix;
pub mod messages;
pub mod pprof;
pub mod ruby;
pub mod seccomp;
pub mod serving;
pub mod supply;
pub mod tracing;
pub mod turnover;
pub mod wall_clock;

use std::path::Path;

/// The root of the checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the harness is a folder of the repository")
}
