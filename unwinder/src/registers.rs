//! The few user registers that a walk follows, by role, on both architectures.

/// How many registers, beside the program counter and stack pointer, unwinding restores.
pub const TRACKED: usize = 6;

/// x30. On x86_64, rdx, where a JIT without the native stack holds the address it is returning to.
pub const LINK: usize = 0;
/// rbp or x29.
pub const FRAME: usize = 1;
/// r12 or x20.
pub const SECOND_STACK: usize = 2;
/// r13 or x21: the running Erlang process, in JIT code.
pub const PROCESS: usize = 3;
/// rbx, which in JIT code points into the scheduler's C stack, or x25.
pub const SPARE_A: usize = 4;
/// r14 or x26. Some aarch64 fragments park their return address in x25 or x26.
pub const SPARE_B: usize = 5;

/// The DWARF numbers of the tracked registers. On x86_64, [`LINK`] is the return address column.
pub const DWARF_X86_64: [u16; TRACKED] = [16, 6, 12, 13, 3, 14];
pub const DWARF_AARCH64: [u16; TRACKED] = [30, 29, 20, 21, 25, 26];

/// A thread's user registers. A tracked register whose value was lost is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Registers {
    pub pc: u64,
    pub sp: u64,
    pub tracked: [u64; TRACKED],
}

/// The words of the kernel's `struct pt_regs` that are user registers.
pub const X86_64_WORDS: usize = 21;
pub const AARCH64_WORDS: usize = 33;

/// How many of the first of those words are general-purpose registers.
pub const X86_64_GENERAL: usize = 15;
pub const AARCH64_GENERAL: usize = 31;

impl Registers {
    /// From arch/x86/include/uapi/asm/ptrace.h.
    #[inline(always)]
    pub fn from_x86_64(word: impl Fn(usize) -> u64) -> Self {
        let tracked = [word(12), word(4), word(3), word(2), word(5), word(1)];
        Self { pc: word(16), sp: word(19), tracked }
    }

    /// From arch/arm64/include/uapi/asm/ptrace.h.
    #[inline(always)]
    pub fn from_aarch64(word: impl Fn(usize) -> u64) -> Self {
        let tracked = [word(30), word(29), word(20), word(21), word(25), word(26)];
        Self { pc: word(32), sp: word(31), tracked }
    }

    /// The kernel has the upper half of the address space on both architectures.
    #[inline(always)]
    pub fn in_kernel(&self) -> bool {
        self.pc >> 63 == 1
    }
}
