//! Finds the process table, and validates the fields that tell who a process is and what memory it holds.
//!
//! All of these are optional. They serve `dump`, and the names and labels of processes.

use super::processes::{PROCESS_BYTES, is_process};
use super::{Validation, Validator, VmView, only, pairs, singles, words_below};
use crate::structures::{
    Atoms, BOXED_TAG, LINKS_AFTER_REGISTRATION, LIST_TAG, Layout, NIL, PRIMARY_TAG_MASK, is_pid, is_port,
};
use beamsight_offsets::Field;
use beamsight_process::{Globals, Memory};
use beamsight_unwinder::beam::DICTIONARY_SLOTS;

/// The table spreads consecutive processes over cache lines, so they are this many slots apart.
const SLOTS_APART: usize = 8;
/// The first processes are the system's own: long-lived, of many sizes, and mostly idle.
/// They are looked for among this many pids at a time, until half as many have been found.
const PROCESSES_EXAMINED: usize = 64;
/// A release uses up a pid for each of its modules before it starts the kernel's processes (init.erl, since OTP 26).
const PIDS_AT_BOOT: u64 = 1 << 15;
const PID_TAG_BITS: u32 = 4;
/// How many slots of each dictionary are examined.
const DICTIONARY_SLOTS_EXAMINED: u64 = 64;
/// The lowest limit on processes that the VM accepts.
const SMALLEST_CAPACITY: u64 = 1024;
/// The distance from a table's pointer to its invalid element, such as `erts_invalid_process`, to `element_size`.
const INVALID_BEFORE_ELEMENT_SIZE: u32 = 24;

/// Whether there is a result, and at least seven in eight are true. Not all need be, because a process that runs while
/// it is read may contradict any invariant.
pub(super) fn most(results: impl Iterator<Item = bool>) -> bool {
    let (passed, all) = results.fold((0, 0), |(passed, all), result| (passed + usize::from(result), all + 1));
    passed > 0 && 8 * passed >= 7 * all
}

/// Returns the address of the process table: of the read-only part of the global `erts_proc`.
pub(super) fn fields(
    view: &VmView,
    validator: &mut Validator,
    atoms: &Atoms,
    purger: u64,
    normal_exit: u64,
) -> Validation<Option<u64>> {
    let memory = view.memory;
    // The purger is registered under its module's name.
    let fields = [Field::ProcessRegistration, Field::RegisteredName];
    let registered = validator.fields(fields, pairs(words_below(96), words_below(64)), |[entry, name]| {
        atoms.text(memory, memory.word(memory.word(purger, entry)?, name)?).filter(|name| name == "erts_code_purger")
    });
    validator.optional(Field::ProcessRegistration, registered)?;

    let table = table(view, validator, purger)?;
    let processes = table.map_or(Vec::new(), |table| first_processes(memory, &validator.layout, table, normal_exit));

    dictionary(memory, validator, &processes)?;
    heaps(memory, validator, &processes)?;
    let queues = queues(memory, validator, &processes);
    validator.optional(Field::QueueInner, queues)?;
    link_size(memory, validator, &processes)?;
    Ok(table)
}

/// The addresses of the oldest processes in the process `table`.
pub(crate) fn first_processes(memory: &dyn Memory, layout: &Layout, table: u64, normal_exit: u64) -> Vec<u64> {
    let capacity = layout.get(Field::TableCapacity).and_then(|offset| memory.number(table, offset, 4));
    let Some((slots, capacity)) = memory.word(table, 0).zip(capacity) else { return Vec::new() };
    // Once the pids have gone round the table, newer processes have the slots in between.
    let is_of_first_round = |process| memory.number(process, 0, 4).is_some_and(|pid| pid >> PID_TAG_BITS < capacity);
    let mut processes = Vec::new();
    for first in (0..PIDS_AT_BOOT.min(capacity / SLOTS_APART as u64)).step_by(PROCESSES_EXAMINED) {
        let start = slots.wrapping_add(8 * SLOTS_APART as u64 * first);
        let Some(words) = memory.words(start, SLOTS_APART * PROCESSES_EXAMINED) else { break };
        let present =
            words.into_iter().step_by(SLOTS_APART).filter(|&it| it != 0 && (first == 0 || is_of_first_round(it)));
        processes.extend(present.filter(|&process| is_process(memory, layout, normal_exit, process)));
        if processes.len() >= PROCESSES_EXAMINED / 2 {
            break;
        }
    }
    processes
}

