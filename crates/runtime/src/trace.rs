//! Where the probes of `beamsight trace` go in a VM, and what their hits mean.

use crate::{ProbeTarget, Uprobe};
use beamsight_process::{Memory, Result};
use beamsight_profile::Measure;
use beamsight_unwinder::probe::{Owner, Pending};

/// By default only C functions, system calls and the C library's allocations can be traced, which need nothing from it.
pub trait Trace {
    /// The uprobes in the VM's own C code that `probe` takes.
    fn uprobes(&self, probe: &Probe, code: ProbeTarget) -> Result<Vec<Uprobe>> {
        match probe {
            Probe::Allocations => Ok(Vec::new()),
            _ => Err(code.missing(format!("its runtime has no `{}`", probe.name()))),
        }
    }

    /// The functions of its own language that `name` stands for.
    fn callees(&mut self, _name: &str, code: ProbeTarget) -> Result<Vec<Callee>> {
        Err(code.missing("in its runtime, `calls` takes only C functions"))
    }

    /// How the function `callee` is reached from the call that returns to `address`, if that can be told.
    fn caller(&mut self, _address: u64, _callee: &str, _memory: &dyn Memory) -> Option<Caller> {
        None
    }

    /// Whether a process is still in a call that the kernel keeps under `key`.
    fn call_state(&self, _key: [u64; 2], _call: &Pending, _memory: &dyn Memory) -> CallState {
        CallState::Unknown
    }

    /// Whether it has loaded or dropped any function since the last call, so that probes may have to move.
    fn has_new_code(&mut self, _memory: &dyn Memory) -> bool {
        false
    }

    /// The text of `term`, which a probe found as the sender or the receiver of a message.
    fn receiver(&self, _term: u64, _memory: &dyn Memory) -> Option<String> {
        None
    }
}

/// What is traced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Probe {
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
}

/// One loaded instance of a function.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Callee {
    pub name: String,
    pub entry: u64,
    pub owner: Owner,
    /// A BIF, which runs on the C stack.
    pub is_native: bool,
    /// Instructions that each call passes as it returns. `None` if it can end in a tail call.
    pub exits: Option<Vec<u64>>,
    /// Whether it may end by jumping to its own entry, which needs no exit.
    pub calls_itself_last: bool,
    /// Return addresses that are known before any call.
    pub callers: Vec<u64>,
}

/// How a function came to be called with some return address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// Whatever returns there has been through the function.
    Direct,
    /// The call instruction at this address may also lead elsewhere, so it needs a breakpoint too.
    Any(u64),
    /// One that BIFs share, each of which does return there.
    Shared,
}

/// What a process's memory says of a call that it began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallState {
    /// The call's return address is still on the stack. The stack can be walked if the process is parked, and is the
    /// same for as long as its reductions are.
    Open {
        reductions: u64,
        is_parked: bool,
    },
    Over,
    ProcessGone,
    Unknown,
}
