//! beamsight's support for the Erlang VM (BEAM) with its JIT, from OTP 24 on.
//!
//! [`Beam`] is the runtime that the profiler lists. It recognises a VM and attaches to it, which gives a [`BeamVm`].
//! That tells the eBPF program where the VM's structures are, and turns the program's records into named stacks.
//!
//! | Module | Job |
//! |---|---|
//! | `runtime`, `vm`, `info` | Implement the traits of `beamsight_runtime`, mostly by calling the modules below. |
//! | [`attach`] | Finds the VM's structures without symbols, and validates their offsets. |
//! | `record`, `resolve` | Unpack a record, decide which of its pointers are frames, and name those. |
//! | [`code`] | Analyses JIT code, to know the size of a frame at each instruction. |
//! | `structures`, `terms`, `label`, `names` | Read the VM's terms, and print them as Erlang and Elixir do. |
//! | `packages` | Tells the user's applications from libraries and from OTP. |
//! | `process_table`, `processes`, `monitors` | List the processes, and read their queues, links and monitors. |
//! | `allocators`, `segment_caches`, `ets`, `references` | Read the VM's allocators, its tables, and who refers to its large binaries. |
//! | `accounting` | Tells from all those who holds the memory. |
//! | `probes`, `call_state`, `spellings` | Place probes and follow calls, for `trace`. |
//!
//! The walk that runs in the kernel is in `beamsight_unwinder::beam`.

mod accounting;
mod allocators;
pub mod attach;
mod binaries;
mod call_state;
pub mod code;
mod error;
mod ets;
mod info;
mod label;
mod monitors;
mod names;
mod packages;
mod probes;
mod process_table;
mod processes;
mod record;
mod references;
mod resolve;
mod runtime;
mod segment_caches;
mod spellings;
mod structures;
mod terms;
mod vm;

pub use resolve::BeamVm;
pub use runtime::Beam;
