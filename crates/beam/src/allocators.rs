//! Reads the statistics and the carriers of the VM's allocators (erl_alloc.c, erl_alloc_util.h).
//!
//! There are ten kinds of allocator. Most have an *instance* for each scheduler. An instance gets *carriers* from the
//! system, and hands out *blocks* of those. A large block has a carrier to itself. A carrier that is nearly empty may go to
//! a *pool*, from which another instance, even of another kind, can take it with the blocks that it has.

use crate::structures::Layout;
use beamsight_offsets::Field;
use beamsight_process::{Gathered, Memory};
use beamsight_runtime::accounting::{Allocator, Carrier};
use std::ops::Range;

/// Each kind by its name in `erlang:system_info/1`, and by the prefix that its instances point to.
pub(crate) const KINDS: [(&str, &str); 10] = [
    (HEAPS, "eheap_"),
    (BINARIES, "binary_"),
    (TABLES, "ets_"),
    (FIXED_SIZES, "fix_"),
    ("literal_alloc", "literal_"),
    ("ll_alloc", "ll_"),
    ("std_alloc", "std_"),
    ("sl_alloc", "sl_"),
    ("driver_alloc", "driver_"),
    (TEMPORARY, "temp_"),
];
pub(crate) const HEAPS: &str = "eheap_alloc";
pub(crate) const BINARIES: &str = "binary_alloc";
pub(crate) const TABLES: &str = "ets_alloc";
pub(crate) const FIXED_SIZES: &str = "fix_alloc";
pub(crate) const TEMPORARY: &str = "temp_alloc";

// offsets/src/beam/probe.c asserts these.
/// `ERTS_ALC_A_COUNT`. Statistics have an entry for each number that an allocator can have, from 1.
const NUMBERS: usize = 12;
/// In words: the size of a `CarriersStats_t`, the place of its `blocks`, and the size of each of those.
pub(crate) const STATISTICS_WORDS: usize = BLOCKS + NUMBERS * BLOCK_WORDS;
const BLOCKS: usize = 10;
const BLOCK_WORDS: usize = 6;
/// The distances from an instance's `name_prefix` to its number, and to its index among those of its kind.
pub(crate) const NUMBER_AFTER_NAME: u32 = 8;
pub(crate) const INDEX_AFTER_NAME: u32 = 16;
/// The distances from `mbc_list` to `sbc_list`, and to the limit that is 0 if the instance uses no pool.
const SINGLES_AFTER_CARRIERS: u32 = 16;
const POOL_LIMIT_AFTER_CARRIERS: u32 = 80;
/// The distance from the statistics of its carriers in the pool to `main_carrier`.
const POOL_BEFORE_MAIN_CARRIER: u32 = 296;
/// The distance from `fix` to the statistics of single blocks, apart from the mutex that is between them.
const SINGLES_AFTER_FIXED_SIZES: u32 = 112;
/// The low bits of a carrier's size, and of its pointer to its instance, are flags.
const FLAGS: u64 = 7;
const IS_MAPPED: u64 = 1;
const HAS_SINGLE_BLOCK: u64 = 2;
const IS_IN_POOL: u64 = 1;
/// The bits of a block's header that are its size.
const BLOCK_SIZE: u64 = ((1 << 40) - 1) & !FLAGS;
/// In words: the size of an `ErtsAlcFixList_t`, and the place of its two counts with a pool and without.
const FIXED_WORDS: usize = 8;
const COUNTS_WITH_POOL: usize = 4;
const COUNTS_WITHOUT_POOL: usize = 5;
const MESSAGE_REFERENCE_BYTES: u64 = 40;

/// There are fewer fixed sizes than this.
const MAX_FIXED_SIZES: usize = 20;
/// No machine has this much memory.
pub(crate) const ABSURD_BYTES: u64 = 1 << 46;
const MAX_CARRIERS: usize = 1 << 24;
/// How often a list of carriers is walked, if it changes meanwhile.
const ATTEMPTS: usize = 3;

/// One `Allctr_t`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Instance {
    pub address: u64,
    /// An index into [`Allocators::kinds`].
    pub kind: usize,
}

