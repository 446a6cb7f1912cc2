//! Reading the processes that are not running, from their saved state. This needs no eBPF.

use crate::{Context, RawSample, Walker};
use beamsight_process::{BlockedThread, Mappings, Memory, Result};
use beamsight_profile::FrameId;
use beamsight_unwinder::Stop;
use std::sync::Arc;

pub trait Inspect {
    fn process_table(&self, memory: &dyn Memory) -> Result<Box<dyn ProcessTable>>;

    /// Copies the saved state of the process at `address`, as a sample would have it.
    fn walk_saved(&self, walker: &mut Walker, memory: &dyn Memory, address: u64) -> RawSample {
        walker.process(memory, address)
    }

    /// The stack that [`Self::walk_saved`] found, root first. Empty if that state is stale, as it may be for a process
    /// that `is_on_a_thread`.
    fn saved_stack(&mut self, raw: &RawSample, is_on_a_thread: bool, context: &mut Context) -> Vec<FrameId>;

    /// Whether the label in `raw` was copied from memory that the process may free as soon as it runs.
    fn has_label_on_heap(&self, _raw: &RawSample) -> bool {
        false
    }

    /// Works out the registers that `/proc` does not show, and that the walk needs.
    fn recover_registers(&self, _threads: &mut [BlockedThread], _mappings: &Mappings, _memory: &dyn Memory) {}

    /// Whether its threads can wait in ways that no context switch shows. See [`ProcessTable::hidden_wait`].
    fn has_hidden_waits(&self) -> bool {
        false
    }
}

/// A VM's processes, or the threads of its language. Each is known by its address.
pub trait ProcessTable {
    /// What they are called, and their order.
    fn heading(&self) -> &'static str;

    fn addresses(&self, memory: &dyn Memory) -> Option<Vec<u64>>;

    fn status(&self, memory: &dyn Memory, address: u64) -> Option<ProcessStatus>;

    /// See [`ProcessStatus::stamp`].
    fn stamp(&self, memory: &dyn Memory, address: u64) -> Option<[u64; 3]>;

    /// Whether each page may be read once for all processes, which a VM with very many of them needs.
    fn may_cache_pages(&self) -> bool {
        true
    }

    /// Why a stack is unknown whose process ran while it was read.
    fn stop_if_moved(&self) -> Option<Stop> {
        None
    }

    /// `None` unless it is a thread that holds its GVL or waits for it.
    fn gvl(&self, _memory: &dyn Memory, _address: u64) -> Option<GvlUse> {
        None
    }

    /// `None` unless it is waiting in a way that the kernel may not have seen begin.
    fn hidden_wait(&self, _memory: &dyn Memory, _address: u64) -> Option<HiddenWait> {
        None
    }
}

pub enum HiddenWait {
    /// An M:N thread that has no native thread.
    Parked { waits_for_gvl: bool },
    /// The thread with this pid has a native thread, and is in the queue for the GVL.
    Woken(Arc<str>),
}

pub enum GvlUse {
    Holds,
    /// With the pid of the thread that holds it, if one does.
    Waits(Option<Arc<str>>),
}

pub struct ProcessStatus {
    pub state: &'static str,
    /// Whether a thread may be running it, so that its stack is in that thread's registers.
    pub is_on_a_thread: bool,
    /// These two are `None` if the runtime has none, or their fields could not be proved.
    pub message_queue_len: Option<u64>,
    pub memory: Option<u64>,
    /// Whether only a part of its messages could be sized.
    pub memory_is_estimate: bool,
    /// It differs once the process has run.
    pub stamp: [u64; 3],
}
