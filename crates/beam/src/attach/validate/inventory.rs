//! The process table, and the fields that tell who a process is and what it holds. Stacks need none of them.

use super::processes::{PROCESS_BYTES, is_process};
use super::{Evidence, Proof, Prover, pairs, words_below};
use crate::structures::{Atoms, NIL, is_pid, is_port};
use beamsight_offsets::Field;
use beamsight_process::Memory;
use beamsight_unwinder::beam::DICTIONARY_SLOTS;

/// The table spreads consecutive processes over cache lines.
const SLOTS_APART: usize = 8;
/// The first processes are the system's own: long-lived, of many sizes, and mostly idle.
const PROCESSES_EXAMINED: usize = 64;

/// A process that runs while it is read may contradict anything.
fn most(results: impl Iterator<Item = bool>) -> bool {
    let (passed, all) = results.fold((0, 0), |(passed, all), result| (passed + usize::from(result), all + 1));
    passed > 0 && 8 * passed >= 7 * all
}

/// Returns the address of `erts_proc`'s read-only part.
pub(super) fn fields(
    evidence: &Evidence,
    prover: &mut Prover,
    atoms: &Atoms,
    purger: u64,
    exit: u64,
) -> Proof<Option<u64>> {
    let Evidence { memory, globals, mappings, .. } = *evidence;
    let fields = [Field::ProcessRegistration, Field::RegisteredName];
    let registered = prover.settle_together(fields, pairs(words_below(96), words_below(64)), |[entry, name]| {
        atoms.text(memory, memory.word(memory.word(purger, entry)?, name)?).filter(|name| name == "erts_code_purger")
    });
    prover.optional(Field::ProcessRegistration, registered)?;

    // The purger is the second process.
    let is_table = |slots: u64| {
        slots.is_multiple_of(64)
            && mappings.is_readable(slots)
            && memory.word(slots, 8 * SLOTS_APART as u32) == Some(purger)
    };
    let tables: Vec<u64> = globals.iter().filter(|&(_, word)| is_table(word)).map(|(address, _)| address).collect();
    let fields = [Field::TableCapacity, Field::TableElementSize];
    let table = prover.settle_together(fields, pairs(words_below(40), words_below(160)), |[capacity, size]| {
        tables.iter().copied().find(|&table| {
            // A process's size is three words after the pointer to `erts_invalid_process`.
            let invalid = size.checked_sub(24).and_then(|at| globals.word(table, at));
            globals.number(table, capacity, 4).is_some_and(|slots| slots.is_power_of_two() && slots >= 1024)
                && invalid.and_then(|invalid| memory.word(invalid, 0)).is_some_and(is_pid)
                && globals.word(table, size).is_some_and(|bytes| (512..4096).contains(&bytes))
        })
    });
    let table = prover.optional(Field::TableCapacity, table)?;

    let slots = table.and_then(|table| memory.words(globals.word(table, 0)?, SLOTS_APART * PROCESSES_EXAMINED));
    let first = slots.unwrap_or_default().into_iter().step_by(SLOTS_APART);
    let processes: Vec<u64> = first.filter(|&process| is_process(memory, &prover.layout, exit, process)).collect();
    dictionary(memory, prover, &processes)?;
    heaps(memory, prover, &processes)?;
    let queues = queues(memory, prover, &processes);
    prover.optional(Field::QueueInner, queues)?;

    // A link ends with the pid at its other end, and one word of flags.
    let links = prover.layout.get(Field::ProcessRegistration).map(|registration| registration + 8);
    let nodes: Vec<u64> = processes.iter().filter_map(|&it| memory.word(it, links?)).filter(|&it| it != 0).collect();
    prover.settle_if_shown([Field::LinkSize], words_below(56).skip(4).map(|size| [size]), |[size]| {
        let other = |&node| size.checked_sub(16).and_then(|at| memory.word(node, at));
        most(nodes.iter().map(|node| other(node).is_some_and(|other| is_pid(other) || is_port(other))))
    })?;
    Ok(table)
}

fn each_word() -> impl Iterator<Item = [u32; 1]> + Clone {
    words_below(PROCESS_BYTES).map(|offset| [offset])
}