/// Finds the table, which starts with a pointer to its slots. The second process in those is the purger.
fn table(view: &VmView, validator: &mut Validator, purger: u64) -> Validation<Option<u64>> {
    let VmView { memory, globals, mappings, .. } = *view;
    let is_slots = |slots: u64| {
        slots.is_multiple_of(64)
            && mappings.is_readable(slots)
            && memory.word(slots, 8 * SLOTS_APART as u32) == Some(purger)
    };
    let tables: Vec<u64> = globals.iter().filter(|&(_, word)| is_slots(word)).map(|(address, _)| address).collect();
    let fields = [Field::TableCapacity, Field::TableElementSize];
    let table = validator.fields(fields, pairs(words_below(40), words_below(160)), |[capacity, size]| {
        tables.iter().copied().find(|&table| {
            let invalid = size.checked_sub(INVALID_BEFORE_ELEMENT_SIZE).and_then(|offset| globals.word(table, offset));
            globals.number(table, capacity, 4).is_some_and(is_capacity)
                && invalid.and_then(|invalid| memory.word(invalid, 0)).is_some_and(is_pid)
                && globals.word(table, size).is_some_and(|bytes| (512..4096).contains(&bytes))
        })
    });
    validator.optional(Field::TableCapacity, table)
}

/// The address of the table of ports, and its number of slots. It is laid out as the table of processes is, and its invalid
/// element is a port.
pub(super) fn port_table(memory: &dyn Memory, globals: &Globals, layout: &Layout) -> Option<(u64, u64)> {
    let capacity_offset = layout.get(Field::TableCapacity)?;
    let invalid_offset = layout.get(Field::TableElementSize)?.checked_sub(INVALID_BEFORE_ELEMENT_SIZE)?;
    let tables = globals.iter().filter(|&(_, slots)| slots != 0 && slots.is_multiple_of(64));
    only(tables.filter_map(|(table, _)| {
        let capacity = globals.number(table, capacity_offset, 4).filter(|&capacity| is_capacity(capacity))?;
        is_port(memory.word(globals.word(table, invalid_offset)?, 0)?).then_some((table, capacity))
    }))
}

fn is_capacity(slots: u64) -> bool {
    slots.is_power_of_two() && slots >= SMALLEST_CAPACITY
}

/// The candidates for a field that may be anywhere in a process.
fn any_word() -> impl Iterator<Item = [u32; 1]> + Clone {
    singles(words_below(PROCESS_BYTES))
}

/// A `ProcDict` is a hash table. It starts with a mask, the number of slots in use and the number allocated. Each slot
/// is empty, a tuple or a list.
fn dictionary(memory: &dyn Memory, validator: &mut Validator, processes: &[u64]) -> Validation<()> {
    let is_dictionary = |address: u64| {
        let [mask, used, allocated] = [0, 4, 8].map(|offset| memory.number(address, offset, 4));
        let (mask, used) = (mask?, used?);
        if !(mask + 1).is_power_of_two() || !(mask / 2 + 1..=allocated?.min(mask + 1)).contains(&used) {
            return Some(false);
        }
        let slots = memory.words(address + DICTIONARY_SLOTS, used.min(DICTIONARY_SLOTS_EXAMINED) as usize)?;
        Some(slots.iter().all(|&slot| slot == NIL || matches!(slot & PRIMARY_TAG_MASK, LIST_TAG | BOXED_TAG)))
    };
    validator.optional_fields([Field::ProcessDictionary], any_word(), |[offset]| {
        let present =
            processes.iter().filter_map(|&process| memory.word(process, offset)).filter(|&address| address != 0);
        offset < PROCESS_BYTES && most(present.map(|address| is_dictionary(address) == Some(true)))
    })
}

