//! The JIT's own code: the global fragments that all modules share, and a few stubs.
//!
//! It never changes, so it is copied and analysed once.

use super::gdb::Symbols;
use crate::code::{Analysis, Effect, Flavour, Flow, Instruction, Unit};
use beamsight_offsets::Arch;
use beamsight_process::{CachedMemory, Memory, ReadBudget};
use std::ops::Range;

/// A VM has about 150, of under 64 KiB together.
const MAX_FRAGMENTS: usize = 1024;
const MAX_FRAGMENT_BYTES: u64 = 1 << 20;

/// The fragment that a function's prologue leads to while the VM traces it.
pub(crate) const BREAKPOINT: &str = "generic_bp_local";

/// How a fragment is entered, and so where its Erlang caller is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Called, or jumped to in place of a function. The analysis of its code finds the return address.
    Called,
    /// Called, with a BIF's export entry as its fourth argument.
    LightBif,
    /// Called, with a BIF's C function as its fourth argument.
    GuardBif,
    Collector,
    /// Jumped to by a BIF's or NIF's stub. The process's `current` says whose.
    Bif,
    Nif,
    /// Jumped to, with every frame on the stack complete.
    Jumped,
    /// Raises an exception: as `Jumped`, but control never comes back.
    Raises,
    /// Switches processes.
    Scheduler,
}

impl Role {
    fn of(name: &str) -> Role {
        match name {
            "call_light_bif_shared" => Role::LightBif,
            "i_bif_body_shared" | "i_bif_guard_shared" => Role::GuardBif,
            "garbage_collect" => Role::Collector,
            "call_bif_shared" => Role::Bif,
            "call_nif_shared" => Role::Nif,
            "bif_nif_epilogue" | "call_nif_yield_helper" | "dispatch_bif" | "dispatch_nif" | "i_load_nif_shared" => {
                Role::Jumped
            }
            "raise_exception_shared" | "process_exit" | "i_func_info_shared" => Role::Raises,
            // Their names in OTP 24.
            "handle_error_shared" | "error_action_code" => Role::Raises,
            "process_main" | "context_switch" | "context_switch_simplified" | "do_schedule" => Role::Scheduler,
            "i_test_yield_shared" | "dispatch_return" => Role::Scheduler,
            _ => Role::Called,
        }
    }
}

pub(crate) struct Fragment {
    /// Without its `global::`.
    pub name: String,
    pub span: Range<u64>,
    pub role: Role,
    pub analysis: Analysis,
    returns: bool,
}

pub(crate) struct OwnCode {
    pub flavour: Flavour,
    /// Ascending.
    pub fragments: Vec<Fragment>,
    /// Named as functions are: `erts_beamasm:normal_exit/0`.
    pub stubs: Symbols,
}

impl OwnCode {
    pub(super) fn analyse(memory: &dyn Memory, arch: Arch, fragments: Symbols, mut stubs: Symbols) -> Option<Self> {
        let bytes = ReadBudget::new(MAX_FRAGMENT_BYTES);
        fragments.iter().try_for_each(|(_, span)| bytes.spend(span.end.saturating_sub(span.start)))?;
        (fragments.len().max(stubs.len()) <= MAX_FRAGMENTS).then_some(())?;
        let memory = &CachedMemory::new(memory);
        let mut fragments: Vec<_> = (fragments.into_iter().filter(|(_, span)| !span.is_empty()))
            .map(|(name, span)| {
                let name = name.trim_start_matches("global::");
                Fragment {
                    name: name.into(),
                    span,
                    role: Role::of(name),
                    analysis: Analysis::default(),
                    returns: false,
                }
            })
            .collect();
        fragments.sort_by_key(|fragment| fragment.span.start);
        // In OTP 24 a stub's first instructions count as its prologue.
        stubs.iter_mut().for_each(|(name, _)| name.truncate(name.trim_end_matches("-CodeInfoPrologue").len()));
        stubs.retain(|(name, span)| name.ends_with(|last: char| last.is_ascii_digit()) && !span.is_empty());
        stubs.sort_by_key(|(_, span)| span.start);
        let span =
            |name: &str| fragments.iter().find(|fragment| fragment.name == name).map(|fragment| fragment.span.clone());
        let flavour = Flavour::detect(arch, memory, &span)?;

        let mut own = Self { flavour, fragments, stubs };
        for index in 0..own.fragments.len() {
            let fragment_returns = &|address| own.fragment(address).map(|_| true);
            let unit = Unit {
                flavour,
                code: memory,
                span: own.fragments[index].span.clone(),
                fragment_returns,
                raises: &|_, _| false,
            };
            own.fragments[index].analysis = Analysis::new(&unit)?;
        }
        // A fragment returns if any of its exits does.
        while let Some(index) = own.fragments.iter().position(|fragment| {
            let returns = |exit: &Option<u64>| exit.is_none_or(|target| own.fragment_returns(target) != Some(false));
            !fragment.returns
                && !matches!(fragment.role, Role::Raises | Role::Scheduler)
                && fragment.analysis.exits.iter().any(returns)
        }) {
            own.fragments[index].returns = true;
        }
        Some(own)
    }