fn dictionary(memory: &dyn Memory, prover: &mut Prover, processes: &[u64]) -> Proof<()> {
    let is_dictionary = |address: u64| {
        let [mask, used, room] = [0, 4, 8].map(|at| memory.number(address, at, 4));
        let (mask, used) = (mask?, used?);
        ((mask + 1).is_power_of_two() && (mask / 2 + 1..=room?.min(mask + 1)).contains(&used)).then_some(())?;
        let slots = memory.words(address + DICTIONARY_SLOTS, used.min(64) as usize)?;
        Some(slots.iter().all(|&slot| slot == NIL || matches!(slot & 3, 1 | 2)))
    };
    prover.settle_if_shown([Field::ProcessDictionary], each_word(), |[offset]| {
        let present = processes.iter().filter_map(|&it| memory.word(it, offset)).filter(|&address| address != 0);
        offset < PROCESS_BYTES && most(present.map(|address| is_dictionary(address) == Some(true)))
    })
}

fn heaps(memory: &dyn Memory, prover: &mut Prover, processes: &[u64]) -> Proof<()> {
    let (heap, hend) = (prover.layout[Field::ProcessHeap], prover.layout[Field::ProcessHend]);
    let young = |process| Some(memory.word(process, heap)?..memory.word(process, hend)?);
    let size = |process| young(process).map(|young| young.end.wrapping_sub(young.start) / 8);
    // For those that never grew, `min_heap_size` is the same.
    let smallest = processes.iter().filter_map(|&process| size(process)).min();
    prover.settle_if_shown([Field::ProcessHeapSize], each_word(), |[offset]| {
        most(processes.iter().filter(|&&it| size(it) != smallest).map(|&it| memory.word(it, offset) == size(it)))
    })?;

    prover.settle_if_shown([Field::ProcessOldHeapEnd], each_word(), |[offset]| {
        let old = |process: u64| {
            let [end, top, start] = memory.words(process + u64::from(offset), 3)?.try_into().ok()?;
            let is_apart = young(process).is_some_and(|young| end <= young.start || young.end <= start);
            let is_heap = start < end && (start..=end).contains(&top) && (end - start) >> 36 == 0 && end % 8 == 0;
            (start | top | end != 0).then(|| is_heap && is_apart && memory.word(start, 0).is_some())
        };
        most(processes.iter().filter_map(|&process| old(process)))
    })?;

    // Two lists of fragments come before their size, and the sizes of both virtual heaps after it.
    let neighbourhood = prover.layout[Field::ProcessCurrent]..prover.layout[Field::ProcessState];
    prover.settle_if_shown([Field::ProcessFragmentsSize], each_word(), |[offset]| {
        let fits = |process: u64| {
            let words = memory.words((process + u64::from(offset)).checked_sub(24)?, 7)?;
            let [fragments, _, messages, size, _, young, old] = words.try_into().ok()?;
            let is_size = |words: u64| (1 << 10..1 << 32).contains(&words);
            Some((fragments | messages == 0) == (size == 0) && size >> 32 == 0 && is_size(young) && is_size(old))
        };
        neighbourhood.contains(&offset) && most(processes.iter().map(|&process| fits(process) == Some(true)))
    })
}

/// An empty queue is a null, and then that null's own address.
fn queues(memory: &dyn Memory, prover: &mut Prover, processes: &[u64]) -> Proof<()> {
    let is_head = |&offset: &u32| {
        let is_empty = |&&process: &&u64| {
            let head = process + u64::from(offset);
            memory.words(head, 2).is_some_and(|words| words == [0, head])
        };
        2 * processes.iter().filter(is_empty).count() > processes.len()
    };
    let heads: Option<[u32; 3]> = words_below(PROCESS_BYTES).filter(is_head).collect::<Vec<_>>().try_into().ok();
    let fields = [Field::QueueInner, Field::QueueMiddle, Field::QueueIncoming];
    let [inner, middle, _] =
        prover.settle_together(fields, heads, |offsets| heads.filter(|&heads| heads == offsets))?;

    // Of the words that an idle process leaves 0, only their place tells the counts.
    let mut count = |field, at: u32| {
        let is_zero = most(processes.iter().map(|&process| memory.word(process, at) == Some(0)));
        prover.settle(field, [at], |offset| offset == at && is_zero).map(drop)
    };
    if middle - inner == 24 {
        count(Field::QueueLength, middle + 40)
    } else {
        count(Field::QueueInnerLength, middle - 8).and(count(Field::QueueTrailing, middle + 32))
    }
}
