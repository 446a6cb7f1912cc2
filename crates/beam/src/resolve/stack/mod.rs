//! The second half of the walk: which of a record's pointers are frames.
//!
//! This file does the top of the stack: through any fragments to the running function, and past its frame.

mod callers;

use super::functions::{Functions, Position};
use super::{Context, VmStack};
use crate::attach::{Attached, BREAKPOINT, Fragment, Role};
use crate::code::{Flavour, Link, Saved, State};
use crate::record::Record;
use crate::structures::Mfa;
use beamsight_profile::{COLLECTION, DIRTY_IO, Frame, FrameId, Kind, SIGNALS, TRUNCATED, UNKNOWN};
use beamsight_unwinder::Stop;
use beamsight_unwinder::beam::record::{Pointer, SLOTS_BELOW, flag, role};

/// Fragments call each other at most two deep.
const MAX_FRAGMENTS: usize = 4;

/// `BEAM_ASM_FUNC_PROLOGUE_SIZE` on x86_64: a short jump, a flag or padding, and a call.
const PROLOGUE_BYTES: u64 = 8;

/// A stack with no frame has `normal_exit`, and under `+JPperf true` a frame pointer.
const EMPTY_STACK_WORDS: u64 = 2;

/// A place in JIT code that is on the stack.
#[derive(Clone, Copy)]
struct Site {
    pointer: Pointer,
    /// It is a return address, and not the next instruction to run.
    in_call: bool,
    /// Its stack pointer, as a slot of the record.
    slot: i32,
}

pub(super) struct StackWalk<'a, 'b> {
    vm: &'a Attached,
    functions: &'a mut Functions,
    raw: &'a Record<'a>,
    context: &'a mut Context<'b>,
    stack: VmStack,
    /// Whether the kernel's choice of stack pointer has yet to be checked against the code.
    unchecked: bool,
}

impl<'a, 'b> StackWalk<'a, 'b> {
    pub fn new(
        vm: &'a Attached,
        functions: &'a mut Functions,
        raw: &'a Record<'a>,
        context: &'a mut Context<'b>,
    ) -> Self {
        let stack = VmStack { frames: Vec::new(), native_frames: raw.native.len(), stop: None, in_process: true };
        Self { vm, functions, raw, context, stack, unchecked: true }
    }

    /// A process that is in JIT code, or in C that JIT code called.
    pub fn running(mut self) -> VmStack {
        let site = Site {
            pointer: self.raw.roles[role::JIT_PC],
            in_call: !self.raw.native.is_empty(),
            slot: SLOTS_BELOW.into(),
        };
        if self.raw.header.has(flag::COLLECTING) && !self.is_in_collector() {
            self.mark(Kind::Collection, COLLECTION);
        }
        let result = self.top(site).and_then(|slot| slot.map_or(Ok(()), |slot| self.callers(slot)));
        self.finish(result)
    }

    /// A process whose state is all saved: on a dirty scheduler, or between its turns on a normal one, which
    /// is collecting its garbage or handling its signals.
    pub fn suspended(mut self, native_frames: usize) -> VmStack {
        self.stack.native_frames = native_frames;
        let resumes_at = self.raw.roles[role::SAVED_PC];
        if self.raw.header.has(flag::DIRTY_IO) {
            self.mark(Kind::Marker, DIRTY_IO);
        }
        if self.raw.header.has(flag::COLLECTING) {
            self.mark(Kind::Collection, COLLECTION);
        } else if self.raw.header.has(flag::SIGNALS) {
            return self.parked();
        } else if resumes_at.module == 0 && !self.context.mappings.is_jit_code(resumes_at.address) {
            // A dirty BIF or NIF resumes at a trampoline on the C heap.
            self.named(Mfa::new(self.raw.header.vm.beam().current));
        }
        self.resumed()
    }

