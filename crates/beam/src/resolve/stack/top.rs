//! The top of a running process's stack: through any global fragments to the running function, and past its frame.
//!
//! Each step starts from a [`Site`], looks up the [`State`] of its code at that address, and from the state's depth
//! finds the caller's site. A sample in C code that a fragment called, on x86_64 with the native stack:
//!
//! ```text
//!         slot  word
//!               (JIT_PC)             site 1: the fragment, with depth 0, so its return address is in slot 2
//! sp ->   2     return into inner/1  site 2: the running function, whose own stack pointer is slot 3
//!         3     anything             its depth is 1 during that call, so its return address is in slot 4
//!         4     return into outer/1  the first caller
//! ```
//!
//! A slot that does not hold a code address where the analysis says it must ends the walk.

use super::{StackWalk, TOP_SLOT};
use crate::attach::{BREAKPOINT_FRAGMENT, Fragment, FragmentKind};
use crate::code::{Flavour, ReturnAddress, SavedIn, State};
use crate::info::FUNCTION;
use crate::resolve::functions::Position;
use crate::structures::Mfa;
use beamsight_profile::{COLLECTION, Kind, MAILBOX_SCAN};
use beamsight_unwinder::Stop;
use beamsight_unwinder::beam::record::{Pointer, flag, role};

/// How many sites are visited in search of the running function. Fragments call each other at most two deep.
const MAX_SITES: usize = 4;

/// `BEAM_ASM_FUNC_PROLOGUE_SIZE` on x86_64: a short jump, a flag or padding, and a call. The jump skips the call
/// unless the VM is tracing the function.
const PROLOGUE_BYTES: u64 = 8;

/// A stack with no frame has `normal_exit`, and under `+JPperf true` a frame pointer.
const EMPTY_STACK_WORDS: u64 = 2;

/// The breakpoint's fragment pops two return addresses: that of a trampoline, and that of the traced function.
const WORDS_POPPED_BY_BREAKPOINT: i32 = 2;

/// A function or fragment that is active, and the place in it that the process has reached.
#[derive(Clone, Copy)]
struct Site {
    pointer: Pointer,
    /// `pointer` is the return address of a call in progress, and not the next instruction to run.
    in_call: bool,
    /// The slot that the Erlang stack pointer points to, as this code sees it.
    slot: i32,
}

impl StackWalk<'_, '_> {
    /// Adds the frames from the leaf to the running function.
    ///
    /// Returns the slot from which on every code address is a caller, or `None` if there are no more callers.
    pub(super) fn push_top(&mut self) -> Result<Option<i32>, Stop> {
        let global_code = &self.vm.global_code;
        let pointer = self.record.roles[role::JIT_PC];
        let mut site = Site { pointer, in_call: !self.record.native.is_empty(), slot: TOP_SLOT };
        let mut is_calling_bif = false;
        for _ in 0..MAX_SITES {
            site = self.skip_veneer(site);
            if site.pointer.module != 0 {
                let site = self.traced_function_of_trampoline(site).unwrap_or(site);
                return self.push_running_function(site, is_calling_bif);
            }
            if let Some(stub) = global_code.stub(site.pointer.address) {
                // A fragment that the root function tail-called will return to `normal_exit`, which is not running yet.
                let is_root = site.pointer.address == self.vm.validated.normal_exit && site.in_call;
                if !is_root {
                    self.push_marker(FUNCTION, stub);
                }
                // An exiting process has returned from its last function.
                let is_exiting = stub.ends_with("exit/0");
                return Ok(if is_exiting { None } else { Some(site.slot) });
            }
            let fragment = global_code.fragment(site.pointer.address).ok_or(Stop::StackPointerUnproved)?;
            is_calling_bif = fragment.kind == FragmentKind::LightBif;
            match self.push_fragment(fragment, site)? {
                Some(caller) => site = caller,
                None => return Ok(Some(site.slot)),
            }
        }
        Err(Stop::FrameSizeUnknown)
    }

    /// If `site` is in a veneer or in a fun's trampoline, returns the site that this leads to, and otherwise `site`.
    /// Such code lies in whichever function happens to be near, and must not be counted as that function's.
    fn skip_veneer(&mut self, site: Site) -> Site {
        if site.in_call {
            return site;
        }
        let memory = self.context.memory;
        let vm = self.vm;
        let pointer = site.pointer;
        let flavour = vm.global_code.flavour;
        let mut module = self.module(pointer);
        let target = match module.as_deref_mut() {
            Some(module) => match module.function(pointer.address) {
                Some(function) => {
                    module.analysis(memory, vm, function).and_then(|analysis| analysis.detour(pointer.address))
                }
                // The module's header and footer have veneers too.
                None => module.with_code(memory, vm, |code| flavour.veneer_target(code, pointer.address)),
            },
            None if vm.global_code.stubs_footer.contains(&pointer.address) => {
                flavour.veneer_target(memory, pointer.address)
            }
            None => None,
        };
        match target {
            Some(address) if module.is_some_and(|module| module.function(address).is_some()) => {
                Site { pointer: Pointer { address, ..pointer }, ..site }
            }
            Some(address) if vm.global_code.fragment(address).is_some() => {
                Site { pointer: Pointer { address, ..Pointer::default() }, ..site }
            }
            // A veneer that leads to C has just been called, so the return address is still in the link register.
            Some(_) => Site { pointer: self.record.roles[role::LINK], in_call: true, ..site },
            None => site,
        }
    }

