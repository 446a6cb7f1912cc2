//! Measures what one hit of a probe costs the thread that hits it.
//!
//! Most of that is the trap, which eBPF cannot time, and which differs tenfold between machines: in a virtual machine
//! the hypervisor takes part. So we set a probe on an empty function of our own, and time calls of that.

use crate::sampler::error::SamplerError;
use beamsight_process::{Mappings, Memory, Result};
use std::time::Instant;

/// The cost of the program that a hit runs, up to where it may start a walk. eBPF times the walk itself.
pub(in crate::sampler) const PROGRAM_NS: u64 = 300;

/// The cost of one context switch under `--off-cpu`: the perf event and the two tracepoints.
pub(in crate::sampler) const OFF_CPU_SWITCH_NS: u64 = 1000;

/// How the kernel carries out the instruction that a uprobe has replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::sampler) enum Execution {
    /// In the kernel's handler, with no further trap.
    Emulated,
    /// By single-stepping a copy of it, which takes a second trap.
    Stepped,
}

impl Execution {
    /// Classifies the instruction at `address`, by the rules in the kernel's `arch/x86/kernel/uprobes.c` and
    /// `arch/arm64/kernel/probes/decode-insn.c`. An instruction that only newer kernels emulate counts as stepped.
    pub fn of(code: &dyn Memory, address: u64) -> Self {
        let word = code.number(address, 0, 4).unwrap_or(0) as u32;
        let is_emulated = if cfg!(target_arch = "aarch64") {
            // Masks and values for the top byte.
            // `b` and `bl`; `cbz`, `tbz` and their opposites; `b.cond`; `br`, `blr` and `ret`; `adr` and `adrp`.
            let forms = [(0x7c, 0x14), (0x7c, 0x34), (0xff, 0x54), (0xff, 0xd6), (0x1f, 0x10)];
            forms.iter().any(|&(mask, bits)| word >> 24 & mask == bits)
        } else {
            // `push`, and relative calls, jumps and branches.
            matches!(
                word.to_le_bytes(),
                [0x50..=0x57 | 0x70..=0x7f | 0xe8 | 0xe9 | 0xeb, ..] | [0x41, 0x50..=0x57, ..] | [0x0f, 0x80..=0x8f, ..]
            )
        };
        if is_emulated { Self::Emulated } else { Self::Stepped }
    }

    /// A function that does nothing, and starts with such an instruction.
    pub fn example(self) -> extern "C" fn() {
        match self {
            Self::Emulated => starts_with_a_jump,
            Self::Stepped => starts_with_a_move,
        }
    }
}

// SAFETY: the function only jumps to its own `ret`, and changes no register.
#[unsafe(naked)]
extern "C" fn starts_with_a_jump() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("jmp 2f", "2: ret");
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("b 2f", "2: ret");
}

// SAFETY: the function only changes the register for a result, which a caller does not expect to be kept.
#[unsafe(naked)]
extern "C" fn starts_with_a_move() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("mov rax, rdi", "ret");
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("mov x0, x1", "ret");
}

/// The offset of one of our functions in our program's file.
pub(in crate::sampler) fn offset_in_program(function: extern "C" fn()) -> Result<u64> {
    let address = function as usize as u64;
    let file = std::fs::File::open("/proc/self/maps");
    let file = file.inspect_err(|error| tracing::debug!(%error, "cannot open our own mappings")).ok();
    let mappings = file.map(std::io::BufReader::new).and_then(Mappings::read).unwrap_or_default();
    let region = mappings.find(address).ok_or(SamplerError::OwnMappingsUnreadable)?;
    Ok(region.offset + (address - region.start))
}

/// The nanoseconds that one hit of the probe on `function` costs. It takes the fastest of several rounds, since nothing
/// has interrupted that one.
pub(in crate::sampler) fn measure(function: extern "C" fn()) -> u64 {
    const ROUNDS: usize = 8;
    const CALLS: u64 = 8;
    let round = |_| {
        let start = Instant::now();
        (0..CALLS).for_each(|_| std::hint::black_box(function)());
        start.elapsed().as_nanos() as u64 / CALLS
    };
    (0..ROUNDS).map(round).min().unwrap_or(0) + PROGRAM_NS
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_process::LiveProcess;

    #[test]
    fn each_example_starts_with_its_kind_of_instruction() {
        let own = LiveProcess::open(std::process::id()).unwrap();
        for execution in [Execution::Emulated, Execution::Stepped] {
            assert_eq!(Execution::of(&own, execution.example() as usize as u64), execution);
        }
    }
}
