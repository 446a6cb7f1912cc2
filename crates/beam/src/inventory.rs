//! Every Erlang process of a VM, with what `process_info` would say of it, read from outside.

use super::attach::Attached;
use super::structures::{COLLECTING_BIT, EXITING_BITS, Layout, RUNNING_BITS};
use crate::error::BeamError;
use beamsight_offsets::Field;
use beamsight_process::Result;
use beamsight_process::{BudgetedMemory, Image, Memory, ReadBudget};
use beamsight_runtime::{ProcessStatus, ProcessTable};

// offsets/src/beam/probe.c asserts all of these.
/// In the order in which `process_info` tests them.
const STATES: [(u64, &str); 5] = [
    (EXITING_BITS, "exiting"),
    (COLLECTING_BIT, "garbage_collecting"),
    (1 << 16, "suspended"),
    (RUNNING_BITS, "running"),
    (1 << 13 | 1 << 20 | 1 << 28, "runnable"),
];
const MESSAGE_BYTES: u64 = 88;
/// `ErtsMessage.m[0]` has this tag in any other signal.
const NOT_A_MESSAGE: u64 = 0x30;
/// `ErtsMessage.data`, when the fragment is `hfrag`.
const COMBINED_FRAGMENT: u64 = 1;
/// `ErtsMessage.hfrag`
const OWN_FRAGMENT: u32 = 40;
/// `ErlHeapFragment.used_size`
const USED_SIZE: u32 = 32;

/// Of a longer queue only this many messages are read.
const MAX_MESSAGES: usize = 1 << 22;
/// No other list or tree is followed further.
const MAX_NODES: usize = 1 << 20;
/// For the lists and trees of all processes, which may share them. After that, queues and memory are unknown.
const MAX_READS: u64 = 1 << 26;
/// The VM's own limit.
const MAX_PROCESSES: u64 = 1 << 27;
const SLOTS_PER_READ: u64 = 1 << 15;

#[derive(Clone, Copy)]
struct QueueSize {
    bytes: u64,
    is_estimate: bool,
}

pub(crate) struct Inventory {
    layout: Layout,
    table: u64,
    process_bytes: u64,
    reads: ReadBudget,
}

impl ProcessTable for Inventory {
    fn heading(&self) -> &'static str {
        "processes, largest first"
    }

    /// Ascending, which makes for few reads.
    fn addresses(&self, memory: &dyn Memory) -> Option<Vec<u64>> {
        let capacity = memory.number(self.table, self.layout[Field::TableCapacity], 4)?.min(MAX_PROCESSES);
        let (slots, mut addresses) = (memory.word(self.table, 0)?, Vec::new());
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
        let bytes = queued.and_then(|queued| self.memory(memory, process)?.checked_add(queued.bytes));
        let [message_queue_len, memory] = [messages, bytes].map(|it| it.filter(|_| !self.reads.is_exhausted()));
        Some(ProcessStatus {
            state: STATES.iter().find(|(bits, _)| state & bits != 0).map_or("waiting", |(_, name)| name),
            is_on_a_thread: state & RUNNING_BITS != 0,
            message_queue_len,
            memory,
            memory_is_estimate: queued.is_some_and(|queued| queued.is_estimate),
            stamp: self.stamp_of(process),
        })
    }
}

impl Inventory {
    pub fn new(vm: &Attached, memory: &dyn Memory) -> Result<Self> {
        let layout = vm.validated.layout.clone();
        let size = |table| Some((table, memory.word(table, layout[Field::TableElementSize])?.min(4096)));
        let (table, process_bytes) = vm.validated.table.and_then(size).ok_or(BeamError::NoProcessTable)?;
        Ok(Self { layout, table, process_bytes, reads: ReadBudget::new(MAX_READS) })
    }

    fn copy(&self, memory: &dyn Memory, address: u64) -> Option<Image> {
        Image::copy(memory, address, address.checked_add(self.process_bytes)?)
    }

    fn field(&self, process: &Image, field: Field) -> Option<u64> {
        process.word(process.start, self.layout.get(field)?)
    }

    fn stamp_of(&self, process: &Image) -> [u64; 3] {
        let [stop, reductions, state] = [Field::ProcessStop, Field::ProcessReductions, Field::ProcessState]
            .map(|it| self.field(process, it).unwrap_or(0));
        // The pid tells it from a successor at the same address that has come just as far.
        [stop ^ process.word(process.start, 0).unwrap_or(0), reductions, state]
    }

    /// The addresses of the messages in one queue.
    fn messages(&self, memory: &dyn Memory, process: &Image, queue: Field) -> impl Iterator<Item = u64> {
        let first = self.field(process, queue).filter(|&first| first != 0);
        let signals = std::iter::successors(first, |&signal| memory.word(signal, 0).filter(|&next| next != 0));
        signals
            .take(MAX_MESSAGES)
            .filter(|&signal| memory.word(signal, 16).is_some_and(|term| term & 63 != NOT_A_MESSAGE))
    }