    /// Up to OTP 25, the prologue of a function that the VM traces calls a trampoline in the module's header. If `site`
    /// is in that trampoline, returns the site of the function.
    fn traced_function_of_trampoline(&mut self, site: Site) -> Option<Site> {
        let flavour = self.vm.global_code.flavour;
        let is_in_function = self.module(site.pointer)?.function(site.pointer.address).is_some();
        if is_in_function || !flavour.uses_native_stack() {
            return None;
        }
        let caller = self.caller(site, State::at_depth(flavour, 0)).ok()?;
        self.is_end_of_prologue(caller.pointer).then_some(caller)
    }

    /// If `site` is in the breakpoint's fragment, at a point where the fragment has taken its return address off the
    /// stack, returns the site of the traced function.
    ///
    /// After popping, the fragment calls C. That pushes trace frames over the two slots and may collect garbage, so
    /// their contents mean nothing. The eBPF program has copied the address from where the fragment keeps it.
    fn traced_function_of_breakpoint(&mut self, fragment: &Fragment, site: Site, state: State) -> Option<Site> {
        let has_popped = self.vm.global_code.flavour.uses_native_stack()
            && fragment.name == BREAKPOINT_FRAGMENT
            && fragment.analysis.is_past_a_call(site.pointer.address);
        let pointer = self.record.roles[role::TRACED];
        let caller = Site { pointer, in_call: true, slot: site.slot + state.depth + WORDS_POPPED_BY_BREAKPOINT };
        (has_popped && self.is_end_of_prologue(pointer)).then_some(caller)
    }

    /// Whether `pointer` is the return address of the call that a traced function's prologue makes.
    fn is_end_of_prologue(&mut self, pointer: Pointer) -> bool {
        let Some(module) = self.module(pointer) else { return false };
        let Some(function) = module.function(pointer.address) else { return false };
        module.code(function).start + PROLOGUE_BYTES == pointer.address
    }

    /// Adds the frame of `fragment`, or in its place that of the BIF or NIF that the fragment runs.
    ///
    /// Returns the caller's site, or `None` if the fragment was jumped to. Every frame on the stack is then complete.
    fn push_fragment(&mut self, fragment: &Fragment, site: Site) -> Result<Option<Site>, Stop> {
        let address = site.pointer.address;
        let state = if site.in_call { fragment.analysis.during_call(address) } else { fragment.analysis.at(address) };
        let caller = match state {
            Some(state) if fragment.kind.is_called() => self.fragment_caller(fragment, site, state).map(Some),
            Some(state) => self.check_stack_pointer(state).map(|()| None),
            None => Err(Stop::FrameSizeUnknown),
        };

        // The fragment for NIFs calls `beam_jit_call_nif`, which sets `current` before it calls anything itself. So
        // `current` is up to date once there is a second C frame.
        let is_in_nif = self.record.native.len() > 1 || self.record.header.native_stop != 0;
        let callee = match (fragment.kind, &caller) {
            (FragmentKind::Bif, _) if site.in_call => self.current_mfa(),
            (FragmentKind::Nif, _) if is_in_nif => self.current_mfa(),
            (FragmentKind::LightBif | FragmentKind::GuardBif, Ok(Some(caller))) => {
                self.called_bif(fragment.kind, caller.pointer)
            }
            _ => None,
        };
        if !self.push_mfa(callee) {
            self.push_marker(Kind::Fragment, &fragment.frame_name());
        }

        if fragment.kind == FragmentKind::Collector {
            self.push_marker(Kind::Collection, COLLECTION);
            // A stack that is being moved may be unreadable, but the fragment has saved its return address in the
            // process.
            let saved = self.record.roles[role::SAVED_PC];
            if caller.is_err() && site.in_call && saved.module != 0 {
                self.push_function(saved, Position::Other(saved.address - 1));
            }
        }
        caller
    }

