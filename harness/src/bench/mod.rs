//! Benchmarks. Each figure stands beside a peer's from the same run, and all need root.

mod cost;
pub mod ruby;
pub mod trace;
