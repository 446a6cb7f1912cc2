//! Finding a function by the name that it is printed with, and the places at which its calls end.

use super::BeamVm;
use super::module::{Instance, Module};
use crate::attach::Attached;
use crate::code::{Effect, Flavour, Flow, Instruction};
use crate::spellings::Typed;
use crate::structures::{CodeIndex, Mfa};
use beamsight_offsets::Field;
use beamsight_process::Result;
use beamsight_process::{CachedMemory, Memory};
use beamsight_runtime::{Callee, Caller, ProbeTarget};
use beamsight_unwinder::probe::Owner;

const SUGGESTIONS: usize = 4;

impl BeamVm {
    /// It changes with each load and purge.
    pub fn code_version(&self, memory: &dyn Memory) -> Option<[u64; 3]> {
        let (array, count) = self.vm.validated.code_index.active_ranges(memory)?;
        Some([array, count.into(), self.vm.validated.epoch.and_then(|address| memory.word(address, 0)).unwrap_or(0)])
    }

    pub fn caller(&mut self, address: u64, callee: &str, memory: &dyn Memory) -> Option<Caller> {
        let vm = &self.vm;
        // Only one call ever returns to the root of a process.
        if address == vm.validated.normal_exit {
            return Some(Caller::Direct);
        }
        let module = Module::copy(memory, vm, Instance::at(memory, vm, address)?.0)?;
        let function = module.function(address - 1)?;
        let instructions = vm.own_code.flavour.decode(memory, module.code(vm, function))?;
        let index = instructions.iter().position(|it| it.end() == address && matches!(it.flow, Flow::Call(_)))?;
        let called =
            match instructions[index].flow {
                Flow::Call(Some(target)) => {
                    module.function(target).filter(|&it| module.code(vm, it).start == target).map(|it| module.name(it))
                }
                // A remote call has just loaded its export entry.
                _ => instructions[..index].iter().rev().filter(|it| it.flow != Flow::Padding).take(2).find_map(|it| {
                    match it.effect {
                        Effect::Constant { value, .. } => self.functions.export(memory, vm, value),
                        _ => None,
                    }
                }),
            };
        let mut named = |mfa| self.functions.name(memory, vm, mfa);
        // There a server always calls the same callback.
        let is_server =
            named(module.name(function))?.starts_with("gen_server:try_handle_") && callee.contains("handle_");
        let is_direct = is_server || called.and_then(named).is_some_and(|name| *name == *callee);
        Some(if is_direct { Caller::Direct } else { Caller::Any(instructions[index].address) })
    }

    /// The BIFs that have this name, and the functions in each loaded instance of their module.
    pub fn callees(&mut self, typed: &str, code: ProbeTarget) -> Result<Vec<Callee>> {
        let (vm, memory) = (&self.vm, &CachedMemory::new(code.target));
        if vm.own_code.flavour == Flavour::Separate {
            return Err(code.missing(
                "its JIT does without the native stack, as OTP 24 and 25 do on musl, where calls cannot be paired",
            ));
        }
        let (wanted, release, text) =
            (Typed::new(typed), vm.banner.release, |atom| vm.validated.atoms.text(memory, atom));
        let is_its = |mfa: &Mfa| text(mfa.module).is_some_and(|module| wanted.may_be_in(&module, release));
        let is_wanted = |mfa: &Mfa| {
            let atoms = text(mfa.module).zip(text(mfa.function));
            atoms.is_some_and(|(module, function)| wanted.names(&module, &function, mfa.arity, release))
        };
        let mut named = |mfa| self.functions.name(memory, vm, mfa).map(|name| name.to_string()).unwrap_or_default();

        let mut bifs = Vec::from_iter(vm.validated.bifs.iter().filter(|(_, mfa)| is_its(mfa) && is_wanted(mfa)));
        bifs.sort_by_key(|(_, mfa)| mfa.arity);
        let bif =
            |&(&entry, &mfa): &(&u64, &Mfa)| Callee { name: named(mfa), entry, is_native: true, ..Callee::default() };
        let (mut callees, mut others) = (Vec::from_iter(bifs.iter().map(bif)), Vec::new());
        for instance in instances(vm, memory, &is_its) {
            let Some(module) = Module::copy(code.target, vm, instance) else { continue };
            for function in 0..module.count() {
                match module.name(function) {
                    // A BIF's module has a stub of its name.
                    mfa if bifs.iter().any(|(_, own)| **own == mfa) => {}
                    mfa if is_wanted(&mfa) => {
                        callees.extend(callee(vm, code.target, instance, &module, function, named(mfa)))
                    }
                    mfa => others.push((strsim::jaro_winkler(&named(mfa), typed), named(mfa))),
                }
            }
        }
        others.sort_by(|first, second| second.0.total_cmp(&first.0));
        let near = Vec::from_iter(others.into_iter().take(SUGGESTIONS).map(|(_, name)| name)).join(", ");
        match (callees.is_empty(), near.is_empty()) {
            (false, _) => Ok(callees),
            (true, true) if !typed.contains([':', '.']) => {
                Err(code.missing(format!("`{typed}` has no module: write m:f/1 or Mod.f/1")))
            }
            (true, true) => Err(code.missing(format!("the module of `{typed}` is not loaded"))),
            (true, false) => Err(code.missing(format!("it has no function `{typed}`; did you mean {near}?"))),
        }
    }
}

