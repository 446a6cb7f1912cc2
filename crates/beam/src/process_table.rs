//! For `dump`: lists every Erlang process of a VM, with what `process_info` would say of it, from the VM's memory
//! alone.

use crate::attach::Attached;
use crate::error::BeamError;
use crate::structures::{COLLECTING_BIT, EXITING_BITS, LINKS_AFTER_REGISTRATION, Layout, RUNNING_BITS};
use beamsight_offsets::Field;
use beamsight_process::{BudgetedMemory, Image, Memory, ReadBudget, Result};
use beamsight_runtime::{ProcessStatus, ProcessTable};

// These are the same in every release. offsets/src/beam/probe.c asserts that.
/// `ERTS_PSFLG_SUSPENDED`
const SUSPENDED_BIT: u64 = 1 << 16;
/// `ERTS_PSFLG_ACTIVE`, with its forms for system work and for dirty schedulers.
const ACTIVE_BITS: u64 = 1 << 13 | 1 << 20 | 1 << 28;
/// The states other than `waiting`, in the order in which `process_info` tests them.
const STATES: [(u64, &str); 5] = [
    (EXITING_BITS, "exiting"),
    (COLLECTING_BIT, "garbage_collecting"),
    (SUSPENDED_BIT, "suspended"),
    (RUNNING_BITS, "running"),
    (ACTIVE_BITS, "runnable"),
];
/// The size of an `ErtsMessage`.
const MESSAGE_BYTES: u64 = 88;
/// `ErtsMessage.data`: null, the address of the heap fragment that holds the message, or [`COMBINED_FRAGMENT`].
const MESSAGE_DATA: u32 = 8;
/// Stands for the message's own fragment, which is at [`OWN_FRAGMENT`].
const COMBINED_FRAGMENT: u64 = 1;
/// `ErtsMessage.m[0]`: the message's term.
const MESSAGE_TERM: u32 = 16;
/// In a signal that is no message, the low six bits of [`MESSAGE_TERM`] are this tag.
const NOT_A_MESSAGE: u64 = 0x30;
/// `ErtsMessage.hfrag`
const OWN_FRAGMENT: u32 = 40;
/// `ErlHeapFragment.used_size`, in words.
const USED_SIZE: u32 = 32;
/// `ErtsSignalInQueue.len`
const INCOMING_LENGTH: u32 = 16;
/// The distance from the incoming queue, and from the middle queue, to its list of the signals that are no messages.
const INCOMING_OTHER_SIGNALS: u32 = 24;
const MIDDLE_OTHER_SIGNALS: u32 = 16;
/// The distance from `old_hend` to `old_heap`.
const OLD_HEAP_AFTER_END: u32 = 16;
/// `ProcDict.arraySize`, and the size of a `ProcDict` without its slots.
const DICTIONARY_CAPACITY: u32 = 8;
const DICTIONARY_HEAD_BYTES: u64 = 24;
/// The distance from a process's registration to the ring of the monitors on it, and to the tree of its other monitors.
const MONITOR_RING_AFTER_REGISTRATION: u32 = 16;
const MONITOR_TREE_AFTER_REGISTRATION: u32 = 24;
/// The two ends of a monitor share one block. Each end's half is this much larger than a link.
const MONITOR_EXTRA_BYTES: u64 = 24;
/// `ErtsMonLnkTreeNode.right` and `left`
const TREE_CHILDREN: [u32; 2] = [8, 16];

/// Of a longer queue only this many messages are read.
const MAX_MESSAGES: usize = 1 << 22;
/// Of a tree or a ring of links or monitors, only this many nodes are read.
const MAX_NODES: usize = 1 << 20;
/// The budget for the queues, trees and rings of all processes together, since in corrupt memory they may all share one
/// that is endless. Once it is spent, the queue lengths and memory of the remaining processes are unknown.
const MAX_READS: u64 = 1 << 26;
/// The VM's own limit.
const MAX_PROCESSES: u64 = 1 << 27;
const MAX_PROCESS_BYTES: u64 = 4096;
/// How many slots of the process table are read at a time.
const SLOTS_PER_READ: u64 = 1 << 15;

/// The memory that the messages of one process take.
#[derive(Clone, Copy)]
struct QueueSize {
    bytes: u64,
    is_estimate: bool,
}

/// A reader of the VM's process table, for one dump.
pub(crate) struct ErlangProcesses {
    layout: Layout,
    /// The address of the table.
    table: u64,
    /// The size of a `Process`.
    process_bytes: u64,
    reads: ReadBudget,
}

