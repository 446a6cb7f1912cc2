//! The Erlang VM: its builds, its workloads and its checks.

pub mod checks;
mod musl;
pub mod node;
pub mod otp_source;
pub mod replay;
mod runtime;
pub mod workloads;

pub use runtime::Runtime;
