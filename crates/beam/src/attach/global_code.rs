//! The JIT's global code, which belongs to no module. Messages to the user call it "the JIT's own code".
//!
//! It has two parts. *Fragments* are the routines that all modules share, such as the one that calls a BIF. *Stubs* are
//! a few small functions that only the VM itself returns or jumps to, such as `normal_exit`. Neither ever changes, so
//! both are analysed once, at attach.

use super::gdb::Symbols;
use crate::code::{Analysis, Effect, Flavour, Flow, Instruction, Unit};
use beamsight_offsets::Arch;
use beamsight_process::{CachedMemory, Memory, ReadBudget};
use std::ops::Range;

/// The limits on the fragments' number and on their total size. A VM has about 150, of under 64 KiB together.
const MAX_FRAGMENTS: usize = 1024;
const MAX_FRAGMENT_BYTES: u64 = 1 << 20;

/// The fragment that a function's prologue leads to while the VM traces that function.
pub(crate) const BREAKPOINT_FRAGMENT: &str = "generic_bp_local";

/// The fragment that a `receive` calls for each message.
pub(crate) const FETCH_FRAGMENT: &str = "i_loop_rec_shared";

/// How a fragment is entered, which decides where its Erlang caller is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FragmentKind {
    /// Called, or jumped to in place of a function. The analysis of its code finds the return address.
    Called,
    /// Called, with a BIF's export entry as its fourth argument.
    LightBif,
    /// Called, with a BIF's C function as its fourth argument.
    GuardBif,
    /// Called to collect garbage. It saves its return address in the process's `i`.
    Collector,
    /// Jumped to from a BIF's entry. The process's `current` says which BIF.
    Bif,
    /// The same for a NIF.
    Nif,
    /// Jumped to, with every frame on the stack complete.
    Jumped,
    /// Raises an exception. It is like `Jumped`, but control never comes back.
    Raises,
    /// Part of the scheduler's loop, which switches processes.
    Scheduler,
}

impl FragmentKind {
    /// Whether such a fragment has a return address.
    pub fn is_called(self) -> bool {
        matches!(self, Self::Called | Self::LightBif | Self::GuardBif | Self::Collector)
    }

    fn of(name: &str) -> FragmentKind {
        match name {
            "call_light_bif_shared" => FragmentKind::LightBif,
            "i_bif_body_shared" | "i_bif_guard_shared" => FragmentKind::GuardBif,
            "garbage_collect" => FragmentKind::Collector,
            "call_bif_shared" => FragmentKind::Bif,
            "call_nif_shared" => FragmentKind::Nif,
            "bif_nif_epilogue" | "call_nif_yield_helper" | "dispatch_bif" | "dispatch_nif" | "i_load_nif_shared" => {
                FragmentKind::Jumped
            }
            "raise_exception_shared" | "process_exit" | "i_func_info_shared" => FragmentKind::Raises,
            // Their names in OTP 24.
            "handle_error_shared" | "error_action_code" => FragmentKind::Raises,
            "process_main" | "context_switch" | "context_switch_simplified" | "do_schedule" => FragmentKind::Scheduler,
            "i_test_yield_shared" | "dispatch_return" => FragmentKind::Scheduler,
            _ => FragmentKind::Called,
        }
    }
}

pub(crate) struct Fragment {
    /// Without the prefix `global::`.
    pub name: String,
    pub span: Range<u64>,
    pub kind: FragmentKind,
    pub analysis: Analysis,
    /// Whether control can come back from it to its caller.
    returns: bool,
}

impl Fragment {
    /// Its name in a profile, which is the VM's own name for it.
    pub fn frame_name(&self) -> String {
        format!("global::{}", self.name)
    }
}

pub(crate) struct GlobalCode {
    pub flavour: Flavour,
    /// By ascending address.
    pub fragments: Vec<Fragment>,
    /// By ascending address. They are named as functions are: `erts_beamasm:normal_exit/0`.
    pub stubs: Symbols,
    /// The code after the last stub. On aarch64 it has the veneers through which the stubs call C.
    pub stubs_footer: Range<u64>,
}

