//! Ruby's part of a record: its [`Head`], and three words for each [`Frame`].

use crate::memory::ADDRESS_BITS;

pub const MAX_FRAMES: usize = 1168;
/// The room for the root end of a deep stack.
pub const ROOT_FRAMES: u64 = 64;
pub const LEAF_FRAMES: u64 = MAX_FRAMES as u64 - ROOT_FRAMES;
pub const FRAME_WORDS: usize = 3;

/// The bits of [`crate::record::Header::flags`].
pub mod flag {
    /// The thread was running a Ruby thread, which the head describes.
    pub const THREAD: u32 = 1 << 0;
    /// The native walk ended in the interpreter's loop.
    pub const INTERPRETING: u32 = 1 << 1;
    /// This thread is collecting garbage.
    pub const COLLECTING: u32 = 1 << 2;
    pub const MAIN_THREAD: u32 = 1 << 3;
    /// The newest frame's environment is that of a method in Ruby.
    pub const METHOD_ON_TOP: u32 = 1 << 4;
    /// It is that of a method in C, but the frame has code or a pc.
    pub const MIXED_TOP: u32 = 1 << 5;
    /// The thread is off its CPU, and waits for the GVL.
    pub const WAITS_FOR_GVL: u32 = 1 << 6;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Head {
    /// The `Thread` object.
    pub thread: u64,
    /// The start of its name. The length is 0 if it has none.
    pub name_length: u64,
    pub name: [u64; 8],
    pub frames: u64,
    /// Of a stack that is too deep, how many frames come before the gap.
    pub leaf_frames: u64,
}

/// A control frame. One that could not be read has neither code nor a method.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Frame {
    pub pc: u64,
    /// 0 for a method in C.
    pub iseq: u64,
    /// The method entry. 0 outside any method.
    pub method: u64,
    pub fingerprint: u32,
}

impl Frame {
    /// What tells its code from all other. Each `bind` makes a new method entry, which soon dies, so that
    /// counts only where there is no iseq.
    #[inline(always)]
    pub fn key(self) -> Self {
        Self { method: if self.iseq == 0 { self.method } else { 0 }, ..self }
    }

    #[inline(always)]
    pub fn pack(self) -> [u64; FRAME_WORDS] {
        let fingerprint = u64::from(self.fingerprint);
        [self.pc, self.iseq | fingerprint << ADDRESS_BITS, self.method | fingerprint >> 16 << ADDRESS_BITS]
    }

    pub fn unpack([pc, first, second]: [u64; FRAME_WORDS]) -> Self {
        let address = |word: u64| word & ((1 << ADDRESS_BITS) - 1);
        let fingerprint = (first >> ADDRESS_BITS | second >> ADDRESS_BITS << 16) as u32;
        Self { pc, iseq: address(first), method: address(second), fingerprint }
    }
}
