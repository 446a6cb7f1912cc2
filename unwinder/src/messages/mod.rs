//! The kernel's half of `trace sends` and `trace copies`.
//!
//! The facts about one send or copy are spread over the arguments of several C functions, which the VM calls in turn on
//! one thread. Each probe adds what it sees to that thread's [`ThreadState`], and the last one makes the event. Probes
//! are set and removed during a trace, so the state may be left over from another call, and is always checked against
//! the present one before it is used.

mod copies;
mod measure;
mod sends;

use crate::Memory;

/// How many threads, of all targets together, can have a [`ThreadState`].
pub const MAX_THREADS: u32 = 8192;

/// Which instruction of the VM a probe is on: the values of [`Site::role`]. Each comment gives the C arguments that are
/// read there.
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

    /// `copy_struct_x(term, words, &heap_top, off_heap, bottom_words)`, in `copies`. The roles from here on are all for
    /// `copies`.
    pub const COPY_TERM: u64 = 12;
    /// `db_store_term(_, _, offset)`
    pub const STORE_ROW: u64 = 13;
    /// `db_store_term_comp(_, _, _, offset)`
    pub const STORE_COMPRESSED_ROW: u64 = 14;
    /// An exit of `db_store_term` or `db_store_term_comp`.
    pub const ROW_STORED: u64 = 15;
    /// `db_finalize_resize(handle)`
    pub const RESIZE_ROW: u64 = 16;
    /// An exit of `db_finalize_resize`.
    pub const ROW_RESIZED: u64 = 17;
    /// `db_finalize_resize(handle)` before OTP 26, where it calls `copy_struct_x` exactly once.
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
    /// By a timer.
    pub const TIMER: u32 = 1;
    /// By `exit/2`.
    pub const EXIT: u32 = 2;
    /// As the exit signal of a linked process.
    pub const LINK: u32 = 3;
    /// As the `'DOWN'` message of a monitor.
    pub const MONITOR: u32 = 4;
    /// By a port.
    pub const PORT: u32 = 5;
    /// By the VM itself, or by a thread of a NIF.
    pub const VM: u32 = 6;
}

/// How far the sizes of a message can be trusted.
pub mod accuracy {
    /// The whole message was measured.
    pub const EXACT: u32 = 0;
    /// The message has too many binaries to visit, so its referenced bytes are scaled up from the visited ones.
    pub const ESTIMATE: u32 = 1;
    /// Only a part of the message was measured.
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
    /// The first five C arguments. They are valid at a function's entry.
    pub arguments: [u64; 5],
    /// The register of a C function's result. It is valid at an exit, or after a call.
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
    /// How many bytes were copied.
    pub copied: u64,
    /// What is compared with the threshold: the largest that the copied or the referenced bytes can be.
    pub weight: u64,
    pub details: Details,
}

/// What the probes that one thread has hit leave for those that it hits next. All zeros is a valid start.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ThreadState {
    /// The event. It is complete only when [`advance`] has returned `Some`.
    pub outcome: Outcome,
    send: sends::Progress,
    row: copies::Progress,
    cursor: measure::Cursor,
}

/// Updates the thread's state for one hit of a probe, and returns `Some` if that completes the event in
/// [`ThreadState::outcome`]. `heap_offset` is the offset of `Process.heap`.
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
    // Each role arrives here with different known values. Once the verifier forgets them, it simulates the loops of
    // `measure` once, and not once for each role.
    M::forget(state);
    measure::measure(&mut state.cursor, &mut state.outcome, site, memory);
    Some(())
}

/// Whether `term` is a pid of this node.
#[inline(always)]
pub fn is_pid(term: u64) -> bool {
    term & 15 == 3
}

/// Whether `term` fits in its own word, so that there is nothing to copy.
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
