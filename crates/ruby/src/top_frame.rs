//! Tells whether a thread's newest control frame has been filled in.
//!
//! Up to Ruby 2.7, and in the YJIT of 3.1, a call first moves the pointer to the newest frame, and fills in that frame
//! afterwards. A sample in between finds parts of whichever frame was last at that depth. Such a frame is left out, so
//! that the time goes to the caller, which is indeed making the call.

use crate::attach::Attached;
use crate::code::Code;
use beamsight_offsets::ruby::Minor;
use beamsight_runtime::{Context, RawSample};
use beamsight_unwinder::ruby::{Frame, flag};
use memchr::memmem;

// The YJIT of 3.1 exists only for x86_64.
/// How compiled code starts to push a frame: `sub r13, 64; mov [r12 + 16], r13`.
const MOVE_FRAME_POINTER: &[u8] = b"\x49\x83\xed\x40\x4d\x89\x6c\x24\x10";
/// How it then stores the frame's iseq: `mov [r13 + 16], rax`.
const STORE_ISEQ: &[u8] = b"\x49\x89\x45\x10";
/// The two sequences are at most this many bytes apart.
const MAX_PUSH_BYTES: usize = 56;

/// The VM's functions that fill in a frame are at most this many native frames deep.
const MAX_PUSH_DEPTH: usize = 2;

/// A test that reads no memory, and rules out most samples. `native` has the addresses of the native frames above the
/// interpreter or the JIT's code, leaf first.
pub(crate) fn may_be_unfinished(vm: &Attached, in_jit: bool, native: &[u64]) -> bool {
    if vm.banner.minor == Minor(3, 1) {
        return in_jit && native.is_empty();
    }
    // Only the VM's own code pushes frames. A thread that is in another file, such as one that waits in libc, is not
    // making a call.
    let in_vm = native.first().is_none_or(|leaf| vm.machine_code.iter().any(|segment| segment.contains(leaf)));
    vm.banner.minor < Minor(3, 0) && in_vm
}

/// For a sample that [`may_be_unfinished`]: whether the parts of its newest `frame`, which runs `code`, agree with
/// each other and with what the thread is executing.
pub(crate) fn is_finished(
    vm: &Attached,
    raw: &RawSample,
    frame: Frame,
    code: &Code,
    native: &[u64],
    context: &Context,
) -> bool {
    // If the iseq is a method's body, then the environment must be a method's, and the method entry that method's.
    if code.is_method != raw.header.has(flag::METHOD_ON_TOP) || code.is_method != code.matches_method_entry {
        return false;
    }
    if let Some(function) = code.c_function {
        // The method's function should be on the C stack. After a tail call it is not, but then the stack is
        // deeper than it gets while a frame is filled in.
        let is_in_function =
            |address: &u64| context.native.function(*address).is_some_and(|extent| extent.contains(&function));
        let has_ruby_parts = raw.header.has(flag::MIXED_TOP);
        return !has_ruby_parts && (native.len() > MAX_PUSH_DEPTH || native.iter().any(is_in_function));
    }
    // Compiled code keeps no pc in the frame, but the machine code that it has just run shows what it is doing.
    if vm.banner.minor >= Minor(3, 0) {
        return !is_yjit_pushing_frame(raw, context);
    }
    if !code.lines.holds(frame.pc) {
        return false;
    }
    if frame.pc == code.lines.start() {
        // A block that has not started may still have the environment of an older frame.
        return code.is_method;
    }
    // A frame whose last instruction was a return is an older frame.
    context.memory.word(frame.pc - 8, 0) != Some(vm.instructions.leave)
}

/// Whether the code just before the sampled instruction has moved the frame pointer, and not yet stored the iseq.
fn is_yjit_pushing_frame(raw: &RawSample, context: &Context) -> bool {
    let start = raw.native.first().and_then(|pc| pc.checked_sub(MAX_PUSH_BYTES as u64));
    let Some(code) = start.and_then(|start| context.memory.bytes(start, MAX_PUSH_BYTES)) else { return false };
    memmem::rfind(&code, MOVE_FRAME_POINTER).is_some_and(|push| memmem::find(&code[push..], STORE_ISEQ).is_none())
}
