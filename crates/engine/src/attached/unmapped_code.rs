//! ProbeTarget in no known mapping: a library that has just been loaded, another JIT's work, or a walk gone astray.

/// Addresses are counted in pieces of 64 KiB.
const PIECE_BITS: u32 = 16;
const MAX_PIECES: usize = 4096;

/// Says when the mappings are worth reading again: at once for a new place, and ever more seldom for one
/// that this has not explained, so that it never holds up a library that comes later.
#[derive(Default)]
pub(super) struct UnmappedCode {
    samples: foldhash::HashMap<u64, u64>,
    alarm: bool,
}

impl UnmappedCode {
    pub fn note(&mut self, address: u64) {
        if self.samples.len() >= MAX_PIECES {
            self.samples.clear();
        }
        let samples = self.samples.entry(address >> PIECE_BITS).or_default();
        *samples += 1;
        self.alarm |= samples.is_power_of_two();
    }

    pub fn take_alarm(&mut self) -> bool {
        std::mem::take(&mut self.alarm)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_old_stranger_does_not_delay_a_new_one() {
        let mut unmapped_code = super::UnmappedCode::default();
        let mut alarms = |address| {
            unmapped_code.note(address);
            unmapped_code.take_alarm()
        };
        assert_eq!((0..1000).filter(|_| alarms(0x1_0000)).count(), 10);
        assert!(alarms(0x2_0000));
    }
}