    /// A process that is waiting or in a run queue, or that a scheduler has taken from there to handle its signals.
    pub fn parked(mut self) -> VmStack {
        if self.raw.header.has(flag::SIGNALS) {
            self.mark(Kind::Marker, SIGNALS);
        }
        // It is hibernating, or has yielded in a BIF, or has yet to run.
        if self.raw.roles[role::SAVED_PC].module == 0 {
            self.named(Mfa::new(self.raw.header.vm.beam().current));
        }
        self.resumed()
    }

    fn resumed(mut self) -> VmStack {
        let resumes_at = self.raw.roles[role::SAVED_PC];
        if resumes_at.module != 0 {
            self.function(resumes_at, Position::Other(resumes_at.address));
        }
        let result = self.callers(SLOTS_BELOW.into());
        self.finish(result)
    }

    fn finish(mut self, result: Result<(), Stop>) -> VmStack {
        let kernel_stop = Stop::from_code(self.raw.header.vm_stop);
        if let Err(stop) = result {
            self.mark(Kind::Marker, TRUNCATED);
            let moving = self.raw.header.has(flag::COLLECTING) && stop != Stop::CodeGone;
            let cause = kernel_stop.filter(|&stop| stop != Stop::ErlangTooDeep).unwrap_or(stop);
            self.stack.stop = Some(if moving && self.raw.header.native_stop == 0 { Stop::StackMoving } else { cause });
        } else if !self.stack.frames.iter().any(|&frame| self.context.frames.get(frame).kind.is_vm()) {
            // The only function made a tail call into a fragment.
            self.mark(Kind::Marker, UNKNOWN);
        }
        self.stack
    }

    /// Adds the frames down to the running function. Returns the slot from which all are callers, if any are.
    fn top(&mut self, mut site: Site) -> Result<Option<i32>, Stop> {
        let own_code = &self.vm.own_code;
        let mut in_bif = false;
        for _ in 0..MAX_FRAGMENTS {
            site = self.through_veneer(site);
            if site.pointer.module != 0 {
                let site = self.traced_function(site).unwrap_or(site);
                return self.running_function(site, in_bif).map(Some);
            }
            if let Some(stub) = own_code.stub(site.pointer.address) {
                // A fragment that was tail-called from the root returns to `normal_exit`, which is not yet running.
                let is_root = site.pointer.address == self.vm.validated.normal_exit && site.in_call;
                if !is_root {
                    self.mark(crate::info::FUNCTION, stub);
                }
                // An exiting process has returned from its last function.
                return Ok((!stub.ends_with("exit/0")).then_some(site.slot));
            }
            let fragment = own_code.fragment(site.pointer.address).ok_or(Stop::StackPointerUnproved)?;
            in_bif = fragment.role == Role::LightBif;
            match self.fragment(fragment, site)? {
                Some(caller) => site = caller,
                None => return Ok(Some(site.slot)),
            }
        }
        Err(Stop::FrameSizeUnknown)
    }

    /// A jump through a veneer or a fun's trampoline counts as already taken.
    fn through_veneer(&mut self, site: Site) -> Site {
        let (memory, vm, pointer) = (self.context.memory, self.vm, site.pointer);
        let Some(known) =
            (!site.in_call && pointer.module != 0).then(|| self.functions.module(memory, vm, pointer)).flatten()
        else {
            return site;
        };
        let target = match known.module.function(pointer.address) {
            Some(function) => {
                known.module.analysis(memory, vm, function).and_then(|analysis| analysis.detour(pointer.address))
            }
            None => known.module.with_code(memory, vm, |code| vm.own_code.flavour.veneer_target(code, pointer.address)),
        };
        match target {
            Some(address) if known.module.function(address).is_some() => {
                Site { pointer: Pointer { address, ..pointer }, ..site }
            }
            Some(address) if vm.own_code.fragment(address).is_some() => {
                Site { pointer: Pointer { address, ..Pointer::default() }, ..site }
            }
            // One that leads to C has been called, and the return address is still in its register.
            Some(_) => Site { pointer: self.raw.roles[role::LINK], in_call: true, ..site },
            None => site,
        }
    }

