//! For `trace calls`: finds a function by the name that a user typed, and the places at which calls to it end.

use super::BeamVm;
use super::functions::Functions;
use super::module::{Instance, Module, RaisingBifs};
use crate::attach::Attached;
use crate::code::{Effect, Flavour, Flow, Instruction};
use crate::spellings::TypedName;
use crate::structures::{CodeIndex, Mfa, Ranges};
use beamsight_offsets::Field;
use beamsight_process::{CachedMemory, Memory, Result};
use beamsight_runtime::{Callee, Caller, ProbeTarget};
use beamsight_unwinder::probe::Owner;

/// How many similar names an error offers for a function that does not exist.
const MAX_SUGGESTIONS: usize = 4;

/// A remote call loads its export entry within this many instructions before the call, not counting padding.
const EXPORT_LOAD_DISTANCE: usize = 2;

/// A jump to a fragment with one of these in its name is a tail call. The other fragments that are jumped to raise an
/// exception or wait.
const TAIL_CALL_FRAGMENTS: [&str; 4] = ["apply", "fun", "bif", "nif"];

/// A value that changes with each load and each purge.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct CodeVersion {
    ranges: Ranges,
    /// The purge epoch, or 0 if it is not known.
    epoch: u64,
}

impl CodeVersion {
    fn read(memory: &dyn Memory, vm: &Attached) -> Option<Self> {
        let ranges = vm.validated.code_index.active_ranges(memory)?;
        let epoch = vm.validated.epoch.and_then(|address| memory.word(address, 0)).unwrap_or(0);
        Some(Self { ranges, epoch })
    }
}

impl BeamVm {
    /// Whether any module has been loaded or purged since the last call.
    pub(crate) fn has_code_changed(&mut self, memory: &dyn Memory) -> bool {
        let now = CodeVersion::read(memory, &self.vm);
        std::mem::replace(&mut self.traced_version, now) != now
    }

    /// The function named `callee` was entered with the return address `address`. Tells whether everything that returns
    /// there has been through that function. `None` if no call returns there.
    pub(crate) fn classify_caller(&mut self, address: u64, callee: &str, memory: &dyn Memory) -> Option<Caller> {
        let vm = &self.vm;
        // Only one call ever returns to the root of a process.
        if address == vm.validated.normal_exit {
            return Some(Caller::Direct);
        }
        let module = Module::copy(memory, vm, Instance::at(memory, vm, address)?, RaisingBifs::default())?;
        let function = module.function(address - 1)?;
        let instructions = vm.global_code.flavour.decode(memory, module.code(function))?;
        let index = instructions.iter().position(|call| call.end() == address && matches!(call.flow, Flow::Call(_)))?;
        let call = instructions[index];

        let called = if let Flow::Call(Some(target)) = call.flow {
            let local = module.function(target).filter(|&local| module.code(local).start == target);
            local.map(|local| module.name(local))
        } else {
            let before = instructions[..index].iter().rev().filter(|before| before.flow != Flow::Padding);
            before.take(EXPORT_LOAD_DISTANCE).find_map(|before| match before.effect {
                Effect::Constant { value, .. } => self.functions.export(memory, vm, value),
                _ => None,
            })
        };
        let mut name_of = |mfa| self.functions.name(memory, vm, mfa);
        // These calls are computed, but in any one server process each always leads to the same callback.
        let is_server_callback =
            name_of(module.name(function))?.starts_with("gen_server:try_handle_") && callee.contains("handle_");
        let is_direct = is_server_callback || called.and_then(name_of).is_some_and(|name| *name == *callee);
        Some(if is_direct { Caller::Direct } else { Caller::Any(call.address) })
    }

    /// The BIFs that `typed` names, and the functions that it names in each loaded instance of their module.
    pub(crate) fn find_callees(&mut self, typed: &str, code: ProbeTarget) -> Result<Vec<Callee>> {
        let vm = &self.vm;
        let memory = &CachedMemory::new(code.target);
        if vm.global_code.flavour == Flavour::Separate {
            return Err(code.missing(
                "its JIT does without the native stack, as OTP 24 and 25 do on musl, where calls cannot be paired",
            ));
        }
        let wanted = TypedName::new(typed);
        let release = vm.banner.release;
        let text = |atom| vm.validated.atoms.text(memory, atom);
        let is_in_wanted_module = |mfa: &Mfa| text(mfa.module).is_some_and(|module| wanted.may_be_in(&module, release));
        let is_wanted = |mfa: &Mfa| {
            let atoms = text(mfa.module).zip(text(mfa.function));
            atoms.is_some_and(|(module, function)| wanted.matches(&module, &function, mfa.arity, release))
        };
        let name_of = |functions: &mut Functions, mfa| functions.name(memory, vm, mfa).as_deref().unwrap_or("").into();
        let functions = &mut self.functions;

        let mut callees = Vec::new();
        let mut bifs: Vec<_> =
            vm.validated.bifs.iter().filter(|(_, mfa)| is_in_wanted_module(mfa) && is_wanted(mfa)).collect();
        bifs.sort_by_key(|(_, mfa)| mfa.arity);
        for &(&entry, &mfa) in &bifs {
            callees.push(Callee { name: name_of(functions, mfa), entry, is_native: true, ..Callee::default() });
        }

        let mut other_names = Vec::new();
        for instance in loaded_instances(vm, memory, &is_in_wanted_module) {
            // The copy stays in the cache, so that a purge cannot come between a record and the naming of it.
            let Some(module) = functions.instance(code.target, vm, instance) else { continue };
            let mfas = Vec::from_iter((0..module.function_count()).map(|function| module.name(function)));
            // A BIF's module has a stub with the BIF's name.
            let is_bif = |mfa: Mfa| bifs.iter().any(|&(_, &bif)| bif == mfa);
            for (function, mfa) in mfas.into_iter().enumerate().filter(|&(_, mfa)| !is_bif(mfa)) {
                let name = name_of(functions, mfa);
                if !is_wanted(&mfa) {
                    other_names.push(name);
                } else if let Some(module) = functions.instance(code.target, vm, instance) {
                    callees.extend(describe_callee(vm, code.target, instance, module, function, name));
                }
            }
        }
        if callees.is_empty() { Err(code.missing(why_not_found(typed, other_names))) } else { Ok(callees) }
    }
}

