//! Who holds a VM's memory, for `beamsight memory`. This needs no eBPF. All sizes are in bytes.
//!
//! The VM may run while it is read, and free what is being read. So each method checks afterwards that what it read was
//! still its owner's, and leaves out what it cannot prove.

use beamsight_process::{Memory, ReadBudget};
use beamsight_profile::Process;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

/// A part of the answer, or why it is missing, in words for the user.
pub type Part<T> = Result<T, &'static str>;

/// A reader of one VM's memory use. It comes from [`Inspect::accounting`](crate::Inspect::accounting).
pub trait Accounting {
    /// Reads the VM's own counters. The cost does not grow with the number of processes.
    fn totals(&mut self, memory: &dyn Memory) -> Totals;

    /// Calls `take` with each carrier that is on an allocator's lists, or is free and cached for reuse.
    fn carriers(&self, memory: &dyn Memory, take: &mut dyn FnMut(Carrier));

    /// The carrier whose header is at `address`. That finds those on no list, which are in a pool between allocators.
    fn unlisted_carrier(&self, memory: &dyn Memory, address: u64) -> Option<Carrier>;

    /// Reads the process at each of `addresses`, with `None` for one that has exited.
    fn holders(&mut self, memory: &dyn Memory, addresses: &[u64], budget: &ReadBudget) -> Vec<Option<Holder>>;

    /// Calls `take` with each table that a process owns. Returns false if some may have been missed.
    fn tables(&self, memory: &dyn Memory, owner: ProcessAt, take: &mut dyn FnMut(Table)) -> bool;

    /// The binaries that a table's rows refer to. If it has more than `max_rows`, about that many stand for all.
    fn binaries_in(&self, memory: &dyn Memory, table: &Table, max_rows: u64) -> Option<HeldBinaries>;

    /// Samples of a process's messages, from all along its queue. Only `with_contents` do they have users' data.
    fn messages(&self, memory: &dyn Memory, process: ProcessAt, with_contents: bool) -> Vec<Message>;

    /// Follows every term that a process can reach. `None` if it kept running, or its heap is too large.
    fn trace_heap(&self, memory: &dyn Memory, process: ProcessAt) -> Option<HeapTrace>;

    /// Calls `take` with each persistent term, and returns their count and their size with that of their table.
    fn persistent_terms(&self, memory: &dyn Memory, take: &mut dyn FnMut(PersistentTerm)) -> Part<(u64, u64)>;

    /// The key of a persistent term as a shape, or `with_contents` as it is.
    fn key_of(&self, memory: &dyn Memory, term: &PersistentTerm, with_contents: bool) -> Option<String>;

    /// Each loaded module. One that has old code comes twice.
    fn modules(&self, memory: &dyn Memory) -> Vec<Module>;

    /// The texts of the atoms that have these indices. Atoms are numbered in the order in which they were made.
    fn atoms(&self, memory: &dyn Memory, indices: Range<u64>) -> Vec<String>;
}

/// A process by its [id](crate::Vitals::id) and its address. Another may have that address by now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessAt {
    pub id: u64,
    pub address: u64,
}

/// What the VM counts for itself.
#[derive(Clone, Debug)]
pub struct Totals {
    pub classes: Part<Classes>,
    /// Those that are enabled.
    pub allocators: Vec<Allocator>,
    pub atoms: Option<Limit>,
    pub processes: Option<Limit>,
    pub ports: Option<Limit>,
    /// The number of tables for which the VM is sized. More can be made, but finding one by name then gets slower.
    pub table_limit: Option<u64>,
}

/// The VM's own division of the memory that it has allocated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Classes {
    /// `processes` and `system` together.
    pub total: u64,
    pub processes: u64,
    pub processes_used: u64,
    pub atom: u64,
    pub atom_used: u64,
    pub binary: u64,
    pub code: u64,
    pub ets: u64,
    /// The part of `code`, and of `total`, that the JIT has allocated, and that is in no allocator.
    pub jit_code: u64,
    /// The part of the allocators' blocks that is in no class.
    pub temporary: u64,
}

impl Classes {
    /// Each class by the VM's name for it, in the VM's order.
    pub fn named(&self) -> [(&'static str, u64); 9] {
        [
            ("total", self.total),
            ("processes", self.processes),
            ("processes_used", self.processes_used),
            ("system", self.total.saturating_sub(self.processes)),
            ("atom", self.atom),
            ("atom_used", self.atom_used),
            ("binary", self.binary),
            ("code", self.code),
            ("ets", self.ets),
        ]
    }
}

/// One kind of allocator, summed over its instances. It gets *carriers* from the system, and hands out *blocks* of those.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocator {
    pub name: &'static str,
    pub blocks: u64,
    pub carriers: u64,
}