impl ProcessTable for ErlangProcesses {
    fn heading(&self) -> &'static str {
        "processes, largest first"
    }

    /// In ascending order, so that processes which share a page are read one after the other.
    fn addresses(&self, memory: &dyn Memory) -> Option<Vec<u64>> {
        let capacity = memory.number(self.table, self.layout[Field::TableCapacity], 4)?.min(MAX_PROCESSES);
        let slots = memory.word(self.table, 0)?;
        let mut addresses = Vec::new();
        for first in (0..capacity).step_by(SLOTS_PER_READ as usize) {
            let part = memory.words(slots.checked_add(8 * first)?, SLOTS_PER_READ.min(capacity - first) as usize)?;
            addresses.extend(part.into_iter().filter(|&address| address != 0));
        }
        addresses.sort_unstable();
        addresses.dedup();
        Some(addresses)
    }

    fn stamp(&self, memory: &dyn Memory, address: u64) -> Option<[u64; 3]> {
        self.copy(memory, address).map(|process| self.stamp_of(&process))
    }

    fn status(&self, memory: &dyn Memory, address: u64) -> Option<ProcessStatus> {
        let process = &self.copy(memory, address)?;
        let state = process.number(address, self.layout[Field::ProcessState], 4)?;
        let memory = &BudgetedMemory { memory, reads: &self.reads };
        let messages = self.queue_length(memory, process);
        let queued = messages.map(|messages| self.queue_size(memory, process, messages));
        let bytes = queued.and_then(|queued| self.memory_without_messages(memory, process)?.checked_add(queued.bytes));
        // A count that the budget cut short would be too low.
        let is_complete = !self.reads.is_exhausted();
        Some(ProcessStatus {
            state: STATES.iter().find(|(bits, _)| state & bits != 0).map_or("waiting", |(_, name)| name),
            is_on_a_thread: state & RUNNING_BITS != 0,
            message_queue_len: messages.filter(|_| is_complete),
            memory: bytes.filter(|_| is_complete),
            memory_is_estimate: queued.is_some_and(|queued| queued.is_estimate),
            stamp: self.stamp_of(process),
        })
    }
}

impl ErlangProcesses {
    pub fn new(vm: &Attached, memory: &dyn Memory) -> Result<Self> {
        let layout = vm.validated.layout.clone();
        let size = |table| Some((table, memory.word(table, layout[Field::TableElementSize])?.min(MAX_PROCESS_BYTES)));
        let (table, process_bytes) = vm.validated.process_table.and_then(size).ok_or(BeamError::NoProcessTable)?;
        Ok(Self { layout, table, process_bytes, reads: ReadBudget::new(MAX_READS) })
    }

    /// Copies the `Process` at `address`.
    fn copy(&self, memory: &dyn Memory, address: u64) -> Option<Image> {
        Image::copy(memory, address, address.checked_add(self.process_bytes)?)
    }

    fn field(&self, process: &Image, field: Field) -> Option<u64> {
        self.word_after(process, field, 0)
    }

    /// The word of `process` that is `distance` bytes after `field`.
    fn word_after(&self, process: &Image, field: Field, distance: u32) -> Option<u64> {
        process.word(process.start, self.layout.get(field)? + distance)
    }

    /// A value that changes whenever the process runs.
    fn stamp_of(&self, process: &Image) -> [u64; 3] {
        let [stop, reductions, state] = [Field::ProcessStop, Field::ProcessReductions, Field::ProcessState]
            .map(|field| self.field(process, field).unwrap_or(0));
        // The pid tells the process from a later one at the same address that has come just as far.
        let pid = process.word(process.start, 0).unwrap_or(0);
        [stop ^ pid, reductions, state]
    }

    /// The addresses of the messages in one queue. The queue's other signals are left out.
    fn messages(&self, memory: &dyn Memory, process: &Image, queue: Field) -> impl Iterator<Item = u64> {
        let first = self.field(process, queue).filter(|&first| first != 0);
        let signals = std::iter::successors(first, |&signal| memory.word(signal, 0).filter(|&next| next != 0));
        signals
            .take(MAX_MESSAGES)
            .filter(|&signal| memory.word(signal, MESSAGE_TERM).is_some_and(|term| term & 63 != NOT_A_MESSAGE))
    }

    /// The number of messages in a process's three queues. A message arrives in the incoming queue, and the process
    /// moves it on through the middle queue to the inner one. All three count, since a process that is stuck never
    /// does.
    fn queue_length(&self, memory: &dyn Memory, process: &Image) -> Option<u64> {
        let incoming = self.word_after(process, Field::QueueIncoming, INCOMING_LENGTH)?;
        if let Some(inner_and_middle) = self.field(process, Field::QueueLength) {
            return inner_and_middle.checked_add(incoming);
        }
        // Newer releases store, for two of the queues, only the number of messages after the last other signal. That is
        // all of them if the queue has no other signal. Otherwise the queue must be followed.
        let count = |queue, other_signals, stored| match self.word_after(process, queue, other_signals)? {
            0 => Some(stored),
            _ => {
                Some(self.messages(memory, process, queue).count() as u64).filter(|&count| count < MAX_MESSAGES as u64)
            }
        };
        let middle = count(Field::QueueMiddle, MIDDLE_OTHER_SIGNALS, self.field(process, Field::QueueTrailing)?)?;
        let inner_and_middle = self.field(process, Field::QueueInnerLength)?.checked_add(middle)?;
        inner_and_middle.checked_add(count(Field::QueueIncoming, INCOMING_OTHER_SIGNALS, incoming)?)
    }

