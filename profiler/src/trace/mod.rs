//! Tracing: where probes go in each VM, and what their records mean.

mod breakpoints;
mod calls;
mod event;
mod exits;
mod message;
mod native;
mod open_calls;
mod records;
pub(crate) mod syscalls;
mod totals;
mod tracer;

pub(crate) use breakpoints::{Callee, Caller};
pub(crate) use event::{Event, Unfinished};
#[cfg(feature = "proof")]
pub(crate) use exits::body;
pub(crate) use message::Message;
pub(crate) use native::{Code, Probed};
pub(crate) use open_calls::CallState;
pub(crate) use totals::{CallerCount, Totals};
pub(crate) use tracer::Tracer;

use crate::profile::{Kind, Measure};
use crate::sample::Hook;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Probe {
    /// Functions of the VM's language.
    Calls(Vec<String>),
    /// C functions, by name or glob.
    NativeCalls(Vec<String>),
    Sends,
    Copies,
    Collections,
    Schedules,
    /// Each with its number.
    Syscalls(Vec<(String, u64)>),
    Allocations,
}

impl Probe {
    /// As the command line spells it.
    pub fn name(&self) -> &'static str {
        match self {
            Probe::Calls(_) | Probe::NativeCalls(_) => "calls",
            Probe::Sends => "sends",
            Probe::Copies => "copies",
            Probe::Collections => "gc",
            Probe::Schedules => "schedules",
            Probe::Syscalls(_) => "syscalls",
            Probe::Allocations => "allocations",
        }
    }

    pub fn measure(&self) -> Measure {
        match self {
            Probe::Calls(_) | Probe::NativeCalls(_) | Probe::Collections | Probe::Schedules => Measure::Duration,
            Probe::Sends | Probe::Copies | Probe::Allocations => Measure::Bytes,
            Probe::Syscalls(_) => Measure::Count,
        }
    }

    /// The kind of frame that a traced function has.
    fn callee_kind(&self) -> Kind {
        if matches!(self, Probe::Calls(_)) { Kind::Erlang } else { Kind::Native }
    }

    pub fn hook(&self) -> Hook {
        match self {
            Probe::Calls(_) => Hook::Breakpoint,
            Probe::Syscalls(_) => Hook::Syscall,
            _ => Hook::Uprobe,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub probe: Probe,
    /// Events of fewer bytes or nanoseconds are only counted.
    pub least: u64,
    /// How long the trace is to last, if that is known.
    pub duration: Option<Duration>,
}