    /// Up to OTP 25 a traced function's prologue calls a trampoline in its module's header. If `site` is
    /// in that, returns the function.
    fn traced_function(&mut self, site: Site) -> Option<Site> {
        let (memory, vm, flavour) = (self.context.memory, self.vm, self.vm.own_code.flavour);
        let is_in_header =
            self.functions.module(memory, vm, site.pointer)?.module.function(site.pointer.address).is_none();
        (is_in_header && flavour.uses_native_stack()).then_some(())?;
        let caller = self.caller(site, State::at_depth(flavour, 0)).ok()?;
        self.ends_prologue(caller.pointer).then_some(caller)
    }

    /// Whether `pointer` is the return address of the call that a traced function's prologue makes.
    fn ends_prologue(&mut self, pointer: Pointer) -> bool {
        let (memory, vm) = (self.context.memory, self.vm);
        let known = (pointer.module != 0).then(|| self.functions.module(memory, vm, pointer)).flatten();
        let entry = known.and_then(|known| Some(known.module.code(vm, known.module.function(pointer.address)?).start));
        entry.is_some_and(|entry| entry + PROLOGUE_BYTES == pointer.address)
    }

    /// The traced function, if `site` is where the breakpoint's fragment has its return address off the stack.
    ///
    /// The fragment pops two return addresses, that of a trampoline and that of the function, and calls C. That
    /// pushes trace frames over them and may collect garbage, so what is then in their slots means nothing.
    fn stashed_caller(&mut self, fragment: &Fragment, site: Site, state: State) -> Option<Site> {
        let is_stashed = self.vm.own_code.flavour.uses_native_stack()
            && fragment.name == BREAKPOINT
            && fragment.analysis.is_past_a_call(site.pointer.address);
        let pointer = self.raw.roles[role::TRACED];
        let caller = Site { pointer, in_call: true, slot: site.slot + state.depth + 2 };
        (is_stashed && self.ends_prologue(pointer)).then_some(caller)
    }

    /// Adds a fragment's frame, or that of the BIF that it runs. Returns its caller, unless it was jumped to.
    fn fragment(&mut self, fragment: &Fragment, site: Site) -> Result<Option<Site>, Stop> {
        let address = site.pointer.address;
        let state = if site.in_call { fragment.analysis.during_call(address) } else { fragment.analysis.at(address) };
        let is_called = matches!(fragment.role, Role::Called | Role::LightBif | Role::GuardBif | Role::Collector);
        let caller = match state {
            Some(state) if is_called => self.fragment_caller(fragment, site, state).map(Some),
            Some(state) => self.check_stack_pointer(state).map(|()| None),
            None => Err(Stop::FrameSizeUnknown),
        };

        // `beam_jit_call_nif` sets `current` before it calls anything.
        let in_nif = self.raw.native.len() > 1 || self.raw.header.native_stop != 0;
        let running = match (fragment.role, &caller) {
            (Role::Bif, _) if site.in_call => Mfa::new(self.raw.header.vm.beam().current),
            (Role::Nif, _) if in_nif => Mfa::new(self.raw.header.vm.beam().current),
            (Role::LightBif | Role::GuardBif, Ok(Some(caller))) => self.called_bif(fragment.role, caller.pointer),
            _ => None,
        };
        if !self.named(running) {
            self.mark(Kind::Fragment, &format!("global::{}", fragment.name));
        }
        if fragment.role == Role::Collector {
            self.mark(Kind::Collection, COLLECTION);
            // A stack that is being moved may be unreadable, but the fragment has saved its caller.
            let saved = self.raw.roles[role::SAVED_PC];
            if caller.is_err() && site.in_call && saved.module != 0 {
                self.function(saved, Position::Other(saved.address - 1));
            }
        }
        caller
    }