fn instances(vm: &Attached, memory: &dyn Memory, is_its: &dyn Fn(&Mfa) -> bool) -> Vec<Instance> {
    let (layout, (array, count)) =
        (&vm.validated.layout, vm.validated.code_index.active_ranges(memory).unwrap_or_default());
    let instance = |index| {
        let range = CodeIndex::range(memory, array, index).filter(|range| !range.is_empty())?;
        Mfa::read(memory, memory.word(range.start, layout[Field::HeaderFunctions])?, layout[Field::CodeInfoMfa])
            .filter(is_its)?;
        Some(Instance::at(memory, vm, range.start)?.0)
    };
    (0..count).filter_map(instance).collect()
}

/// `None` if the module was purged while it was read.
fn callee(
    vm: &Attached,
    memory: &dyn Memory,
    instance: Instance,
    module: &Module,
    function: usize,
    name: String,
) -> Option<Callee> {
    let decode = |function| vm.own_code.flavour.decode(memory, module.code(vm, function)).unwrap_or_default();
    let (span, instructions) = (module.code(vm, function), decode(function));
    let fragment = |target| vm.own_code.fragment(vm.own_code.flavour.veneer_target(memory, target).unwrap_or(target));
    // The other jumps to fragments raise an exception or wait.
    let is_tail_call = |instruction: &Instruction| match instruction.flow {
        Flow::Jump(Some(target)) if span.contains(&target) => false,
        Flow::Jump(target) => target
            .and_then(fragment)
            .is_none_or(|it| ["apply", "fun", "bif", "nif"].iter().any(|part| it.name.contains(part))),
        _ => false,
    };
    // A return that has no reductions left branches away just before.
    let exit = |[before, last]: &[Instruction; 2]| {
        let yields = matches!(before.flow, Flow::Branch(target) if fragment(target).is_some());
        (last.flow == Flow::Return).then_some(if yields { before.address } else { last.address })
    };
    let exits =
        (!instructions.iter().any(is_tail_call)).then(|| instructions.array_windows().filter_map(exit).collect());
    let calls =
        (0..module.count()).flat_map(decode).filter(|instruction| instruction.flow == Flow::Call(Some(span.start)));
    let calls_itself_last = instructions.iter().any(|it| it.flow == Flow::Jump(Some(span.start)));
    let callers = calls.map(|call| call.end()).collect();

    let layout = &vm.validated.layout;
    let mfa_address = span.start - u64::from(layout[Field::CodeInfoSize]) + u64::from(layout[Field::CodeInfoMfa]);
    let md5_pointer_address = instance.start + u64::from(layout[Field::HeaderMd5]);
    let (mfa, md5_address) = (memory.words(mfa_address, 3)?.try_into().ok()?, memory.word(md5_pointer_address, 0)?);
    let owner = Owner { mfa_address, mfa, md5_pointer_address, md5_address, md5: memory.word(md5_address, 0)? };
    instance.loaded(memory, vm)?;
    Some(Callee { name, entry: span.start, owner, is_native: false, exits, calls_itself_last, callers })
}
