//! How much of a process's memory is in RAM, and which pages those are.

use std::ops::Range;

/// What the kernel counts, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Residency {
    /// The resident size.
    pub total: u64,
    /// The parts of that which are pages of files, and of shared memory. The rest is private.
    pub files: u64,
    pub shared: u64,
    /// No part of the resident size.
    pub swapped: u64,
    /// `None` if no cgroup limits its memory, or that cannot be seen.
    pub cgroup: Option<CgroupMemory>,
}

/// The cgroup with the lowest limit, of those that a process is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CgroupMemory {
    pub limit: u64,
    /// By all of its processes, and with the page cache.
    pub usage: u64,
    /// The part of that which is the kernel's cache of files and of their names, and so is given up before any process is killed.
    pub reclaimable: u64,
}

/// The resident pages that a process shares with no file and no other process. Each can be [taken](Self::take) once, so
/// that no page is counted for two purposes.
#[derive(Default)]
pub struct PrivatePages {
    page_bytes: u64,
    /// By ascending address.
    spans: Vec<Span>,
}

struct Span {
    /// The numbers of its pages.
    pages: Range<u64>,
    /// A bit for each.
    bits: Vec<u64>,
}

impl PrivatePages {
    pub fn new(page_bytes: u64) -> Self {
        Self { page_bytes, spans: Vec::new() }
    }

    /// Adds a page, which must be above all that were added before.
    pub fn push(&mut self, page: u64) {
        // A long gap starts a new span, so that a sparse address space takes little room.
        if self.spans.last().is_none_or(|span| page > span.pages.end + 1024) {
            self.spans.push(Span { pages: page..page, bits: Vec::new() });
        }
        let Some(span) = self.spans.last_mut() else { return };
        let index = (page - span.pages.start) as usize;
        span.bits.resize(index / 64 + 1, 0);
        span.bits[index / 64] |= 1 << (index % 64);
        span.pages.end = page + 1;
    }

    /// Removes the pages that `range` touches, and returns their size.
    pub fn take(&mut self, range: Range<u64>) -> u64 {
        let pages = range.start / self.page_bytes..range.end.div_ceil(self.page_bytes);
        let first = self.spans.partition_point(|span| span.pages.end <= pages.start);
        let mut count = 0;
        for span in self.spans[first..].iter_mut().take_while(|span| span.pages.start < pages.end) {
            let mut index = pages.start.saturating_sub(span.pages.start);
            let end = pages.end.min(span.pages.end) - span.pages.start;
            while index < end {
                let length = (64 - index % 64).min(end - index);
                let mask = u64::MAX >> (64 - length) << (index % 64);
                let word = &mut span.bits[index as usize / 64];
                count += u64::from((*word & mask).count_ones());
                *word &= !mask;
                index += length;
            }
        }
        count * self.page_bytes
    }

    /// The first run of pages that are left, at or after `address`. A long run may come in parts.
    pub fn next_run(&self, address: u64) -> Option<Range<u64>> {
        let from = address.div_ceil(self.page_bytes);
        let first = self.spans.partition_point(|span| span.pages.end <= from);
        self.spans[first..].iter().find_map(|span| {
            let index = from.saturating_sub(span.pages.start);
            let words = span.bits.iter().zip(0u64..).skip(index as usize / 64);
            let mut left = words.map(|(&bits, at)| (bits & u64::MAX << index.saturating_sub(64 * at), at));
            let (bits, at) = left.find(|&(bits, _)| bits != 0)?;
            let start = span.pages.start + 64 * at + u64::from(bits.trailing_zeros());
            let length = u64::from((bits >> bits.trailing_zeros()).trailing_ones());
            Some(start * self.page_bytes..(start + length) * self.page_bytes)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::BTreeSet;

    proptest! {
        #[test]
        fn it_agrees_with_a_plain_set(
            mut plain in prop::collection::btree_set(prop_oneof![0..300u64, 0..9000u64], 0..400),
            ranges in prop::collection::vec((0..9000u64, 1..2000u64), 0..8),
        ) {
            let mut pages = PrivatePages::new(16);
            plain.iter().for_each(|&page| pages.push(page));
            for (start, length) in ranges {
                let taken = plain.extract_if(start..start + length, |_| true).count() as u64;
                prop_assert_eq!(pages.take(16 * start + 3..16 * (start + length) - 3), 16 * taken);
            }
            let runs = std::iter::successors(pages.next_run(0), |run| pages.next_run(run.end));
            prop_assert_eq!(BTreeSet::from_iter(runs.flat_map(|run| run.start / 16..run.end / 16)), plain);
        }
    }
}
