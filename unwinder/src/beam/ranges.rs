//! A copy of the VM's active module ranges (beam_ranges.c), which the walk refreshes by itself.
//!
//! The ranges say which module holds a code address. A binary search of the VM's own array would cost one read of the
//! target for each halving, for each frame.

use super::Structures;
use crate::fingerprints::digest;
use crate::memory::{WORD, read_prefix};
use crate::search::last_at_most;
use crate::{Fault, Memory, Span};

/// The most modules that a copy can hold. A module's old code counts as another.
pub const MAX_RANGES: usize = 1 << 15;

/// `ERTS_NUM_CODE_IX`
const CODE_INDICES: u64 = 3;

/// The address ranges of one VM's modules.
///
/// A copy belongs either to one CPU or to one VM. In the second case CPUs share it without a lock. A search that races
/// with a refresh can only miss a module, or pair one module's start with another's end, and user space then finds that
/// the fingerprint is wrong.
#[repr(C)]
pub struct Ranges {
    /// A digest of what was copied and when. 0 while there is no copy.
    version: u64,
    count: u64,
    /// The start and the end of each range in turn, ascending. A purged module's range is empty.
    bounds: [u64; 2 * MAX_RANGES],
}

impl Ranges {
    /// No copy yet. All zeros, as a new eBPF map value is.
    pub const EMPTY: Self = Self { version: 0, count: 0, bounds: [0; _] };

    /// Copies the ranges of the active code index if they may have changed, and returns the purge epoch.
    ///
    /// If the epoch's address is not known, the sample's time stands in for it, so that each sample has its own epoch.
    #[inline(always)]
    pub(crate) fn refresh<M: Memory>(
        &mut self,
        vm: &Structures,
        serial: u64,
        time_ns: u64,
        memory: &M,
    ) -> Result<u64, Fault> {
        let epoch = if vm.epoch == 0 { time_ns } else { memory.read_word(vm.epoch)? };
        let index = memory.read_word(vm.active_code_index)? & u64::from(u32::MAX);
        if index >= CODE_INDICES {
            return Err(Fault);
        }
        let mut table = [0; 2];
        memory.read_words(vm.ranges + index * vm.ranges_size, &mut table)?;
        let modules = table[0];
        let count = if vm.ranges_count == WORD {
            table[1]
        } else {
            memory.read_word(vm.ranges + index * vm.ranges_size + vm.ranges_count)?
        };

        let version = digest(digest(digest(modules, count), serial * CODE_INDICES + index), epoch) | 1;
        if self.version != version {
            self.invalidate();
            self.count = count.min(MAX_RANGES as u64);
            read_prefix(memory, modules, &mut self.bounds, 2 * self.count)?;
            self.version = version;
        }
        Ok(epoch)
    }

    /// Makes the next refresh copy the ranges again.
    #[inline(always)]
    pub(crate) fn invalidate(&mut self) {
        self.version = 0;
    }

    #[inline(always)]
    fn item<M: Memory>(&self, index: usize) -> Span {
        let index = M::opaque(index as u64) as usize % MAX_RANGES;
        Span { start: self.bounds[2 * index], end: self.bounds[2 * index + 1] }
    }

    /// The index and the bounds of the range that holds `address`.
    #[inline(always)]
    pub(crate) fn find<M: Memory>(&self, address: u64) -> Option<(u64, Span)> {
        // Most words that are not code fail this first test.
        if address < self.bounds[0] || address >= self.item::<M>(self.count.wrapping_sub(1) as usize).end {
            return None;
        }
        let index = last_at_most::<M, 4>(self.count, address, |index| self.item::<M>(index).start);
        let range = self.item::<M>(index);
        range.contains(address).then_some((index as u64, range))
    }
}
