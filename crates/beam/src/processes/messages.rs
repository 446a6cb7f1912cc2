//! Walks a process's queues of signals, of which some are messages (erl_message.h, erl_proc_sig_queue.h).
//!
//! A signal arrives in the incoming queue, and the process moves it on through the middle queue to the inner one. All three
//! count, since a process that is stuck never does.

use super::header::Header;
use crate::references::{BinaryForm, CycleCheck, Reference};
use beamsight_offsets::Field;
use beamsight_process::Memory;
use std::ops::Range;

// These are the same in every release. offsets/src/beam/probe.c asserts that.
/// The size of an `ErtsMessage`.
pub(crate) const MESSAGE_BYTES: u64 = 88;
/// In `ErtsMessage.data`, this stands for the message's own fragment, which is at [`OWN_FRAGMENT`].
const COMBINED_FRAGMENT: u64 = 1;
/// `ErtsMessage.hfrag`
const OWN_FRAGMENT: u64 = 40;
/// In a signal that is no message, the low six bits of the term are this tag.
const NOT_A_MESSAGE: u64 = 0x30;
/// `ErlHeapFragment.off_heap` and `ErlHeapFragment.mem`
pub(crate) const FRAGMENT_OFF_HEAP: u32 = 8;
const FRAGMENT_TERMS: u64 = 40;
/// The distance from a queue's pointer to its first signal to that to its last.
const LAST_AFTER_FIRST: u32 = 8;
/// `ErtsSignalInQueue.len`
const INCOMING_LENGTH: u32 = 16;
/// The distance from the incoming queue, and from the middle queue, to its list of the signals that are no messages.
const INCOMING_OTHER_SIGNALS: u32 = 24;
const MIDDLE_OTHER_SIGNALS: u32 = 16;

/// Oldest first.
pub(crate) const QUEUES: [Field; 3] = [Field::QueueInner, Field::QueueMiddle, Field::QueueIncoming];

/// The size of an `ErtsDistExternalData`, and a bound on that of an `ErtsDistExternal`.
const ENCODED_PART_BYTES: u64 = 40;
const MAX_EXTERNAL_BYTES: u64 = 4096;
/// A part has up to 64 KiB.
const MAX_ENCODED_PARTS: u64 = 1 << 18;
/// A larger fragment is taken to be garbage.
const MAX_FRAGMENT_WORDS: u64 = 1 << 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Message {
    pub address: u64,
    pub term: u64,
    /// Where its terms are. Empty if they are on the process's heap.
    pub terms: Range<u64>,
    /// The off-heap list of those terms.
    pub off_heap: u64,
}

impl Message {
    /// As `process_info` counts it.
    pub fn bytes(&self) -> u64 {
        MESSAGE_BYTES + (self.terms.end - self.terms.start)
    }

    /// One from another node stays in the external format until the process looks at it. Its term has a header's tag.
    pub fn is_encoded(&self) -> bool {
        self.term & 3 == 0
    }

    /// Calls `take` with each reference to a large binary that it has outside the process's heap. Returns false if some could
    /// not be read.
    pub fn references(&self, memory: &dyn Memory, form: BinaryForm, mut take: impl FnMut(Reference)) -> bool {
        form.follow(memory, self.off_heap, true, |address| self.terms.contains(&address), &mut take)
            && (!self.is_encoded() || encoded_parts(memory, self.terms.end, take).is_some())
    }
}

/// Calls `take` with each binary that has a part of an encoded message (external.h). `external` is the address of its
/// `ErtsDistExternal`, in which releases have the pointer to the parts at different places. The parts follow it closely.
fn encoded_parts(memory: &dyn Memory, external: u64, mut take: impl FnMut(Reference)) -> Option<()> {
    let is_near = |word: &u64| (1..MAX_EXTERNAL_BYTES).contains(&word.wrapping_sub(external));
    let parts = memory.array::<4>(external)?.into_iter().find(is_near)?;
    // The first part has their number.
    for index in 0..memory.word(parts, 8).filter(|&count| count <= MAX_ENCODED_PARTS)? {
        let address = parts.wrapping_add(ENCODED_PART_BYTES * index);
        let [_, _, start, end, binary] = memory.array(address)?;
        (binary < start && start <= end).then_some(())?;
        take(Reference { address, binary, piece_bytes: None });
    }
    Some(())
}