impl GlobalCode {
    /// Detects the flavour and analyses each fragment. `None` if that fails, or the symbols exceed the limits.
    pub(super) fn analyse(memory: &dyn Memory, arch: Arch, symbols: Symbols, stubs: Symbols) -> Option<Self> {
        let mut code = Self::unread(arch, symbols, stubs)?;
        let memory = &CachedMemory::new(memory);
        let flavour = Flavour::detect(arch, memory, &|name| code.named(name).map(|fragment| fragment.span.clone()))?;
        code.flavour = flavour;
        for index in 0..code.fragments.len() {
            // Which fragments return is known only after this, so for now all are taken to.
            let fragment_returns = &|address| code.fragment(address).map(|_| true);
            let span = code.fragments[index].span.clone();
            let unit =
                Unit { flavour, code: memory, span, fragment_returns, raises: &|_, _| false, fetches_message: None };
            code.fragments[index].analysis = Analysis::new(&unit)?;
        }
        code.mark_returning_fragments();
        Some(code)
    }

    /// Has only the names and the addresses, which is all that a core without the JIT's code gives. With no analysis no stack
    /// is walked through it, so its flavour does not matter.
    pub(super) fn unread(arch: Arch, symbols: Symbols, mut stubs: Symbols) -> Option<Self> {
        let bytes = ReadBudget::new(MAX_FRAGMENT_BYTES);
        for (_, span) in &symbols {
            bytes.spend(span.end.saturating_sub(span.start))?;
        }
        if symbols.len().max(stubs.len()) > MAX_FRAGMENTS {
            return None;
        }

        let mut fragments = Vec::new();
        for (name, span) in symbols.into_iter().filter(|(_, span)| !span.is_empty()) {
            let name = name.trim_start_matches("global::");
            let kind = FragmentKind::of(name);
            fragments.push(Fragment { name: name.into(), span, kind, analysis: Analysis::default(), returns: false });
        }
        fragments.sort_by_key(|fragment| fragment.span.start);

        // In OTP 24 a stub's first instructions are listed as its prologue.
        for (name, _) in &mut stubs {
            name.truncate(name.trim_end_matches("-CodeInfoPrologue").len());
        }
        let footer = stubs.iter().find(|(name, _)| name.ends_with("::codeFooter"));
        let stubs_footer = footer.map_or(0..0, |(_, span)| span.clone());
        // A stub's name ends in its arity. The other symbols are the header and footer around the stubs.
        stubs.retain(|(name, span)| name.ends_with(|last: char| last.is_ascii_digit()) && !span.is_empty());
        stubs.sort_by_key(|(_, span)| span.start);

        let flavour = if arch == Arch::Aarch64 { Flavour::Aarch64 } else { Flavour::Separate };
        Some(Self { flavour, fragments, stubs, stubs_footer })
    }

    /// A fragment returns if any of its exits does. An exit may be a jump to another fragment, so this goes on until it
    /// finds no more.
    fn mark_returning_fragments(&mut self) {
        loop {
            let returns = |exit: &Option<u64>| exit.is_none_or(|target| self.fragment_returns(target) != Some(false));
            let newly_found = self.fragments.iter().position(|fragment| {
                !fragment.returns
                    && !matches!(fragment.kind, FragmentKind::Raises | FragmentKind::Scheduler)
                    && fragment.analysis.exits.iter().any(returns)
            });
            let Some(index) = newly_found else { return };
            self.fragments[index].returns = true;
        }
    }

    /// Whether `address` is in a fragment, in a stub or in the stubs' footer.
    pub fn contains(&self, address: u64) -> bool {
        self.fragment(address).is_some() || self.stub(address).is_some() || self.stubs_footer.contains(&address)
    }

    /// The fragment that holds `address`.
    pub fn fragment(&self, address: u64) -> Option<&Fragment> {
        let index = self.fragments.partition_point(|fragment| fragment.span.end <= address);
        self.fragments.get(index).filter(|fragment| fragment.span.start <= address)
    }

    /// Whether control can come back from the fragment that holds `address`. `None` if no fragment does.
    pub fn fragment_returns(&self, address: u64) -> Option<bool> {
        self.fragment(address).map(|fragment| fragment.returns)
    }

    /// The name of the stub that holds `address`.
    pub fn stub(&self, address: u64) -> Option<&str> {
        self.stubs.iter().find(|(_, span)| span.contains(&address)).map(|(name, _)| name.as_str())
    }

