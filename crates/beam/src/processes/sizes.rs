//! A process's messages and its memory, counted as `process_info` counts them.

use super::header::Header;
use super::link_nodes::{ring_nodes, tree_nodes};
use super::messages::{self, MESSAGE_BYTES, Message, QUEUES};
use beamsight_offsets::Field;
use beamsight_process::{BudgetedMemory, Memory};
use beamsight_runtime::accounting::ProcessMemory;

// These are the same in every release. offsets/src/beam/probe.c asserts that.
/// `ProcDict.arraySize`, and the size of a `ProcDict` without its slots.
const DICTIONARY_CAPACITY: u32 = 8;
const DICTIONARY_HEAD_BYTES: u64 = 24;
/// The two ends of a monitor share one block. Each end's half is this much larger than a link.
const MONITOR_EXTRA_BYTES: u64 = 24;

/// A process's number of messages, and its memory. `take` is called with each message that is met.
pub(crate) fn of(
    memory: &BudgetedMemory,
    process: Header,
    take: impl FnMut(&Message),
) -> (Option<u64>, Option<ProcessMemory>) {
    let count = messages::count(memory, process);
    let rest = without_messages(memory, process);
    // A count that the budget cut short would be too low. Messages that it left out are estimated.
    let is_complete = !memory.reads.is_exhausted();
    let parts = count.zip(rest).filter(|_| is_complete).map(|(count, rest)| {
        let (mailbox, is_estimate) = queue_bytes(memory, process, count, take);
        ProcessMemory { mailbox, is_estimate, ..rest }
    });
    (count, parts)
}

/// Adds up the sizes of a process's messages, of which there are `count`.
///
/// If the process takes messages while it is read, some are not reached. Those are taken to have the average size of the
/// others, and the result is marked as an estimate.
fn queue_bytes(memory: &dyn Memory, process: Header, count: u64, mut take: impl FnMut(&Message)) -> (u64, bool) {
    if count == 0 {
        return (0, false);
    }
    let (mut reached, mut bytes, mut is_whole) = (0, 0u64, true);
    for queue in QUEUES {
        is_whole &= messages::walk(memory, process, queue, |message| {
            let is_counted = reached < count;
            if is_counted {
                reached += 1;
                bytes = bytes.saturating_add(message.bytes());
                take(&message);
            }
            is_counted
        });
    }
    let scaled = (u128::from(bytes) * u128::from(count) / u128::from(reached.max(1))).try_into().unwrap_or(u64::MAX);
    (count.saturating_mul(MESSAGE_BYTES).max(scaled), !is_whole || reached < count)
}

/// A process's memory as `erts_process_memory` adds it up, but without its messages.
fn without_messages(memory: &dyn Memory, process: Header) -> Option<ProcessMemory> {
    let young_words =
        process.field(Field::ProcessHeapSize)?.checked_add(process.field(Field::ProcessFragmentsSize)?)?;
    process.field(Field::ProcessOldHeapEnd)?;
    let (block, old_heap, stack) = (process.block(), process.old_heap(), process.stack());
    let heaps = young_words.checked_mul(8)?.checked_add(old_heap.end - old_heap.start)?;
    // A running process may have left its old heap with a stack pointer that is not saved yet.
    let stack = if block.contains(&stack.start) { heaps.min(stack.end - stack.start) } else { 0 };
    let dictionary = match process.field(Field::ProcessDictionary)? {
        0 => 0,
        dictionary => DICTIONARY_HEAD_BYTES + 8 * memory.number(dictionary, DICTIONARY_CAPACITY, 4).unwrap_or(0),
    };
    let link_bytes = u64::from(process.layout.get(Field::LinkSize)?);
    let links = tree_nodes(memory, process.link_tree()).count() as u64;
    let monitors = ring_nodes(memory, process.monitor_ring()).chain(tree_nodes(memory, process.monitor_tree())).count();
    let other = process.layout.bytes + links * link_bytes + monitors as u64 * (link_bytes + MONITOR_EXTRA_BYTES);
    Some(ProcessMemory { heap: heaps - stack, stack, dictionary, other, ..ProcessMemory::default() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::processes::header::HeaderLayout;
    use crate::structures::Layout;
    use beamsight_process::{Image, ReadBudget};

    #[test]
    fn a_queue_that_has_a_cycle_has_no_length() {
        let others = [Field::ProcessState, Field::QueueTrailing, Field::QueueInnerLength];
        let layout = &HeaderLayout::new(&Layout(QUEUES.into_iter().chain(others).map(|it| (it, 0)).collect()), 32);
        // The process at 8 is its own first and next signal, and the one at 48 is all zeros.
        let words = [[8u64, 0, 8, 8, 8], [0; 5]];
        let image = Image { start: 8, bytes: object::pod::bytes_of_slice(words.as_flattened()).into() };
        let memory = &BudgetedMemory { memory: &image, reads: &ReadBudget::new(1000) };
        let header = |address: u64| Header { layout, address, bytes: &image.bytes[address as usize - 8..][..32] };
        assert_eq!([48, 8].map(|address| of(memory, header(address), |_| {}).0), [Some(0), None]);
        assert!(!memory.reads.is_exhausted());
    }
}
