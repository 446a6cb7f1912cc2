//! A record from the kernel, taken apart.

use beamsight_unwinder::record::Header;

#[derive(Clone, Default)]
pub struct RawSample {
    pub header: Header,
    /// Leaf first. Each address but the leaf's is moved back into its call instruction.
    pub kernel: Vec<u64>,
    pub native: Vec<u64>,
    /// The runtime's own part.
    pub vm: Vec<u64>,
}

impl RawSample {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (header, words) = bytes.split_at_checked(size_of::<Header>())?;
        // SAFETY: `header` has the size of a `Header`, which holds only integers.
        let header = unsafe { header.as_ptr().cast::<Header>().read_unaligned() };
        Self::new(header, &words.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect::<Vec<_>>())
    }

    pub fn new(header: Header, words: &[u64]) -> Option<Self> {
        let (kernel, words) = words.get(..header.words() as usize)?.split_at_checked(header.kernel_frames as usize)?;
        let (native, vm) = words.split_at_checked(header.native_frames as usize)?;
        Some(Self { header, kernel: call_sites(kernel), native: call_sites(native), vm: vm.into() })
    }
}

/// A call may be the last instruction of its function, so its return address may be in the next.
fn call_sites(frames: &[u64]) -> Vec<u64> {
    frames.iter().enumerate().map(|(index, address)| address.wrapping_sub(u64::from(index > 0))).collect()
}