    /// Adds up the sizes of a process's messages, of which there are `messages`.
    ///
    /// If the queue is too long, or the process takes messages while it is read, some are not reached. Those are taken
    /// to have the average size of the others, and the result is an estimate.
    fn queue_size(&self, memory: &dyn Memory, process: &Image, messages: u64) -> QueueSize {
        let fragment_words = |message| match memory.word(message, MESSAGE_DATA)? {
            0 => None,
            COMBINED_FRAGMENT => memory.number(message, OWN_FRAGMENT + USED_SIZE, 4),
            fragment => memory.number(fragment, USED_SIZE, 4),
        };
        let queues = [Field::QueueInner, Field::QueueMiddle, Field::QueueIncoming];
        let all = queues.into_iter().flat_map(|queue| self.messages(memory, process, queue));
        let mut reached = 0;
        let mut bytes = 0;
        // Messages that have come since the count was read are left out.
        for message in all.take(MAX_MESSAGES.min(messages as usize)) {
            reached += 1;
            bytes += MESSAGE_BYTES + 8 * fragment_words(message).unwrap_or(0);
        }
        let bytes = u128::from(bytes) * u128::from(messages) / u128::from(reached.max(1));
        QueueSize { bytes: bytes.try_into().unwrap_or(u64::MAX), is_estimate: reached < messages }
    }

    /// A process's memory in bytes, as `erts_process_memory` adds it up, but without its messages.
    fn memory_without_messages(&self, memory: &dyn Memory, process: &Image) -> Option<u64> {
        let heap_words = self.field(process, Field::ProcessHeapSize)?;
        let young_words = heap_words.checked_add(self.field(process, Field::ProcessFragmentsSize)?)?;
        let old_heap_end = self.field(process, Field::ProcessOldHeapEnd)?;
        let old_heap =
            old_heap_end.saturating_sub(self.word_after(process, Field::ProcessOldHeapEnd, OLD_HEAP_AFTER_END)?);
        let dictionary = match self.field(process, Field::ProcessDictionary)? {
            0 => 0,
            dictionary => DICTIONARY_HEAD_BYTES + 8 * memory.number(dictionary, DICTIONARY_CAPACITY, 4).unwrap_or(0),
        };

        // An exiting process uses the words of its links and monitors for other things.
        let is_alive = self.field(process, Field::ProcessState)? & EXITING_BITS == 0;
        let root =
            |distance| self.word_after(process, Field::ProcessRegistration, distance).filter(|_| is_alive).unwrap_or(0);
        let link_bytes = u64::from(self.layout.get(Field::LinkSize)?);
        let monitor_count = ring_size(memory, root(MONITOR_RING_AFTER_REGISTRATION))
            + tree_size(memory, root(MONITOR_TREE_AFTER_REGISTRATION));
        let monitors = monitor_count * (link_bytes + MONITOR_EXTRA_BYTES);
        let young_heap = young_words.checked_mul(8)?;
        let links = tree_size(memory, root(LINKS_AFTER_REGISTRATION)) * link_bytes;
        [young_heap, old_heap, dictionary, links, monitors].into_iter().try_fold(self.process_bytes, u64::checked_add)
    }
}

/// The number of nodes in a tree of links or monitors.
fn tree_size(memory: &dyn Memory, root: u64) -> u64 {
    let mut pending = vec![root];
    let mut size = 0;
    while size < MAX_NODES
        && let Some(node) = pending.pop()
    {
        if node != 0 {
            size += 1;
            pending.extend(TREE_CHILDREN.into_iter().filter_map(|child| memory.word(node, child)));
        }
    }
    size as u64
}

/// The number of nodes in a circular list of monitors.
fn ring_size(memory: &dyn Memory, first: u64) -> u64 {
    let next = |&node: &u64| memory.word(node, 0).filter(|&next| next != first && next != 0);
    std::iter::successors((first != 0).then_some(first), next).take(MAX_NODES).count() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_that_share_an_endless_queue_use_up_one_budget() {
        let queues = [Field::QueueInner, Field::QueueMiddle, Field::QueueIncoming];
        let others = [Field::ProcessState, Field::QueueTrailing, Field::QueueInnerLength];
        let layout = Layout(queues.into_iter().chain(others).map(|field| (field, 0)).collect());
        let table = ErlangProcesses { layout, table: 0, process_bytes: 32, reads: ReadBudget::new(1000) };
        // Every word of the process at 8 points to that process, and the process at 40 is all zeros.
        let memory = Image {
            start: 8,
            bytes: [[8u64; 4], [0; 4]].as_flattened().iter().flat_map(|word| word.to_le_bytes()).collect(),
        };
        let lengths = [40, 8, 8].map(|process| table.status(&memory, process).unwrap().message_queue_len);
        assert_eq!(lengths, [Some(0), None, None]);
    }
}
