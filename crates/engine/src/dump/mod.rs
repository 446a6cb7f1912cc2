//! Lists every process of a VM, with its stack and whom it waits on: each Erlang process, say, or each Ruby thread. The
//! VM takes no part, so it may be stuck or stopped.
//!
//! One sweep gives a [`Row`] for each process. [`running`] then finds the stacks that the VM has not saved, and
//! [`deadlocks`] the rings among the calls. [`calls`] is a cheaper sweep that finds only those, and [`crash`] tells where
//! a core's VM ended.

mod calls;
mod crash;
mod deadlocks;
mod rows;
mod running;

pub(crate) use calls::Waiting;
pub use crash::CrashSite;
pub use rows::{Row, Rows};

use crate::attached::AttachedVm;
use crate::registry::Registry;
use crate::sweep::{PAGES_PER_STEP, ProcessReader, read_budget};
use beamsight_native::Libraries;
use beamsight_process::{LiveProcess, ProcessError, ReadBudget, Result, Target};
use beamsight_profile::{FrameId, Frames, OsProcess, Process};
use beamsight_runtime::{Context, Peer, ProcessTable, Relations, Vm};
use foldhash::{HashMap, HashSet};
use running::Lacking;
use std::sync::Arc;

/// At most this many processes are selected, however many have the name.
const MAX_SELECTED: usize = 100;
/// How many of the processes that started during the sweep are read, and how many together.
const MAX_NEWBORN: usize = 1024;
const NEWBORN_BATCH: usize = 8;

/// All processes of one VM.
pub struct Dump {
    pub os_process: Arc<OsProcess>,
    /// The frames that the stacks refer to.
    pub frames: Frames,
    pub rows: Rows,
    /// Each ring of calls, as indices of rows. Each process waits on the next, and the last on the first.
    pub deadlocks: Vec<Vec<usize>>,
    /// By the id of their process: see [`beamsight_runtime::Inspect::parked_stacks`].
    pub parked_stacks: HashMap<u64, Vec<Vec<FrameId>>>,
    /// The index of each row that was asked for by name, with its links and monitors if those could be read.
    pub selected: Vec<(usize, Option<Relations>)>,
    /// Only a core has one.
    pub crash: Option<CrashSite>,
    /// What the user should know of how the dump was made.
    pub notices: Vec<String>,
    table: Box<dyn ProcessTable>,
    /// The index of the row of each process that another refers to, by its id.
    indices: HashMap<u64, usize>,
}

/// Dumps a running VM. The processes that are on a CPU are sampled, which takes eBPF. `select` chooses the processes
/// for [`Dump::selected`].
pub fn of_process(pid: u32, registry: &Registry, select: Option<&dyn Fn(&Process) -> bool>) -> Result<Dump> {
    let mut target = LiveProcess::open(pid)?;
    let attached = registry.attach(&mut target)?;
    let is_stopped = target.is_stopped();
    let mut dump = read(target, attached, select, |lacking, vm| lacking.fill_from_live_threads(vm))?;
    dump.notices.extend(is_stopped.then(|| "the VM is stopped, by a signal or a debugger".into()));
    Ok(dump)
}

/// Dumps a VM that does not run: a core, or a snapshot. This only reads memory.
pub fn of_snapshot(
    target: impl Target,
    registry: &Registry,
    select: Option<&dyn Fn(&Process) -> bool>,
) -> Result<Dump> {
    let attached = registry.attach_once(&target)?;
    read(target, attached, select, |lacking, vm| {
        lacking.fill_from_blocked_threads(vm, &mut Libraries::default());
        Ok(())
    })
}

