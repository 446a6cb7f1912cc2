//! The stack walks, and the records that cross from the kernel to user space.
//!
//! This crate compiles both to eBPF and for the host, and its style is the verifier's: every
//! function is inlined, nothing can panic, loops have constant bounds, and a loop's state lives in
//! [`Walk`] and not in registers. A walk is cut into [`Step`]s, each small enough to be one program.

#![no_std]
#![forbid(unsafe_code)]

pub mod beam;
pub mod budget;
mod fingerprints;
pub mod interface;
mod memory;
pub mod messages;
pub mod native;
pub mod probe;
pub mod record;
pub mod registers;
pub mod ruby;
mod search;
mod stop;
mod subject;
mod walk;

pub use fingerprints::Fingerprints;
pub use memory::{Fault, Memory, Span};
pub use stop::Stop;
pub use subject::{COPY_PER_CPU, Runtime, Subject};
pub use walk::{Chunk, MAX_PROGRAMS, Step, Walk, Workspace};
