//! Finds the fields of the garbage collector that the walk reads.
//!
//! The flags say whether a collection is under way. The counts of collections tell the walk when objects may have been
//! freed or moved, so that it must compute their fingerprints again.

use super::accessor::last_load;
use super::program::Accessors;
use beamsight_offsets::Arch;
use beamsight_process::Memory;
use std::ops::Range;

/// How many bytes after the flags the count may be. Both are fields of one structure, and the flags are early in it.
const FLAGS_TO_COUNT: Range<u64> = 1..16 << 10;

/// How many words before the count of all collections are searched for the count of major ones.
const SEARCHED_WORDS: usize = 32;
/// The values that a time in seconds may have, besides 0.
const PLAUSIBLE_SECONDS: Range<f64> = 1e-7..1e9;

/// The addresses of two fields of the collector.
#[derive(Clone, Copy, Default)]
pub(super) struct Collector {
    pub flags: u64,
    /// The count of all collections, minor and major.
    pub count: u64,
}

impl Collector {
    /// Finds each field by following the function that returns it.
    pub fn find(accessors: Accessors, memory: &dyn Memory) -> Option<Self> {
        let flags = last_load(Arch::HOST, accessors.during_gc, memory)?;
        let count = last_load(Arch::HOST, accessors.gc_count, memory)?;
        FLAGS_TO_COUNT.contains(&count.wrapping_sub(flags)).then_some(Self { flags, count })
    }

    /// The address of the count of major collections, which has no accessor. `None` unless exactly one place fits.
    ///
    /// Shortly before the count of all collections come three words in a row: a time in seconds, the count of minor
    /// collections, and the count of major ones. They are recognised by the sum of the two counts.
    pub fn find_major_count(&self, memory: &dyn Memory) -> Option<u64> {
        let start = self.count.checked_sub(8 * SEARCHED_WORDS as u64)?;
        let words = memory.words(start, SEARCHED_WORDS + 1)?;
        let total = words[SEARCHED_WORDS];
        let fits = |&[time, minor, major]: &[u64; 3]| {
            (time == 0 || PLAUSIBLE_SECONDS.contains(&f64::from_bits(time)))
                && minor != 0
                && minor.checked_add(major) == Some(total)
        };
        let mut candidates = (0..).zip(words[..SEARCHED_WORDS].array_windows()).filter(|(_, three)| fits(three));
        let (time_index, &[time, _, major]) = candidates.next()?;
        // If all collections so far were major, the words fit one place too late: the minor count of 0 passes for the
        // time, and the major count for the minor one. So a match with both neighbours at 0 does not count.
        if (time == 0 && major == 0) || candidates.next().is_some() {
            return None;
        }
        Some(start + 8 * (time_index + 2))
    }
}
