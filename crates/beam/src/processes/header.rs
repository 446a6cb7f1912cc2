//! A copy of one `Process` structure, which is called its *header* here, to tell it from the heap and all else that the
//! process owns.

use crate::structures::{COLLECTING_BIT, EXITING_BITS, LINKS_AFTER_REGISTRATION, Layout, RUNNING_BITS, is_pid};
use beamsight_offsets::Field;
use beamsight_process::{Gathered, Memory};
use beamsight_profile::{RECEIVE, RUNNABLE, SUSPENDED};
use beamsight_runtime::{Activity, Vitals};
use std::ops::Range;

// These are the same in every release. offsets/src/beam/probe.c asserts that.
/// `ERTS_PSFLG_FREE`: the process has exited, and its heap may be gone.
const FREE_BIT: u64 = 1 << 10;
/// `ERTS_PSFLG_SUSPENDED`
const SUSPENDED_BIT: u64 = 1 << 16;
/// `ERTS_PSFLG_ACTIVE`, with its forms for system work and for dirty schedulers.
const ACTIVE_BITS: u64 = 1 << 13 | 1 << 20 | 1 << 28;
/// `ERTS_PSFLG_RUNNING`: a normal scheduler runs its code.
const RUNS_CODE_BIT: u64 = 1 << 15;
/// `ERTS_PSFLG_DIRTY_RUNNING` and `ERTS_PSFLG_DIRTY_RUNNING_SYS`
const DIRTY_RUNNING_BITS: u64 = 1 << 29 | 1 << 30;
/// The distance from a process's registration to the ring of the monitors on it, and to the tree of its other monitors.
const MONITOR_RING_AFTER_REGISTRATION: u32 = 16;
const MONITOR_TREE_AFTER_REGISTRATION: u32 = 24;
/// The distance from `mbuf_sz` to `psd`.
const SPECIFIC_DATA_AFTER_FRAGMENTS_SIZE: u32 = 8;
/// The distances from `old_hend` to `old_htop` and to `old_heap`.
const OLD_TOP_AFTER_END: u32 = 8;
const OLD_HEAP_AFTER_END: u32 = 16;
/// The distances from `high_water` to `old_hend`, from `off_heap` to `wrt_bins`, and from `hend` to `abandoned_heap`.
const HIGH_WATER_BEFORE_OLD_END: u32 = 8;
const WRITABLE_AFTER_OFF_HEAP: u32 = 16;
const ABANDONED_AFTER_END: u32 = 8;
/// The distances from `mbuf` and from `msg_frag` to `mbuf_sz`.
const FRAGMENTS_BEFORE_SIZE: u32 = 24;
const RECEIVED_BEFORE_SIZE: u32 = 8;

/// The states other than `waiting`, in the order in which `process_info` tests them.
const STATES: [(u64, &str); 5] = [
    (EXITING_BITS, "exiting"),
    (COLLECTING_BIT, "garbage_collecting"),
    (SUSPENDED_BIT, "suspended"),
    (RUNNING_BITS, "running"),
    (ACTIVE_BITS, "runnable"),
];

/// The offsets in a header, in a form that is quick to look up.
pub(crate) struct HeaderLayout {
    /// Indexed by [`Field`].
    offsets: Vec<Option<u32>>,
    /// The size of a `Process`.
    pub bytes: u64,
}

impl HeaderLayout {
    pub fn new(layout: &Layout, bytes: u64) -> Self {
        Self { offsets: Field::ALL.iter().map(|&field| layout.get(field)).collect(), bytes }
    }

    pub fn get(&self, field: Field) -> Option<u32> {
        self.offsets[field as usize]
    }

    /// Copies the header at each of `addresses`.
    pub fn copy<'a>(&'a self, memory: &dyn Memory, addresses: &'a [u64]) -> Headers<'a> {
        Headers { layout: self, addresses, copies: Gathered::read_at(memory, addresses.iter().copied(), self.bytes) }
    }
}

pub(crate) struct Headers<'a> {
    layout: &'a HeaderLayout,
    addresses: &'a [u64],
    copies: Gathered,
}

impl Headers<'_> {
    /// `None` if no process is at that address any more.
    pub fn get(&self, index: usize) -> Option<Header<'_>> {
        let header = Header { layout: self.layout, address: self.addresses[index], bytes: self.copies.get(index)? };
        (is_pid(header.pid()) && header.state() & FREE_BIT == 0).then_some(header)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Header<'a> {
    pub layout: &'a HeaderLayout,
    pub address: u64,
    pub bytes: &'a [u8],
}

