//! Reading the processes that are not running, from the state that their VM has saved. This needs no eBPF.
//!
//! `dump` is the main user. `trace calls` also reads the stacks of calls that have not returned, and `--off-cpu` polls
//! for waits that the kernel cannot see.

use crate::{Context, RawSample, Walker};
use beamsight_process::{BlockedThread, Mappings, Memory, Result};
use beamsight_profile::FrameId;
use beamsight_unwinder::Stop;
use std::sync::Arc;

/// How a VM lists its processes, and reads their stacks.
pub trait Inspect {
    /// Finds the VM's table of processes.
    fn process_table(&self, memory: &dyn Memory) -> Result<Box<dyn ProcessTable>>;

    /// Walks the saved stack of the process at `address`, and returns the record that a sample of it would have.
    fn walk_saved(&self, walker: &mut Walker, memory: &dyn Memory, address: u64) -> RawSample {
        walker.process(memory, address)
    }

    /// Names the stack that [`Self::walk_saved`] found, root first. The result is empty if the saved state is stale, as
    /// it may be for a process that `is_on_a_thread`.
    fn saved_stack(&mut self, raw: &RawSample, is_on_a_thread: bool, context: &mut Context) -> Vec<FrameId>;

    /// Whether the process's label in `raw` was copied from memory that the process may free as soon as it runs. `dump`
    /// drops such a label if the process ran while it was read.
    fn has_label_on_heap(&self, _raw: &RawSample) -> bool {
        false
    }

    /// Fills in the registers that the walk needs and that `/proc` does not show, such as each thread's pointer to its
    /// local storage.
    fn recover_registers(&self, _threads: &mut [BlockedThread], _mappings: &Mappings, _memory: &dyn Memory) {}

    /// Whether the VM's processes can wait in ways that no context switch shows. See [`ProcessTable::hidden_wait`].
    fn has_hidden_waits(&self) -> bool {
        false
    }
}

/// A VM's processes. Each is identified by the address of its structure. A method that returns an `Option` gives `None`
/// if what it needs cannot be read, as when the process has just exited.
pub trait ProcessTable {
    /// For the heading of `dump`: what the VM calls its processes, and by what they are sorted.
    fn heading(&self) -> &'static str;

    /// The address of each process that exists now.
    fn addresses(&self, memory: &dyn Memory) -> Option<Vec<u64>>;

    fn status(&self, memory: &dyn Memory, address: u64) -> Option<ProcessStatus>;

    /// Reads only the [`ProcessStatus::stamp`] of a process.
    fn stamp(&self, memory: &dyn Memory, address: u64) -> Option<[u64; 3]>;

    /// Whether `dump` may read processes through a cache of pages that neighbours share. A VM with very many processes
    /// needs that to be fast.
    fn may_cache_pages(&self) -> bool {
        true
    }

    /// The reason to count for a stack that is unknown because its process ran while the stack was read.
    fn stop_if_moved(&self) -> Option<Stop> {
        None
    }

    /// How the process uses the VM's global lock (GVL), as a Ruby thread does. `None` if it neither holds such a lock
    /// nor waits for one.
    fn gvl(&self, _memory: &dyn Memory, _address: u64) -> Option<GvlUse> {
        None
    }

    /// `None` unless the process is waiting in a way whose start the kernel may not have seen.
    fn hidden_wait(&self, _memory: &dyn Memory, _address: u64) -> Option<HiddenWait> {
        None
    }
}

/// A wait that began with no context switch, so that `--off-cpu` can only find it by polling.
pub enum HiddenWait {
    /// The process has given up its native thread while it waits, as an M:N thread of Ruby does.
    Parked { waits_for_gvl: bool },
    /// The process with this pid has been woken and is in the queue for the GVL, while its native thread sleeps on.
    Woken(Arc<str>),
}

/// See [`ProcessTable::gvl`].
pub enum GvlUse {
    Holds,
    /// The process is in the queue for the lock. The value is the pid of the process that holds the lock, if one does.
    Waits(Option<Arc<str>>),
}

/// What `dump` shows of a process, beside its identity and its stack.
pub struct ProcessStatus {
    /// The VM's own word, such as `waiting`.
    pub state: &'static str,
    /// Whether a native thread may be running the process. Its stack is then found from that thread's registers, and
    /// its saved state may be stale.
    pub is_on_a_thread: bool,
    /// `None` if the runtime has no message queues, or if the offsets for them could not be validated.
    pub message_queue_len: Option<u64>,
    /// In bytes. `None` for the same reasons as `message_queue_len`.
    pub memory: Option<u64>,
    /// Whether `memory` is an estimate, because only some of the process's messages could be sized.
    pub memory_is_estimate: bool,
    /// Words of the runtime's choice that change whenever the process runs. If they are the same before and after a
    /// stack is read, that stack is of one moment.
    pub stamp: [u64; 3],
}
