//! What beamsight needs from a virtual machine, as a few small traits.
//!
//! A [`Runtime`] recognises one kind of VM and attaches to it. The result is a [`Vm`], which has one trait for each
//! job: [`Describe`], [`Symbolize`], [`Inspect`] and [`Trace`]. Nothing here or in the engine knows a particular VM.

mod describe;
mod info;
mod inspect;
mod probe_target;
mod raw_sample;
mod runtime;
mod symbolize;
mod symbolizer;
mod trace;
mod walker;

pub use describe::{Describe, VmDetails};
pub use info::RuntimeInfo;
pub use inspect::{GvlUse, HiddenWait, Inspect, ProcessStatus, ProcessTable};
pub use probe_target::{ProbeTarget, Uprobe};
pub use raw_sample::RawSample;
pub use runtime::{InferenceHints, InferredTable, Runtime, Vm};
pub use symbolize::{Context, Symbolize, VmStack};
pub use symbolizer::{Stack, Symbolizer};
pub use trace::{CallState, Callee, Caller, Probe, Trace};
pub use walker::{WalkMemory, Walker};
