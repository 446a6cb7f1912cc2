//! The few user registers that a walk follows. They are named by role, so that one walk serves both architectures.
//!
//! The constants from [`LINK`] to [`SPARE_B`] are indices into [`Registers::tracked`].

/// How many registers, beside the program counter and stack pointer, unwinding restores.
pub const TRACKED: usize = 6;

/// The return address: x30 on aarch64. On x86_64 it starts as rdx, where an Erlang JIT that does not use the native
/// stack holds the address that it is returning to.
pub const LINK: usize = 0;
/// The frame pointer: rbp or x29.
pub const FRAME: usize = 1;
/// r12 or x20, in which some of the Erlang JIT's flavours keep the Erlang stack pointer.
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

/// How many words at the start of the kernel's `struct pt_regs` are user registers.
pub const X86_64_WORDS: usize = 21;
pub const AARCH64_WORDS: usize = 33;

/// How many of the first of those words are general-purpose registers.
pub const X86_64_GENERAL: usize = 15;
pub const AARCH64_GENERAL: usize = 31;

impl Registers {
    /// Picks the registers out of a `struct pt_regs` (arch/x86/include/uapi/asm/ptrace.h), whose words `word` reads.
    #[inline(always)]
    pub fn from_x86_64(word: impl Fn(usize) -> u64) -> Self {
        let tracked = [word(12), word(4), word(3), word(2), word(5), word(1)];
        Self { pc: word(16), sp: word(19), tracked }
    }

    /// The same for aarch64 (arch/arm64/include/uapi/asm/ptrace.h).
    #[inline(always)]
    pub fn from_aarch64(word: impl Fn(usize) -> u64) -> Self {
        let tracked = [word(30), word(29), word(20), word(21), word(25), word(26)];
        Self { pc: word(32), sp: word(31), tracked }
    }

    /// Whether the program counter is in the kernel, which has the upper half of the address space on both
    /// architectures.
    #[inline(always)]
    pub fn in_kernel(&self) -> bool {
        self.pc >> 63 == 1
    }
}
