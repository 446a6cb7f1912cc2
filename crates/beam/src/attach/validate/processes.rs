//! Validates the fields of a `Process` that stacks need, and finds the process that purges code.

use super::{Validation, ValidationError, Validator, VmView, singles, words_below};
use crate::code::{Access, Effect};
use crate::structures::{Atoms, Layout, Mfa, NIL, is_atom, is_pid};
use beamsight_offsets::Field;
use beamsight_process::Memory;
use beamsight_unwinder::beam::MAX_PROCESS_BYTES;
use std::collections::BTreeSet;

/// The eBPF program copies at most this much of a process, so no field may lie further in.
pub(super) const PROCESS_BYTES: u32 = MAX_PROCESS_BYTES as u32;

/// The system processes have small stacks.
const MAX_IDLE_STACK_BYTES: u64 = 1 << 20;

/// No system process gets as far as this many reductions.
const MAX_REDUCTIONS: u64 = 1 << 44;

pub(super) struct Found {
    /// The address of the process `erts_code_purger`.
    pub purger: u64,
    /// The continuation pointer at the root of every stack.
    pub normal_exit: u64,
}

pub(super) fn fields(view: &VmView, validator: &mut Validator, atoms: &Atoms) -> Validation<Found> {
    let VmView { memory, global_code, .. } = *view;
    if view.has_code {
        fields_in_fragments(view, validator)?;
    }
    let processes = system_processes(view, &validator.layout);

    // Every process has an MFA as its initial call, and one of these is the purger's.
    let is_purger =
        |mfa: Mfa| mfa.arity == 0 && atoms.text(memory, mfa.module).is_some_and(|module| module == "erts_code_purger");
    let purger = validator.fields([Field::ProcessInitial], singles(words_below(PROCESS_BYTES)), |[offset]| {
        let initial: Vec<Mfa> =
            processes.iter().map(|&process| Mfa::read(memory, process, offset)).collect::<Option<_>>()?;
        processes.iter().zip(initial).find(|&(_, mfa)| is_purger(mfa)).map(|(&process, _)| process)
    })?;

    // A stack reaches from `stop` to `hend`, and its last word points to a stub.
    let stop = validator.layout[Field::ProcessStop];
    let hend = validator.field(Field::ProcessHend, words_below(PROCESS_BYTES), |offset| {
        let ends_in_stub = |process| {
            let top = memory.word(process, stop)?;
            let end = memory.word(process, offset)?;
            let is_small = end.checked_sub(top)? < MAX_IDLE_STACK_BYTES;
            Some(is_small && global_code.stub(memory.word(end.checked_sub(8)?, 0)?).is_some())
        };
        offset < PROCESS_BYTES && processes.iter().all(|&process| ends_in_stub(process) == Some(true))
    })?;
    let last_word = memory.word(purger, hend).and_then(|end| memory.word(end - 8, 0));
    let normal_exit = last_word.ok_or(ValidationError("the root of a stack".into()))?;

    // The distance from `heap` to `hend`, in words, is in another field of the process. Until a first collection
    // `high_water` passes this test too, so the only candidate is the word before `hend`.
    validator.field(Field::ProcessHeap, hend.checked_sub(8), |offset| {
        let has_its_size = |process| {
            let bytes = memory.word(process, hend)?.checked_sub(memory.word(process, offset)?)?;
            Some(bytes > 0 && memory.words(process, PROCESS_BYTES as usize / 16)?.contains(&(bytes / 8)))
        };
        offset < PROCESS_BYTES && processes.iter().all(|&process| has_its_size(process) == Some(true))
    })?;

    reductions(view, validator, &processes, purger)?;
    Ok(Found { purger, normal_exit })
}