/// The address of the fragment that is a part of the message at `address`, if it has one.
pub(crate) fn own_fragment(address: u64) -> u64 {
    address.wrapping_add(OWN_FRAGMENT)
}

/// The terms in the `ErlHeapFragment` at `address`, its off-heap list, and the next fragment.
pub(crate) fn fragment(memory: &dyn Memory, address: u64) -> Option<(Range<u64>, u64, u64)> {
    let [next, off_heap, _, allocated, used] = memory.array(address)?;
    let start = address.checked_add(FRAGMENT_TERMS).filter(|_| used <= allocated && allocated < MAX_FRAGMENT_WORDS)?;
    Some((start..start.checked_add(8 * used)?, off_heap, next))
}

/// Calls `take` with each message of one of the [`QUEUES`], for as long as that returns true.
///
/// Returns whether it came to the signal that the header has as the last. If not, the process has taken messages meanwhile,
/// and those that were met after their memory was reused may be another's.
pub(crate) fn walk(memory: &dyn Memory, process: Header, queue: Field, mut take: impl FnMut(Message) -> bool) -> bool {
    let (mut address, last) = (process.or_zero(queue), process.word_after(queue, LAST_AFTER_FIRST));
    if address == 0 {
        return true;
    }
    let mut cycle = CycleCheck::default();
    while let Some([next, data, term]) = memory.array(address).filter(|_| !cycle.has_come_back_to(address)) {
        if term & 63 != NOT_A_MESSAGE {
            let attached = match data {
                0 => Some((0..0, 0, 0)),
                COMBINED_FRAGMENT => fragment(memory, own_fragment(address)),
                other => fragment(memory, other),
            };
            if !attached.is_some_and(|(terms, off_heap, _)| take(Message { address, term, terms, off_heap })) {
                return false;
            }
        }
        // The queue points to its last signal's `next`, which is that signal's first word.
        if Some(address) == last || next == 0 {
            return Some(address) == last;
        }
        address = next;
    }
    false
}

/// Where the terms are of those among a process's oldest `count` messages that are not on its heap.
pub(crate) fn queued_terms(memory: &dyn Memory, process: Header, count: usize) -> Vec<Range<u64>> {
    let mut all = Vec::new();
    for queue in QUEUES {
        walk(memory, process, queue, |message| {
            all.push(message.terms);
            all.len() < count
        });
    }
    all.retain(|terms| !terms.is_empty());
    all
}

/// The number of a process's messages.
pub(crate) fn count(memory: &dyn Memory, process: Header) -> Option<u64> {
    let incoming = process.word_after(Field::QueueIncoming, INCOMING_LENGTH)?;
    if let Some(inner_and_middle) = process.field(Field::QueueLength) {
        return inner_and_middle.checked_add(incoming);
    }
    // Newer releases store, for two of the queues, only the number of messages after the last other signal. That is
    // all of them if the queue has no other signal. Otherwise the queue must be followed.
    let count = |queue, other_signals, stored| match process.word_after(queue, other_signals)? {
        0 => Some(stored),
        _ => {
            let mut count = 0;
            let is_whole = walk(memory, process, queue, |_| {
                count += 1;
                true
            });
            is_whole.then_some(count)
        }
    };
    let middle = count(Field::QueueMiddle, MIDDLE_OTHER_SIGNALS, process.field(Field::QueueTrailing)?)?;
    let inner_and_middle = process.field(Field::QueueInnerLength)?.checked_add(middle)?;
    inner_and_middle.checked_add(count(Field::QueueIncoming, INCOMING_OTHER_SIGNALS, incoming)?)
}
