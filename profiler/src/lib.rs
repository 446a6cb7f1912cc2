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
//!
//! With `default-features = false`, none of the command line is compiled.

#![warn(missing_docs)]

mod profile;
mod recorder;
mod runtimes;

pub use beamsight_process::Error;
pub use beamsight_profile::{Format, GroupBy, View};
pub use profile::Profile;
pub use recorder::{Options, Recorder};
#[doc(hidden)]
pub use runtimes::runtimes;
