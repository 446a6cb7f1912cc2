//! The kernel's half of `trace sends` and `trace copies`.
//!
//! The VM tells the facts of one send or copy to several C functions in turn, all on one thread. Each probe adds
//! what it sees to that thread's [`ThreadState`], and the last one makes the event. Probes come and go during a
//! trace, so whatever is found in the state is first matched against the call at hand.

mod copies;
mod measure;
mod sends;

use crate::Memory;

/// Of all targets together, the threads that can have a [`ThreadState`].
pub const MAX_THREADS: u32 = 8192;

/// What a probed instruction of the VM is. Each comment gives the C arguments that are read there.
pub mod role {
    /// `copy_struct_x(term, words, &heap_top, off_heap)`, in `sends`.
    pub const COPY_MESSAGE: u64 = 0;
    /// `erts_queue_proc_message(sender, receiver, _, message, term)`
    pub const QUEUE_FROM_PROCESS: u64 = 1;
    /// `erts_queue_message(receiver, _, message, term, from)`
    pub const QUEUE_FROM_VM: u64 = 2;
    /// `erts_send_message(sender, receiver, _, term)`
    pub const SEND: u64 = 3;
    /// `erts_proc_sig_send_to_alias(_, from, to, term)`
    pub const SEND_TO_ALIAS: u64 = 4;
    /// `erts_proc_sig_send_exit(_, from, to, reason)`
    pub const EXIT: u64 = 5;
    /// `erts_proc_sig_send_link_exit(_, from, link, reason)`
    pub const LINK_EXIT: u64 = 6;
    /// `erts_proc_sig_send_monitor_down(_, _, monitor, reason)`
    pub const MONITOR_DOWN: u64 = 7;
    /// `erts_proc_sig_send_monitor_down(monitor, reason)`, in OTP 24.
    pub const MONITOR_DOWN_OTP_24: u64 = 8;
    /// The instruction after a call of `copy_struct_x`, in a function that sends.
    pub const COPIED: u64 = 9;
    /// The entry of a BIF that starts a timer: `(process, arguments)`.
    pub const START_TIMER: u64 = 10;
    /// An exit of such a BIF.
    pub const TIMER_STARTED: u64 = 11;

    /// `copy_struct_x(term, words, &heap_top, off_heap, bottom_words)`, in `copies`. The roles from here on are all for `copies`.
    pub const COPY_TERM: u64 = 12;
    /// `db_store_term(_, _, offset)`
    pub const STORE_ROW: u64 = 13;
    /// `db_store_term_comp(_, _, _, offset)`
    pub const STORE_COMPRESSED_ROW: u64 = 14;
    /// An exit of one of those two.
    pub const ROW_STORED: u64 = 15;
    /// `db_finalize_resize(handle)`, and an exit of it.
    pub const RESIZE_ROW: u64 = 16;
    pub const ROW_RESIZED: u64 = 17;
    /// The same function before OTP 26, where it calls `copy_struct_x` exactly once.
    pub const RESIZE_ROW_IN_ONE_COPY: u64 = 18;
    /// `db_copy_from_comp(_, row, &heap_top, off_heap)`
    pub const DECODE_ROW: u64 = 19;
    /// The instruction after the call that gives the size of one element of a compressed row.
    pub const ELEMENT_SIZED: u64 = 20;
}

/// How a message came to be sent.
pub mod via {
    /// By a process: with `!`, `erlang:send`, `enif_send`, or a BIF that answers with a message.
    pub const SEND: u32 = 0;
    pub const TIMER: u32 = 1;
    /// By `exit/2`.
    pub const EXIT: u32 = 2;
    pub const LINK: u32 = 3;
    pub const MONITOR: u32 = 4;
    pub const PORT: u32 = 5;
    /// By the VM itself, or by a thread of a NIF.
    pub const VM: u32 = 6;
}

/// How far the sizes of a message can be trusted.
pub mod accuracy {
    pub const EXACT: u32 = 0;
    /// It has too many binaries to visit, so the referenced bytes are scaled up from those that were.
    pub const ESTIMATE: u32 = 1;
    /// Only a part of it was measured.
    pub const LOWER_BOUND: u32 = 2;
}

/// What user space knows about one probed instruction. Nothing in it changes while the VM lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Site {
    /// A [`role`].
    pub role: u64,
    /// The atom `clock_service`, which is the sender of a message whose timer has run out.
    pub clock_service: u64,
    /// 1 from OTP 27, where a large binary is an `ErlSubBits` and a `BinRef`. Before, it is a `ProcBin`.
    pub has_bin_refs: u64,
    /// The size of an `ErtsMonLnkNode`, which is one end of a link or a monitor.
    pub node_bytes: u64,
}

impl Site {
    /// For the probes of other traces.
    pub const NONE: Self = Self { role: u64::MAX, clock_service: 0, has_bin_refs: 0, node_bytes: 0 };
}

/// A thread's registers at a probe.
pub struct Call {
    pub arguments: [u64; 5],
    pub result: u64,
    pub sp: u64,
}

/// What a record says of a message, beside its receiver and its copied bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Details {
    /// A local pid, or any other word if no process of this node sent it.
    pub sender: u64,
    /// The bytes of its off-heap binaries.
    pub referenced: u64,
    /// A [`via`].
    pub via: u32,
    /// An [`accuracy`].
    pub accuracy: u32,
}

/// A send or a copy. A copy has only `copied` and `weight`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Outcome {
    /// A pid, or the registered name that a timer was given.
    pub receiver: u64,
    /// Bytes.
    pub copied: u64,
    /// What is compared with the threshold: the largest that the copied or the referenced bytes can be.
    pub weight: u64,
    pub details: Details,
}

/// What the probes that one thread has hit leave for those that it hits next. All zeros is a valid start.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ThreadState {
    /// Complete when [`advance`] says so.
    pub outcome: Outcome,
    send: sends::Progress,
    row: copies::Progress,
    cursor: measure::Cursor,
}

/// Takes in one hit of a probe, and returns `Some` if that completes an event. `heap_offset` is that of `Process.heap`.
#[inline(always)]
pub fn advance<M: Memory>(
    state: &mut ThreadState,
    site: &Site,
    call: &Call,
    heap_offset: u64,
    memory: &M,
) -> Option<()> {
    if site.role >= role::COPY_TERM {
        let bytes = copies::advance(&mut state.row, site.role, call, memory)?.wrapping_mul(crate::memory::WORD);
        (state.outcome.copied, state.outcome.weight) = (bytes, bytes);
        return Some(());
    }
    sends::advance(state, site, call, heap_offset, memory)?;
    // All roles go on from here as one path for the verifier.
    M::forget(state);
    measure::measure(&mut state.cursor, &mut state.outcome, site, memory);
    Some(())
}

#[inline(always)]
pub fn is_pid(term: u64) -> bool {
    term & 15 == 3
}

/// Such a term fits in its word, so there is nothing to copy.
#[inline(always)]
fn is_immediate(term: u64) -> bool {
    term & 3 == 3
}

/// The address that a list or a boxed term points to.
#[inline(always)]
fn untagged(term: u64) -> u64 {
    term & !7
}

/// The low bits of a header word are its tag, and the rest is the number of words that follow it.
const ARITY_SHIFT: u32 = 6;
const HEADER_TAG_MASK: u64 = (1 << ARITY_SHIFT) - 1;
const TUPLE_TAG: u64 = 0;
const LIST: u64 = 1;
const BOXED: u64 = 2;
