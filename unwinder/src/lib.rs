//! The stack walks, and the records that cross from the kernel to user space.
//!
//! This crate compiles both to eBPF and for the host, so the profiler and the tests can run the very code that the
//! kernel runs. All reads of the target go through the trait [`Memory`].
//!
//! A *walk* turns one thread's registers into one [`record::Record`]. It unwinds the C frames, and then follows the
//! VM's own stack. It is cut into [`Step`]s, each small enough to be one eBPF program, which tail-calls the next.
//! [`Workspace::run`] runs one step, and is the place to start reading. Each step keeps its progress in a *cursor*
//! inside the [`Walk`], since no register or stack slot survives a tail call.
//!
//! # Writing for the verifier
//!
//! Before Linux runs an eBPF program, its verifier simulates every path through it, tracking the range of values that
//! each register and stack slot may hold. It gives up after a million simulated instructions. Loops are simulated
//! iteration by iteration, and each branch may double the paths. Two paths are merged only if they reach the same
//! instruction with matching knowledge. The verifiers of Linux 5.4 to 7.x must all accept this code, which explains
//! what would otherwise be poor Rust:
//!
//! - **Everything is `#[inline(always)]`.** Old kernels refuse a program that has both function calls and tail calls.
//!   That includes the calls to `memset` and `memcpy` that LLVM makes up.
//! - **Nothing can panic, and every loop has a constant bound.** A computed index is reduced with `% LENGTH`, where the
//!   length is a power of two. That changes no valid index, but it becomes a bit mask, which shows both the compiler
//!   and the verifier that the access is in bounds.
//! - **Conditions in loops are arithmetic, not `if`.** For numbers below 2^63, `a.wrapping_sub(b) >> 63` is 1 if
//!   `a < b` and otherwise 0, and `a.wrapping_neg() >> 63` is 1 if `a` is not 0. Shifting as an `i64` gives a *mask*
//!   instead: all ones or all zeros. Then `x & mask | y & !mask` chooses between `x` and `y` on a single path.
//! - **[`Memory::opaque`]** stops LLVM from optimising such code back into what the verifier refuses.
//! - **A loop's state lives in the [`Walk`], not in local variables.** The walk is a map value, whose contents the
//!   verifier does not track, so paths that differ only there are merged. [`Memory::forget`] stops LLVM from keeping
//!   that state in registers anyway. This is also why long field paths are spelled out at each use.
//!
//! A rewrite that means the same in Rust may therefore no longer load, and even renaming a function can change the
//! machine code. After any change, run `cargo xtask ebpf`, and if the machine code has changed, test it on both the
//! oldest and the newest kernel.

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
