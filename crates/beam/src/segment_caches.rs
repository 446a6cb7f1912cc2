//! Reads the caches in which the VM keeps free carriers mapped for a few seconds (erl_mseg.c).
//!
//! There is one for each scheduler, all in one array. A cache is some thirty nodes, each `{size, segment, next, previous}`,
//! which are linked into rings. The structure is private to its source file, so the nodes are told by those links alone.

use beamsight_process::{Image, Memory};
use std::ops::Range;

/// One cache is smaller than this, and ends with more nodes in a row than that: the heads of its rings.
const CACHE_BYTES: u64 = 4096;
const LEAST_NODES: usize = 16;
const MAX_CACHES: u64 = 4096;

/// The addresses of the array.
#[derive(Clone, Debug)]
pub(crate) struct SegmentCaches(Range<u64>);

/// The address of each node in `image`, with its segment.
fn nodes(image: &Image) -> impl Iterator<Item = (u64, Range<u64>)> {
    let memory: &dyn Memory = image;
    (image.start..image.end()).step_by(8).filter_map(move |address| {
        let [size, segment, next, _] = memory.array(address)?;
        let is_node = (size | segment) % 4096 == 0 && memory.word(next, 24) == Some(address);
        is_node.then_some((address, segment..segment.checked_add(size)?))
    })
}

impl SegmentCaches {
    /// Finds the array among `blocks`, which ascend. A block that is just before it leads to the same caches.
    pub fn among(memory: &dyn Memory, blocks: impl Iterator<Item = u64>) -> Option<Self> {
        let found = Vec::from_iter(blocks.filter(|block| block % 64 == 0).filter_map(|block| Self::at(memory, block)));
        found.last().filter(|last| found.iter().all(|other| other.0.end == last.0.end)).cloned()
    }

    /// `None` unless the array is at `address`, or a little after.
    fn at(memory: &dyn Memory, address: u64) -> Option<Self> {
        // The array may end near the end of a mapping, so the last look is as long as can be read.
        let look = |start: u64| {
            (1..=8).rev().find_map(|eighths| Image::copy(memory, start, start + eighths * CACHE_BYTES / 8))
        };
        // Other structures have rings too, but few have so many nodes that follow each other.
        let last_of_cache = |start: u64| {
            let found = Vec::from_iter(nodes(&look(start)?).map(|(address, _)| address));
            let run = found.chunk_by(|node, next| next - node == 32).find(|run| run.len() >= LEAST_NODES)?;
            run.last().map(|last| last + 32)
        };
        let ends = std::iter::successors(last_of_cache(address), |&end| last_of_cache(end));
        Some(Self(address..ends.take(MAX_CACHES as usize).last()?))
    }

    /// The segments that are cached now.
    pub fn segments(&self, memory: &dyn Memory) -> Vec<Range<u64>> {
        let image = Image::copy(memory, self.0.start, self.0.end);
        image.iter().flat_map(nodes).map(|(_, segment)| segment).filter(|it| it.start != 0 && !it.is_empty()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_segments_of_each_cache_are_found_and_a_short_ring_is_no_cache() {
        let image = |caches: u64, nodes: u64| {
            let mut words = vec![0u64; 1024];
            for (cache, node) in (0..caches).flat_map(|cache| (0..nodes).map(move |node| (cache, node))) {
                let address = |node: u64| 0x1000 + 2048 * cache + 72 + 32 * (node % nodes);
                let (size, segment) = if node == 3 { (0x2000, 0x10_0000 << cache) } else { (0, 0) };
                let own = [size, segment, address(node + 1), address(node + nodes - 1)];
                words[(address(node) as usize - 0x1000) / 8..][..4].copy_from_slice(&own);
            }
            Image { start: 0x1000, bytes: object::pod::bytes_of_slice(&words).into() }
        };
        let two = image(2, 40);
        assert_eq!(
            SegmentCaches::at(&two, 0x1000).unwrap().segments(&two),
            [0x10_0000..0x10_2000, 0x20_0000..0x20_2000]
        );
        assert!(SegmentCaches::at(&image(2, 8), 0x1000).is_none());
    }
}
