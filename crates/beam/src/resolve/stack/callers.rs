//! The stack below the running function. There every frame is complete, so each code address is a caller, but for
//! what the VM's own tracing leaves, and for memory that a collection has only just made the stack.

use super::StackWalk;
use crate::resolve::functions::Position;
use beamsight_profile::{Kind, TRUNCATED};
use beamsight_unwinder::Stop;
use beamsight_unwinder::beam::record::{Pointer, flag};

impl StackWalk<'_, '_> {
    /// Adds every caller from `slot` to the root.
    pub(super) fn callers(&mut self, slot: i32) -> Result<(), Stop> {
        if slot == i32::MAX {
            return Ok(());
        }
        let raw = self.raw;
        let first = raw.stack.iter().position(|pointer| i32::from(pointer.slot) >= slot).unwrap_or(raw.stack.len());
        if raw.is_stack_in_doubt && !self.frames_fit(&raw.stack[first..]) {
            return Err(Stop::RootNotReached);
        }
        let mut at_root = false;
        // Recursion makes long runs of one address.
        let mut last = None;
        for (part, pointers) in [&raw.stack[first..], &raw.root].into_iter().enumerate() {
            if part == 1 && raw.header.vm_stop == Stop::ErlangTooDeep.code() {
                self.mark(Kind::Marker, TRUNCATED);
                self.stack.stop = Some(Stop::ErlangTooDeep);
            }
            let mut trace_data = 0..0;
            for &pointer in pointers.iter().filter(|pointer| pointer.address % 4 == 0) {
                if at_root && pointer.module != 0 {
                    // A collection has moved the stack, and has yet to store its new end.
                    let is_moved = self.is_in_collection() && self.frames_fit(&raw.stack[first..]);
                    return is_moved.then_some(()).ok_or(Stop::RootNotReached);
                }
                at_root |= pointer.address == self.vm.validated.normal_exit;
                if trace_data.contains(&i32::from(pointer.slot)) {
                    continue;
                }
                // The stub's frame has the traced function and the tracer. OTP 24 pushes it before it has the tracer.
                if self.is_return_trace(pointer) {
                    trace_data = i32::from(pointer.slot)..i32::from(pointer.slot) + 3;
                }
                let count = self.stack.frames.len();
                match last {
                    Some((address, frame)) if address == pointer.address => self.stack.frames.push(frame),
                    _ => self.caller_frame(pointer),
                }
                last = self.stack.frames.get(count).map(|&frame| (pointer.address, frame));
            }
        }
        at_root.then_some(()).ok_or(Stop::RootNotReached)
    }

    /// Whether the process is being collected, or is in the fragment that has just had it collected.
    fn is_in_collection(&self) -> bool {
        self.raw.header.has(flag::COLLECTING) || self.is_in_collector()
    }

    fn is_return_trace(&self, pointer: Pointer) -> bool {
        let stub = (pointer.module == 0).then(|| self.vm.own_code.stub(pointer.address)).flatten();
        stub.is_some_and(|name| name.ends_with(":return_trace/0") || name.ends_with(":exception_trace/0"))
    }

    /// Whether each return address among `pointers` is exactly one frame below the one before, down to the root
    /// or, in a deep stack, to the last of them. Memory that only looks like a stack does not pass this.
    fn frames_fit(&mut self, pointers: &[Pointer]) -> bool {
        let (memory, vm, flavour) = (self.context.memory, self.vm, self.vm.own_code.flavour);
        let mut returns = pointers.iter().filter(|pointer| pointer.address % 4 == 0);
        // Where the next return address must be. The frames of tracing have no code that gives their size.
        let mut expected: Option<i32> = None;
        while let Some(&pointer) = returns.by_ref().find(|&&pointer| self.is_code(pointer)) {
            let slot = i32::from(pointer.slot);
            if expected.is_some_and(|expected| expected != slot) {
                return false;
            }
            if pointer.address == vm.validated.normal_exit {
                return true;
            }
            let known = (pointer.module != 0).then(|| self.functions.module(memory, vm, pointer)).flatten();
            let state = known.and_then(|known| {
                let function = known.module.function(pointer.address - 1)?;
                let is_call = pointer.address > known.module.code(vm, function).start;
                known.module.analysis(memory, vm, function)?.during_call(pointer.address).filter(|_| is_call)
            });
            // With the native stack the call pushed the address above its frame. Otherwise the depth includes it.
            expected = state.map(|state| slot + state.depth + i32::from(flavour.uses_native_stack()));
        }
        !self.raw.root.is_empty()
    }

    /// Tracing also leaves pointers on the stack: to stubs, export entries, the starts of functions, and the
    /// trampoline in a module's header.
    pub(super) fn caller_frame(&mut self, pointer: Pointer) {
        let (memory, vm, address) = (self.context.memory, self.vm, pointer.address);
        if pointer.module == 0 {
            let is_own = vm.own_code.fragment(address).is_some() || vm.own_code.stub(address).is_some();
            if !is_own && self.context.mappings.is_jit_code(address) {
                self.unknown(Stop::CodeGone);
            }
            return;
        }
        let module = self.functions.module(memory, vm, pointer).map(|known| &known.module);
        let is_no_call = module.is_some_and(|module| {
            let is_start = module.function(address).is_some_and(|function| address <= module.code(vm, function).start);
            is_start || module.function(address - 1).is_none()
        });
        if !is_no_call {
            self.function(pointer, Position::Call(address - 1));
        }
    }
}
