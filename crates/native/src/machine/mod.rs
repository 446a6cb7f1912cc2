//! Instruction decoding that is not particular to any runtime. For x86_64 it is iced's.

pub mod aarch64;
