//! Works out who sends a message to whom, and where its sizes can be read.
//!
//! A message is measured after it has been copied and before it is queued. Earlier its binaries are not listed
//! anywhere, and later the receiver may have freed it. There are two ways to catch that moment:
//!
//! - An ordinary message goes through one of the two functions that queue it, whose arguments give both parties.
//! - A signal is queued by a static function, and a timer's message is queued much later. For those, a probe at the
//!   entry of the sending function *announces* the parties, and a probe after the copy completes the event.

use super::measure::Cursor;
use super::{ARITY_SHIFT, BOXED, Call, HEADER_TAG_MASK, Site, TUPLE_TAG, ThreadState};
use super::{is_immediate, is_pid, role, untagged, via};
use crate::memory::WORD;
use crate::{Memory, Span};

/// The offset of `ErtsMessage.data`, which is 0, a heap fragment, or [`COMBINED_FRAGMENT`].
const MESSAGE_DATA: u64 = 8;
/// `ERTS_MSG_COMBINED_HFRAG`: the fragment is a part of the message, at [`MESSAGE_FRAGMENT`].
const COMBINED_FRAGMENT: u64 = 1;
const MESSAGE_FRAGMENT: u64 = 40;
/// The distance from the end of an `ErtsMonLnkNode` back to `other`: the process at the other end of a link or a
/// monitor.
const NODE_OTHER_FROM_END: u64 = 16;
/// The distance back to the node's 16-bit `offset`: how far this half of a monitor is from the half that the watcher
/// has.
const NODE_OFFSET_FROM_END: u64 = 8;
/// The header of an `ErtsPRefThing`, a reference whose last word is the pid that it is an alias of.
const ALIAS_HEADER: u64 = 3 << ARITY_SHIFT | 0x10;
const ALIAS_PID: u64 = 24;
/// The offset of `ErlOffHeap.overhead`.
const OFF_HEAP_OVERHEAD: u64 = 8;
const PORT_TAG: u64 = 7;

/// How far an announced send has come.
mod stage {
    /// No send is under way.
    pub const NONE: u64 = 0;
    /// The parties are known, and the message has not been copied yet.
    pub const ANNOUNCED: u64 = 1;
    /// The thread's last call of `copy_struct_x` was for this send's message.
    pub const COPYING: u64 = 2;
}

/// A send whose function has been entered.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Announced {
    stage: u64,
    /// The [`role`] of the probe that announced it, and the stack pointer there.
    role: u64,
    sp: u64,
    sender: u64,
    receiver: u64,
    /// The alias that it is addressed to, or 0.
    alias: u64,
    term: u64,
    via: u64,
}

/// The arguments of the thread's last call of `copy_struct_x`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct LastCopy {
    /// The stack pointer at its entry, or 0 once it has been used.
    sp: u64,
    term: u64,
    /// Where the copy goes.
    block: Span,
    off_heap: u64,
    /// The words of binaries that `off_heap` accounted for before the copy.
    overhead: u64,
}

/// What earlier probes on this thread have seen of the send that is under way.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Progress {
    announced: Announced,
    copy: LastCopy,
}

impl LastCopy {
    /// Whether `term` is what the copy returned. A literal is returned as it is.
    #[inline(always)]
    fn returned(&self, term: u64) -> bool {
        self.block.contains(untagged(term)) || term == self.term
    }

    /// Selects the finished copy for measuring, together with `extra_words` after it.
    #[inline(always)]
    fn select<M: Memory>(&self, cursor: &mut Cursor, extra_words: u64, memory: &M) {
        let words = self.block.end.wrapping_sub(self.block.start) / WORD + extra_words;
        cursor.select_copy(words, self.block, self.off_heap, self.overhead, memory);
    }
}

