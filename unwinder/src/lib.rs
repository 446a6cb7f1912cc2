//! The stack walks, and the records that cross from the kernel to user space.
//!
//! This crate compiles both to eBPF and for the host, and its style is the verifier's: every
//! function is inlined, nothing can panic, loops have constant bounds, and a loop's state lives in
//! [`Walk`] and not in registers. A walk is cut into [`Step`]s, each small enough to be one program.

#![no_std]
#![deny(unsafe_code)]

pub mod beam;
pub mod budget;
mod config;
mod fingerprints;
pub mod interface;
mod memory;
pub mod messages;
pub mod native;
pub mod probe;
pub mod record;
pub mod registers;
pub mod ruby;
mod runtimes;
mod search;
mod steps;
mod stop;
mod walk;

pub use config::{CACHE_PER_CPU, WalkConfig};
pub use fingerprints::Fingerprints;
pub use memory::{ADDRESS_BITS, Fault, Memory, Span};
pub use runtimes::{CodeCache, Step, VmConfig, VmHead, WalkKind};
pub use steps::Workspace;
pub use stop::Stop;
pub use walk::{Chunk, MAX_PROGRAMS, Walk};