    fn fragment_caller(&mut self, fragment: &Fragment, site: Site, state: State) -> Result<Site, Stop> {
        let (header, flavour) = (&self.raw.header, self.vm.own_code.flavour);
        let called_from_c_stack = match flavour {
            // The caller had already switched stacks.
            Flavour::Native { .. } | Flavour::FramePointers => {
                self.unchecked && state.runtime.is_none() && !header.has(flag::FROM_NATIVE_STACK)
            }
            Flavour::Separate if state.runtime.is_some() => header.vm.beam().saved_machine_depth != 0,
            Flavour::Separate | Flavour::Aarch64 => header.vm.beam().machine_depth != 0,
        };
        let outermost = self.raw.roles[role::OUTERMOST_RETURN];
        let caller = if called_from_c_stack && outermost != site.pointer {
            Site {
                pointer: outermost,
                in_call: true,
                slot: site.slot + if flavour.uses_native_stack() { 0 } else { state.depth },
            }
        } else {
            self.check_stack_pointer(state)?;
            self.stashed_caller(fragment, site, state).map_or_else(|| self.caller(site, state), Ok)?
        };
        let is_elsewhere = self.is_code(caller.pointer) && !fragment.span.contains(&caller.pointer.address);
        is_elsewhere.then_some(caller).ok_or(Stop::FrameSizeUnknown)
    }

    /// Where `state` says that the return address is.
    fn caller(&self, site: Site, state: State) -> Result<Site, Stop> {
        let flavour = self.vm.own_code.flavour;
        let entry = site.slot + state.depth;
        let at = |slot: i32| {
            let found = self.raw.stack.iter().find(|pointer| i32::from(pointer.slot) >= slot);
            found.copied().filter(|pointer| i32::from(pointer.slot) == slot && self.is_code(*pointer))
        };
        let (pointer, slot) = match (state.link, flavour) {
            (Link::Register(role), _) => (Some(self.raw.roles[role]), entry),
            (Link::Lost, _) => (None, entry),
            (Link::Stack, Flavour::Aarch64) => (at(entry - 1), entry),
            (Link::Stack, Flavour::Separate) => (at(entry), entry),
            // One fragment may jump to another with its frame pointer still pushed.
            (Link::Stack, Flavour::FramePointers) if at(entry).is_none() && site.pointer.module == 0 => {
                (at(entry + 1), entry + 2)
            }
            (Link::Stack, _) => (at(entry), entry + 1),
        };
        let pointer = pointer.filter(|&pointer| self.is_code(pointer)).ok_or(Stop::FrameSizeUnknown)?;
        Ok(Site { pointer, in_call: true, slot })
    }

    /// Adds the running function, which is calling a BIF if `in_bif`. Returns the slot from which all are callers.
    fn running_function(&mut self, site: Site, in_bif: bool) -> Result<i32, Stop> {
        let (memory, vm, pointer) = (self.context.memory, self.vm, site.pointer);
        let address = pointer.address - u64::from(site.in_call);
        self.function(pointer, if in_bif { Position::Call(address) } else { Position::Other(address) });
        let module = &mut self.functions.module(memory, vm, pointer).ok_or(Stop::CodeGone)?.module;
        let function = module.function(address).ok_or(Stop::FrameSizeUnknown)?;
        // Its code info holds the call that raises `function_clause`, which comes before any slot is allocated.
        let (entry, flavour) = (module.code(vm, function).start, vm.own_code.flavour);
        if pointer.address < entry {
            return Ok(site.slot + i32::from(site.in_call && flavour.uses_native_stack()));
        }
        let analysis = module.analysis(memory, vm, function).ok_or(Stop::CodeGone)?;
        let state = if site.in_call { analysis.during_call(pointer.address) } else { analysis.at(pointer.address) };
        // The prologue jumps over its call until the function is traced, which may be after it was analysed.
        let in_prologue = || pointer.address <= entry + PROLOGUE_BYTES && flavour != Flavour::Aarch64;
        let state =
            state.or_else(|| in_prologue().then(|| State::at_depth(flavour, 0))).ok_or(Stop::FrameSizeUnknown)?;
        self.check_stack_pointer(state)?;

        let caller = match self.caller(site, state) {
            Err(_) if self.is_hibernating() => return Ok(i32::MAX),
            caller => caller?,
        };
        if state.link == Link::Stack {
            return Ok(caller.pointer.slot.into());
        }
        self.caller_frame(caller.pointer);
        if caller.pointer.address == vm.validated.normal_exit {
            return Ok(i32::MAX);
        }
        // Without the native stack, the slot that the address was taken from may not be cleared yet.
        Ok(caller.slot + i32::from(flavour == Flavour::Separate))
    }

