//! The sources of samples, for any [runtime](beamsight_runtime::Runtime).
//!
//! Each module uses only those above it here:
//!
//! - [`registry`] tells which runtime a process is, and attaches to it.
//! - [`sampler`] loads the eBPF programs, and hands over their records.
//! - [`attached`] follows one VM's code as it changes, and makes its records into stacks.
//! - [`discovery`] finds VMs as they start.
//! - [`trace`] places probes, and makes their hits into events.
//! - [`recorder`] drives all of these, and collects a profile.
//! - [`dump`] lists every process of a VM at one moment.

pub mod attached;
pub mod discovery;
pub mod dump;
pub mod recorder;
pub mod registry;
pub mod sampler;
pub mod trace;