/// The allocators that are enabled.
#[derive(Clone, Default)]
pub(crate) struct Allocators {
    /// The name and the number of each.
    pub kinds: Vec<(&'static str, usize)>,
    /// By ascending address.
    pub instances: Vec<Instance>,
}

/// What the allocators count.
#[derive(Default)]
pub(crate) struct Statistics {
    /// With the blocks that are in each one's carriers, whichever kind those were allocated as.
    pub allocators: Vec<Allocator>,
    /// The blocks that were allocated as each kind, wherever they are now.
    blocks: Vec<u64>,
}

impl Statistics {
    pub fn blocks_of(&self, name: &str) -> u64 {
        self.allocators.iter().position(|it| it.name == name).map_or(0, |kind| self.blocks[kind])
    }
}

/// The first words of a carrier.
#[derive(Clone, Copy)]
pub(crate) struct CarrierHeader {
    size_and_flags: u64,
    pub next: u64,
    pub previous: u64,
    instance_and_flags: u64,
}

impl CarrierHeader {
    pub fn read(memory: &dyn Memory, address: u64) -> Option<Self> {
        let [size_and_flags, next, previous, instance_and_flags] = memory.array(address)?;
        let header = Self { size_and_flags, next, previous, instance_and_flags };
        (1..ABSURD_BYTES).contains(&header.bytes()).then_some(header)
    }

    pub fn bytes(self) -> u64 {
        self.size_and_flags & !FLAGS
    }

    pub fn instance(self) -> u64 {
        self.instance_and_flags & !FLAGS
    }

    pub fn has_single_block(self) -> bool {
        self.size_and_flags & HAS_SINGLE_BLOCK != 0
    }

    /// The carriers of one list, up to its end or to the first that is no longer `instance`'s.
    pub fn list(memory: &dyn Memory, instance: u64, first: u64) -> impl Iterator<Item = (u64, Self)> {
        // Each must point back to the one before, so the list has no cycle.
        let read = move |address: u64, previous: u64| {
            let header = Self::read(memory, Some(address).filter(|&address| address != 0)?)?;
            (header.instance() == instance && header.previous == previous).then_some((address, header))
        };
        std::iter::successors(read(first, 0), move |&(address, header)| read(header.next, address)).take(MAX_CARRIERS)
    }
}

/// The size of the block that an allocator has handed out at `address`, with its header and any slack.
pub(crate) fn block_bytes(memory: &dyn Memory, address: u64) -> Option<u64> {
    Some(memory.word(address.checked_sub(8)?, 0)? & BLOCK_SIZE)
}

/// The size of the VM's mutex, which is the libc's.
pub(crate) fn mutex_bytes(layout: &Layout) -> Option<u32> {
    let singles = layout.get(Field::AllocatorStatistics)?.checked_sub(8 * STATISTICS_WORDS as u32)?;
    singles.checked_sub(layout.get(Field::AllocatorFixedSizes)? + SINGLES_AFTER_FIXED_SIZES)
}

/// The size of the carriers in a `CarriersStats_t`: those that were mapped, and those from `malloc`.
pub(crate) fn carrier_bytes(statistics: &[u64]) -> u64 {
    statistics[1].wrapping_add(statistics[3])
}

/// The size of its blocks of the kind that has this number.
pub(crate) fn block_bytes_of(statistics: &[u64], number: usize) -> Option<u64> {
    statistics.get(BLOCKS + number.checked_sub(1)? * BLOCK_WORDS + 1).copied()
}

impl Allocators {
    /// `None` if any instance cannot be read, or has absurd figures.
    pub fn statistics(&self, memory: &dyn Memory, layout: &Layout) -> Option<Statistics> {
        // The statistics of carriers with a single block come just before those of the others.
        let own = layout.get(Field::AllocatorStatistics)?.checked_sub(8 * STATISTICS_WORDS as u32)?;
        let pooled = layout.get(Field::AllocatorMainCarrier)?.checked_sub(POOL_BEFORE_MAIN_CARRIER)?;
        let words = |offset: u32, count: usize| {
            let addresses = self.instances.iter().map(move |instance| instance.address.wrapping_add(offset.into()));
            let copies = Gathered::read_at(memory, addresses, 8 * count as u64);
            move |index| Some(Vec::from_iter(copies.get(index)?.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it))))
        };
        let (own, pooled) = (words(own, 2 * STATISTICS_WORDS), words(pooled, 2 * NUMBERS + 1));