    /// Those still in transit count too: a process that is stuck never fetches them.
    fn queue_length(&self, memory: &dyn Memory, process: &Image) -> Option<u64> {
        let after = |field, bytes| process.word(process.start, self.layout.get(field)? + bytes);
        let incoming = after(Field::QueueIncoming, 16)?;
        if let Some(private) = self.field(process, Field::QueueLength) {
            return private.checked_add(incoming);
        }
        // A count is of the messages after the queue's last other signal, and so of all if it has none.
        let count = |queue, signals, trailing| match after(queue, signals)? {
            0 => Some(trailing),
            _ => Some(self.messages(memory, process, queue).count() as u64).filter(|&it| it < MAX_MESSAGES as u64),
        };
        let middle = count(Field::QueueMiddle, 16, self.field(process, Field::QueueTrailing)?)?;
        self.field(process, Field::QueueInnerLength)?.checked_add(middle)?.checked_add(count(
            Field::QueueIncoming,
            24,
            incoming,
        )?)
    }

    /// Every message is sized. Where the queue is too long for that, or its process takes messages while it is
    /// read, those that were not reached are taken to be like the others.
    fn queue_size(&self, memory: &dyn Memory, process: &Image, messages: u64) -> QueueSize {
        let attached_words = |message| match memory.word(message, 8)? {
            0 => None,
            COMBINED_FRAGMENT => memory.number(message, OWN_FRAGMENT + USED_SIZE, 4),
            fragment => memory.number(fragment, USED_SIZE, 4),
        };
        let queues = [Field::QueueInner, Field::QueueMiddle, Field::QueueIncoming];
        let all = queues.into_iter().flat_map(|queue| self.messages(memory, process, queue));
        let (mut sized, mut bytes) = (0, 0);
        // Messages that have come since the count was read are left out.
        for message in all.take(MAX_MESSAGES.min(messages as usize)) {
            sized += 1;
            bytes += MESSAGE_BYTES + 8 * attached_words(message).unwrap_or(0);
        }
        let bytes = u128::from(bytes) * u128::from(messages) / u128::from(sized.max(1));
        QueueSize { bytes: bytes.try_into().unwrap_or(u64::MAX), is_estimate: sized < messages }
    }

    /// As `erts_process_memory` adds it up, but for the messages.
    fn memory(&self, memory: &dyn Memory, process: &Image) -> Option<u64> {
        let after = |field, bytes| process.word(process.start, self.layout.get(field)? + bytes);
        let words = self
            .field(process, Field::ProcessHeapSize)?
            .checked_add(self.field(process, Field::ProcessFragmentsSize)?)?;
        let old_heap = after(Field::ProcessOldHeapEnd, 0)?.saturating_sub(after(Field::ProcessOldHeapEnd, 16)?);
        let dictionary = match self.field(process, Field::ProcessDictionary)? {
            0 => 0,
            dictionary => 24 + 8 * memory.number(dictionary, 8, 4).unwrap_or(0),
        };

        // An exiting process uses these words for other things.
        let is_alive = self.field(process, Field::ProcessState)? & EXITING_BITS == 0;
        let root = |bytes| after(Field::ProcessRegistration, bytes).filter(|_| is_alive).unwrap_or(0);
        let link = u64::from(self.layout.get(Field::LinkSize)?);
        // Both ends share a monitor.
        let monitors = (ring_size(memory, root(16)) + tree_size(memory, root(24))) * (link + 24);
        let parts = [words.checked_mul(8)?, old_heap, dictionary, tree_size(memory, root(8)) * link, monitors];
        parts.into_iter().try_fold(self.process_bytes, u64::checked_add)
    }
}

fn tree_size(memory: &dyn Memory, root: u64) -> u64 {
    let (mut open, mut size) = (vec![root], 0);
    while let Some(node) = open.pop().filter(|_| size < MAX_NODES) {
        if node != 0 {
            size += 1;
            open.extend([8, 16].into_iter().filter_map(|child| memory.word(node, child)));
        }
    }
    size as u64
}

fn ring_size(memory: &dyn Memory, first: u64) -> u64 {
    let next = |&node: &u64| memory.word(node, 0).filter(|&next| next != first && next != 0);
    std::iter::successors((first != 0).then_some(first), next).take(MAX_NODES).count() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_that_share_an_endless_queue_use_up_one_ration() {
        let queues = [Field::QueueInner, Field::QueueMiddle, Field::QueueIncoming];
        let others = [Field::ProcessState, Field::QueueTrailing, Field::QueueInnerLength];
        let layout = Layout(queues.into_iter().chain(others).map(|field| (field, 0)).collect());
        let inventory = Inventory { layout, table: 0, process_bytes: 32, reads: ReadBudget::new(1000) };
        // Every word of the first points to itself, and the second is empty.
        let memory = Image {
            start: 8,
            bytes: [[8u64; 4], [0; 4]].as_flattened().iter().flat_map(|it| it.to_le_bytes()).collect(),
        };
        let lengths = [40, 8, 8].map(|process| inventory.status(&memory, process).unwrap().message_queue_len);
        assert_eq!(lengths, [Some(0), None, None]);
    }
}
