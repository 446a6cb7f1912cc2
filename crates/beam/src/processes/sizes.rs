//! A process's messages and its memory, counted as `process_info` counts them.

use super::header::Header;
use super::monitors::{ring_nodes, tree_nodes};
use beamsight_offsets::Field;
use beamsight_process::{BudgetedMemory, Memory};
use beamsight_runtime::Sizes;
use std::ops::Range;

// These are the same in every release. offsets/src/beam/probe.c asserts that.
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
/// `ErlHeapFragment.mem`
const FRAGMENT_TERMS: u64 = 40;
/// `ErtsSignalInQueue.len`
const INCOMING_LENGTH: u32 = 16;
/// The distance from the incoming queue, and from the middle queue, to its list of the signals that are no messages.
const INCOMING_OTHER_SIGNALS: u32 = 24;
const MIDDLE_OTHER_SIGNALS: u32 = 16;
/// `ProcDict.arraySize`, and the size of a `ProcDict` without its slots.
const DICTIONARY_CAPACITY: u32 = 8;
const DICTIONARY_HEAD_BYTES: u64 = 24;
/// The two ends of a monitor share one block. Each end's half is this much larger than a link.
const MONITOR_EXTRA_BYTES: u64 = 24;

/// Of a longer queue only this many messages are read.
const MAX_MESSAGES: usize = 1 << 22;

/// The memory that the messages of one process take.
#[derive(Clone, Copy)]
struct QueueSize {
    bytes: u64,
    is_estimate: bool,
}

pub(crate) fn of(memory: &BudgetedMemory, process: Header) -> Sizes {
    let messages = queue_length(memory, process);
    let queued = messages.map(|messages| queue_size(memory, process, messages));
    let bytes = queued.and_then(|queued| memory_without_messages(memory, process)?.checked_add(queued.bytes));
    // A count that the budget cut short would be too low.
    let is_complete = !memory.reads.is_exhausted();
    Sizes {
        message_queue_len: messages.filter(|_| is_complete),
        memory: bytes.filter(|_| is_complete),
        memory_is_estimate: queued.is_some_and(|queued| queued.is_estimate),
    }
}

/// The addresses of the signals in one queue, of which some are messages.
fn signals(memory: &dyn Memory, process: Header, queue: Field) -> impl Iterator<Item = u64> {
    let first = process.field(queue).filter(|&first| first != 0);
    std::iter::successors(first, |&signal| memory.word(signal, 0).filter(|&next| next != 0)).take(MAX_MESSAGES)
}

fn is_message(memory: &dyn Memory, signal: u64) -> bool {
    memory.word(signal, MESSAGE_TERM).is_some_and(|term| term & 63 != NOT_A_MESSAGE)
}

/// The addresses of the signals in all of a process's queues, oldest first.
fn all_signals(memory: &dyn Memory, process: Header) -> impl Iterator<Item = u64> {
    let queues = [Field::QueueInner, Field::QueueMiddle, Field::QueueIncoming];
    queues.into_iter().flat_map(move |queue| signals(memory, process, queue))
}

/// Where the terms of a message are. `None` if they are on the process's heap.
fn terms(memory: &dyn Memory, message: u64) -> Option<Range<u64>> {
    let fragment = match memory.word(message, MESSAGE_DATA)? {
        0 => return None,
        COMBINED_FRAGMENT => message.checked_add(OWN_FRAGMENT.into())?,
        fragment => fragment,
    };
    let start = fragment.checked_add(FRAGMENT_TERMS)?;
    Some(start..start.checked_add(8 * memory.number(fragment, USED_SIZE, 4)?)?)
}

/// Where the terms are of those messages, among a process's oldest `count` signals, that are not on its heap.
pub(crate) fn queued_terms(memory: &dyn Memory, process: Header, count: usize) -> impl Iterator<Item = Range<u64>> {
    let messages = all_signals(memory, process).take(count).filter(|&signal| is_message(memory, signal));
    messages.filter_map(|message| terms(memory, message))
}