/// Validates the fields whose offsets the JIT has compiled into its fragments. Each is the first access of its kind in
/// one fragment.
fn fields_in_fragments(view: &VmView, validator: &mut Validator) -> Validation<()> {
    let mut validate = |field, fragment, is_wanted: &dyn Fn(&Access) -> bool| {
        let instructions = view.global_code.instructions(view.memory, fragment);
        let used = instructions.into_iter().find_map(|instruction| match instruction.effect {
            Effect::Field(access) if is_wanted(&access) => Some(access.offset),
            _ => None,
        });
        validator.field(field, used, |offset| Some(offset) == used && offset < PROCESS_BYTES)
    };
    let stores_word = |access: &Access| access.store && access.bytes == 8 && !access.stack_pointer;
    validate(Field::ProcessStop, "process_main", &|access| access.stack_pointer && !access.store)?;
    validate(Field::ProcessPc, "garbage_collect", &stores_word)?;
    validate(Field::ProcessCurrent, "call_bif_shared", &stores_word)?;
    validate(Field::ProcessState, "process_main", &|access| !access.store && access.bytes == 4)?;
    Ok(())
}

/// The VM's permanent system processes, which are those that its global variables point to.
fn system_processes(view: &VmView, layout: &Layout) -> Vec<u64> {
    let VmView { memory, globals, mappings, .. } = *view;
    let pointers: BTreeSet<u64> =
        globals.iter().map(|(_, word)| word).filter(|&word| word % 8 == 0 && word >> 16 != 0).collect();
    let is_on_c_heap = |address: &u64| {
        !globals.contains(*address)
            && mappings.find(*address).is_some_and(|region| region.readable && !region.executable)
    };
    // A process starts with its pid.
    let mut processes: Vec<u64> = pointers
        .into_iter()
        .filter(is_on_c_heap)
        .filter(|&address| memory.word(address, 0).is_some_and(is_pid))
        .collect();
    // Each of these processes has a stack, and is waiting in JIT code or was when it last ran.
    processes.retain(|&process| {
        memory.word(process, layout[Field::ProcessStop]).is_some_and(|top| mappings.is_readable(top))
            && memory.word(process, layout[Field::ProcessPc]).is_some_and(|pc| mappings.is_jit_code(pc))
    });
    processes
}

/// Validates the optional field `reds`, which in the purger is the purge epoch.
///
/// No invariant tells it from a process's other counters. So it can be inferred only if the VM has reported the
/// purger's count, and otherwise the table is trusted if its offset gives plausible counts.
fn reductions(view: &VmView, validator: &mut Validator, processes: &[u64], purger: u64) -> Validation<()> {
    let VmView { memory, mappings, hints, .. } = *view;
    let trusted = validator.trusted_offset(Field::ProcessReductions, &[Field::ProcessPc, Field::ProcessInitial]);
    let result = validator.field(Field::ProcessReductions, words_below(PROCESS_BYTES), |offset| {
        let counts: BTreeSet<_> = processes.iter().map(|&process| memory.word(process, offset).unwrap_or(0)).collect();
        let are_in_range = counts.len() > 1 && counts.iter().all(|count| (1..MAX_REDUCTIONS).contains(count));
        // The field beside it is the group leader. That is mostly a pid, which is a small number in these first
        // processes.
        let are_terms = counts.iter().all(|&count| is_pid(count) || is_atom(count) || count == NIL);
        let has_pointer = counts.iter().any(|&count| count >> 32 != 0 && mappings.is_readable(count));
        match hints.purger_reductions {
            Some(reported) => memory.word(purger, offset) == Some(reported),
            None => trusted == Some(offset) && are_in_range && !are_terms && !has_pointer,
        }
    });
    validator.optional(Field::ProcessReductions, result)?;
    Ok(())
}

/// Whether a process is at `address`: it starts with a pid, and its stack ends in `normal_exit`.
pub(super) fn is_process(memory: &dyn Memory, layout: &Layout, normal_exit: u64, address: u64) -> bool {
    let root = || memory.word(memory.word(address, layout[Field::ProcessHend])?.checked_sub(8)?, 0);
    memory.word(address, 0).is_some_and(is_pid) && root() == Some(normal_exit)
}
