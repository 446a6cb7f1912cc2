//! For `trace calls`: tells whether a process is still in a call whose beginning a probe saw.
//!
//! The call is still open if its return address is still in its slot, and the process's saved stack pointer is at or
//! beyond that slot, towards the leaf. The second condition rules out an address that an exception only left behind:
//! catching an exception saves the stack pointer of the frame that caught it. So the condition is sound for a running
//! process too, although its saved stack pointer is otherwise a little old.

use crate::attach::Attached;
use crate::structures::{COLLECTING_BIT, EXITING_BITS, RUNNING_BITS};
use beamsight_offsets::{Arch, Field};
use beamsight_process::{Image, Memory};
use beamsight_runtime::CallState;
use beamsight_unwinder::ADDRESS_BITS;
use beamsight_unwinder::probe::Pending;

/// Some fields of a process, from one read.
#[derive(PartialEq)]
struct ProcessFields {
    pid: u64,
    stop: u64,
    hend: u64,
    state: u64,
    reductions: u64,
}

fn read_fields(vm: &Attached, memory: &dyn Memory, process: u64) -> Option<ProcessFields> {
    let layout = &vm.validated.layout;
    let [stop, hend, state] = [Field::ProcessStop, Field::ProcessHend, Field::ProcessState].map(|field| layout[field]);
    let reductions = layout.get(Field::ProcessReductions)?;
    let bytes = u64::from(state.max(reductions).max(hend)) + 8;
    let copy = Image::copy(memory, process, process.checked_add(bytes)?)?;
    Some(ProcessFields {
        pid: copy.word(process, 0)?,
        stop: copy.word(process, stop)?,
        hend: copy.word(process, hend)?,
        state: copy.number(process, state, 4)?,
        reductions: copy.word(process, reductions)?,
    })
}

/// `[pid, depth]` is the key under which the eBPF program keeps `call`. The low bits of `depth` are the size that the
/// stack had at the call, in bytes.
///
/// The process may run while it is read, so its fields are read both before and after the slot.
pub(super) fn call_state(vm: &Attached, memory: &dyn Memory, [pid, depth]: [u64; 2], call: &Pending) -> CallState {
    let Some(before) = read_fields(vm, memory, call.process) else { return CallState::Unknown };
    if before.pid != pid || before.state & EXITING_BITS != 0 {
        return CallState::ProcessGone;
    }
    // On aarch64 the function itself pushes its return address.
    let pushed = if Arch::HOST == Arch::Aarch64 { 8 } else { 0 };
    let slot = before.hend.wrapping_sub(depth % (1 << ADDRESS_BITS) + pushed);
    let word = memory.word(slot, 0);

    let Some(after) = read_fields(vm, memory, call.process) else { return CallState::Unknown };
    let has_moved = (after.pid, after.hend) != (pid, before.hend) || (before.state | after.state) & COLLECTING_BIT != 0;
    let is_parked = before == after && before.state & RUNNING_BITS == 0;
    if has_moved {
        CallState::Unknown
    } else if before.stop.max(after.stop) <= slot && word == Some(call.return_address) {
        CallState::Open { reductions: before.reductions, is_parked }
    } else if is_parked {
        CallState::Over
    } else {
        CallState::Unknown
    }
}