/// Validates the sizes of the young heap and of the heap fragments, and the bounds of the old heap.
fn heaps(memory: &dyn Memory, validator: &mut Validator, processes: &[u64]) -> Validation<()> {
    let heap = validator.layout[Field::ProcessHeap];
    let hend = validator.layout[Field::ProcessHend];
    let young = |process| Some(memory.word(process, heap)?..memory.word(process, hend)?);
    let words = |process| young(process).map(|young| young.end.wrapping_sub(young.start) / 8);
    // In a process whose heap never grew, `min_heap_size` has the same value, so such processes are left out.
    let smallest = processes.iter().filter_map(|&process| words(process)).min();
    validator.optional_fields([Field::ProcessHeapSize], any_word(), |[offset]| {
        let grown = processes.iter().filter(|&&process| words(process) != smallest);
        most(grown.map(|&process| memory.word(process, offset) == words(process)))
    })?;

    // `old_hend`, `old_htop` and `old_heap` follow each other. All are null in a process that has no old heap.
    validator.optional_fields([Field::ProcessOldHeapEnd], any_word(), |[offset]| {
        let fits = |process: u64| {
            let [end, top, start] = memory.words(process + u64::from(offset), 3)?.try_into().ok()?;
            let is_apart = young(process).is_some_and(|young| end <= young.start || young.end <= start);
            let is_heap = start < end && (start..=end).contains(&top) && (end - start) >> 36 == 0 && end % 8 == 0;
            (start | top | end != 0).then(|| is_heap && is_apart && memory.word(start, 0).is_some())
        };
        most(processes.iter().filter_map(|&process| fits(process)))
    })?;

    // `mbuf_sz` is told by the three words on either side. Before it are two lists of heap fragments, which are both
    // empty exactly when it is 0. After it are the sizes of the young and the old virtual heap.
    let between = validator.layout[Field::ProcessCurrent]..validator.layout[Field::ProcessState];
    validator.optional_fields([Field::ProcessFragmentsSize], any_word(), |[offset]| {
        let fits = |process: u64| {
            let around = memory.words((process + u64::from(offset)).checked_sub(24)?, 7)?;
            let [fragments, _, messages, size, _, young, old] = around.try_into().ok()?;
            let is_size = |words: u64| (1 << 10..1 << 32).contains(&words);
            Some((fragments | messages == 0) == (size == 0) && size >> 32 == 0 && is_size(young) && is_size(old))
        };
        between.contains(&offset) && most(processes.iter().map(|&process| fits(process) == Some(true)))
    })
}

/// Validates a process's three signal queues, and their lengths.
///
/// A queue is a pointer to its first signal, and then a pointer to its last `next` pointer. So an empty queue is a null
/// followed by that null's own address, and most of these processes have three of those.
fn queues(memory: &dyn Memory, validator: &mut Validator, processes: &[u64]) -> Validation<()> {
    let is_queue = |&offset: &u32| {
        let is_empty = |&&process: &&u64| {
            let queue = process + u64::from(offset);
            memory.words(queue, 2).is_some_and(|words| words == [0, queue])
        };
        2 * processes.iter().filter(is_empty).count() > processes.len()
    };
    let found: Option<[u32; 3]> = words_below(PROCESS_BYTES).filter(is_queue).collect::<Vec<_>>().try_into().ok();
    let fields = [Field::QueueInner, Field::QueueMiddle, Field::QueueIncoming];
    let [inner, middle, _] = validator.fields(fields, found, |offsets| found.filter(|&found| found == offsets))?;

    // An idle process has many words that are 0, so a length can be told only by its place beside the queues.
    let mut length = |field, expected: u32| {
        let is_zero = most(processes.iter().map(|&process| memory.word(process, expected) == Some(0)));
        validator.field(field, [expected], |offset| offset == expected && is_zero).map(drop)
    };
    // Newer releases have the inner queue's own length between the two queues, which puts them further apart.
    if middle - inner == 24 {
        length(Field::QueueLength, middle + 40)
    } else {
        length(Field::QueueInnerLength, middle - 8).and(length(Field::QueueTrailing, middle + 32))
    }
}

/// Validates the size of a link. A link ends with the pid or port at its other end, and then one word of flags.
fn link_size(memory: &dyn Memory, validator: &mut Validator, processes: &[u64]) -> Validation<()> {
    let root = validator.layout.get(Field::ProcessRegistration).map(|offset| offset + LINKS_AFTER_REGISTRATION);
    let links: Vec<u64> =
        processes.iter().filter_map(|&process| memory.word(process, root?)).filter(|&link| link != 0).collect();
    validator.optional_fields([Field::LinkSize], singles(words_below(56).skip(4)), |[size]| {
        let other_end = |link| size.checked_sub(16).and_then(|offset| memory.word(link, offset));
        most(links.iter().map(|&link| other_end(link).is_some_and(|other| is_pid(other) || is_port(other))))
    })
}
