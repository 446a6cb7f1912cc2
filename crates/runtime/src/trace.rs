//! Where the probes of `beamsight trace` go in a VM, and what their hits mean.

use crate::{ProbeTarget, Uprobe};
use beamsight_process::{Memory, Result};
use beamsight_profile::Measure;
use beamsight_unwinder::probe::{Owner, Pending};

/// A VM's part in tracing. With the defaults, a VM supports only the probes that need no knowledge of it: C functions,
/// system calls and the C library's allocations.
pub trait Trace {
    /// The uprobes that `probe` needs in the VM's own C code. Fails if the VM has no such probe.
    fn uprobes(&self, probe: &Probe, code: ProbeTarget) -> Result<Vec<Uprobe>> {
        match probe {
            Probe::Allocations => Ok(Vec::new()),
            _ => Err(code.missing(format!("its runtime has no `{}`", probe.name()))),
        }
    }

    /// The loaded functions of the VM's language that match `name`, an argument of `trace calls`.
    fn callees(&mut self, _name: &str, code: ProbeTarget) -> Result<Vec<Callee>> {
        Err(code.missing("in its runtime, `calls` takes only C functions"))
    }

    /// Classifies the call instruction whose return address is `address`, which has been seen to reach the function
    /// named `callee`. `None` if the code does not show how the call gets there.
    fn caller(&mut self, _address: u64, _callee: &str, _memory: &dyn Memory) -> Option<Caller> {
        None
    }

    /// Reads the stack of the process that began `call`, and says whether the call is still under way. `key` is the
    /// call's key in the kernel's map of pending calls.
    fn call_state(&self, _key: [u64; 2], _call: &Pending, _memory: &dyn Memory) -> CallState {
        CallState::Unknown
    }

    /// Whether the VM has loaded or dropped any function since this was last asked, so that breakpoints may have to
    /// move.
    fn has_new_code(&mut self, _memory: &dyn Memory) -> bool {
        false
    }

    /// The text of `term`, a word that a probe found as the sender or the receiver of a message.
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
    /// Messages, with their sizes.
    Sends,
    /// Terms that the VM copies, with their sizes.
    Copies,
    /// Garbage collections.
    Collections,
    /// The stretches for which a process runs without being scheduled out.
    Schedules,
    /// System calls: the name of each, and its number on this architecture.
    Syscalls(Vec<(String, u64)>),
    /// Calls of the VM's allocators and of the C library's.
    Allocations,
}

impl Probe {
    /// The probe's name on the command line.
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

    /// What the value of each of this probe's events means.
    pub fn measure(&self) -> Measure {
        match self {
            Probe::Calls(_) | Probe::NativeCalls(_) | Probe::Collections | Probe::Schedules => Measure::Duration,
            Probe::Sends | Probe::Copies | Probe::Allocations => Measure::Bytes,
            Probe::Syscalls(_) => Measure::Count,
        }
    }
}

/// One loaded instance of a function that is to be traced. A function has two while its old code is still loaded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Callee {
    pub name: String,
    /// The address of its first instruction.
    pub entry: u64,
    /// Lets eBPF check that `entry` still belongs to this function when the breakpoint is hit.
    pub owner: Owner,
    /// Whether the VM implements the function in C, so that it runs on the C stack, as an Erlang BIF does.
    pub is_native: bool,
    /// The addresses of the instructions by which it returns. `None` if it can end in a tail call, which passes none of
    /// them.
    pub exits: Option<Vec<u64>>,
    /// Whether the function may end by jumping to its own entry. Such a tail call needs no exit.
    pub calls_itself_last: bool,
    /// The return addresses of the calls to it that are known from the code, before any call has been seen.
    pub callers: Vec<u64>,
}

/// How a call site reaches a traced function. This decides which breakpoints it takes to see those calls return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// The site calls only this function, so one breakpoint at its return address is enough.
    Direct,
    /// The site may also call other functions. The call instruction, at this address, needs a breakpoint too.
    Any(u64),
    /// The return address is in code through which the VM calls all of its native functions, and each call returns
    /// there.
    Shared,
}

/// What a process's memory says of a call that the process was seen to begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallState {
    /// The call's return address is still on the stack.
    Open {
        /// A count of the work that the process has done. Its stack is unchanged for as long as this is.
        reductions: u64,
        /// Whether the process is scheduled out, so that its stack can be walked from its saved state.
        is_parked: bool,
    },
    /// The process lives, and the return address is no longer on its stack.
    Over,
    ProcessGone,
    /// The memory does not show it at this moment.
    Unknown,
}
