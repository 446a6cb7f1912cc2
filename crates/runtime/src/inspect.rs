//! Reading a VM's processes from the state that it has saved. This needs no eBPF.
//!
//! `dump`, `top` and `record --wall` are the main users. `trace calls` also reads the stacks of calls that have not
//! returned, and `--off-cpu` polls for waits that the kernel cannot see.

use crate::accounting::Accounting;
use crate::reading::{Reading, Relations, Vitals};
use crate::{Context, RawSample, Walker};
use beamsight_process::{BlockedThread, Mappings, Memory, ReadBudget, Result, Target};
use beamsight_profile::FrameId;
use beamsight_unwinder::Stop;
use std::ops::Range;
use std::sync::Arc;

/// How a VM lists its processes, and reads their stacks.
pub trait Inspect {
    /// Finds the VM's table of processes.
    fn process_table(&self, memory: &dyn Memory) -> Result<Box<dyn ProcessTable>>;

    /// Reads the process at each of `addresses`, with `None` for one that has exited. Each reading is of one moment.
    /// They are read together, so a short list gives a process less time in which to run and spoil its reading.
    ///
    /// With `sizes`, each process's queue and memory are counted too, for as long as that budget of reads lasts.
    fn read_processes(
        &mut self,
        addresses: &[u64],
        sizes: Option<&ReadBudget>,
        walker: &mut Walker,
        context: &mut Context,
    ) -> Vec<Option<Reading>>;

    /// The links and monitors of the process at `address`. `None` if the runtime has none, or they kept changing.
    fn relations(&mut self, _address: u64, _memory: &dyn Memory) -> Option<Relations> {
        None
    }

    /// The names that the process in `slot` keeps for others, each with the id of its process. `keeper` is that
    /// process's own name, by which the runtime knows a registry's server.
    fn names_kept_by(&mut self, _keeper: &str, _slot: u64, _memory: &dyn Memory) -> Vec<(u64, Arc<str>)> {
        Vec::new()
    }

    /// Finds what it takes to tell who holds the VM's memory. `None` if the runtime cannot tell that.
    fn accounting(&mut self, _target: &dyn Target) -> Option<Result<Box<dyn Accounting>>> {
        None
    }

    /// The turn that each normal scheduler is giving a process now, if any. Empty if the runtime has no schedulers.
    fn turns(&self, _memory: &dyn Memory) -> Vec<Option<Turn>> {
        Vec::new()
    }

    /// The stacks, root first, that belong to a process and are not its current one, as those of Ruby's parked fibers.
    /// Each comes with the id of its process.
    fn parked_stacks(&mut self, _walker: &mut Walker, _context: &mut Context) -> Vec<(u64, Vec<FrameId>)> {
        Vec::new()
    }

    /// The slot of the process that a sample of the timer is of, if that process was [running]. The time of any other
    /// sample is left for sweeps to count.
    ///
    /// [running]: crate::Activity::Running
    fn slot_if_running(&self, _raw: &RawSample) -> Option<u64> {
        None
    }

    /// Walks the saved stack of the process at `address`, and returns the record that a sample of it would have.
    fn walk_saved(&self, walker: &mut Walker, memory: &dyn Memory, address: u64) -> RawSample {
        walker.process(memory, address)
    }

    /// Names the stack that [`Self::walk_saved`] found of a process that no thread is running, root first.
    fn saved_stack(&mut self, _raw: &RawSample, _context: &mut Context) -> Vec<FrameId> {
        Vec::new()
    }

    /// Fills in the registers that the walk needs and that `/proc` does not show, such as each thread's pointer to its
    /// local storage.
    fn recover_registers(&self, _threads: &mut [BlockedThread], _mappings: &Mappings, _memory: &dyn Memory) {}

    /// Whether the VM's processes can wait in ways that no context switch shows. See [`ProcessTable::hidden_wait`].
    fn has_hidden_waits(&self) -> bool {
        false
    }
}

/// A VM's processes. Each has a *slot* in the table for as long as it lives, and the slot holds the address of its
/// structure. The slots are divided into *pages*, so that a large table can be read a part at a time.
pub trait ProcessTable {
    /// What the VM calls its processes, such as `threads`.
    fn noun(&self) -> &'static str;

    /// How a process with this [`Vitals::id`] is printed.
    fn pid(&self, id: u64) -> Option<Arc<str>>;

    /// The slot that a process with this id has, if the id alone tells that.
    fn slot_of(&self, _id: u64) -> Option<u64> {
        None
    }

    fn page_count(&self) -> u64 {
        1
    }

    fn page_of(&self, _slot: u64) -> u64 {
        0
    }

    /// The processes that these pages have now, in the order in which they are best read. `None` if the VM has exited.
    fn list(&self, memory: &dyn Memory, pages: Range<u64>) -> Option<Vec<Entry>>;

    /// The address in each of `slots`, or `None` for an empty one. By default a slot is the address itself.
    fn look_up(&self, _memory: &dyn Memory, slots: &[u64]) -> Vec<Option<u64>> {
        slots.iter().copied().map(Some).collect()
    }

    /// Reads the vitals of the process at each of `addresses`, with `None` for one that has exited.
    fn vitals(&self, memory: &dyn Memory, addresses: &[u64]) -> Vec<Option<Vitals>>;

    /// The slots that processes have taken since the last call, as far as the VM shows that cheaply.
    fn births(&mut self, _memory: &dyn Memory) -> Births {
        Births::default()
    }

    /// The reason to count for a stack that is unknown because its process ran while the stack was read.
    fn stop_if_moved(&self) -> Option<Stop> {
        None
    }

    /// `None` unless the process is waiting in a way whose start the kernel may not have seen.
    fn hidden_wait(&self, _memory: &dyn Memory, _address: u64) -> Option<HiddenWait> {
        None
    }
}

/// One process in a [`ProcessTable`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub slot: u64,
    pub address: u64,
}

/// The time from scheduling a process in to scheduling it out. Two that are equal are the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    /// See [`Vitals::id`].
    pub id: u64,
    pub address: u64,
    /// Changes with each turn of the process.
    pub serial: u64,
}

/// See [`ProcessTable::births`].
#[derive(Debug, Default, PartialEq)]
pub struct Births {
    pub born: Vec<u64>,
    /// The slots that the next processes will take: enough for a few milliseconds at the present rate.
    pub upcoming: Vec<u64>,
}

/// A wait that began with no context switch, so that `--off-cpu` can only find it by polling.
pub enum HiddenWait {
    /// The process has given up its native thread while it waits, as an M:N thread of Ruby does.
    Parked { waits_for_gvl: bool },
    /// The process with this pid has been woken and is in the queue for the GVL, while its native thread sleeps on.
    Woken(Arc<str>),
}
