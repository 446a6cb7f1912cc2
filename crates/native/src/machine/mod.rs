//! Instruction decoding that all runtimes share. x86_64 needs no module here: its users call `iced-x86` directly.

pub mod aarch64;
