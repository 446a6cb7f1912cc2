//! The sources of samples, for any [runtime](beamsight_runtime::Runtime).
//!
//! Start reading at [`recorder`]: `Recorder::start` and `Recorder::poll` list the steps of a recording. Each module
//! uses only those above it here:
//!
//! - [`registry`] tells which runtime a process is, and attaches to it.
//! - [`sampler`] loads the eBPF programs, and hands over their records.
//! - [`attached`] follows one VM's code as it changes, and makes its records into stacks.
//! - [`ptrace`] makes the same records without eBPF.
//! - `sweep` reads a VM's processes from their saved state, `wall` samples them, and [`census`] sums them up.
//! - [`discovery`] finds VMs as they start, and [`listing`] those that are running.
//! - [`trace`] places probes, and makes their hits into events.
//! - [`recorder`] drives all of these, and collects a profile.
//! - [`dump`] lists every process of a VM at one moment, and [`memory`] tells who holds its memory.
//! - [`diagnosis`] records from all of these the facts that rules find faults in.
//!
//! Two words come up in all of them. A VM's *config* ([`WalkConfig`](beamsight_unwinder::WalkConfig)) tells eBPF where
//! its structures and its code are. Its *serial number* identifies it in the kernel's maps and records, since a pid can
//! be reused, and differs between PID namespaces.

pub mod attached;
pub mod census;
pub mod diagnosis;
pub mod discovery;
pub mod dump;
pub mod listing;
pub mod memory;
pub mod ptrace;
mod realtime;
pub mod recorder;
pub mod registry;
pub mod sampler;
mod sweep;
pub mod trace;
mod wall;