/// `read_threads` is called if some stacks are not saved.
fn read<T: Target>(
    target: T,
    mut attached: Box<dyn Vm>,
    select: Option<&dyn Fn(&Process) -> bool>,
    read_threads: impl FnOnce(&mut Lacking, &mut AttachedVm<T>) -> Result<()>,
) -> Result<Dump> {
    let mut notices = attached.take_notices();
    let vm = &mut AttachedVm::new(target, attached, 0);
    let mut reader = ProcessReader::new(vm)?;
    let (mut frames, mut rows) = (Frames::default(), Rows::default());
    let budget = read_budget();
    reader.table.births(&vm.target);
    for first_page in (0..reader.table.page_count()).step_by(PAGES_PER_STEP as usize) {
        reader.read_pages(vm, first_page, &budget, &mut frames, |entry, reading| rows.push(entry.slot, &reading))?;
    }
    add_newborn(&mut rows, &mut reader, vm, &budget, &mut frames);
    tracing::debug!(processes = rows.len(), "read the process table");

    let mut indices = rows.indices(&rows.referred_to());
    let deadlocks = deadlocks::find(&mut rows, &mut indices, &mut reader, vm, &mut frames);
    rows.add_kept_names(|keeper, slot| vm.symbolizer.vm.names_kept_by(keeper, slot, &vm.target));
    let selected = select.map_or(Vec::new(), |select| read_selected(select, &rows, &reader, vm));
    let peers =
        selected.iter().flat_map(|(_, relations)| relations).flat_map(|it| [&it.links, &it.monitors, &it.monitored_by]);
    let ids = peers.flatten().filter_map(Peer::id);
    indices.extend(rows.indices(&HashSet::from_iter(ids)));

    let mut parked_stacks = HashMap::<_, Vec<_>>::default();
    let symbolizer = &mut vm.symbolizer;
    let (mappings, native) = (&symbolizer.mappings, &symbolizer.native);
    let context = &mut Context { memory: &vm.target, mappings, native, frames: &mut frames };
    for (id, stack) in symbolizer.vm.parked_stacks(&mut reader.walker, context) {
        parked_stacks.entry(id).or_default().push(stack);
    }

    let mut lacking = Lacking::new(&mut rows, &*reader.table, &mut frames);
    if !lacking.is_empty()
        && let Err(error) = read_threads(&mut lacking, vm)
    {
        tracing::debug!(error = &error as &dyn std::error::Error, "cannot sample the processes that are on a CPU");
        notices.push(format!("processes that are on a CPU have no stacks: {error}"));
    }
    lacking.finish(&mut reader, vm);

    if vm.target.is_gone() {
        return Err(ProcessError::Exited(vm.target.pid()).into());
    }
    let (os_process, crash) = (vm.os_process.clone(), CrashSite::of(vm, &mut frames));
    Ok(Dump {
        os_process,
        frames,
        rows,
        deadlocks,
        parked_stacks,
        selected,
        crash,
        notices,
        table: reader.table,
        indices,
    })
}

/// Adds the newest of the processes that started during the sweep. One that lives for a millisecond has mostly exited before
/// a sweep gets to it, so a node whose work is all such requests would otherwise seem to have none.
fn add_newborn(
    rows: &mut Rows,
    reader: &mut ProcessReader,
    vm: &mut AttachedVm<impl Target>,
    budget: &ReadBudget,
    frames: &mut Frames,
) {
    let born = reader.table.births(&vm.target).born;
    let mut newborn = HashMap::default();
    for slots in born.rchunks(NEWBORN_BATCH).take(MAX_NEWBORN / NEWBORN_BATCH) {
        let found = slots.iter().zip(reader.table.look_up(&vm.target, slots));
        let (slots, addresses): (Vec<u64>, Vec<u64>) = found.filter_map(|(&slot, at)| Some((slot, at?))).unzip();
        let readings = slots.into_iter().zip(reader.read(vm, &addresses, Some(budget), frames));
        newborn.extend(readings.filter_map(|(slot, reading)| reading.map(|it| (it.vitals.id, (slot, it)))));
    }
    if !newborn.is_empty() {
        rows.iter().for_each(|row| drop(newborn.remove(&row.id)));
        newborn.values().for_each(|(slot, reading)| rows.push(*slot, reading));
    }
}

fn read_selected(
    select: &dyn Fn(&Process) -> bool,
    rows: &Rows,
    reader: &ProcessReader,
    vm: &mut AttachedVm<impl Target>,
) -> Vec<(usize, Option<Relations>)> {
    let table = &*reader.table;
    let is_selected = |(_, row): &(usize, &Row)| select(&Process { pid: table.pid(row.id), ..rows.names(row) });
    let mut relations = |row: &Row| {
        let address = table.look_up(&vm.target, &[row.slot])[0]?;
        let relations = vm.symbolizer.vm.relations(address, &vm.target)?;
        (table.vitals(&vm.target, &[address])[0]?.id == row.id).then_some(relations)
    };
    rows.iter().enumerate().filter(is_selected).take(MAX_SELECTED).map(|(index, row)| (index, relations(row))).collect()
}

impl Dump {
    /// What the VM calls its processes, such as `threads`.
    pub fn noun(&self) -> &'static str {
        self.table.noun()
    }

    pub fn pid(&self, id: u64) -> Option<Arc<str>> {
        self.table.pid(id)
    }

    /// The pid and the names of a row's process.
    pub fn process(&self, row: &Row) -> Process {
        Process { pid: self.pid(row.id), ..self.rows.names(row) }
    }

    /// The index of the row of a callee, a holder of the GVL, or a peer of a selected process. `None` if that process
    /// is not in the dump, as when it has started since.
    pub fn index_of(&self, id: u64) -> Option<usize> {
        self.indices.get(&id).copied()
    }
}