    /// In OTP 24 `normal_exit` has no name of its own: it is the tail of the stub that starts a process. This
    /// splits that stub in two at `address`, so that all releases look alike.
    pub(super) fn name_normal_exit(&mut self, address: u64) {
        if let Some(index) =
            self.stubs.iter().position(|(name, span)| span.contains(&address) && !name.ends_with("exit/0"))
        {
            let end = std::mem::replace(&mut self.stubs[index].1.end, address);
            self.stubs.insert(index + 1, ("erts_internal:normal_exit/0".into(), address..end));
        }
    }

    /// The fragment with this name, which has no `global::`.
    pub fn named(&self, name: &str) -> Option<&Fragment> {
        self.fragments.iter().find(|fragment| fragment.name == name)
    }

    /// From the first fragment's start to the last's end, and likewise for the stubs with their footer.
    pub(super) fn extents(&self) -> Option<(Range<u64>, Range<u64>)> {
        let fragments = self.fragments.first()?.span.start..self.fragments.last()?.span.end;
        Some((fragments, self.stubs.first()?.1.start..self.stubs.last()?.1.end.max(self.stubs_footer.end)))
    }

    /// The scheduler loop, with its entry points, which follow it as fragments of their own.
    pub(super) fn process_main(&self) -> Option<Range<u64>> {
        let from_main = self.fragments.iter().skip_while(|fragment| fragment.name != "process_main");
        let last = from_main.take_while(|fragment| fragment.kind == FragmentKind::Scheduler).last()?;
        Some(self.named("process_main")?.span.start..last.span.end)
    }

    /// The instructions of the fragment with this name. Those of `process_main` include its entry points.
    pub(super) fn instructions(&self, memory: &dyn Memory, name: &str) -> Vec<Instruction> {
        let span = if name == "process_main" {
            self.process_main()
        } else {
            self.named(name).map(|fragment| fragment.span.clone())
        };
        span.and_then(|span| self.flavour.decode(memory, span)).unwrap_or_default()
    }

    /// The address of `erts_schedule`: the function whose result `process_main` takes as the next process to run.
    pub(super) fn schedule_function(&self, memory: &dyn Memory) -> Option<u64> {
        let target = self.instructions(memory, "process_main").windows(2).find_map(|pair| {
            match (pair[0].flow, pair[1].effect) {
                (Flow::Call(target), Effect::SetProcess) => target,
                _ => None,
            }
        })?;
        let veneer = self.fragment(target).and_then(|_| self.flavour.veneer_target(memory, target));
        Some(veneer.unwrap_or(target))
    }

    /// The constants that the fragment with this name loads, starting with the last.
    pub(super) fn constants(&self, memory: &dyn Memory, name: &str) -> Vec<u64> {
        let constant = |instruction: &Instruction| {
            if let Effect::Constant { value, .. } = instruction.effect { Some(value) } else { None }
        };
        self.instructions(memory, name).iter().rev().filter_map(constant).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_process::Image;

    #[test]
    fn fragments_are_limited_in_number_and_in_their_sum() {
        let memory = Image { start: 0, bytes: vec![0; 1 << 20] };
        let analysed = |(count, bytes)| {
            let code = GlobalCode::analyse(&memory, Arch::Aarch64, vec![("f".into(), 0..bytes); count], Vec::new());
            code.map(|code| code.fragments.len())
        };
        assert_eq!([(1024, 4), (1025, 4), (2, 1 << 20)].map(analysed), [Some(1024), None, None]);
    }

    #[test]
    fn the_veneers_after_the_last_stub_are_global_code_and_no_stub() {
        let memory = Image { start: 0, bytes: vec![0; 64] };
        let stubs = vec![("erts_beamasm:return_trace/0".into(), 16..32), ("erts_beamasm::codeFooter".into(), 32..48)];
        let code = GlobalCode::analyse(&memory, Arch::Aarch64, vec![("f".into(), 0..4)], stubs).unwrap();
        assert_eq!(code.extents(), Some((0..4, 16..48)));
        assert_eq!([40, 48].map(|address| (code.contains(address), code.stub(address))), [(true, None), (false, None)]);
    }
}
