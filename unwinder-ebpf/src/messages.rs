//! Runs the probes of `trace sends` and `trace copies` on the state of the thread that hit them.

use crate::memory::CurrentTask;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, LruHashMap};
use beamsight_unwinder::messages::{Call, Details, Outcome, Site, ThreadState, advance};
use beamsight_unwinder::{Memory, WalkConfig};

/// Each thread's state. The key also has the start of the budget's window, so that nothing that began in one window is
/// completed in the next. User space sets the size.
#[map]
static THREADS: LruHashMap<u64, ThreadState> = LruHashMap::with_max_entries(1, 0);
/// An all-zero state to insert for a new thread. It would not fit on a program's stack, which has 512 bytes.
#[map]
static NEW_THREAD: Array<ThreadState> = Array::with_max_entries(1, 0);

/// Handles one hit of a probe, and returns the send or the copy that it completes, if any.
#[inline(always)]
pub fn on_hit(thread: u32, window_ns: u64, config: &WalkConfig, site: &Site, call: &Call) -> Option<&'static Outcome> {
    let thread = window_ns << 32 | u64::from(thread);
    if THREADS.get_ptr_mut(thread).is_none() {
        THREADS.insert(thread, NEW_THREAD.get(0)?, 0).ok()?;
    }
    // SAFETY: the map is preallocated, so the value stays readable, and only this thread uses it.
    let state = unsafe { &mut *THREADS.get_ptr_mut(thread)? };
    advance(state, site, call, config.vm.beam.structures.process_heap, &CurrentTask)?;
    Some(&state.outcome)
}

/// The same details, in a form that LLVM stores field by field and not by a call to `memcpy`.
#[inline(always)]
pub fn opaque(Details { sender, referenced, via, accuracy }: Details) -> Details {
    let (via, accuracy) = (CurrentTask::opaque(via.into()) as u32, CurrentTask::opaque(accuracy.into()) as u32);
    Details { sender: CurrentTask::opaque(sender), referenced: CurrentTask::opaque(referenced), via, accuracy }
}
