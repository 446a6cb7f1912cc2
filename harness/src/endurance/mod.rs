//! Checks that take too long for every change. They need root, and `attaches` a machine with no other use of eBPF.

pub mod attaches;
pub mod pauses;
pub mod soak;
