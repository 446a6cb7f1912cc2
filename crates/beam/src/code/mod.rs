//! Analyses the JIT's machine code, to learn where the caller's return address is at each instruction.
//!
//! JIT code has no unwind tables, and nothing in the VM records the size of a frame at a given instruction. The size
//! matters because the BEAM instruction `allocate` only moves the stack pointer: until the function fills its slots,
//! they show whatever was there before, old return addresses included. So the size is worked out from the code:
//!
//! 1. `x86_64` and `aarch64` decode a function into `Instruction`s, which are the same for both architectures.
//! 2. `edges` finds where each leads. `flow` follows every path through them, and gives each one a [`State`].
//! 3. [`Analysis`] stores the result, for the symbolizer to look up by address.
//!
//! `paths` uses the same control flow to decide whether an instruction's line number can be trusted, and
//! `receives` to find the loop of each `receive`.

mod aarch64;
mod analysis;
mod edges;
mod flow;
mod instruction;
mod paths;
mod receives;
mod state;
mod x86_64;

pub use analysis::{Analysis, Unit};
pub(crate) use instruction::{Access, Effect, Flow, Instruction, calls};
pub(crate) use paths::Paths;
pub(crate) use receives::Receive;
pub use state::State;
pub(crate) use state::{ReturnAddress, SavedIn};

use beamsight_offsets::Arch;
use beamsight_process::Memory;
use beamsight_unwinder::beam::Pattern;
use beamsight_unwinder::registers::{FRAME, SECOND_STACK};
use std::ops::Range;

/// Longer code is not decoded. The largest functions of OTP are under 1 MiB.
const MAX_FUNCTION_BYTES: u64 = 16 << 20;

/// Where the JIT keeps the Erlang stack pointer (jit/x86/beam_asm.hpp, jit/arm/beam_asm.hpp).
///
/// In the first two flavours Erlang code "uses the native stack": rsp points into the process's stack, `call` and
/// `ret` work on that stack, and rsp is switched to the thread's C stack around each call to C.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavour {
    /// x86_64, in rsp. During a call to C it is in the process's field `stop`, or only in a callee-saved register.
    Native {
        /// That register, as an index into the unwinder's tracked registers: rbp, or r12 in OTP 24.
        saved_in: usize,
    },
    /// x86_64 under `+JPperf true`, in rsp. Each frame also saves rbp, and calls to C always use `stop`.
    FramePointers,
    /// x86_64, in rbp, where the libc's signal handling rules out the native stack.
    Separate,
    /// aarch64, in x20. The newest return address is in x30 until the function pushes it.
    Aarch64,
}

/// Instructions that the eBPF program looks for after a call to C, to tell where the Erlang stack pointer is during
/// that call. The first instruction that matches decides.
pub(crate) struct StackPointerPatterns {
    /// These show that it is in the process's `stop`.
    pub in_stop: [Pattern; 2],
    /// These show that it is in [`Flavour::stack_register`].
    pub in_register: [Pattern; 2],
}

impl Flavour {
    /// Tells a VM's flavour from its global fragments, whose addresses `fragment` gives by name.
    pub(crate) fn detect(arch: Arch, code: &dyn Memory, fragment: &dyn Fn(&str) -> Option<Range<u64>>) -> Option<Self> {
        match arch {
            Arch::X86_64 => x86_64::detect(code, fragment),
            Arch::Aarch64 => Some(Flavour::Aarch64),
        }
    }

    /// The flavour as `beamsight info` prints it.
    pub(crate) fn text(self) -> &'static str {
        match self {
            Flavour::Native { .. } => "native stack",
            Flavour::FramePointers => "native stack with frame pointers",
            Flavour::Separate => "separate stack in rbp",
            Flavour::Aarch64 => "separate stack in x20",
        }
    }

    pub(crate) fn uses_native_stack(self) -> bool {
        matches!(self, Flavour::Native { .. } | Flavour::FramePointers)
    }

    /// The tracked register that may hold the Erlang stack pointer during a call to C.
    pub(crate) fn stack_register(self) -> usize {
        match self {
            Flavour::Native { saved_in } => saved_in,
            Flavour::FramePointers | Flavour::Separate => FRAME,
            Flavour::Aarch64 => SECOND_STACK,
        }
    }

    /// `stop` is the offset of that field in a process.
    pub(crate) fn stack_pointer_patterns(self, stop: u32) -> StackPointerPatterns {
        match self {
            Flavour::Aarch64 => aarch64::stack_pointer_patterns(stop),
            _ => x86_64::stack_pointer_patterns(self, stop),
        }
    }

    /// The instructions of `span`, by ascending address. Data within the span may decode as nonsense, which does no
    /// harm because no path reaches it.
    pub(crate) fn decode(self, code: &dyn Memory, span: Range<u64>) -> Option<Vec<Instruction>> {
        let length = span.end.checked_sub(span.start).filter(|&length| length <= MAX_FUNCTION_BYTES)?;
        let bytes = code.bytes(span.start, length as usize)?;
        Some(match self {
            Flavour::Aarch64 => aarch64::decode(code, &bytes, span.start),
            _ => x86_64::decode(self, code, &bytes, span.start),
        })
    }

    /// Where the code at `address` leads, if it is a veneer: a lone jump, through which other code gets to a target
    /// that is too far away for its own instruction.
    pub(crate) fn veneer_target(self, code: &dyn Memory, address: u64) -> Option<u64> {
        match self {
            Flavour::Aarch64 => aarch64::veneer_target(code, address),
            _ => x86_64::veneer_target(code, address),
        }
    }

    /// The functions that `span` calls directly.
    pub(crate) fn callees(self, code: &dyn Memory, span: Range<u64>) -> Vec<u64> {
        let instructions = self.decode(code, span).unwrap_or_default();
        instructions
            .iter()
            .filter_map(|instruction| if let Flow::Call(target) = instruction.flow { target } else { None })
            .collect()
    }
}

#[cfg(test)]
mod tests;
