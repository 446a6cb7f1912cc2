//! How to get from one C frame to its caller's.

use crate::registers::TRACKED;

/// How the canonical frame address (CFA), which is the caller's stack pointer, is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Base {
    /// Nothing is known about this code.
    Missing,
    /// The unwind information cannot be expressed as a [`Rule`].
    Unsupported,
    /// The thread's outermost frame.
    Root,
    /// `cfa = sp + offset`
    Stack,
    /// `cfa = frame pointer + offset`
    Frame,
    /// `cfa = *(sp + offset) + addend`, in hand-written code that realigns its stack.
    ThroughStack,
    /// `cfa = *(frame pointer + offset) + addend`, in compiled code that realigns its stack.
    ThroughFrame,
    /// `cfa = sp + offset + (pc % 16 >= addend ? 8 : 0)`, in an x86_64 PLT, whose entries push once.
    Plt,
}

/// In [`Rule::saved`]: the caller's value is still in the register.
pub const UNCHANGED: u8 = 0xff;
/// In [`Rule::saved`]: the caller's value cannot be recovered.
pub const LOST: u8 = 0xfe;

/// The saved registers of one frame lie within this many words.
pub const MAX_SPAN_WORDS: u8 = 64;

/// How to recover the caller's registers, for one range of instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    /// Which equation gives the CFA. `offset` and `addend` are its constants, in bytes.
    pub base: Base,
    pub offset: i32,
    pub addend: u8,
    /// Where the lowest saved register is, in words from the CFA.
    pub span_start: i16,
    /// How many words from there hold all the saved registers.
    pub span_words: u8,
    /// Where each tracked register is saved, or [`UNCHANGED`] or [`LOST`]:
    /// `register[i] = *(cfa + 8 * (span_start + saved[i]))`.
    pub saved: [u8; TRACKED],
}

impl Rule {
    /// A rule that ends the walk.
    pub const fn end(base: Base) -> Self {
        Self { base, offset: 0, addend: 0, span_start: 0, span_words: 0, saved: [UNCHANGED; TRACKED] }
    }

    /// The four words that stand for this rule in a table.
    pub fn pack(&self) -> [u32; 4] {
        let [a, b, c, d, e, f] = self.saved;
        [
            self.offset as u32,
            u32::from(self.base as u8) | u32::from(self.addend) << 8 | u32::from(self.span_start as u16) << 16,
            u32::from_le_bytes([a, b, c, d]),
            u32::from_le_bytes([e, f, self.span_words, 0]),
        ]
    }
}

/// A rule as [`Rule::pack`] wrote it. Each field is decoded where it is used, since eBPF has too few registers to hold
/// a whole [`Rule`].
#[derive(Clone, Copy)]
pub(crate) struct Packed<'a>(pub &'a [u32; 4]);

impl Packed<'_> {
    #[inline(always)]
    pub fn is(self, base: Base) -> bool {
        self.0[1] as u8 == base as u8
    }

    #[inline(always)]
    pub fn offset(self) -> u64 {
        self.0[0] as i32 as u64
    }

    #[inline(always)]
    pub fn addend(self) -> u64 {
        u64::from((self.0[1] >> 8) as u8)
    }

    #[inline(always)]
    pub fn span_start(self) -> u64 {
        (self.0[1] >> 16) as i16 as u64
    }

    #[inline(always)]
    pub fn span_words(self) -> u64 {
        u64::from((self.0[3] >> 16) as u8)
    }

    #[inline(always)]
    pub fn saved(self, register: usize) -> u64 {
        u64::from((self.0[2 + register / 4 % 2] >> (register % 4 * 8)) as u8)
    }
}