impl Header<'_> {
    fn word_at(self, offset: u32) -> Option<u64> {
        Some(u64::from_le_bytes(*self.bytes.get(offset as usize..)?.first_chunk()?))
    }

    /// The word that is `distance` bytes after `field`. `None` if the field's offset is not known.
    pub fn word_after(self, field: Field, distance: u32) -> Option<u64> {
        self.word_at(self.layout.get(field)? + distance)
    }

    pub fn field(self, field: Field) -> Option<u64> {
        self.word_after(field, 0)
    }

    /// A field that is 0 if it is not known, as it is for a process that has no such thing.
    pub fn or_zero(self, field: Field) -> u64 {
        self.field(field).unwrap_or(0)
    }

    /// The address of its rarely used data, if it has any.
    pub fn specific_data(self) -> Option<u64> {
        self.word_after(Field::ProcessFragmentsSize, SPECIFIC_DATA_AFTER_FRAGMENTS_SIZE).filter(|&it| it != 0)
    }

    pub fn pid(self) -> u64 {
        self.word_at(0).unwrap_or(0)
    }

    fn state(self) -> u64 {
        self.or_zero(Field::ProcessState) & u64::from(u32::MAX)
    }

    /// The state as `process_info` words it.
    pub fn status(self) -> &'static str {
        STATES.iter().find(|(bits, _)| self.state() & bits != 0).map_or("waiting", |(_, name)| name)
    }

    pub fn activity(self) -> Activity {
        match self.state() {
            state if state & DIRTY_RUNNING_BITS != 0 => Activity::OnThread,
            state if state & RUNNING_BITS != 0 => Activity::Running,
            state if state & (ACTIVE_BITS | SUSPENDED_BIT | EXITING_BITS) != 0 => Activity::Runnable,
            _ => Activity::Waiting,
        }
    }

    /// See [`beamsight_runtime::Reading::marker`].
    pub fn marker(self) -> Option<&'static str> {
        match self.activity() {
            Activity::Running | Activity::OnThread => None,
            Activity::Runnable if self.state() & SUSPENDED_BIT != 0 => Some(SUSPENDED),
            Activity::Runnable => Some(RUNNABLE),
            Activity::Waiting => Some(RECEIVE),
        }
    }

    pub fn is_collecting(self) -> bool {
        self.state() & COLLECTING_BIT != 0
    }

    /// Whether its stack and its place in the code are as the header has them. They are while it is in a dirty NIF, or
    /// while a scheduler only handles its signals.
    pub fn is_state_saved(self) -> bool {
        self.state() & (RUNS_CODE_BIT | COLLECTING_BIT) == 0
    }

    pub fn vitals(self) -> Vitals {
        let activity = self.activity();
        let resumes_at = self.or_zero(Field::ProcessPc);
        let reductions = self.or_zero(Field::ProcessReductions);
        // A name makes a process a kind of its own. A worker that has done much is of another kind than an idle one.
        let initial_function = self.word_after(Field::ProcessInitial, 8).unwrap_or(0);
        let work = u64::from(reductions.checked_ilog2().unwrap_or(0) / 2);
        let name = self.or_zero(Field::ProcessRegistration);
        // Where the offset of the reductions is not known, this alone must show that the process has run.
        let position = self.stack().start ^ self.heap_top().rotate_left(20) ^ resumes_at.rotate_left(40);
        Vitals {
            id: self.pid(),
            stamp: [position, reductions ^ self.state() << 32],
            activity,
            site: if activity == Activity::Waiting { resumes_at } else { 0 },
            is_surely_in_no_call: self.monitor_tree() == 0,
            kind: resumes_at ^ name.rotate_left(16) ^ initial_function.rotate_left(32) ^ work << 58,
        }
    }

    /// The block that the young heap and the stack share.
    pub fn block(self) -> Range<u64> {
        self.or_zero(Field::ProcessHeap)..self.or_zero(Field::ProcessHend)
    }

    pub fn stack(self) -> Range<u64> {
        self.or_zero(Field::ProcessStop)..self.or_zero(Field::ProcessHend)
    }

    /// `htop`, which is just before `stop`.
    fn heap_top(self) -> u64 {
        self.layout.get(Field::ProcessStop).and_then(|stop| self.word_at(stop.checked_sub(8)?)).unwrap_or(0)
    }

    /// The parts of the young and the old heap that hold terms.
    pub fn used_heaps(self) -> [Range<u64>; 2] {
        let old = |distance| self.word_after(Field::ProcessOldHeapEnd, distance).unwrap_or(0);
        [self.block().start..self.heap_top(), old(OLD_HEAP_AFTER_END)..old(OLD_TOP_AFTER_END)]
    }

    /// Empty if it has none, or is just getting one.
    pub fn old_heap(self) -> Range<u64> {
        let start = self.word_after(Field::ProcessOldHeapEnd, OLD_HEAP_AFTER_END).unwrap_or(0);
        let end = self.or_zero(Field::ProcessOldHeapEnd);
        if start != 0 && start <= end { start..end } else { 0..0 }
    }

    /// The size of its terms that have survived a collection. `None` during one.
    pub fn surviving_bytes(self) -> Option<u64> {
        let high_water =
            self.word_at(self.layout.get(Field::ProcessOldHeapEnd)?.checked_sub(HIGH_WATER_BEFORE_OLD_END)?)?;
        let [young, old] = self.used_heaps();
        (!self.is_collecting() && (young.start..=self.block().end).contains(&high_water)).then_some(())?;
        (high_water - young.start).checked_add(old.end.checked_sub(old.start)?)
    }

    /// How much of its two heaps has terms, live or not.
    pub fn filled_bytes(self) -> Option<u64> {
        let [young, old] = self.used_heaps().map(|heap| heap.end.checked_sub(heap.start));
        young?.checked_add(old?).filter(|_| !self.is_collecting())
    }

    /// Whether it may have been collected between this header and a `later` one.
    pub fn was_collected_by(self, later: Header) -> bool {
        let high_water =
            |it: Header| it.word_at(it.layout.get(Field::ProcessOldHeapEnd)?.checked_sub(HIGH_WATER_BEFORE_OLD_END)?);
        let marks = |it: Header| (it.block(), it.used_heaps()[1].clone(), it.minor_collections(), high_water(it));
        self.is_collecting() || later.is_collecting() || marks(self) != marks(later)
    }

    /// Whether all that was in its old heap is still there. A full collection may be followed by a new old heap at the same
    /// address, but it starts the count of minor ones anew.
    pub fn keeps_old_heap_until(self, later: Header) -> bool {
        let progress = |it: Header| (it.used_heaps()[1].end, it.minor_collections());
        let ((top, count), (later_top, later_count)) = (progress(self), progress(later));
        !self.old_heap().is_empty() && self.old_heap() == later.old_heap() && top <= later_top && count <= later_count
    }

    /// The word that has `gen_gcs`. It is between the old heap and `off_heap` if there is room, and otherwise before `high_water`.
    fn minor_collections(self) -> Option<u64> {
        let (old_end, off_heap) =
            self.layout.get(Field::ProcessOldHeapEnd).zip(self.layout.get(Field::ProcessOffHeap))?;
        let offset =
            if off_heap > old_end + OLD_HEAP_AFTER_END + 8 { off_heap - 8 } else { old_end.checked_sub(16)? };
        self.word_at(offset)
    }

    /// The first entries of its off-heap list, and of that of the binaries which it can append to.
    pub fn off_heap_lists(self) -> Option<[u64; 2]> {
        let off_heap = self.layout.get(Field::ProcessOffHeap)?;
        let fragments = self.layout.get(Field::ProcessFragmentsSize)?.checked_sub(FRAGMENTS_BEFORE_SIZE)?;
        // OTP 24 has only the one list, and so no room for the other.
        let writable = Some(off_heap + WRITABLE_AFTER_OFF_HEAP).filter(|&writable| writable < fragments);
        Some([self.word_at(off_heap)?, writable.and_then(|writable| self.word_at(writable)).unwrap_or(0)])
    }

    fn before_fragments_size(self, distance: u32) -> u64 {
        let offset = self.layout.get(Field::ProcessFragmentsSize).and_then(|size| size.checked_sub(distance));
        offset.and_then(|offset| self.word_at(offset)).unwrap_or(0)
    }

    /// The first of its heap fragments, or 0.
    pub fn first_fragment(self) -> u64 {
        self.before_fragments_size(FRAGMENTS_BEFORE_SIZE)
    }

    /// The first of the messages that it has received and whose terms are not on its heap yet, or 0.
    pub fn first_received(self) -> u64 {
        self.before_fragments_size(RECEIVED_BEFORE_SIZE)
    }

    /// Whether some of its terms are in an earlier heap, as when a BIF has put off a collection.
    pub fn has_abandoned_heap(self) -> bool {
        self.word_after(Field::ProcessHend, ABANDONED_AFTER_END) != Some(0)
    }

    /// The words of the MFA with which it was spawned.
    pub fn initial_call(self) -> [u64; 3] {
        [0, 8, 16].map(|distance| self.word_after(Field::ProcessInitial, distance).unwrap_or(0))
    }

    /// A word that only a live process has. One that is exiting uses these for other things.
    fn while_alive(self, distance: u32) -> u64 {
        let word = self.word_after(Field::ProcessRegistration, distance);
        word.filter(|_| self.state() & EXITING_BITS == 0).unwrap_or(0)
    }

    /// The address of the entry that has its registered name, or 0.
    pub fn registration(self) -> u64 {
        self.while_alive(0)
    }

    /// The atom that it is registered as, or 0.
    pub fn name(self, memory: &dyn Memory) -> u64 {
        match (self.registration(), self.layout.get(Field::RegisteredName)) {
            (0, _) | (_, None) => 0,
            (entry, Some(offset)) => memory.word(entry, offset).unwrap_or(0),
        }
    }

    pub fn link_tree(self) -> u64 {
        self.while_alive(LINKS_AFTER_REGISTRATION)
    }

    /// The monitors that local processes have on it.
    pub fn monitor_ring(self) -> u64 {
        self.while_alive(MONITOR_RING_AFTER_REGISTRATION)
    }

    /// Its own monitors and aliases, and the monitors that other nodes have on it.
    pub fn monitor_tree(self) -> u64 {
        self.while_alive(MONITOR_TREE_AFTER_REGISTRATION)
    }
}
