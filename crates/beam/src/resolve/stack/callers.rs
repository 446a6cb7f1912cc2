//! The stack from the running function's caller to the root.
//!
//! Here every frame is complete, so each code address is a caller, with two exceptions:
//!
//! - The VM's own tracing pushes frames that hold code addresses as data. These are skipped.
//! - While a garbage collection moves the stack, the scan may have read memory that is not the stack, or not all of
//!   which is. Such a scan counts only if it passes [`StackWalk::frames_fit`].

use super::StackWalk;
use crate::code::State;
use crate::resolve::functions::Position;
use beamsight_profile::{FrameId, Kind, TRUNCATED};
use beamsight_unwinder::Stop;
use beamsight_unwinder::beam::record::{Pointer, flag};

/// The frame of a `return_trace` or `exception_trace` stub: the stub's address, the traced function and the tracer.
const RETURN_TRACE_WORDS: i32 = 3;

/// Whether the word is tagged as a continuation pointer. A record also has the top few words whatever their tag, since
/// a fragment's return address may be unaligned. A function's never is.
fn is_continuation_pointer(pointer: &Pointer) -> bool {
    pointer.address.is_multiple_of(4)
}

impl StackWalk<'_, '_> {
    /// Adds every caller from `first_slot` to the root. Fails if the stack does not end in `normal_exit`.
    pub(super) fn push_callers(&mut self, first_slot: i32) -> Result<(), Stop> {
        let record = self.record;
        let first = record.stack.iter().position(|pointer| i32::from(pointer.slot) >= first_slot);
        let leaf_end = &record.stack[first.unwrap_or(record.stack.len())..];
        if record.is_stack_in_doubt && !self.frames_fit(leaf_end) {
            return Err(Stop::RootNotReached);
        }

        let mut has_reached_root = false;
        // The last return address and its frame. Recursion makes long runs of one address, which are looked up once.
        let mut previous: Option<(u64, FrameId)> = None;
        // A stack that is too deep for one record comes as its two ends. For any other, `record.root` is empty.
        for (is_root_end, pointers) in [(false, leaf_end), (true, &record.root[..])] {
            if is_root_end && record.header.vm_stop == Stop::ErlangTooDeep.code() {
                self.push_marker(Kind::Marker, TRUNCATED);
                self.stack.stop = Some(Stop::ErlangTooDeep);
            }
            let mut trace_frame_slots = 0..0;
            for pointer in pointers.iter().copied().filter(is_continuation_pointer) {
                if has_reached_root && pointer.module != 0 {
                    // The scan went past the root. That is to be expected only if a collection has moved the stack, and
                    // has yet to store its new end.
                    let was_moved = self.is_in_collection() && self.frames_fit(leaf_end);
                    return if was_moved { Ok(()) } else { Err(Stop::RootNotReached) };
                }
                has_reached_root |= pointer.address == self.vm.validated.normal_exit;

                // A trace frame's data is skipped by position, since its words can look like anything: OTP 24 pushes
                // the frame before it has the tracer to put in it.
                let slot = i32::from(pointer.slot);
                if trace_frame_slots.contains(&slot) {
                    continue;
                }
                if self.is_return_trace(pointer) {
                    trace_frame_slots = slot..slot + RETURN_TRACE_WORDS;
                }

                let frames_before = self.stack.frames.len();
                match previous {
                    Some((address, frame)) if address == pointer.address => self.stack.frames.push(frame),
                    _ => self.push_caller(pointer),
                }
                previous = self.stack.frames.get(frames_before).map(|&frame| (pointer.address, frame));
            }
        }
        if has_reached_root { Ok(()) } else { Err(Stop::RootNotReached) }
    }

    /// Adds the frame of the function that `pointer` returns into, if it is a return address.
    ///
    /// Tracing leaves other pointers on the stack, which get no frame: to stubs, to export entries, to the starts of
    /// functions, and to the trampoline in a module's header.
    pub(super) fn push_caller(&mut self, pointer: Pointer) {
        let vm = self.vm;
        let address = pointer.address;
        if pointer.module == 0 {
            // JIT code that is neither a module's nor global belonged to a module that has been purged.
            if !vm.global_code.contains(address) && self.context.mappings.is_jit_code(address) {
                self.push_unknown(Stop::CodeGone);
            }
            return;
        }
        let epoch = self.record.header.vm.beam().epoch;
        if let Some(frame) = self.functions.known_caller(pointer, epoch) {
            self.stack.frames.push(frame);
            return;
        }
        if let Some(module) = self.module(pointer) {
            let is_start = module.function(address).is_some_and(|function| address <= module.code(function).start);
            if is_start || module.function(address - 1).is_none() {
                return;
            }
        }
        if let Some(frame) = self.push_function(pointer, Position::Call(address - 1)) {
            self.functions.remember_caller(pointer, epoch, frame);
        }
    }

    /// Whether the process is being collected, or is in the fragment that has just had it collected.
    fn is_in_collection(&self) -> bool {
        self.record.header.has(flag::COLLECTING) || self.is_in_collector_fragment()
    }

    fn is_return_trace(&self, pointer: Pointer) -> bool {
        let is_its_stub = |name: &str| name.ends_with(":return_trace/0") || name.ends_with(":exception_trace/0");
        pointer.module == 0 && self.vm.global_code.stub(pointer.address).is_some_and(is_its_stub)
    }

    /// Whether each return address among `pointers` is exactly one frame from the one before, by the analysis of the
    /// function that the earlier one returns into. Memory that only looks like a stack does not pass this test.
    ///
    /// The chain must reach `normal_exit`, or in a stack that is too deep for one record, the last of `pointers`.
    fn frames_fit(&mut self, pointers: &[Pointer]) -> bool {
        // With the native stack, `call` pushed the return address on top of the caller's frame. In the other flavours
        // the frame's depth includes it.
        let return_address_words = i32::from(self.vm.global_code.flavour.uses_native_stack());
        // Where the next return address must be. Unknown after a frame of tracing, which has no code to give its size.
        let mut expected_slot: Option<i32> = None;
        for pointer in pointers.iter().copied().filter(is_continuation_pointer) {
            if !self.is_code(pointer) {
                continue;
            }
            let slot = i32::from(pointer.slot);
            if expected_slot.is_some_and(|expected| expected != slot) {
                return false;
            }
            if pointer.address == self.vm.validated.normal_exit {
                return true;
            }
            expected_slot = self.state_of_caller(pointer).map(|state| slot + state.depth + return_address_words);
        }
        !self.record.root.is_empty()
    }

    /// The state of the function that `pointer` returns into, during that call. `None` if it is no return address.
    fn state_of_caller(&mut self, pointer: Pointer) -> Option<State> {
        let memory = self.context.memory;
        let vm = self.vm;
        let module = self.module(pointer)?;
        let function = module.function(pointer.address - 1)?;
        let is_past_entry = pointer.address > module.code(function).start;
        module.analysis(memory, vm, function)?.during_call(pointer.address).filter(|_| is_past_entry)
    }
}
