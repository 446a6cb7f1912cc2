//! Tracing: where probes go in each VM, and what their records mean.

mod breakpoints;
mod calls;
mod event;
mod message;
mod open_calls;
mod records;
pub mod syscalls;
mod totals;
mod tracer;

pub use event::{Event, Unfinished};
pub use message::Message;
pub use totals::{CallerCount, Totals};
pub(crate) use tracer::Tracer;

use beamsight_runtime::Probe;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Request {
    pub probe: Probe,
    /// Events of fewer bytes or nanoseconds are only counted.
    pub least: u64,
    /// How long the trace is to last, if that is known.
    pub duration: Option<Duration>,
}