    /// The site that called `fragment`. Unlike a function's, a fragment's return address may be on the C stack.
    fn fragment_caller(&mut self, fragment: &Fragment, site: Site, state: State) -> Result<Site, Stop> {
        let header = &self.record.header;
        let flavour = self.vm.global_code.flavour;
        let returns_through_c_stack = match flavour {
            // rsp is not on the Erlang stack, and this fragment has not switched it. So its caller switched to the C
            // stack, and the return address is there.
            Flavour::Native { .. } | Flavour::FramePointers => {
                !self.is_stack_pointer_checked && state.in_runtime.is_none() && !header.has(flag::FROM_NATIVE_STACK)
            }
            // In the other flavours, it is on the C stack if JIT code has pushed anything there.
            Flavour::Separate if state.in_runtime.is_some() => header.vm.beam().saved_machine_depth != 0,
            Flavour::Separate | Flavour::Aarch64 => header.vm.beam().machine_depth != 0,
        };
        let outermost = self.record.roles[role::OUTERMOST_RETURN];
        let caller = if returns_through_c_stack && outermost != site.pointer {
            let erlang_stack_words = if flavour.uses_native_stack() { 0 } else { state.depth };
            Site { pointer: outermost, in_call: true, slot: site.slot + erlang_stack_words }
        } else {
            self.check_stack_pointer(state)?;
            match self.traced_function_of_breakpoint(fragment, site, state) {
                Some(traced) => traced,
                None => self.caller(site, state)?,
            }
        };
        let is_other_code = self.is_code(caller.pointer) && !fragment.span.contains(&caller.pointer.address);
        if is_other_code { Ok(caller) } else { Err(Stop::FrameSizeUnknown) }
    }

    /// The site that called `site`, whose code is in `state`. Fails unless a code address is where `state` says.
    ///
    /// Where the return address is on the stack depends on the flavour. `entry_slot` is where the stack pointer was at
    /// the callee's entry:
    ///
    /// | Flavour      | Who stores the return address            | Its slot         | The caller's stack pointer |
    /// |--------------|------------------------------------------|------------------|----------------------------|
    /// | native stack | `call` pushes it                         | `entry_slot`     | `entry_slot + 1`           |
    /// | `Separate`   | the caller, in its own reserved top slot | `entry_slot`     | `entry_slot`               |
    /// | `Aarch64`    | the callee pushes it                     | `entry_slot - 1` | `entry_slot`               |
    fn caller(&self, site: Site, state: State) -> Result<Site, Stop> {
        let entry_slot = site.slot + state.depth;
        let (pointer, slot) = match (state.return_address, self.vm.global_code.flavour) {
            (ReturnAddress::Register(role), _) => (Some(self.record.roles[role]), entry_slot),
            (ReturnAddress::Lost, _) => (None, entry_slot),
            (ReturnAddress::Stack, Flavour::Aarch64) => (self.code_address_in(entry_slot - 1), entry_slot),
            (ReturnAddress::Stack, Flavour::Separate) => (self.code_address_in(entry_slot), entry_slot),
            // One fragment may jump to another with its frame pointer still pushed, which takes one more slot.
            (ReturnAddress::Stack, Flavour::FramePointers)
                if self.code_address_in(entry_slot).is_none() && site.pointer.module == 0 =>
            {
                (self.code_address_in(entry_slot + 1), entry_slot + 2)
            }
            (ReturnAddress::Stack, _) => (self.code_address_in(entry_slot), entry_slot + 1),
        };
        let pointer = pointer.filter(|&pointer| self.is_code(pointer)).ok_or(Stop::FrameSizeUnknown)?;
        Ok(Site { pointer, in_call: true, slot })
    }

    /// The word in exactly this slot, if it is a code address.
    fn code_address_in(&self, slot: i32) -> Option<Pointer> {
        let pointer = *self.record.stack.iter().find(|pointer| i32::from(pointer.slot) >= slot)?;
        (i32::from(pointer.slot) == slot && self.is_code(pointer)).then_some(pointer)
    }

