//! How a walk reads the target, whether it runs in eBPF or on the host, and buffer accesses that the verifier accepts.

/// User addresses fit in 48 bits unless a program asks for more, which no supported VM does.
pub const ADDRESS_BITS: u32 = 48;

/// The size of the walk's *window*: the buffer into which it copies the structure that it is looking at.
pub(crate) const WINDOW_WORDS: usize = 128;

/// A piece of the pool of unwind tables. It holds the rows of a 4 KiB page of code, even with a row at every byte.
pub type TableChunk = [u32; CHUNK_WORDS];
/// How many 32-bit words a [`TableChunk`] has.
pub const CHUNK_WORDS: usize = 4096;

/// The target's memory could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault;

/// A range of addresses that includes `start` and excludes `end`. Unlike a `Range`, it is `Copy` and has a C layout.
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
    /// Fills `into` from `address`. A partial read is an error.
    fn read_words(&self, address: u64, into: &mut [u64]) -> Result<(), Fault>;

    /// One chunk of the pool of native unwind tables.
    fn table_chunk(&self, index: u32) -> Option<&TableChunk>;

    /// The sampled thread's base address for thread-local storage: fs on x86_64, and `tpidr_el0` on aarch64.
    fn thread_pointer(&self) -> Result<u64, Fault>;

    /// Returns `value` unchanged, but hides from LLVM all that it knows about it, like `core::hint::black_box`.
    ///
    /// In eBPF this is an empty `asm!`, and on the host it does nothing. It blocks three optimisations that make the
    /// verifier refuse a program:
    ///
    /// - `opaque(index) % LENGTH`: LLVM drops a bounds check that it can prove needless, or checks one register and
    ///   indexes with another. The verifier must see the check, on the very register that is used.
    /// - `opaque(a.wrapping_sub(b)) >> 63`: LLVM recognises a comparison in such arithmetic. eBPF has no conditional
    ///   move, so the comparison would become a branch, and double the paths to verify.
    /// - `opaque(0)`: LLVM merges adjacent stores of a known value into a call to `memset`, and adjacent copies into a
    ///   call to `memcpy`. Old kernels allow no calls in these programs.
    #[inline(always)]
    fn opaque(value: u64) -> u64 {
        value
    }

    /// Makes the verifier forget what it knows about the contents of `value`, which must be in a map. Nothing is
    /// changed or leaked: this is unrelated to `core::mem::forget`.
    ///
    /// The verifier simulates a loop once for each distinct set of facts with which a path enters it, such as "this
    /// register is 16". It keeps such facts for registers and the stack, but not for the contents of maps. In eBPF this
    /// function is an empty `asm!` that claims to modify `value`, so LLVM must load each field again afterwards, and to
    /// the verifier the loaded values are unknown. The paths then look alike, and are merged.
    ///
    /// [`Memory::opaque`] cannot do this. It hides a value only from LLVM, and the verifier still follows the register.
    #[inline(always)]
    fn forget<T>(_value: &mut T) {}

    /// Reads the one word at `address`.
    #[inline(always)]
    fn read_word(&self, address: u64) -> Result<u64, Fault> {
        let mut word = [0];
        self.read_words(address, &mut word)?;
        Ok(word[0])
    }
}

/// The size of a word, in bytes.
pub(crate) const WORD: u64 = 8;

/// The smallest page of any supported kernel. A read that stays within one cannot fail half way.
pub(crate) const PAGE: u64 = 4096;

/// How many words lie between `address` and the end of its page.
#[inline(always)]
pub(crate) fn words_left_in_page(address: u64) -> u64 {
    (PAGE - address % PAGE) / WORD
}

/// The `N` items from index `at`, or `None` if they are out of bounds. One check that the verifier can follow covers
/// all later accesses to the array.
#[inline(always)]
pub(crate) fn array_at<M: Memory, T, const N: usize>(items: &mut [T], at: u64) -> Option<&mut [T; N]> {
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
