//! A target's native code: unwind tables for the walk through C frames, and names for the addresses that it finds.

mod binary;
mod cfi;
mod debug_file;
mod derive;
mod dwarf;
mod elf;
pub mod exits;
mod foreign;
mod kernel;
mod libraries;
pub mod machine;
mod native_code;
mod symbols;
mod table;

pub use kernel::KernelSymbols;
pub use libraries::Libraries;
pub use native_code::NativeCode;
