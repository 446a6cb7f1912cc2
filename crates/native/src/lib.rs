//! A target's native code: unwind tables for the walk through C frames, and names for the addresses that it finds.
//!
//! - [`Libraries`] reads each mapped ELF file once, however many targets map it. It keeps the file's symbols, and
//!   turns its call frame information into the compact table that the eBPF unwinder searches.
//! - [`NativeCode`] knows where one target has those files mapped. It describes them to the unwinder, and symbolizes
//!   sampled addresses, with inlined functions and lines where there is DWARF.
//! - [`KernelSymbols`] symbolizes kernel addresses.
//! - [`exits`] finds the instructions at which a traced C function ends, and [`machine`] decodes instructions.
//!
//! The files belong to the target and are untrusted, so every size and count that comes from them has a limit.

mod binary;
mod cfi;
mod debug_file;
mod derive;
mod dwarf;
mod elf;
pub mod exits;
mod jit_symbols;
mod kernel;
mod libraries;
pub mod machine;
mod native_code;
mod rule;
mod symbols;
mod table;

pub use kernel::{Kallsyms, KernelSymbols};
pub use libraries::Libraries;
pub use native_code::NativeCode;
pub use table::UnwindTables;