        let allocators = self.kinds.iter().map(|&(name, _)| Allocator { name, blocks: 0, carriers: 0 }).collect();
        let mut sums = Statistics { allocators, blocks: vec![0; self.kinds.len()] };
        let sane = |bytes: u64| Some(bytes).filter(|&bytes| bytes < ABSURD_BYTES);
        for (index, instance) in self.instances.iter().enumerate() {
            let (own, pooled) = (own(index)?, pooled(index)?);
            let (singles, others) = own.split_at(STATISTICS_WORDS);
            let holder = &mut sums.allocators[instance.kind];
            holder.carriers +=
                sane(carrier_bytes(singles))? + sane(carrier_bytes(others))? + sane(pooled[2 * NUMBERS])?;
            for (kind, &(_, number)) in self.kinds.iter().enumerate() {
                let own = sane(block_bytes_of(singles, number)?)? + sane(block_bytes_of(others, number)?)?;
                let bytes = own + sane(pooled[number - 1])?;
                holder.blocks += bytes;
                sums.blocks[kind] += bytes;
            }
        }
        // An instance that is read while it gets a carrier may already count the first block in that.
        sums.allocators.iter_mut().for_each(|allocator| allocator.carriers = allocator.carriers.max(allocator.blocks));
        Some(sums)
    }

    /// The blocks of fixed size that count as the processes' memory: how much is allocated, and how much of that is in use.
    /// They are processes, messages that are on a heap, three kinds of timer, monitors and links.
    pub fn fixed_for_processes(&self, memory: &dyn Memory, layout: &Layout, link_bytes: u64) -> Option<[u64; 2]> {
        let mut sums = [0u64; 2];
        for instance in self.instances.iter().filter(|instance| self.kinds[instance.kind].0 == FIXED_SIZES) {
            let pool_limit = layout.get(Field::AllocatorCarriers)? + POOL_LIMIT_AFTER_CARRIERS;
            let has_pool = memory.word(instance.address, pool_limit)? != 0;
            let counts = if has_pool { COUNTS_WITH_POOL } else { COUNTS_WITHOUT_POOL };
            let lists = memory.word(instance.address, layout.get(Field::AllocatorFixedSizes)?)?;
            let lists = memory.words(lists, FIXED_WORDS * MAX_FIXED_SIZES)?;
            let lists: &[[u64; FIXED_WORDS]] = lists.as_chunks().0;
            // Releases add sizes in between, so each group is found by a size that it has (erl_alloc.types).
            let message = lists.iter().position(|list| list[0] == MESSAGE_REFERENCE_BYTES)?;
            let is_monitor = |[monitor, link]: &[[u64; FIXED_WORDS]; 2]| {
                monitor[0] == 2 * link_bytes + 48 && link[0] == link_bytes + 8
            };
            let monitor = lists.array_windows().position(is_monitor)?;
            for list in [0..1, message..message + 4, monitor..monitor + 2].into_iter().flatten().map(|at| lists.get(at))
            {
                // A block may be freed in another instance than it came from, so one instance's count can be negative.
                for (sum, count) in sums.iter_mut().zip(&list?[counts..]) {
                    *sum = sum.wrapping_add(list?[0].wrapping_mul(*count));
                }
            }
        }
        Some(sums).filter(|sums| sums.iter().all(|&sum| sum < ABSURD_BYTES))
    }

    /// See [`beamsight_runtime::accounting::Accounting::carriers`]. A carrier may come more than once.
    pub fn carriers(&self, memory: &dyn Memory, layout: &Layout, take: &mut dyn FnMut(Carrier)) {
        let Some(lists) = layout.get(Field::AllocatorCarriers) else { return };
        for &Instance { address, kind } in &self.instances {
            for list in [lists, lists + SINGLES_AFTER_CARRIERS] {
                let mut reaches_the_end = || {
                    let mut next = memory.word(address, list).unwrap_or(0);
                    for (start, header) in CarrierHeader::list(memory, address, next) {
                        take(Carrier { allocator: Some(kind), range: extent(start, header) });
                        next = header.next;
                    }
                    next == 0
                };
                (0..ATTEMPTS).find(|_| reaches_the_end());
            }
        }
    }

    /// See [`beamsight_runtime::accounting::Accounting::unlisted_carrier`].
    pub fn unlisted_carrier(&self, memory: &dyn Memory, address: u64) -> Option<Carrier> {
        let header = CarrierHeader::read(memory, address)?;
        let instance = self.instances.binary_search_by_key(&header.instance(), |instance| instance.address).ok()?;
        // What is left of a carrier that went back to `malloc` is no longer the VM's.
        let is_kept = header.size_and_flags & IS_MAPPED != 0 || header.instance_and_flags & IS_IN_POOL != 0;
        is_kept.then(|| Carrier { allocator: Some(self.instances[instance].kind), range: extent(address, header) })
    }
}

fn extent(start: u64, header: CarrierHeader) -> Range<u64> {
    start..start.saturating_add(header.bytes())
}
