//! Whether a thread's newest frame is finished.
//!
//! Up to 2.7, and in the YJIT of 3.1, a call moves the frame pointer first and fills in the frame
//! afterwards. Until then it holds parts of the last frame at that depth. Such a frame is left out,
//! so that the time goes to the caller, which is indeed making the call.

use super::attach::Attached;
use super::code::Code;
use beamsight_offsets::ruby::Minor;
use beamsight_runtime::Context;
use beamsight_runtime::RawSample;
use beamsight_unwinder::ruby::{Frame, flag};
use memchr::memmem;

// The YJIT of 3.1 is only for x86_64.
/// `sub r13, 64; mov [r12 + 16], r13`
const MOVES_POINTER: &[u8] = b"\x49\x83\xed\x40\x4d\x89\x6c\x24\x10";
/// `mov [r13 + 16], rax`
const STORES_CODE: &[u8] = b"\x49\x89\x45\x10";
/// The two are no further apart.
const PUSH_BYTES: usize = 56;

/// `native` is what runs above the interpreter or the JIT's code. A thread that waits is in libc, and makes no call.
pub(super) fn may_be_unfinished(vm: &Attached, in_jit: bool, native: &[u64]) -> bool {
    let in_vm = native.first().is_none_or(|leaf| vm.code.iter().any(|segment| segment.contains(leaf)));
    if vm.banner.minor == Minor(3, 1) { in_jit && native.is_empty() } else { vm.banner.minor < Minor(3, 0) && in_vm }
}

pub(super) fn is_finished(
    vm: &Attached,
    raw: &RawSample,
    frame: Frame,
    code: &Code,
    native: &[u64],
    context: &Context,
) -> bool {
    if code.is_method != raw.header.has(flag::METHOD_ON_TOP) || code.is_method != code.is_own_method {
        return false;
    }
    if let Some(function) = code.function {
        // The function may have made a tail call, and then it lies deeper than what fills in a frame.
        let is_in_it = |address: &u64| context.native.function(*address).is_some_and(|it| it.contains(&function));
        let is_mixed = raw.header.has(flag::MIXED_TOP);
        return !is_mixed && (native.len() > 2 || native.iter().any(is_in_it));
    }
    // Compiled code has no pc to go by, but shows what it is doing.
    if vm.banner.minor >= Minor(3, 0) {
        let before =
            raw.native.first().and_then(|pc| context.memory.bytes(pc.checked_sub(PUSH_BYTES as u64)?, PUSH_BYTES));
        let pushed = before.as_ref().and_then(|code| Some(&code[memmem::rfind(code, MOVES_POINTER)?..]));
        return pushed.is_none_or(|since| memmem::find(since, STORES_CODE).is_some());
    }
    // A block that has not started may have an older environment, and a frame that has returned is an older frame.
    let has_started = code.is_method || frame.pc != code.lines.start();
    let has_returned =
        || frame.pc != code.lines.start() && context.memory.word(frame.pc - 8, 0) == Some(vm.instructions[1]);
    code.lines.holds(frame.pc) && has_started && !has_returned()
}
