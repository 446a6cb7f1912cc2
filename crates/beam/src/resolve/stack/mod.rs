//! Decides which of a record's pointers are frames, and turns those into the Erlang stack of a process.
//!
//! The eBPF program does not unwind the Erlang stack. It scans it, and sends every word that looks like a return
//! address (a "continuation pointer"), each with its *slot*: its position in words, where the stack pointer is slot
//! [`SLOTS_BELOW`] and slots grow towards the root. No Erlang term looks like a return address, so in a complete frame
//! the scan finds exactly the real one. The top frame is the exception. `allocate` only moves the stack pointer, and
//! until the function fills its slots they hold what earlier calls left there:
//!
//! ```text
//!         slot  word                 what it is
//! sp ->   2     return into old/0    stale: a slot of the running function, not yet filled   \  `top` finds
//!         3     return into outer/1  the running function's return address                   /  this slot
//!         4     a term               a slot of outer/1, which the scan left out              \
//!         5     return into main/0   outer/1's return address                                 | `callers` takes
//!         6     normal_exit          the last word of every stack                            /  all from there
//! ```
//!
//! The stale word was once a real return address, so no test of the word itself can reject it. [`top`] therefore asks
//! the analysis of the running function ([`crate::code`]) how deep the frame is at the sampled instruction: here, one
//! word. The caller must be in exactly the next slot, and all before it is dropped. [`callers`] then adds a frame for
//! each pointer from there to the root.
//!
//! Nothing is guessed. A frame that cannot be named is `[unknown]`, and a stack that cannot be followed to
//! `normal_exit` ends in `[truncated]`. Either way the result has a [`Stop`] that says why.

mod callers;
#[cfg(test)]
mod tests;
mod top;

use super::functions::{Functions, Position};
use super::module::Module;
use crate::attach::{Attached, FragmentKind};
use crate::info::FUNCTION;
use crate::record::Record;
use crate::structures::Mfa;
use beamsight_profile::{COLLECTION, DIRTY_IO, Frame, FrameId, Kind, SIGNALS, TRUNCATED, UNKNOWN};
use beamsight_runtime::{Context, VmStack};
use beamsight_unwinder::Stop;
use beamsight_unwinder::beam::record::{Pointer, SLOTS_BELOW, flag, role};

/// The slot that the Erlang stack pointer points to.
const TOP_SLOT: i32 = SLOTS_BELOW as i32;

/// Builds the stack of one record, leaf first. [`Self::running`], [`Self::suspended`] and [`Self::parked`] each do the
/// whole job, for one state that a process can be in.
pub(super) struct StackWalk<'a, 'b> {
    vm: &'a Attached,
    functions: &'a mut Functions,
    record: &'a Record<'a>,
    context: &'a mut Context<'b>,
    /// The result so far.
    stack: VmStack,
    /// Whether the eBPF program's choice of stack pointer has been checked against the code. Only the innermost
    /// function or fragment can confirm it.
    is_stack_pointer_checked: bool,
}

impl<'a, 'b> StackWalk<'a, 'b> {
    pub fn new(
        vm: &'a Attached,
        functions: &'a mut Functions,
        record: &'a Record<'a>,
        context: &'a mut Context<'b>,
    ) -> Self {
        let frames = Vec::with_capacity(record.stack.len() + record.native.len() + record.kernel.len());
        let stack = VmStack { frames, native_frames: record.native.len(), stop: None, in_process: true };
        Self { vm, functions, record, context, stack, is_stack_pointer_checked: false }
    }

    /// The stack of a process that is in JIT code, or in C that JIT code called. Its top frame may be incomplete.
    pub fn running(mut self) -> VmStack {
        // The collector's fragment adds this marker itself.
        if self.record.header.has(flag::COLLECTING) && !self.is_in_collector_fragment() {
            self.push_marker(Kind::Collection, COLLECTION);
        }
        let result = match self.push_top() {
            Ok(Some(first_caller_slot)) => self.push_callers(first_caller_slot),
            Ok(None) => Ok(()),
            Err(stop) => Err(stop),
        };
        self.finish(result)
    }

    /// The stack of a process whose state is all saved, while C code works for it. That is so on a dirty scheduler, and
    /// between the process's turns on a normal scheduler, which then collects its garbage or handles its signals.
    ///
    /// `native_frames` is how many of the record's C frames, from the leaf, are work for this process.
    pub fn suspended(mut self, native_frames: usize) -> VmStack {
        self.stack.native_frames = native_frames;
        let header = &self.record.header;
        let resumes_at = self.record.roles[role::SAVED_PC];
        if header.has(flag::DIRTY_IO) {
            self.push_marker(Kind::Marker, DIRTY_IO);
        }
        if header.has(flag::COLLECTING) {
            self.push_marker(Kind::Collection, COLLECTION);
        } else if header.has(flag::SIGNALS) {
            return self.parked();
        } else if resumes_at.module == 0 && !self.context.mappings.is_jit_code(resumes_at.address) {
            // A process that is in a dirty BIF or NIF resumes at a trampoline on the C heap.
            self.push_mfa(self.current_mfa());
        }
        self.finish_from_saved_state()
    }

