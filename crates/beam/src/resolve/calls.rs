//! Proves whom a waiting process is in a call to.
//!
//! A caller monitors its callee, sends a request with the monitor's reference, and waits for a message that has that
//! reference. So it holds, in its newest frame, the key of one of its own monitors. That rules out the monitors that a
//! supervisor keeps, or a caller has on others. A process that merely waits for a `DOWN` message passes that
//! test too, so one of these must also hold:
//!
//! - The function is one of [`REQUESTS`].
//! - The callee is a port.
//! - The callee has a copy of the reference, and so was sent it. Searching for that is costly. But a `receive` serves
//!   one purpose, so once it is shown for a slot of that `receive`'s frame, it holds for every process that waits there.

use super::loops::is_loop;
use crate::monitors::{self, Reference};
use crate::process_table::ErlangProcesses;
use crate::processes::header::Header;
use crate::processes::messages;
use crate::structures::PRIMARY_TAG_MASK;
use crate::terms::Terms;
use beamsight_process::{CachedMemory, Memory};
use beamsight_runtime::{Call, Peer, ProcessTable};
use std::cell::Cell;

/// How the names start of the functions that wait only for the answer to a request.
const REQUESTS: [&str; 8] = ["gen:", "erpc:", "rpc:", "io:", "file:", "code_server:call/", "Task.await", "Task.yield"];

/// A frame's slots after this many are not examined.
const MAX_SLOTS: usize = 64;
/// How much of each of a callee's heaps and messages is searched, and how many of its signals.
const MAX_SEARCHED_BYTES: u64 = 1 << 20;
const MAX_SEARCHED_SIGNALS: usize = 2048;
/// After this many searches for one `receive` have failed, searches become ever rarer.
const FREE_SEARCHES: u64 = 16;

/// What the place in the code at which a process waits says of that wait.
pub(super) enum Site {
    /// The process has nothing to do.
    Loop,
    /// It waits for the answer to a request.
    Request,
    /// Any other `receive` that has a clause.
    Receive {
        /// A bit for each slot of the frame whose reference has been found with a callee.
        sent: Cell<u64>,
        /// How often a search was wanted.
        searches: Cell<u64>,
    },
    /// A `receive` that has only a timeout, or no `receive` at all.
    Sleep,
}

impl Site {
    /// `function` is the name of the process's newest frame. `has_clause` is asked only if that does not decide.
    pub fn new(function: &str, has_clause: impl FnOnce() -> bool) -> Self {
        if is_loop(function) {
            Self::Loop
        } else if REQUESTS.iter().any(|start| function.starts_with(start)) {
            Self::Request
        } else if has_clause() {
            Self::Receive { sent: Cell::new(0), searches: Cell::new(0) }
        } else {
            Self::Sleep
        }
    }

    /// The call that `process` is in, which waits here. `stack` is the start of its stack, and `terms` reads its heap.
    /// `live` is the VM's memory with no cache.
    pub fn call(
        &self,
        process: Header,
        stack: impl Iterator<Item = u64>,
        terms: &Terms,
        table: &ErlangProcesses,
        live: &dyn Memory,
    ) -> Option<Call> {
        if matches!(self, Self::Loop | Self::Sleep) || process.monitor_tree() == 0 {
            return None;
        }
        // The frame ends at its return address, which is the first word that is no term.
        let frame = stack.take_while(|word| word & PRIMARY_TAG_MASK != 0).take(MAX_SLOTS).enumerate();
        let mut calls = frame.filter_map(|(slot, term)| {
            let reference = Reference::read(terms.memory, term)?;
            let callee = monitors::monitored(terms, process, reference)?;
            let call = Call { reference: reference.0, callee };
            self.is_proved(&call, slot, table, live).then_some(call)
        });
        // A process that waits for whichever of several answers first is in no one call.
        let first = calls.next()?;
        calls.all(|other| other.callee == first.callee).then_some(first)
    }

    /// Whether `call` is one, and no mere monitor. Its reference is in this `slot` of the caller's frame.
    fn is_proved(&self, call: &Call, slot: usize, table: &ErlangProcesses, live: &dyn Memory) -> bool {
        let Self::Receive { sent, searches } = self else { return true };
        let (id, callee_slot) = match call.callee {
            _ if sent.get() >> slot & 1 != 0 => return true,
            Peer::Port(_) => return true,
            Peer::Remote { .. } => return false,
            Peer::Process { id, slot } => (id, slot),
        };
        let addresses = [table.look_up(live, &[callee_slot])[0].unwrap_or(0)];
        let headers = table.layout.copy(live, &addresses);
        let Some(callee) = headers.get(0).filter(|callee| callee.pid() == id) else { return false };
        let earlier = searches.replace(searches.get() + 1);
        let is_sent = (earlier < FREE_SEARCHES || earlier.is_power_of_two())
            && holds(callee, Reference(call.reference), &CachedMemory::small(live));
        sent.set(sent.get() | u64::from(is_sent) << slot);
        is_sent
    }
}

/// Whether `process` has a copy of `reference` on its heaps or in its messages, as far as those are searched.
fn holds(process: Header, reference: Reference, memory: &dyn Memory) -> bool {
    let messages = messages::queued_terms(memory, process, MAX_SEARCHED_SIGNALS);
    let mut left = 3 * MAX_SEARCHED_BYTES;
    process.used_heaps().into_iter().chain(messages).any(|place| {
        // The newest terms of a heap are at its end.
        let length = place.end.saturating_sub(place.start).min(MAX_SEARCHED_BYTES).min(left);
        left -= length;
        let bytes = memory.bytes(place.end - length, length as usize).unwrap_or_default();
        memchr::memmem::find(&bytes, reference.bytes().as_flattened()).is_some()
    })
}
