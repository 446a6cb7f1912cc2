//! What a walk needs from the place where it runs.

/// User addresses fit in 48 bits unless a program asks for more, which no supported VM does.
pub const ADDRESS_BITS: u32 = 48;

/// The size of the buffer into which a walk copies the structure that it is looking at.
pub(crate) const WINDOW_WORDS: usize = 128;

/// A piece of the pool of unwind tables. It holds the rows of a 4 KiB page of code, even with a row at every byte.
pub type TableChunk = [u32; CHUNK_WORDS];
pub const CHUNK_WORDS: usize = 4096;

/// The target's memory could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Span {
    pub start: u64,
    pub end: u64,
}

impl Span {
    #[inline(always)]
    pub fn contains(&self, address: u64) -> bool {
        self.start <= address && address < self.end
    }
}

/// The sampled process's memory, and the unwind tables made for it.
pub trait Memory {
    /// Fills `into` from `address`, wholly or not at all.
    fn read_words(&self, address: u64, into: &mut [u64]) -> Result<(), Fault>;

    /// One chunk of the pool of native unwind tables.
    fn table_chunk(&self, index: u32) -> Option<&TableChunk>;

    /// The sampled thread's base for thread-local storage: fs, or `tpidr_el0`.
    fn thread_pointer(&self) -> Result<u64, Fault>;

    /// Returns `value`, while hiding from the optimiser what it knows about it.
    ///
    /// In eBPF this keeps arithmetic from being turned into branches, and keeps a bounds check on
    /// the very register that is then used as an index. The verifier needs both.
    #[inline(always)]
    fn opaque(value: u64) -> u64 {
        value
    }

    /// Makes the verifier forget what it knows of a value in a map, which is read anew after this.
    ///
    /// It follows a loop once for each set of known values that enters it. `opaque` hides them only from LLVM.
    #[inline(always)]
    fn forget<T>(_value: &mut T) {}

    #[inline(always)]
    fn read_word(&self, address: u64) -> Result<u64, Fault> {
        let mut word = [0];
        self.read_words(address, &mut word)?;
        Ok(word[0])
    }
}

pub(crate) const WORD: u64 = 8;

/// The smallest page of any supported kernel. A read that stays within one cannot fail half way.
pub(crate) const PAGE: u64 = 4096;

/// How many words lie between `address` and the end of its page.
#[inline(always)]
pub(crate) fn words_left_in_page(address: u64) -> u64 {
    (PAGE - address % PAGE) / WORD
}

/// The `N` items from `at`.
#[inline(always)]
pub(crate) fn window<M: Memory, T, const N: usize>(items: &mut [T], at: u64) -> Option<&mut [T; N]> {
    let at = M::opaque(at) as usize;
    if at > items.len() - N {
        return None;
    }
    items.get_mut(at..)?.first_chunk_mut()
}

/// Fills the first `count` words of `into` from `address`.
#[inline(always)]
pub(crate) fn read_prefix<M: Memory>(memory: &M, address: u64, into: &mut [u64], count: u64) -> Result<(), Fault> {
    memory.read_words(address, into.get_mut(..M::opaque(count) as usize).ok_or(Fault)?)
}
