//! Decides when samples in unknown code make a VM's mappings worth reading again.
//!
//! An address in no known mapping may be in a library that has just been loaded, and reading the mappings then explains
//! it. But it may also be in another JIT's code, or come from a walk that went astray, and then no reading ever will.

/// Addresses are counted in ranges of 64 KiB.
const RANGE_BITS: u32 = 16;
/// The counts start again when there are this many ranges.
const MAX_RANGES: usize = 4096;

/// Asks for a reading at the first sample in a range, and then at the second, fourth, eighth and so on. So a range that
/// stays unexplained costs little, and never delays the reading for a library that is loaded later.
#[derive(Default)]
pub(super) struct UnmappedCode {
    /// How many samples have ended in each range.
    samples: foldhash::HashMap<u64, u64>,
    wants_reading: bool,
}

impl UnmappedCode {
    /// Counts a sample whose walk ended at `address`.
    pub fn note(&mut self, address: u64) {
        if self.samples.len() >= MAX_RANGES {
            self.samples.clear();
        }
        let samples = self.samples.entry(address >> RANGE_BITS).or_default();
        *samples += 1;
        self.wants_reading |= samples.is_power_of_two();
    }

    /// Whether a reading has been asked for since the last call.
    pub fn take_request(&mut self) -> bool {
        std::mem::take(&mut self.wants_reading)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_unexplained_address_does_not_delay_a_new_one() {
        let mut unmapped_code = super::UnmappedCode::default();
        let mut requests = |address| {
            unmapped_code.note(address);
            unmapped_code.take_request()
        };
        assert_eq!((0..1000).filter(|_| requests(0x1_0000)).count(), 10);
        assert!(requests(0x2_0000));
    }
}