    /// The stack of a process that is waiting or in a run queue, or that a scheduler has taken from there only to
    /// handle its signals.
    pub fn parked(mut self) -> VmStack {
        if self.record.header.has(flag::SIGNALS) {
            self.push_marker(Kind::Marker, SIGNALS);
        }
        // A process that resumes outside any module is hibernating, has yielded in a BIF, or has yet to run.
        if self.record.roles[role::SAVED_PC].module == 0 {
            self.push_mfa(self.current_mfa());
        }
        self.finish_from_saved_state()
    }

    /// Adds the function in which the process will resume, and its callers. The VM saves a process only where its top
    /// frame is complete, so there are no stale slots to skip.
    fn finish_from_saved_state(mut self) -> VmStack {
        let resumes_at = self.record.roles[role::SAVED_PC];
        if resumes_at.module != 0 {
            self.push_function(resumes_at, Position::Other(resumes_at.address));
        }
        let result = self.push_callers(TOP_SLOT);
        self.finish(result)
    }

    /// Ends the stack. If the walk failed, marks it as truncated, with the reason that is nearest to the root cause.
    fn finish(mut self, result: Result<(), Stop>) -> VmStack {
        let header = &self.record.header;
        if let Err(stop) = result {
            self.push_marker(Kind::Marker, TRUNCATED);
            let is_moving = header.has(flag::COLLECTING) && stop != Stop::CodeGone && header.native_stop == 0;
            // If the eBPF program gave up, that is why this walk failed. A stack that is only too deep is no failure.
            let kernel_stop = Stop::from_code(header.vm_stop).filter(|&stop| stop != Stop::ErlangTooDeep);
            self.stack.stop = Some(if is_moving { Stop::StackMoving } else { kernel_stop.unwrap_or(stop) });
        } else if !self.stack.frames.iter().any(|&frame| self.context.frames.get(frame).kind.is_vm()) {
            // The process's only function made a tail call into a fragment, and nothing shows which function it was.
            self.push_marker(Kind::Marker, UNKNOWN);
        }
        self.stack
    }

    /// The process's field `current`: the BIF or NIF that it last entered, or the function that it will start in.
    fn current_mfa(&self) -> Option<Mfa> {
        Mfa::new(self.record.header.vm.beam().current)
    }

    fn is_in_collector_fragment(&self) -> bool {
        let fragment = self.vm.global_code.fragment(self.record.roles[role::JIT_PC].address);
        fragment.is_some_and(|fragment| fragment.kind == FragmentKind::Collector)
    }

    /// Whether `pointer` points into a module, a fragment or a stub.
    fn is_code(&self, pointer: Pointer) -> bool {
        pointer.module != 0 || self.vm.global_code.contains(pointer.address)
    }

    /// The module that `pointer` points into. `None` if it is in no module, or if that was purged before it was copied.
    fn module(&mut self, pointer: Pointer) -> Option<&mut Module> {
        if pointer.module == 0 {
            return None;
        }
        self.functions.module(self.context.memory, self.vm, pointer)
    }

    /// Adds the frame of the instruction at `position`, in the module of `pointer`, and returns it. Or else adds `[unknown]`.
    fn push_function(&mut self, pointer: Pointer, position: Position) -> Option<FrameId> {
        let memory = self.context.memory;
        let epoch = self.record.header.vm.beam().epoch;
        let frame = self.functions.frame(memory, self.vm, pointer, position, epoch, self.context.frames);
        match frame {
            Some(frame) => self.stack.frames.push(frame),
            // The module is at hand, so no purge is to blame: the address is in its header or its footer.
            None if self.module(pointer).is_some() => self.push_unknown(Stop::FrameSizeUnknown),
            None => self.push_unknown(Stop::CodeGone),
        }
        frame
    }

    /// Adds `[unknown]` in place of one frame. The walk goes on, and the first such `cause` is reported.
    fn push_unknown(&mut self, cause: Stop) {
        self.push_marker(Kind::Marker, UNKNOWN);
        self.stack.stop.get_or_insert(cause);
    }

    /// Adds a frame with no line, such as a BIF's or a NIF's. Returns false, and adds nothing, if there is no name.
    fn push_mfa(&mut self, mfa: Option<Mfa>) -> bool {
        let Some(name) = mfa.and_then(|mfa| self.functions.name(self.context.memory, self.vm, mfa)) else {
            return false;
        };
        self.stack.frames.push(self.context.frames.intern(Frame { kind: FUNCTION, name, location: None }));
        true
    }

    /// Adds a frame that has only a fixed name: a marker such as `[gc]`, a fragment or a stub.
    fn push_marker(&mut self, kind: Kind, name: &str) {
        self.stack.frames.push(self.context.frames.named(kind, name));
    }
}