    /// The kernel chose between rsp, a register and the process's `stop` by a glance at the code.
    fn check_stack_pointer(&mut self, state: State) -> Result<(), Stop> {
        let needed = match state.runtime {
            _ if !std::mem::take(&mut self.unchecked) => return Ok(()),
            // Without the native stack, `stop` stands in for a register that is not known only if it was saved there.
            saved if !self.vm.own_code.flavour.uses_native_stack() => {
                let is_known = !self.raw.header.has(flag::REGISTER_LOST) || saved == Some(Saved::Process);
                return is_known.then_some(()).ok_or(Stop::StackPointerUnproved);
            }
            None => flag::FROM_NATIVE_STACK,
            Some(Saved::Process) => flag::FROM_STOP,
            Some(Saved::Register) => flag::FROM_REGISTER,
        };
        self.raw.header.has(needed).then_some(()).ok_or(Stop::StackPointerUnproved)
    }

    fn called_bif(&mut self, role: Role, caller: Pointer) -> Option<Mfa> {
        let (memory, vm) = (self.context.memory, self.vm);
        let module = &mut (caller.module != 0).then(|| self.functions.module(memory, vm, caller))??.module;
        let argument = module.analysis(memory, vm, module.function(caller.address - 1)?)?.argument(caller.address)?;
        if role == Role::LightBif {
            self.functions.export(memory, vm, argument)
        } else {
            vm.validated.bifs.get(&argument).copied()
        }
    }

    /// Hibernation discards the stack, with the running function's own frame, and then collects garbage.
    /// That collection stores the stack's top and end together, so the length holds even if the heap's start is old.
    fn is_hibernating(&self) -> bool {
        let header = &self.raw.header;
        let is_in_c = !self.raw.native.is_empty() && header.has(flag::FROM_STOP);
        is_in_c && header.vm.beam().stack_words <= EMPTY_STACK_WORDS
    }

    fn is_in_collector(&self) -> bool {
        let fragment = self.vm.own_code.fragment(self.raw.roles[role::JIT_PC].address);
        fragment.is_some_and(|fragment| fragment.role == Role::Collector)
    }

    fn is_code(&self, pointer: Pointer) -> bool {
        pointer.module != 0
            || self.vm.own_code.fragment(pointer.address).is_some()
            || self.vm.own_code.stub(pointer.address).is_some()
    }

    /// Adds the frame of the instruction at `position`.
    fn function(&mut self, pointer: Pointer, position: Position) {
        let Context { memory, frames, .. } = self.context;
        match self.functions.frame(*memory, self.vm, pointer, position, self.raw.header.vm.beam().epoch, frames) {
            Some(frame) => self.stack.frames.push(frame),
            // With the module at hand, the address is in its header or footer, and no purge is to blame.
            None if self.functions.module(*memory, self.vm, pointer).is_some() => self.unknown(Stop::FrameSizeUnknown),
            None => self.unknown(Stop::CodeGone),
        }
    }

    fn unknown(&mut self, cause: Stop) {
        self.mark(Kind::Marker, UNKNOWN);
        self.stack.stop = self.stack.stop.or(Some(cause));
    }

    /// Adds a BIF's or NIF's frame, and says whether it had a name.
    fn named(&mut self, mfa: Option<Mfa>) -> bool {
        let name = mfa.and_then(|mfa| self.functions.name(self.context.memory, self.vm, mfa));
        let frame: Option<FrameId> =
            name.map(|name| self.context.frames.intern(Frame { kind: crate::info::FUNCTION, name, location: None }));
        self.stack.frames.extend(frame);
        frame.is_some()
    }

    fn mark(&mut self, kind: Kind, name: &str) {
        self.stack.frames.push(self.context.frames.named(kind, name));
    }
}
