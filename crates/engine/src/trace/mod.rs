//! Tracing: where probes go in each VM, and what their records mean.
//!
//! - `tracer` sets the probes of a [`Request`] in each VM. C functions get uprobes. Functions of the VM's language get
//!   hardware breakpoints, which `breakpoints` shares out and `calls` moves from turn to turn.
//! - `records` turns each record that a probe sends into an [`Event`], and `receivers` names those of messages.
//! - `open_calls` finds the calls whose end no probe sees, and `sweep_schedule` says how often it looks.
//! - `totals` holds what the kernel counts without sending a record.
//!
//! A *point* ([`beamsight_unwinder::probe::Point`]) tells eBPF what to do when one probed address is hit. To *arm* a VM
//! is to set its probes.

mod breakpoints;
mod calls;
mod event;
mod message;
mod open_calls;
mod receivers;
mod records;
mod sweep_schedule;
pub mod syscalls;
mod totals;
mod tracer;

pub use event::{Event, Unfinished};
pub use message::Message;
pub use totals::{CallerCount, Totals};
pub(crate) use tracer::Tracer;

use beamsight_runtime::Probe;
use std::time::Duration;

/// What the user has asked to trace.
#[derive(Clone, Debug)]
pub struct Request {
    pub probe: Probe,
    /// The threshold, in bytes or nanoseconds. A smaller event is counted in the totals, and not reported.
    pub threshold: u64,
    /// Of messages, only those to this process are reported. See [`beamsight_profile::Process::is_named`].
    pub receiver: Option<String>,
    /// How long the trace is to last, if that is known.
    pub duration: Option<Duration>,
}
