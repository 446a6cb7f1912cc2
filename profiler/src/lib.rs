//! A sampling profiler for running Erlang VMs and Rubies that nobody prepared for it.
//!
//! This samples the VM with the pid 4242 for ten seconds, and prints each Erlang process's stacks. It
//! needs the privileges that `beamsight record` does.
//!
//! ```no_run
//! use beamsight::{Format, GroupBy, Options, Recorder, View};
//! use std::time::{Duration, Instant};
//!
//! let mut recorder = Recorder::attach(4242, &Options::default())?;
//! let start = Instant::now();
//! while start.elapsed() < Duration::from_secs(10) && recorder.poll(Duration::from_millis(100))? {}
//!
//! let mut view = View::default();
//! view.group_by = Some(GroupBy::Process);
//! recorder.finish().write(Format::Folded, view, &mut std::io::stdout())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(missing_docs)]

mod beam;
#[doc(hidden)]
pub mod cli;
mod dump;
mod error;
mod machine;
mod native;
mod output;
mod privileges;
mod profile;
#[cfg(feature = "proof")]
#[doc(hidden)]
pub mod proof;
mod recorder;
mod resolve;
mod ruby;
mod runtime;
mod sample;
mod target;
mod trace;
mod user_rights;

pub use error::Error;
pub use output::{Format, GroupBy, View};
pub use profile::Profile;
pub use recorder::{Options, Recorder};

/// Property tests give the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
