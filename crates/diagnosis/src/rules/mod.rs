//! The rules. docs/diagnose.md has each one's thresholds, and must change with them.

mod collections;
mod ending;
mod global_lock;
mod growth;
mod limits;
mod mailboxes;
mod rise;
mod scheduling;
#[cfg(test)]
mod tests;
mod waits;

use crate::{Case, Finding};

pub(crate) const ALL: [fn(&Case) -> Vec<Finding>; 22] = [
    ending::exit,
    ending::stopped,
    waits::deadlocks,
    waits::bottlenecks,
    global_lock::contention,
    mailboxes::backlogs,
    growth::heaps_and_binaries,
    growth::filling_heaps,
    growth::tables,
    growth::atoms,
    growth::processes,
    growth::ports,
    growth::other_memory,
    growth::resident_size,
    limits::counters,
    limits::memory,
    limits::fragmentation,
    collections::pressure,
    scheduling::long_turns,
    scheduling::run_queue,
    scheduling::throttling,
    scheduling::busy_waiting,
];
