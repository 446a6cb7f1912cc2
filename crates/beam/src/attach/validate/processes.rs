//! The fields of a process, and the process that purges code.

use super::{Evidence, Proof, Prover, Unvalidated, words_below};
use crate::code::{Access, Effect};
use crate::structures::{Atoms, Layout, Mfa, NIL, is_atom, is_pid};
use beamsight_offsets::Field;
use beamsight_process::Memory;
use beamsight_unwinder::beam::MAX_PROCESS_BYTES;
use std::collections::BTreeSet;

pub(super) const PROCESS_BYTES: u32 = MAX_PROCESS_BYTES as u32;

/// The system processes that globals point to have small stacks.
const MAX_IDLE_STACK_BYTES: u64 = 1 << 20;

pub(super) struct Processes {
    /// `erts_code_purger`
    pub purger: u64,
    pub normal_exit: u64,
}

pub(super) fn fields(evidence: &Evidence, prover: &mut Prover, atoms: &Atoms) -> Proof<Processes> {
    let Evidence { memory, globals, mappings, own_code, hints, .. } = *evidence;
    // The JIT compiled these offsets into its fragments.
    let mut from_code = |field, fragment, wanted: &dyn Fn(&Access) -> bool| {
        let used =
            own_code.instructions(memory, fragment).into_iter().find_map(|instruction| match instruction.effect {
                Effect::Field(access) if wanted(&access) => Some(access.offset),
                _ => None,
            });
        prover.settle(field, used, |offset| Some(offset) == used && offset < PROCESS_BYTES)
    };
    let stores_word = |access: &Access| access.store && access.bytes == 8 && !access.stack_pointer;
    let stop = from_code(Field::ProcessStop, "process_main", &|access| access.stack_pointer && !access.store)?;
    from_code(Field::ProcessPc, "garbage_collect", &stores_word)?;
    from_code(Field::ProcessCurrent, "call_bif_shared", &stores_word)?;
    from_code(Field::ProcessState, "process_main", &|access| !access.store && access.bytes == 4)?;

    let pointers: BTreeSet<u64> =
        globals.iter().map(|(_, word)| word).filter(|&word| word % 8 == 0 && word >> 16 != 0).collect();
    let outside = |address: &u64| {
        !globals.contains(*address)
            && mappings.find(*address).is_some_and(|region| region.readable && !region.executable)
    };
    let candidates: Vec<u64> =
        pointers.into_iter().filter(outside).filter(|&address| memory.word(address, 0).is_some_and(is_pid)).collect();

    // The permanent system processes: each is waiting in JIT code, or was when it last ran.
    let pc = prover.layout[Field::ProcessPc];
    let is_process = |&process: &u64| {
        let points = |offset, test: &dyn Fn(u64) -> bool| memory.word(process, offset).is_some_and(test);
        points(stop, &|top| mappings.is_readable(top)) && points(pc, &|pc| mappings.is_jit_code(pc))
    };
    let processes: Vec<u64> = candidates.into_iter().filter(is_process).collect();

    let is_purger =
        |mfa: Mfa| mfa.arity == 0 && atoms.text(memory, mfa.module).is_some_and(|module| module == "erts_code_purger");
    let purger = prover.settle_together(
        [Field::ProcessInitial],
        words_below(PROCESS_BYTES).map(|offset| [offset]),
        |[offset]| {
            let initial: Vec<Mfa> =
                processes.iter().map(|&process| Mfa::read(memory, process, offset)).collect::<Option<_>>()?;
            processes.iter().zip(initial).find(|&(_, mfa)| is_purger(mfa)).map(|(&process, _)| process)
        },
    )?;

    let hend = prover.settle(Field::ProcessHend, words_below(PROCESS_BYTES), |offset| {
        let ends_in_exit = |process| {
            let (top, end) = (memory.word(process, stop)?, memory.word(process, offset)?);
            end.checked_sub(top).filter(|&bytes| bytes < MAX_IDLE_STACK_BYTES)?;
            Some(own_code.stub(memory.word(end.checked_sub(8)?, 0)?).is_some())
        };
        offset < PROCESS_BYTES && processes.iter().all(|&process| ends_in_exit(process) == Some(true))
    })?;
    let end = memory.word(purger, hend).and_then(|end| memory.word(end - 8, 0));
    let normal_exit = end.ok_or(Unvalidated("the root of a stack".into()))?;

    // Until a first collection `high_water` passes this test too, so only the word beside `hend` is tried.
    prover.settle(Field::ProcessHeap, hend.checked_sub(8), |offset| {
        let has_size = |process| {
            let size =
                memory.word(process, hend)?.checked_sub(memory.word(process, offset)?).filter(|&size| size > 0)?;
            Some(memory.words(process, PROCESS_BYTES as usize / 16)?.contains(&(size / 8)))
        };
        offset < PROCESS_BYTES && processes.iter().all(|&process| has_size(process) == Some(true))
    })?;

    // No invariant tells the count from other counters. Only a VM that reports it can have it inferred.
    let believed = prover.believed(Field::ProcessReductions, &[Field::ProcessPc, Field::ProcessInitial]);
    let reductions = prover.settle(Field::ProcessReductions, words_below(PROCESS_BYTES), |offset| {
        let counts: BTreeSet<_> = processes.iter().map(|&process| memory.word(process, offset).unwrap_or(0)).collect();
        let plausible = counts.len() > 1
            && counts.iter().all(|&count| count > 0 && count >> 44 == 0)
            // Its neighbour is the group leader: mostly a pid, which is small in these first processes.
            && !counts.iter().all(|&count| is_pid(count) || is_atom(count) || count == NIL)
            && !counts.iter().any(|&count| count >> 32 != 0 && mappings.is_readable(count));
        hints
            .purger_reductions
            .map_or(believed == Some(offset) && plausible, |count| memory.word(purger, offset) == Some(count))
    });
    prover.optional(Field::ProcessReductions, reductions)?;
    Ok(Processes { purger, normal_exit })
}

/// Whether a process is at `address`: it has a pid, and a stack that ends as all do.
pub(super) fn is_process(memory: &dyn Memory, layout: &Layout, normal_exit: u64, address: u64) -> bool {
    let root = || memory.word(memory.word(address, layout[Field::ProcessHend])?.checked_sub(8)?, 0);
    memory.word(address, 0).is_some_and(is_pid) && root() == Some(normal_exit)
}
