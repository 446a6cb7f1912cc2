//! The ways in which control can reach each instruction of a function, kept to check line numbers and to find loops.
//!
//! A module's line table has an entry, here called a marker, only before code that can raise an exception. The
//! nearest marker before an instruction in memory may therefore belong to a clause that did not run.

use foldhash::HashSet;
use std::ops::Range;

/// A transfer of control within a function. Both ends are offsets from the function's entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Jump {
    pub to: u32,
    pub from: u32,
}

/// The jumps and blocks of one function.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Paths {
    /// The address of the function's entry.
    entry: u64,
    /// Ascending by target.
    jumps: Vec<Jump>,
    /// The offsets of the instructions that cannot be reached by falling through from the instruction before,
    /// ascending.
    block_starts: Vec<u32>,
}

impl Paths {
    pub(super) fn new(entry: u64, mut jumps: Vec<Jump>, block_starts: Vec<u32>) -> Self {
        jumps.sort_unstable();
        jumps.dedup();
        Self { entry, jumps, block_starts }
    }

    /// The nearest address at or before `address` to which a jump leads, or else the entry.
    pub(super) fn last_label(&self, address: u64) -> u64 {
        let count = self.jumps.partition_point(|jump| self.entry + u64::from(jump.to) <= address);
        self.entry + self.jumps[..count].last().map_or(0, |jump| u64::from(jump.to))
    }

    /// The code from which control can come to one of `ends`, without leaving the addresses from `floor` on.
    pub(super) fn leading_to(&self, ends: impl Iterator<Item = u64>, floor: u64) -> Vec<Range<u64>> {
        let offset = |address: u64| address.saturating_sub(self.entry) as u32;
        let mut pending = Vec::from_iter(ends.map(offset));
        let mut followed = HashSet::default();
        let mut ranges = Vec::new();
        while let Some(last) = pending.pop() {
            let blocks_before = &self.block_starts[..self.block_starts.partition_point(|&start| start <= last)];
            let first = blocks_before.last().copied().unwrap_or(0).max(offset(floor));
            ranges.push(self.entry + u64::from(first)..self.entry + u64::from(last) + 1);
            let landing =
                self.jumps.partition_point(|jump| jump.to < first)..self.jumps.partition_point(|jump| jump.to <= last);
            let new = landing.rev().take_while(|&index| followed.insert(index));
            pending.extend(new.map(|index| self.jumps[index].from).filter(|&from| from >= offset(floor)));
        }
        ranges
    }

    /// Whether, on every path to `address`, the last marker passed has the line that the table gives `address`.
    ///
    /// Given an address, `marker` returns the address and the line of the nearest marker at or before it. The search
    /// goes backwards from `address`. A jump that lands between the marker and `address` bypasses the marker, so the
    /// place that the jump comes from must pass the same test.
    pub fn always_pass_marker<Line: PartialEq>(&self, address: u64, marker: impl Fn(u64) -> (u64, Line)) -> bool {
        let offset = |address: u64| address.saturating_sub(self.entry) as u32;
        let (_, line) = marker(address);
        let mut pending = vec![offset(address)];
        let mut followed = HashSet::default();
        while let Some(place) = pending.pop() {
            let (marker_address, marker_line) = marker(self.entry + u64::from(place));
            if marker_line != line {
                return false;
            }
            // The start of the block that holds `place`, unless the marker is in that block too.
            let blocks_before = &self.block_starts[..self.block_starts.partition_point(|&start| start <= place)];
            let block = blocks_before.last().copied().filter(|&start| start > offset(marker_address));
            let lowest_target = block.unwrap_or(offset(marker_address) + 1);
            let first = self.jumps.partition_point(|jump| jump.to < lowest_target);
            // A block that no jump leads to is an exception handler, which any call may lead to.
            if block.is_some() && self.jumps.get(first).is_none_or(|jump| jump.to != lowest_target) {
                return false;
            }
            let end = self.jumps.partition_point(|jump| jump.to <= place);
            for index in (first..end).rev() {
                // If this jump was followed before, all those with lower targets were followed along with it.
                if !followed.insert(index) {
                    break;
                }
                pending.push(self.jumps[index].from);
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of `places` keep their line, in a function at 1000 whose markers are these offsets and lines.
    fn keep<const N: usize>(
        markers: &[(u64, u32)],
        jumps: &[(u32, u32)],
        blocks: &[u32],
        places: [u64; N],
    ) -> [bool; N] {
        let paths = Paths::new(1000, jumps.iter().map(|&(from, to)| Jump { from, to }).collect(), blocks.into());
        let marker = |address: u64| {
            let &(offset, line) = markers.iter().rfind(|(offset, _)| 1000 + offset <= address).unwrap();
            (1000 + offset, line)
        };
        places.map(|place| paths.always_pass_marker(1000 + place, marker))
    }

    #[test]
    fn a_clause_does_not_take_the_line_of_the_clause_before() {
        // The first clause's test jumps to the second at 30, which has a marker of its own only at 40.
        assert_eq!(keep(&[(0, 1), (10, 2), (40, 4)], &[(5, 30)], &[30], [20, 35, 45]), [true, false, true]);
    }

    #[test]
    fn branches_and_loops_within_a_line_keep_it() {
        assert_eq!(keep(&[(0, 1), (10, 2)], &[(12, 20), (25, 15), (18, 30)], &[20], [16, 22, 35]), [true; 3]);
    }

    #[test]
    fn a_join_keeps_its_line_only_if_both_arms_end_on_it() {
        let with_first_arm_on = |line| keep(&[(0, 1), (10, line), (20, 3)], &[(5, 20), (18, 30)], &[20], [25, 35]);
        assert_eq!([2, 3].map(with_first_arm_on), [[true, false], [true, true]]);
    }

    #[test]
    fn a_handler_has_no_line_until_it_passes_a_marker() {
        assert_eq!(keep(&[(0, 1), (10, 2), (40, 3)], &[(22, 30)], &[20, 30], [25, 35, 45]), [false, false, true]);
    }
}
