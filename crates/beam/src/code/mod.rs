//! Reads the JIT's machine code, to learn at each instruction where the caller's address is.
//!
//! `allocate` only moves the stack pointer, so until its slots are filled a frame shows whatever
//! was there before, old return addresses included. Nothing in the VM records a frame's size at a
//! given instruction. It has to be worked out from the code.

mod aarch64;
mod flow;
mod instruction;
mod paths;
mod x86_64;

pub use flow::{Analysis, Link, Saved, State, Unit};
pub use instruction::{Access, Effect, Flow, Instruction, calls};
pub use paths::Paths;

use beamsight_offsets::Arch;
use beamsight_process::Memory;
use beamsight_unwinder::beam::Pattern;
use beamsight_unwinder::registers::{FRAME, SECOND_STACK};
use std::ops::Range;

/// The largest functions of OTP are under 1 MiB.
const MAX_FUNCTION_BYTES: u64 = 16 << 20;

/// How the JIT keeps the Erlang stack (jit/x86/beam_asm.hpp, jit/arm/beam_asm.hpp).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavour {
    /// x86_64, in rsp. During calls to C it is in the process, or only in this tracked register.
    Native { saved_in: usize },
    /// The same under `+JPperf true`: each frame saves rbp, and calls to C always use the process.
    FramePointers,
    /// x86_64, in rbp, where the libc's signal handling rules out the native stack.
    Separate,
    /// In x20, with the newest return address in x30.
    Aarch64,
}

impl Flavour {
    /// `fragment` gives the addresses of a global fragment by name.
    pub fn detect(arch: Arch, code: &dyn Memory, fragment: &dyn Fn(&str) -> Option<Range<u64>>) -> Option<Self> {
        match arch {
            Arch::X86_64 => x86_64::detect(code, fragment),
            Arch::Aarch64 => Some(Flavour::Aarch64),
        }
    }

    pub fn text(self) -> &'static str {
        match self {
            Flavour::Native { .. } => "native stack",
            Flavour::FramePointers => "native stack with frame pointers",
            Flavour::Separate => "separate stack in rbp",
            Flavour::Aarch64 => "separate stack in x20",
        }
    }

    pub fn uses_native_stack(self) -> bool {
        matches!(self, Flavour::Native { .. } | Flavour::FramePointers)
    }

    /// The tracked register that may hold the Erlang stack pointer during a call to C.
    pub fn stack_register(self) -> usize {
        match self {
            Flavour::Native { saved_in } => saved_in,
            Flavour::FramePointers | Flavour::Separate => FRAME,
            Flavour::Aarch64 => SECOND_STACK,
        }
    }

    /// What shows, in the code after a call to C, that `stop` is the stack pointer, and that the register is.
    pub fn patterns(self, stop: u32) -> ([Pattern; 2], [Pattern; 2]) {
        match self {
            Flavour::Aarch64 => aarch64::patterns(stop),
            _ => x86_64::patterns(self, stop),
        }
    }

    /// The instructions of `span`, ascending. Data among them may decode as nonsense, which nothing reaches.
    pub fn decode(self, code: &dyn Memory, span: Range<u64>) -> Option<Vec<Instruction>> {
        let length = span.end.checked_sub(span.start).filter(|&length| length <= MAX_FUNCTION_BYTES)?;
        let bytes = code.bytes(span.start, length as usize)?;
        Some(match self {
            Flavour::Aarch64 => aarch64::decode(code, &bytes, span.start),
            _ => x86_64::decode(self, code, &bytes, span.start),
        })
    }

    /// Where the code at `address` leads, if it is only a jump to somewhere out of reach.
    pub fn veneer_target(self, code: &dyn Memory, address: u64) -> Option<u64> {
        match self {
            Flavour::Aarch64 => aarch64::veneer_target(code, address),
            _ => x86_64::veneer_target(code, address),
        }
    }

    /// The functions that `span` calls directly.
    pub fn callees(self, code: &dyn Memory, span: Range<u64>) -> Vec<u64> {
        let instructions = self.decode(code, span).unwrap_or_default();
        instructions
            .iter()
            .filter_map(|instruction| if let Flow::Call(target) = instruction.flow { target } else { None })
            .collect()
    }
}

#[cfg(test)]
mod tests;