    /// Adds the running function, and skips its frame with any stale slots. Returns what [`Self::push_top`] does.
    fn push_running_function(&mut self, site: Site, is_calling_bif: bool) -> Result<Option<i32>, Stop> {
        let memory = self.context.memory;
        let vm = self.vm;
        let flavour = vm.global_code.flavour;
        let pointer = site.pointer;
        // A return address is that of the next instruction, which may be another line's or another function's.
        let address = pointer.address - u64::from(site.in_call);
        if self.is_scanning_mailbox(site) == Some(true) {
            self.push_marker(Kind::Marker, MAILBOX_SCAN);
        }
        self.push_function(pointer, if is_calling_bif { Position::Call(address) } else { Position::Other(address) });

        let module = self.module(pointer).ok_or(Stop::CodeGone)?;
        let function = module.function(address).ok_or(Stop::FrameSizeUnknown)?;
        let entry = module.code(function).start;
        // Before the entry is the code info, with the call that raises `function_clause`. No frame is allocated then.
        if pointer.address < entry {
            return Ok(Some(site.slot + i32::from(site.in_call && flavour.uses_native_stack())));
        }
        let analysis = module.analysis(memory, vm, function).ok_or(Stop::CodeGone)?;
        let state = if site.in_call { analysis.during_call(pointer.address) } else { analysis.at(pointer.address) };
        let state = match state {
            Some(state) => state,
            // The prologue's call is unreached until the VM traces the function, which may be after it was analysed.
            None if pointer.address <= entry + PROLOGUE_BYTES && flavour != Flavour::Aarch64 => {
                State::at_depth(flavour, 0)
            }
            None => return Err(Stop::FrameSizeUnknown),
        };
        self.check_stack_pointer(state)?;

        let caller = match self.caller(site, state) {
            Ok(caller) => caller,
            Err(_) if self.is_hibernating() => return Ok(None),
            Err(stop) => return Err(stop),
        };
        if state.return_address == ReturnAddress::Stack {
            return Ok(Some(caller.pointer.slot.into()));
        }

        // The return address is in a register, so `push_callers` will not come across it.
        self.push_caller(caller.pointer);
        if caller.pointer.address == vm.validated.normal_exit {
            return Ok(None);
        }
        // In `Flavour::Separate` the address was loaded from the top slot, which may not be cleared yet.
        Ok(Some(caller.slot + i32::from(flavour == Flavour::Separate)))
    }

    /// Whether the running function, at `site`, is passing over messages. `None` also means no.
    fn is_scanning_mailbox(&mut self, site: Site) -> Option<bool> {
        let (memory, vm) = (self.context.memory, self.vm);
        let address = site.pointer.address - u64::from(site.in_call);
        let module = self.module(site.pointer)?;
        let analysis = module.analysis(memory, vm, module.function(address)?)?;
        let receive = analysis.receives.iter().find(|receive| receive.is_in_loop(address))?;
        // C code under the loop's head takes in new signals, which is no part of a scan.
        let is_taking_signals = receive.head.contains(&address) && !self.record.native.is_empty();
        Some(
            !is_taking_signals
                && self.functions.mailbox_scans.is_scan(receive, address, self.record.header.vm.beam().identity.id),
        )
    }

    /// Checks that the stack was scanned from the right place, the first time that it is called.
    ///
    /// The Erlang stack pointer is in rsp, in a saved register or in the process's `stop`, and the other two may be
    /// stale. The eBPF program chose among them by matching a few bytes of code. `state` comes from the full analysis.
    fn check_stack_pointer(&mut self, state: State) -> Result<(), Stop> {
        if self.is_stack_pointer_checked {
            return Ok(());
        }
        self.is_stack_pointer_checked = true;

        let header = &self.record.header;
        let is_confirmed = if self.vm.global_code.flavour.uses_native_stack() {
            header.has(match state.in_runtime {
                None => flag::FROM_NATIVE_STACK,
                Some(SavedIn::Process) => flag::FROM_STOP,
                Some(SavedIn::Register) => flag::FROM_REGISTER,
            })
        } else {
            // If the register could not be recovered, the scan started from `stop`. That is right only if the code
            // saved the stack pointer there.
            !header.has(flag::REGISTER_LOST) || state.in_runtime == Some(SavedIn::Process)
        };
        if is_confirmed { Ok(()) } else { Err(Stop::StackPointerUnproved) }
    }

    /// The BIF that the call returning to `caller` asks a fragment of this `kind` to run. The call passes the BIF as a
    /// constant: its export entry for a light BIF, and its C function for a guard BIF.
    fn called_bif(&mut self, kind: FragmentKind, caller: Pointer) -> Option<Mfa> {
        let memory = self.context.memory;
        let vm = self.vm;
        let module = self.module(caller)?;
        let function = module.function(caller.address - 1)?;
        let argument = module.analysis(memory, vm, function)?.argument(caller.address)?;
        if kind == FragmentKind::LightBif {
            self.functions.export(memory, vm, argument)
        } else {
            vm.validated.bifs.get(&argument).copied()
        }
    }

    /// Whether the process is in the C code of `hibernate`, and so has no caller.
    ///
    /// Hibernation discards the whole stack, with the running function's own frame, and then collects garbage. That
    /// collection stores the stack's top and end together, so the length is right even while the heap's start is stale.
    fn is_hibernating(&self) -> bool {
        let header = &self.record.header;
        let is_in_c = !self.record.native.is_empty() && header.has(flag::FROM_STOP);
        is_in_c && header.vm.beam().stack_words <= EMPTY_STACK_WORDS
    }
}