/// Handles one hit of a probe. Returns `Some` once the parties are in the state's outcome, and its cursor has selected
/// the message.
#[inline(always)]
pub(super) fn advance<M: Memory>(
    state: &mut ThreadState,
    site: &Site,
    call: &Call,
    heap_offset: u64,
    memory: &M,
) -> Option<()> {
    match site.role {
        role::COPY_MESSAGE => note_copy(state, call, memory)?,
        role::QUEUE_FROM_PROCESS | role::QUEUE_FROM_VM => return queue(state, site, call, heap_offset, memory),
        role::COPIED => {
            let Progress { announced, copy } = &state.send;
            (announced.stage == stage::COPYING && copy.returned(call.result)).then_some(())?;
            copy.select(&mut state.cursor, 0, memory);
        }
        role::TIMER_STARTED => {
            let Progress { announced, copy } = &mut state.send;
            let reached = core::mem::replace(&mut announced.stage, stage::NONE);
            let is_its_exit = reached != stage::NONE && announced.role == role::START_TIMER && announced.sp == call.sp;
            // The BIF returns a reference, unless it raises.
            (is_its_exit && call.result & 3 == BOXED).then_some(())?;
            if reached == stage::COPYING {
                copy.select(&mut state.cursor, 0, memory);
            } else {
                state.cursor.select_nothing::<M>();
            }
        }
        _ => announce(state, site, call, memory)?,
    }
    let Progress { announced, copy } = &mut state.send;
    (announced.stage, copy.sp) = (stage::NONE, 0);
    let outcome = &mut state.outcome;
    outcome.receiver = announced.receiver;
    outcome.details.sender = announced.sender;
    outcome.details.via = announced.via as u32;
    Some(())
}

/// Notes the parties at the entry of a function that sends. `Some` if there will be no copy to wait for.
#[inline(always)]
fn announce<M: Memory>(state: &mut ThreadState, site: &Site, call: &Call, memory: &M) -> Option<()> {
    let [first, second, third, fourth, _] = call.arguments;
    let word = |address: u64, offset: u64| memory.read_word(address.wrapping_add(offset)).ok();
    let other = |node: u64| word(node, site.node_bytes.wrapping_sub(NODE_OTHER_FROM_END));
    let (role, announced) = (site.role, &mut state.send.announced);
    announced.stage = stage::NONE;
    // The first word of a `Process` is its pid.
    let (sender, destination, term, via) = match role {
        role::SEND => (word(first, 0)?, word(second, 0)?, fourth, via::SEND),
        role::SEND_TO_ALIAS => (second, third, fourth, via::SEND),
        role::EXIT => (second, third, fourth, via::EXIT),
        role::LINK_EXIT => (second, other(third)?, fourth, via::LINK),
        role::MONITOR_DOWN | role::MONITOR_DOWN_OTP_24 => {
            let (monitor, reason) = if role == role::MONITOR_DOWN { (third, fourth) } else { (first, second) };
            let offset = word(monitor, site.node_bytes.wrapping_sub(NODE_OFFSET_FROM_END))? & 0xffff;
            (other(monitor.wrapping_sub(offset))?, other(monitor)?, reason, via::MONITOR)
        }
        // The arguments are the time, the destination and the message.
        role::START_TIMER => (word(first, 0)?, word(second, WORD)?, word(second, 2 * WORD)?, via::TIMER),
        _ => return None,
    };
    (announced.role, announced.sp, announced.sender) = (role, call.sp, sender);
    (announced.term, announced.via) = (term, via.into());
    (announced.receiver, announced.alias) = (destination, 0);
    M::forget(announced);
    if announced.receiver & 3 == BOXED {
        // The destination is a reference. One that is not an alias is shorter, and the VM drops what is sent to it.
        announced.alias = announced.receiver;
        (word(untagged(announced.alias), 0)? == ALIAS_HEADER).then_some(())?;
        announced.receiver = word(untagged(announced.alias), ALIAS_PID)?;
    }
    let is_to_oneself = announced.role == role::SEND && announced.sender == announced.receiver;
    // A timer may yet be refused, and `start_timer` wraps even an immediate term in a tuple.
    if announced.role == role::START_TIMER || !(is_immediate(announced.term) || is_to_oneself) {
        announced.stage = stage::ANNOUNCED;
        return None;
    }
    state.cursor.select_nothing::<M>();
    Some(())
}