pub struct Carrier {
    /// An index into [`Totals::allocators`]. `None` for a cached carrier that does not tell whose it was.
    pub allocator: Option<usize>,
    pub range: Range<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub count: u64,
    pub limit: u64,
}

/// One process.
#[derive(Clone)]
pub struct Holder {
    pub at: ProcessAt,
    /// Its registered name and its initial call.
    pub names: Rc<Process>,
    /// Whether those say nothing of it, as when it was started with a fun. Only its stack then tells what it is.
    pub is_anonymous: bool,
    /// See [`Vitals::site`](crate::Vitals::site).
    pub site: u64,
    pub message_queue_len: Option<u64>,
    pub memory: Option<ProcessMemory>,
    /// How much of its heap has survived a collection, and how much has terms at all, live or not. The second grows with
    /// each term, the first with each collection, and the heap itself in rare steps.
    pub surviving: Option<u64>,
    pub filled: Option<u64>,
    /// Those that its heap refers to.
    pub binaries: Option<HeldBinaries>,
    /// Those that the messages refer to which are not on its heap.
    pub queued_binaries: HeldBinaries,
    pub owns_tables: bool,
}

/// The memory of one process, or of several together. No part is in another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProcessMemory {
    /// With its free space, and the terms of its dictionary and of some messages.
    pub heap: u64,
    pub stack: u64,
    pub mailbox: u64,
    /// The dictionary's hash table.
    pub dictionary: u64,
    /// The structure of the process, with its links and monitors.
    pub other: u64,
    /// Whether some messages could not be sized, and were taken to be like the others.
    pub is_estimate: bool,
}

impl ProcessMemory {
    pub fn parts(&self) -> [(&'static str, u64); 5] {
        let Self { heap, stack, mailbox, dictionary, other, .. } = *self;
        [("heap", heap), ("stack", stack), ("mailbox", mailbox), ("dictionary", dictionary), ("other", other)]
    }

    pub fn total(&self) -> u64 {
        self.parts().iter().fold(0, |total, (_, bytes)| total.saturating_add(*bytes))
    }

    pub fn add(&mut self, other: &Self) {
        self.heap = self.heap.saturating_add(other.heap);
        self.stack = self.stack.saturating_add(other.stack);
        self.mailbox = self.mailbox.saturating_add(other.mailbox);
        self.dictionary = self.dictionary.saturating_add(other.dictionary);
        self.other = self.other.saturating_add(other.other);
        self.is_estimate |= other.is_estimate;
    }
}

/// The large binaries that one holder refers to. Those live outside any heap, and may have many holders.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HeldBinaries {
    pub references: u64,
    /// The whole size of each binary, once.
    pub bytes: u64,
    /// Each binary's size, divided evenly among all references to it. Shares can be added over holders.
    pub share: u64,
    /// The summed sizes of the pieces that the references are to. Far less than `share` means that small pieces pin large
    /// binaries. For a heap only a [`HeapTrace`] has this.
    pub used: u64,
    pub is_estimate: bool,
}

impl HeldBinaries {
    /// `bytes` then counts twice what both hold.
    pub fn add(&mut self, other: &Self) {
        self.references = self.references.saturating_add(other.references);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.share = self.share.saturating_add(other.share);
        self.used = self.used.saturating_add(other.used);
        self.is_estimate |= other.is_estimate;
    }
}

/// A table of rows that a process owns.
#[derive(Clone, Debug)]
pub struct Table {
    pub address: u64,
    /// With the address, this tells it from a table that is made later.
    pub serial: u64,
    pub name: Arc<str>,
    /// The VM's word for its type.
    pub kind: &'static str,
    pub rows: u64,
    pub memory: u64,
}

/// One message of a sample.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Its atoms and the names of its structs, with `_` for all else.
    pub shape: String,
    /// The start of the message as it is, if that was asked for.
    pub contents: Option<String>,
    pub bytes: u64,
    /// Its [share](HeldBinaries::share) of large binaries, which is no part of `bytes`.
    pub binary_share: u64,
    /// Whether it is too large to be measured whole.
    pub is_cut: bool,
}

/// What following a process's terms shows. Sizes of binaries are [shares](HeldBinaries::share).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HeapTrace {
    /// The size of all terms that it can reach.
    pub live_terms: u64,
    /// The binaries that it can no longer reach, which its next full collection will release.
    pub garbage: u64,
    /// The binaries of which it can reach only small pieces, and the size of those pieces.
    pub pinned: u64,
    pub pinned_used: u64,
    pub dictionary_entries: u64,
    /// The part of the heap that only the dictionary reaches.
    pub dictionary_terms: u64,
}

#[derive(Clone, Debug)]
pub struct PersistentTerm {
    pub address: u64,
    pub memory: u64,
    pub binaries: HeldBinaries,
}

#[derive(Clone, Debug)]
pub struct Module {
    pub name: Arc<str>,
    pub code: u64,
    pub literals: Option<u64>,
}
