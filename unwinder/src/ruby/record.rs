//! Ruby's part of a record: its [`Head`], and three words for each [`Frame`].

use crate::memory::ADDRESS_BITS;

/// The most [`Frame`]s in a record.
pub const MAX_FRAMES: usize = 1168;
/// How many of them are reserved for the root end of a stack that is too deep.
pub const ROOT_FRAMES: u64 = 64;
/// How many are left for the leaf end.
pub const LEAF_FRAMES: u64 = MAX_FRAMES as u64 - ROOT_FRAMES;
/// How many words of a record one frame takes.
pub const FRAME_WORDS: usize = 3;

/// The bits of [`crate::record::Header::flags`].
pub mod flag {
    /// The sampled native thread was running a Ruby thread, which the head describes.
    pub const THREAD: u32 = 1 << 0;
    /// The native walk ended in the interpreter's loop.
    pub const INTERPRETING: u32 = 1 << 1;
    /// This thread is collecting garbage.
    pub const COLLECTING: u32 = 1 << 2;
    pub const MAIN_THREAD: u32 = 1 << 3;
    /// The newest frame's environment is that of a method in Ruby.
    pub const METHOD_ON_TOP: u32 = 1 << 4;
    /// The newest frame's environment is that of a method in C, but the frame has an iseq or a pc.
    pub const MIXED_TOP: u32 = 1 << 5;
    /// The thread is off its CPU, and waits for the GVL.
    pub const WAITS_FOR_GVL: u32 = 1 << 6;
}

/// Ruby's part of a record's header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Head {
    /// The `Thread` object.
    pub thread: u64,
    /// How many bytes of `name` are in use. 0 if the thread has no name.
    pub name_length: u64,
    /// The first bytes of the thread's name.
    pub name: [u64; 8],
    /// How many [`Frame`]s the record has.
    pub frames: u64,
    /// If the stack was too deep, how many frames come before the part that was left out.
    pub leaf_frames: u64,
}

/// A control frame. In a frame that could not be read, both `iseq` and `method` are 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Frame {
    pub pc: u64,
    /// The address of the instruction sequence. 0 for a method in C.
    pub iseq: u64,
    /// The method entry. 0 outside any method.
    pub method: u64,
    /// Tells this code from other code at the same addresses. See [`super::examine()`].
    pub fingerprint: u32,
}

impl Frame {
    /// The frame with only what identifies its code. The method entry is kept only if there is no iseq, since each call
    /// of `bind` makes a new, short-lived entry for the same code.
    #[inline(always)]
    pub fn key(self) -> Self {
        Self { method: if self.iseq == 0 { self.method } else { 0 }, ..self }
    }

    /// The three words in a record. Each half of the fingerprint goes in the unused top 16 bits of an address.
    #[inline(always)]
    pub fn pack(self) -> [u64; FRAME_WORDS] {
        let fingerprint = u64::from(self.fingerprint);
        [self.pc, self.iseq | fingerprint << ADDRESS_BITS, self.method | fingerprint >> 16 << ADDRESS_BITS]
    }

    /// The inverse of [`Frame::pack`].
    pub fn unpack([pc, first, second]: [u64; FRAME_WORDS]) -> Self {
        let address = |word: u64| word & ((1 << ADDRESS_BITS) - 1);
        let fingerprint = (first >> ADDRESS_BITS | second >> ADDRESS_BITS << 16) as u32;
        Self { pc, iseq: address(first), method: address(second), fingerprint }
    }
}