/// Notes a call of `copy_struct_x`. `Some` if that completes a send to an alias, or one with priority.
#[inline(always)]
fn note_copy<M: Memory>(state: &mut ThreadState, call: &Call, memory: &M) -> Option<()> {
    let [term, words, heap_top, off_heap, _] = call.arguments;
    let Progress { announced, copy } = &mut state.send;
    if is_immediate(term) {
        return None;
    }
    if announced.stage == stage::COPYING {
        // The alias is copied right after the message, which saves a probe on each reply of a `gen_server`.
        if announced.role == role::SEND_TO_ALIAS && term == announced.alias {
            copy.select(&mut state.cursor, 0, memory);
            return Some(());
        }
        announced.stage = stage::NONE;
    }
    // The message's copy is followed by that of a sequential trace token, if the sender has one.
    let start = memory.read_word(heap_top).ok()?;
    if copy.sp == call.sp && copy.off_heap == off_heap && copy.block.end == start && announced.stage == stage::NONE {
        return None;
    }
    (copy.sp, copy.term, copy.off_heap) = (call.sp, term, off_heap);
    copy.block = Span { start, end: start.wrapping_add(words.wrapping_mul(WORD)) };
    // A literal is copied to nowhere, and may have no list of off-heap objects.
    copy.overhead = if words == 0 { 0 } else { memory.read_word(off_heap + OFF_HEAP_OVERHEAD).unwrap_or(0) };

    let is_awaited = term == announced.term || announced.role == role::START_TIMER;
    (announced.stage == stage::ANNOUNCED && is_awaited).then_some(())?;
    announced.stage = stage::COPYING;
    // From OTP 28 a message with the option `priority` is sent as if to an alias, even when it goes to a pid. No later
    // probe sees it, so it is measured now, from the original.
    (announced.role == role::SEND_TO_ALIAS && announced.alias == 0).then_some(())?;
    state.cursor.select_original::<M>(term, words);
    Some(())
}

/// Handles the entry of a function that queues an ordinary message. `Some` if the message is to be reported.
#[inline(always)]
fn queue<M: Memory>(state: &mut ThreadState, site: &Site, call: &Call, heap_offset: u64, memory: &M) -> Option<()> {
    let [first, second, third, fourth, fifth] = call.arguments;
    let (sender, process, message, term) = if site.role == role::QUEUE_FROM_PROCESS {
        (memory.read_word(first).ok()?, second, fourth, fifth)
    } else {
        (fifth, first, third, fourth)
    };
    let Progress { announced, copy } = &mut state.send;
    // If the copy was made for this message, `copy_struct_x` and this function were called from the same frame.
    let follows_copy = core::mem::take(&mut copy.sp) == call.sp;
    if announced.stage == stage::COPYING {
        announced.stage = stage::NONE;
    }
    // A timer's message was reported when the timer was started, which is where it has a sender and a stack.
    if sender == site.clock_service {
        return None;
    }
    let receiver = memory.read_word(process).ok()?;
    let outcome = &mut state.outcome;
    (outcome.receiver, outcome.details.sender) = (receiver, sender);
    outcome.details.via = match sender {
        _ if is_pid(sender) => via::SEND,
        _ if sender & 15 == PORT_TAG => via::PORT,
        _ => via::VM,
    };

    let cursor = &mut state.cursor;
    if is_immediate(term) {
        cursor.select_nothing::<M>();
        return Some(());
    }
    if follows_copy && copy.returned(term) {
        copy.select(cursor, 0, memory);
        return Some(());
    }
    match memory.read_word(message + MESSAGE_DATA).ok()? {
        // 0 means that the message is on the receiver's own heap.
        0 if follows_copy && term == copy.block.end | BOXED => {
            // The VM has put a tuple around what it copied, as in `'ETS-TRANSFER'`.
            let header =
                memory.read_word(untagged(term)).ok().filter(|header| header & HEADER_TAG_MASK == TUPLE_TAG)?;
            copy.select(cursor, 1 + (header >> ARITY_SHIFT), memory);
        }
        0 if sender == receiver => cursor.select_nothing::<M>(),
        0 => cursor.select_built_term::<M>(term, memory.read_word(process + heap_offset).ok()?),
        COMBINED_FRAGMENT => {
            // In a VM built for DTrace or SystemTap one more term comes first. A fragment starts with an address or 0.
            let address = message + MESSAGE_FRAGMENT;
            let has_user_tag = memory.read_word(address).ok()? & 3 != 0;
            cursor.select_fragments::<M>(address + WORD * u64::from(has_user_tag));
        }
        fragment => cursor.select_fragments::<M>(fragment),
    }
    Some(())
}