    pub fn fragment(&self, address: u64) -> Option<&Fragment> {
        let index = self.fragments.partition_point(|fragment| fragment.span.end <= address);
        self.fragments.get(index).filter(|fragment| fragment.span.start <= address)
    }

    pub fn fragment_returns(&self, address: u64) -> Option<bool> {
        self.fragment(address).map(|fragment| fragment.returns)
    }

    pub fn stub(&self, address: u64) -> Option<&str> {
        self.stubs.iter().find(|(_, span)| span.contains(&address)).map(|(name, _)| name.as_str())
    }

    /// In OTP 24 `normal_exit` has no name of its own: it is the tail of the stub that starts a process.
    pub(super) fn name_normal_exit(&mut self, address: u64) {
        if let Some(index) =
            self.stubs.iter().position(|(name, span)| span.contains(&address) && !name.ends_with("exit/0"))
        {
            let end = std::mem::replace(&mut self.stubs[index].1.end, address);
            self.stubs.insert(index + 1, ("erts_internal:normal_exit/0".into(), address..end));
        }
    }

    pub fn named(&self, name: &str) -> Option<&Fragment> {
        self.fragments.iter().find(|fragment| fragment.name == name)
    }

    /// From the first fragment's start to the last's end, and likewise for the stubs.
    pub(super) fn extents(&self) -> Option<(Range<u64>, Range<u64>)> {
        let fragments = self.fragments.first()?.span.start..self.fragments.last()?.span.end;
        Some((fragments, self.stubs.first()?.1.start..self.stubs.last()?.1.end))
    }

    /// The scheduler loop, with its entry points, which follow it as fragments of their own.
    pub(super) fn process_main(&self) -> Option<Range<u64>> {
        let from_main = self.fragments.iter().skip_while(|fragment| fragment.name != "process_main");
        let last = from_main.take_while(|fragment| fragment.role == Role::Scheduler).last()?;
        Some(self.named("process_main")?.span.start..last.span.end)
    }

    pub(super) fn instructions(&self, memory: &dyn Memory, name: &str) -> Vec<Instruction> {
        let span = if name == "process_main" {
            self.process_main()
        } else {
            self.named(name).map(|fragment| fragment.span.clone())
        };
        span.and_then(|span| self.flavour.decode(memory, span)).unwrap_or_default()
    }

    /// The address of `erts_schedule`: the function whose result `process_main` runs.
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

    /// The constants that a fragment loads, the last first.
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
            let own = OwnCode::analyse(&memory, Arch::Aarch64, vec![("f".into(), 0..bytes); count], Vec::new());
            own.map(|own| own.fragments.len())
        };
        assert_eq!([(1024, 4), (1025, 4), (2, 1 << 20)].map(analysed), [Some(1024), None, None]);
    }
}
