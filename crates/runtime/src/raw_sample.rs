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
    /// Parses a record as the kernel sends it: a header, and then words. `None` if it is shorter than its header says.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (header, words) = bytes.split_at_checked(size_of::<Header>())?;
        // SAFETY: `header` has the size of a `Header`, which holds only integers.
        let header = unsafe { header.as_ptr().cast::<Header>().read_unaligned() };
        Self::new(header, &words.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect::<Vec<_>>())
    }

    /// Splits `words` by the counts in `header`. `None` if there are too few.
    pub fn new(header: Header, words: &[u64]) -> Option<Self> {
        let (kernel, words) = words.get(..header.words() as usize)?.split_at_checked(header.kernel_frames as usize)?;
        let (native, vm) = words.split_at_checked(header.native_frames as usize)?;
        Some(Self { header, kernel: call_sites(kernel), native: call_sites(native), vm: vm.into() })
    }
}

/// Subtracts one from each return address, which is every frame but the first. A call may be the last instruction of
/// its function, and its return address would then be named as the next function.
fn call_sites(frames: &[u64]) -> Vec<u64> {
    frames.iter().enumerate().map(|(index, address)| address.wrapping_sub(u64::from(index > 0))).collect()
}
