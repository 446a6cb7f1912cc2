//! What is remembered of the cold processes: four bytes for each, which tell at its next reading whether it has run.

use beamsight_runtime::Vitals;
use foldhash::fast::{FixedState, RandomState};
use indexmap::IndexMap;
use std::hash::BuildHasher;

/// A digest of a process's vitals, with two flags in the lowest bits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Digest(u32);

impl Digest {
    const HAS_RUN: u32 = 1;
    const IS_HIDDEN: u32 = 2;

    pub fn new(vitals: Vitals, has_run: bool, is_hidden: bool) -> Self {
        let hash = FixedState::default().hash_one((vitals.id, vitals.stamp)) as u32;
        Self(hash << 2 | (u32::from(has_run) * Self::HAS_RUN) | (u32::from(is_hidden) * Self::IS_HIDDEN))
    }

    /// The digest among `sorted` that is of these vitals.
    pub fn find(sorted: &[Self], vitals: Vitals) -> Option<Self> {
        let plain = Self::new(vitals, false, false);
        sorted.get(sorted.partition_point(|&digest| digest < plain)).copied().filter(|it| it.0 >> 2 == plain.0 >> 2)
    }

    pub fn has_run(self) -> bool {
        self.0 & Self::HAS_RUN != 0
    }

    /// Whether the process is not shown, and so need not be read, while it stays unchanged.
    pub fn is_hidden(self) -> bool {
        self.0 & Self::IS_HIDDEN != 0
    }
}

/// The pages of the process table that are known to be occupied, each with the sorted digests of its processes.
#[derive(Default)]
pub(super) struct Pages {
    pages: IndexMap<u64, Vec<Digest>, RandomState>,
    digests: usize,
}

impl Pages {
    pub fn len(&self) -> usize {
        self.pages.len()
    }

    /// The number of the page that has this index among the occupied ones.
    pub fn number(&self, index: usize) -> Option<u64> {
        self.pages.get_index(index).map(|(&page, _)| page)
    }

    pub fn contains(&self, page: u64) -> bool {
        self.pages.contains_key(&page)
    }

    /// How many processes there are digests of.
    pub fn processes(&self) -> usize {
        self.digests
    }

    /// Marks a page as occupied, by these processes too.
    pub fn add(&mut self, page: u64, digests: &[Digest]) {
        let own = self.pages.entry(page).or_default();
        if !digests.is_empty() {
            own.reserve_exact(digests.len());
            own.extend(digests);
            own.sort_unstable();
            self.digests += digests.len();
        }
    }

    /// Marks a page as empty, and returns the digests that it had.
    pub fn take(&mut self, page: u64) -> Vec<Digest> {
        let digests = self.pages.swap_remove(&page).unwrap_or_default();
        self.digests -= digests.len();
        digests
    }
}
