//! The large binaries that processes hold, as `process_info(Pid, binary)` lists them.
//!
//! A collection rebuilds a process's off-heap list, and frees the heap that the list was in. A minor one leaves the old heap
//! alone, though. So if a process was collected while it was read, the references in its old heap still count, and a leak
//! in a process that is never still can be seen.

use super::header::Header;
use super::messages::{FRAGMENT_OFF_HEAP, Message};
use crate::references::{BinaryForm, CycleCheck, Reference, Tally};
use beamsight_process::Memory;
use beamsight_runtime::accounting::HeldBinaries;

/// Each process has four accounts.
const YOUNG: usize = 0;
const OLD: usize = 1;
const QUEUED: usize = 2;
const SCANNED: usize = 3;
const ACCOUNTS: usize = 4;

/// How much of an old heap is read at a time, and at most.
const SCAN_WORDS: u64 = 8192;
const MAX_SCANNED_BYTES: u64 = 256 << 20;

/// How far a process's lists could be followed.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Reach {
    #[default]
    Broken,
    /// To their ends, partly through memory whose bounds are not known, as those of heap fragments are not.
    Unbounded,
    /// To their ends, and never out of its two heaps.
    WithinHeaps,
    /// Not for sure, but its old heap has been searched for references.
    Scanned,
}

/// Calls `take` with each reference in a process's heaps and heap fragments.
pub(crate) fn follow(memory: &dyn Memory, form: BinaryForm, process: Header, mut take: impl FnMut(Reference)) -> Reach {
    let Some(lists) = process.off_heap_lists().filter(|_| !process.is_collecting()) else { return Reach::Broken };
    let heaps = [process.block(), process.old_heap()];
    let mut reach = Reach::WithinHeaps;
    let mut follow = |first| {
        let within = |address| {
            if !heaps.iter().any(|heap| heap.contains(&address)) {
                reach = Reach::Unbounded;
            }
            true
        };
        form.follow(memory, first, false, within, &mut take)
    };
    if !lists.into_iter().all(&mut follow) {
        return Reach::Broken;
    }
    let (mut fragment, mut cycle) = (process.first_fragment(), CycleCheck::default());
    while fragment != 0 {
        let first = memory.word(fragment, FRAGMENT_OFF_HEAP).filter(|_| !cycle.has_come_back_to(fragment));
        let (Some(next), Some(true)) = (memory.word(fragment, 0), first.map(&mut follow)) else { return Reach::Broken };
        fragment = next;
    }
    reach
}

/// Counts the binaries of a batch of processes, which are known by their indices in it.
pub(crate) struct Count<'a> {
    form: BinaryForm,
    tally: Tally<'a>,
    reaches: Vec<Reach>,
}

impl<'a> Count<'a> {
    pub fn new(live: &'a dyn Memory, form: BinaryForm, processes: usize) -> Self {
        Self { form, tally: Tally::new(live, form, ACCOUNTS * processes), reaches: vec![Reach::Broken; processes] }
    }

    pub fn add_heaps(&mut self, index: usize, memory: &dyn Memory, process: Header) {
        let (first, old_heap) = (ACCOUNTS * index, process.old_heap());
        self.reaches[index] = follow(memory, self.form, process, |reference| {
            let heap = if old_heap.contains(&reference.address) { OLD } else { YOUNG };
            self.tally.add(first + heap, first, reference);
        });
    }

    /// For a process that is collected more often than its list can be followed: finds the references in its old heap by
    /// their headers. All of those are on the list until the next full collection.
    pub fn scan_if_needed(&mut self, index: usize, memory: &dyn Memory, process: Header) {
        let [_, old] = process.used_heaps();
        let is_in_doubt = self.reaches[index] == Reach::Broken
            || self.reaches[index] == Reach::Unbounded && !process.is_state_saved();
        if !is_in_doubt
            || process.is_collecting()
            || !(1..=MAX_SCANNED_BYTES).contains(&old.end.wrapping_sub(old.start))
        {
            return;
        }
        let account = ACCOUNTS * index + SCANNED;
        for start in old.clone().step_by(8 * SCAN_WORDS as usize) {
            let Some(words) = memory.words(start, SCAN_WORDS.min((old.end - start) / 8) as usize) else { return };
            let headers = (start..).step_by(8).zip(words).filter(|&(_, word)| word == self.form.reference_header());
            // Raw data may have the same word, but is next to never followed by a link of the list.
            let is_linked =
                |&address: &u64| memory.word(address, 16).is_some_and(|next| next == 0 || old.contains(&next));
            for address in headers.map(|(address, _)| address).filter(is_linked) {
                self.form.reference_at(memory, address).into_iter().for_each(|it| self.tally.add(account, account, it));
            }
        }
        self.reaches[index] = Reach::Scanned;
    }

    pub fn add_message(&mut self, index: usize, memory: &dyn Memory, message: &Message) {
        let account = ACCOUNTS * index + QUEUED;
        message.references(memory, self.form, |reference| self.tally.add(account, account, reference));
    }

    /// Reads the binaries. The headers must be read again after this, to prove the result.
    pub fn finish(self) -> Counted {
        Counted { accounts: self.tally.finish(), reaches: self.reaches }
    }
}

pub(crate) struct Counted {
    accounts: Vec<HeldBinaries>,
    reaches: Vec<Reach>,
}

impl Counted {
    /// What a process's heaps hold, as far as its headers from `before` and `after` the count prove that.
    pub fn in_heaps(&self, index: usize, before: Header, after: Header) -> Option<HeldBinaries> {
        let has_none =
            |it: Header| !it.is_collecting() && it.off_heap_lists() == Some([0, 0]) && it.first_fragment() == 0;
        if has_none(before) || has_none(after) {
            return Some(HeldBinaries::default());
        }
        let [mut young, old, scanned] = [YOUNG, OLD, SCANNED].map(|heap| self.accounts[ACCOUNTS * index + heap]);
        let in_old_heap = match self.reaches[index] {
            Reach::Broken => return None,
            Reach::Scanned if after.is_collecting() || scanned.references < old.references => return None,
            Reach::Scanned => scanned,
            _ if !before.was_collected_by(after) => {
                young.add(&old);
                return Some(young);
            }
            Reach::WithinHeaps => old,
            Reach::Unbounded => return None,
        };
        // A heap that a full collection has emptied shows no reference, and the next may have the same address and size.
        let is_proved = before.keeps_old_heap_until(after) && in_old_heap.references > 0;
        is_proved.then_some(HeldBinaries { is_estimate: true, ..in_old_heap })
    }

    pub fn in_queue(&self, index: usize) -> HeldBinaries {
        self.accounts[ACCOUNTS * index + QUEUED]
    }
}