/// The error text for a name that matches no function. `other_names` are the functions that its module does have.
fn why_not_found(typed: &str, other_names: Vec<String>) -> String {
    let mut by_similarity: Vec<_> =
        other_names.into_iter().map(|name| (strsim::jaro_winkler(&name, typed), name)).collect();
    by_similarity.sort_by(|(first, _), (second, _)| second.total_cmp(first));
    let near = Vec::from_iter(by_similarity.into_iter().take(MAX_SUGGESTIONS).map(|(_, name)| name)).join(", ");
    if !near.is_empty() {
        format!("it has no function `{typed}`; did you mean {near}?")
    } else if typed.contains([':', '.']) {
        format!("the module of `{typed}` is not loaded")
    } else {
        format!("`{typed}` has no module: write m:f/1 or Mod.f/1")
    }
}

/// The loaded modules whose first function passes `is_wanted`. A module may have two instances, its old and its
/// current.
fn loaded_instances(vm: &Attached, memory: &dyn Memory, is_wanted: &dyn Fn(&Mfa) -> bool) -> Vec<Instance> {
    let layout = &vm.validated.layout;
    let ranges = vm.validated.code_index.active_ranges(memory).unwrap_or_default();
    let instance = |index| {
        let range = CodeIndex::range(memory, ranges.array, index).filter(|range| !range.is_empty())?;
        let first_code_info = memory.word(range.start, layout[Field::HeaderFunctions])?;
        let first_function = Mfa::read(memory, first_code_info, layout[Field::CodeInfoMfa])?;
        if is_wanted(&first_function) { Instance::at(memory, vm, range.start) } else { None }
    };
    (0..ranges.count).filter_map(instance).collect()
}

/// Finds the entry, the exits and the local callers of `function`. `None` if the module was purged while it was read.
fn describe_callee(
    vm: &Attached,
    memory: &dyn Memory,
    instance: Instance,
    module: &Module,
    function: usize,
    name: String,
) -> Option<Callee> {
    let flavour = vm.global_code.flavour;
    let decode = |function| flavour.decode(memory, module.code(function)).unwrap_or_default();
    let fragment = |target| vm.global_code.fragment(flavour.veneer_target(memory, target).unwrap_or(target));
    let span = module.code(function);
    let instructions = decode(function);

    let is_tail_call = |instruction: &Instruction| match instruction.flow {
        Flow::Jump(Some(target)) if span.contains(&target) => false,
        Flow::Jump(target) => target
            .and_then(fragment)
            .is_none_or(|fragment| TAIL_CALL_FRAGMENTS.iter().any(|part| fragment.name.contains(part))),
        _ => false,
    };
    // A process that has no reductions left branches to a fragment just before `ret`. Every call passes that branch.
    let exit = |[before, last]: &[Instruction; 2]| {
        let may_yield = matches!(before.flow, Flow::Branch(target) if fragment(target).is_some());
        (last.flow == Flow::Return).then_some(if may_yield { before.address } else { last.address })
    };
    let has_tail_call = instructions.iter().any(is_tail_call);
    let exits = if has_tail_call { None } else { Some(instructions.array_windows().filter_map(exit).collect()) };
    let calls_itself_last = instructions.iter().any(|instruction| instruction.flow == Flow::Jump(Some(span.start)));
    let callers = (0..module.function_count())
        .flat_map(decode)
        .filter(|instruction| instruction.flow == Flow::Call(Some(span.start)))
        .map(|call| call.end())
        .collect();

    // By these words the eBPF program checks that the address still belongs to this function.
    let layout = &vm.validated.layout;
    let mfa_address = span.start - u64::from(layout[Field::CodeInfoSize]) + u64::from(layout[Field::CodeInfoMfa]);
    let mfa = memory.words(mfa_address, 3)?.try_into().ok()?;
    let md5_pointer_address = instance.start + u64::from(layout[Field::HeaderMd5]);
    let md5_address = memory.word(md5_pointer_address, 0)?;
    let owner = Owner { mfa_address, mfa, md5_pointer_address, md5_address, md5: memory.word(md5_address, 0)? };

    instance.end_if_loaded(memory, vm)?;
    Some(Callee { name, entry: span.start, owner, is_native: false, exits, calls_itself_last, callers })
}
