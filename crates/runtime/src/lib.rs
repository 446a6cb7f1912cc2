//! What beamsight needs from a virtual machine, as a few small traits.
//!
//! A [`Runtime`] recognises one kind of VM and attaches to it. The result is a [`Vm`], which has one trait for each
//! job:
//!
//! - [`Describe`] tells the user what the VM is, and tells the walk where its structures are.
//! - [`Symbolize`] turns the addresses in a sample into frames.
//! - [`Inspect`] reads the processes from their saved state, for `dump` and `record --wall`. It may offer
//!   [`accounting`] too, for `memory`.
//! - [`Trace`] says where probes go.
//!
//! Most methods have a default, so a new runtime can start small. Nothing here or in the engine knows a particular VM.
//! In these traits a *process* is the VM's own unit of work, such as an Erlang process or a Ruby thread. The operating
//! system's process is the *target*.
//!
//! The crate also has the code that runtimes and the engine share: [`Symbolizer`] joins a VM's frames with native ones,
//! [`Walker`] runs the stack walk in user space, and [`ProbeTarget`] finds places for uprobes.

pub mod accounting;
mod describe;
mod info;
mod inspect;
mod probe_target;
mod raw_sample;
mod reading;
mod runtime;
mod symbolize;
mod symbolizer;
mod trace;
mod walker;

pub use describe::{Describe, VmDetails};
pub use info::RuntimeInfo;
pub use inspect::{Births, Entry, HiddenWait, Inspect, ProcessTable, Turn};
pub use probe_target::{ProbeTarget, Uprobe};
pub use raw_sample::RawSample;
pub use reading::{Activity, Call, GvlUse, Idleness, Peer, Reading, Relations, Sizes, Vitals};
pub use runtime::{InferenceHints, InferredTable, Runtime, Vm};
pub use symbolize::{Context, Symbolize, VmStack};
pub use symbolizer::{Stack, Symbolizer};
pub use trace::{CallState, Callee, Caller, Probe, Trace};
pub use walker::{StoppedThread, WalkMemory, WalkState, Walker};
