//! A record from the kernel, split into its parts. It has only addresses, and no names yet.

use beamsight_unwinder::record::Header;

/// One sample or one hit of a probe, as the walk recorded it.
#[derive(Clone, Default)]
pub struct RawSample {
    pub header: Header,
    /// The kernel's frames, leaf first. Each address but the leaf's has been moved back into its call instruction.
    pub kernel: Vec<u64>,
    /// The C frames in user space, in the same form as `kernel`.
    pub native: Vec<u64>,
    /// The words that the runtime's own walk wrote. Only that runtime knows their layout.
    pub vm: Vec<u64>,
}

impl RawSample {
    /// Becomes the record in `bytes`, as the kernel sends it: a header, and then words. `None` if that is shorter than
    /// its header says. One value serves many records, so that a record needs no allocation.
    pub fn parse(&mut self, bytes: &[u8]) -> Option<&Self> {
        let (header, words) = bytes.split_at_checked(size_of::<Header>())?;
        // SAFETY: `header` has the size of a `Header`, which holds only integers.
        self.header = unsafe { header.as_ptr().cast::<Header>().read_unaligned() };
        self.fill(words.as_chunks().0, u64::from_le_bytes).map(|()| &*self)
    }

    /// Splits `words` by the counts in `header`. `None` if there are too few.
    pub fn new(header: Header, words: &[u64]) -> Option<Self> {
        let mut raw = Self { header, ..Self::default() };
        raw.fill(words, |word| word).map(|()| raw)
    }

    fn fill<W: Copy>(&mut self, words: &[W], value: impl Fn(W) -> u64) -> Option<()> {
        let header = &self.header;
        let (kernel, words) = words.get(..header.words() as usize)?.split_at_checked(header.kernel_frames as usize)?;
        let (native, vm) = words.split_at_checked(header.native_frames as usize)?;
        for (part, words) in [(&mut self.kernel, kernel), (&mut self.native, native), (&mut self.vm, vm)] {
            part.clear();
            part.extend(words.iter().map(|&word| value(word)));
        }
        move_to_call_sites(&mut self.kernel);
        move_to_call_sites(&mut self.native);
        Some(())
    }
}

/// Subtracts one from each return address, which is every frame but the first. A call may be the last instruction of
/// its function, and its return address would then be named as the next function.
fn move_to_call_sites(frames: &mut [u64]) {
    frames.iter_mut().skip(1).for_each(|address| *address = address.wrapping_sub(1));
}