/// The number of messages in a process's three queues. A message arrives in the incoming queue, and the process
/// moves it on through the middle queue to the inner one. All three count, since a process that is stuck never does.
fn queue_length(memory: &dyn Memory, process: Header) -> Option<u64> {
    let incoming = process.word_after(Field::QueueIncoming, INCOMING_LENGTH)?;
    if let Some(inner_and_middle) = process.field(Field::QueueLength) {
        return inner_and_middle.checked_add(incoming);
    }
    // Newer releases store, for two of the queues, only the number of messages after the last other signal. That is
    // all of them if the queue has no other signal. Otherwise the queue must be followed.
    let count = |queue, other_signals, stored| match process.word_after(queue, other_signals)? {
        0 => Some(stored),
        _ => {
            let count = signals(memory, process, queue).filter(|&signal| is_message(memory, signal)).count();
            (count < MAX_MESSAGES).then_some(count as u64)
        }
    };
    let middle = count(Field::QueueMiddle, MIDDLE_OTHER_SIGNALS, process.field(Field::QueueTrailing)?)?;
    let inner_and_middle = process.field(Field::QueueInnerLength)?.checked_add(middle)?;
    inner_and_middle.checked_add(count(Field::QueueIncoming, INCOMING_OTHER_SIGNALS, incoming)?)
}

/// Adds up the sizes of a process's messages, of which there are `messages`.
///
/// If the queue is too long, or the process takes messages while it is read, some are not reached. Those are taken
/// to have the average size of the others, and the result is an estimate.
fn queue_size(memory: &dyn Memory, process: Header, messages: u64) -> QueueSize {
    if messages == 0 {
        return QueueSize { bytes: 0, is_estimate: false };
    }
    let mut reached = 0;
    let mut bytes = 0;
    // Messages that have come since the count was read are left out.
    let all = all_signals(memory, process).filter(|&signal| is_message(memory, signal));
    for message in all.take(MAX_MESSAGES.min(messages as usize)) {
        reached += 1;
        bytes += MESSAGE_BYTES + terms(memory, message).map_or(0, |terms| terms.end - terms.start);
    }
    if reached < messages {
        let scaled = u128::from(bytes) * u128::from(messages) / u128::from(reached.max(1));
        bytes = scaled.try_into().unwrap_or(u64::MAX);
    }
    QueueSize { bytes, is_estimate: reached < messages }
}

/// A process's memory in bytes, as `erts_process_memory` adds it up, but without its messages.
fn memory_without_messages(memory: &dyn Memory, process: Header) -> Option<u64> {
    let young_words =
        process.field(Field::ProcessHeapSize)?.checked_add(process.field(Field::ProcessFragmentsSize)?)?;
    let dictionary = match process.field(Field::ProcessDictionary)? {
        0 => 0,
        dictionary => DICTIONARY_HEAD_BYTES + 8 * memory.number(dictionary, DICTIONARY_CAPACITY, 4).unwrap_or(0),
    };
    let link_bytes = u64::from(process.layout.get(Field::LinkSize)?);
    let links = tree_nodes(memory, process.link_tree()).count() as u64;
    let monitors = ring_nodes(memory, process.monitor_ring()).chain(tree_nodes(memory, process.monitor_tree())).count();
    let parts = [
        young_words.checked_mul(8)?,
        process.old_heap_bytes()?,
        dictionary,
        links * link_bytes,
        monitors as u64 * (link_bytes + MONITOR_EXTRA_BYTES),
    ];
    parts.into_iter().try_fold(process.layout.bytes, u64::checked_add)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::processes::header::HeaderLayout;
    use crate::structures::Layout;
    use beamsight_process::{Image, ReadBudget};

    #[test]
    fn processes_that_share_an_endless_queue_use_up_one_budget() {
        let queues = [Field::QueueInner, Field::QueueMiddle, Field::QueueIncoming];
        let others = [Field::ProcessState, Field::QueueTrailing, Field::QueueInnerLength];
        let layout = &HeaderLayout::new(&Layout(queues.into_iter().chain(others).map(|it| (it, 0)).collect()), 32);
        // Every word of the process at 8 points to that process, and the process at 40 is all zeros.
        let image = Image {
            start: 8,
            bytes: [[8u64; 4], [0; 4]].as_flattened().iter().flat_map(|word| word.to_le_bytes()).collect(),
        };
        let memory = &BudgetedMemory { memory: &image, reads: &ReadBudget::new(1000) };
        let header = |address: u64| Header { layout, address, bytes: &image.bytes[address as usize - 8..][..32] };
        assert_eq!([40, 8, 8].map(|address| of(memory, header(address)).message_queue_len), [Some(0), None, None]);
    }
}
