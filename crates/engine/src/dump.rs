//! Lists every process of a VM at one moment, with its stack: each Erlang process, say, or each Ruby thread. The VM
//! takes no part, so it may be stuck or stopped.
//!
//! Stacks come from three sources, each of which is tried only for the processes that still lack one:
//!
//! 1. The state that the VM has saved, for a process that is scheduled out.
//! 2. The registers in `/proc`, for a process whose native thread is blocked.
//! 3. A short recording, for a process that is on a CPU. Only this needs eBPF.

use crate::attached::{AttachedVm, BlockedStack};
use crate::recorder::{Mode, Recorder, Scope};
use crate::registry::Registry;
use crate::sampler::Transport;
use beamsight_native::Libraries;
use beamsight_process::{CachedMemory, LiveProcess, Memory, ProcessError, Result, Target};
use beamsight_profile::{Frame, FrameId, Frames, GVL, Kind, OsProcess, Process, UNKNOWN};
use beamsight_runtime::{Context, GvlUse, ProcessStatus, ProcessTable, Vm, Walker};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How often a process that ran while it was read is read again.
const RETRIES: usize = 4;

/// How many processes are read between two readings of their stamps.
const BATCH: usize = 64;

/// In Hz, for the processes that are on a CPU.
const SAMPLING_FREQUENCY: u32 = 997;
const LONGEST_SAMPLING: Duration = Duration::from_millis(200);
/// How often that recording is checked for the stacks that are lacking.
const SAMPLING_POLL: Duration = Duration::from_millis(10);

/// One process.
pub struct Row {
    pub process: Process,
    pub status: ProcessStatus,
    /// See [`ProcessTable::gvl`].
    pub gvl: Option<GvlUse>,
    /// Root first.
    pub stack: Vec<FrameId>,
    /// The address of the process's structure in the VM.
    address: u64,
    /// See [`beamsight_runtime::Inspect::has_label_on_heap`].
    has_label_on_heap: bool,
}

/// All processes of one VM.
pub struct Dump {
    pub os_process: Arc<OsProcess>,
    /// See [`ProcessTable::heading`].
    pub heading: &'static str,
    /// The frames that the rows' stacks refer to.
    pub frames: Frames,
    /// Sorted by memory and then by the length of the message queue, largest first.
    pub rows: Vec<Row>,
    /// What the user should know of how the dump was made.
    pub notices: Vec<String>,
    /// The index of each row that has no stack yet, by the pid of its process.
    lacking_stacks: HashMap<Option<Arc<str>>, usize>,
}

/// Dumps a running VM. The processes that are on a CPU are sampled, which takes eBPF.
pub fn of_process(pid: u32, registry: &Registry) -> Result<Dump> {
    let mut target = LiveProcess::open(pid)?;
    let attached = registry.attach(&mut target)?;
    let pid = target.pid;
    read(target, attached, |dump| dump.sample(pid, registry))
}

/// Dumps a VM that does not run, such as a snapshot. This only reads memory.
pub fn of_snapshot(target: impl Target, registry: &Registry) -> Result<Dump> {
    let attached = registry.attach_once(&target)?;
    read(target, attached, |_| Ok(()))
}

/// `sample_running` is called if some stacks are neither saved nor in the registers of a blocked thread.
fn read(
    target: impl Target,
    mut attached: Box<dyn Vm>,
    sample_running: impl FnOnce(&mut Dump) -> Result<()>,
) -> Result<Dump> {
    let notices = attached.take_notices();
    let table = attached.process_table(&target)?;
    let addresses = table.addresses(&target).ok_or(ProcessError::Exited(target.pid()))?;
    let mut vm = AttachedVm::new(target, attached, 0);
    let mut frames = Frames::default();
    let rows = read_rows(&mut vm, &*table, &addresses, SavedStacks::UnlessOnAThread, &mut frames);
    tracing::debug!(listed = addresses.len(), read = rows.len(), "read the process table");
    let lacking = rows.iter().enumerate().filter(|(_, row)| row.stack.is_empty());
    let lacking_stacks = lacking.map(|(index, row)| (row.process.pid.clone(), index)).collect();
    let mut dump =
        Dump { os_process: vm.os_process.clone(), heading: table.heading(), frames, rows, notices, lacking_stacks };

    if dump.lacks_stacks() {
        dump.fill_from_blocked_threads(&mut vm);
    }
    if dump.lacks_stacks()
        && let Err(error) = sample_running(&mut dump)
    {
        tracing::debug!(error = &error as &dyn std::error::Error, "cannot sample the processes that are on a CPU");
        dump.notices.push(format!("processes that are on a CPU have no stacks: {error}"));
    }
    dump.fill_from_saved_state_or_unknown(&mut vm, &*table);
    dump.mark_gvl_waits();
    if vm.target.is_gone() {
        return Err(ProcessError::Exited(vm.target.pid()).into());
    }
    dump.rows.sort_by_key(|row| std::cmp::Reverse((row.status.memory, row.status.message_queue_len)));
    Ok(dump)
}

/// Which processes get their stack from the state that the VM has saved.
#[derive(Clone, Copy, PartialEq)]
enum SavedStacks {
    /// A process that is on a thread is left without a stack, since that thread's registers are a better source.
    UnlessOnAThread,
    /// As a last resort, any process whose saved state the runtime accepts.
    All,
}

/// Reads the processes at `addresses`. A process that has exited gets no row. One that ran each time that it was read
/// gets a row with an empty stack.
fn read_rows(
    vm: &mut AttachedVm<impl Target>,
    table: &dyn ProcessTable,
    addresses: &[u64],
    saved_stacks: SavedStacks,
    frames: &mut Frames,
) -> Vec<Row> {
    let mut walker = Walker::new(vm.walk_config());
    let (live, symbolizer) = (&vm.target, &mut vm.symbolizer);
    let mut read = |cached: &CachedMemory, address| {
        let memory: &dyn Memory = if table.may_cache_pages() { cached } else { live };
        let status = table.status(memory, address)?;
        let raw = symbolizer.vm.walk_saved(&mut walker, memory, address);
        let gvl = table.gvl(memory, address);
        let process = Some(symbolizer.vm.process(&raw, memory)).filter(|process| process.pid.is_some())?;
        let context = &mut Context { memory: live, mappings: &symbolizer.mappings, native: &symbolizer.native, frames };
        let stack = if status.is_on_a_thread && saved_stacks == SavedStacks::UnlessOnAThread {
            Vec::new()
        } else {
            symbolizer.vm.saved_stack(&raw, status.is_on_a_thread, context)
        };
        Some(Row { process, status, gvl, stack, address, has_label_on_heap: symbolizer.vm.has_label_on_heap(&raw) })
    };
    // What is read of a process is valid only if its stamp is the same before and after. Neighbours share pages, so a
    // batch is read through a cache. Each of the three passes gets a new cache, so that it sees newer memory than the
    // last.
    let mut rows = Vec::new();
    for batch in addresses.chunks(BATCH) {
        let mut unsteady = batch.to_vec();
        for attempt in 0..=RETRIES {
            let stamps = || {
                let memory = CachedMemory::new(live);
                Vec::from_iter(unsteady.iter().map(|&address| table.stamp(&memory, address)))
            };
            let before = stamps();
            let memory = CachedMemory::new(live);
            let found = Vec::from_iter(unsteady.iter().map(|&address| read(&memory, address)));
            let after = stamps();
            let addresses = std::mem::take(&mut unsteady);
            for (index, row) in found.into_iter().enumerate() {
                let is_steady = |row: &Row| [before[index], after[index]] == [Some(row.status.stamp); 2];
                match row {
                    Some(row) if is_steady(&row) && !row.stack.is_empty() => rows.push(row),
                    Some(row) if row.stack.is_empty() || attempt == RETRIES => rows.push(row.without_heap()),
                    _ => unsteady.push(addresses[index]),
                }
            }
        }
    }
    rows
}

impl Row {
    /// Drops all that was read from the process's heap, which may have been freed meanwhile. A later source can fill it
    /// in.
    fn without_heap(self) -> Self {
        let process = if self.has_label_on_heap { self.process.without_label() } else { self.process };
        Self { stack: Vec::new(), process, ..self }
    }
}

impl Dump {
    fn lacks_stacks(&self) -> bool {
        !self.lacking_stacks.is_empty()
    }

    fn fill_from_blocked_threads(&mut self, vm: &mut AttachedVm<impl Target>) {
        let mut libraries = Libraries::default();
        vm.read_mappings(&mut libraries);
        for BlockedStack { stack, origin, .. } in vm.blocked_stacks(&libraries, &mut self.frames) {
            self.fill(origin.process.as_ref(), stack.frames);
        }
    }

    /// Reads each process that still has no stack once more, since it may have been scheduled out by now.
    fn fill_from_saved_state_or_unknown(&mut self, vm: &mut AttachedVm<impl Target>, table: &dyn ProcessTable) {
        let unknown = self.frames.named(Kind::Marker, UNKNOWN);
        for row in self.rows.iter_mut().filter(|row| row.stack.is_empty()) {
            let again = read_rows(vm, table, &[row.address], SavedStacks::All, &mut self.frames).pop();
            let again = again.filter(|again| again.process.pid == row.process.pid && !again.stack.is_empty());
            row.stack = again.map_or(vec![unknown], |again| again.stack);
        }
    }

    /// Ends a stack with the GVL's marker exactly if its row says that the process waits for that lock. A stack that
    /// was sampled later is of another moment, and may say otherwise.
    fn mark_gvl_waits(&mut self) {
        let marker = self.frames.named(Kind::Marker, GVL);
        for row in &mut self.rows {
            row.stack.pop_if(|leaf| *leaf == marker);
            if matches!(row.gvl, Some(GvlUse::Waits(_))) {
                row.stack.push(marker);
            }
        }
    }

    /// Gives the VM's frames in `stack` to the row of `process`, if that row has no stack yet.
    fn fill(&mut self, process: Option<&Process>, mut stack: Vec<FrameId>) {
        let Some(process) = process else { return };
        let Some(index) = self.lacking_stacks.remove(&process.pid) else { return };
        stack.retain(|&frame| self.frames.get(frame).kind.is_vm());
        self.rows[index].stack = stack;
        // The first reading may lack the process's label, if its heap was changing then.
        self.rows[index].process = process.clone();
    }

    /// Records the VM until no stack is lacking. Only the kernel can see the registers of a thread that is running.
    fn sample(&mut self, pid: u32, registry: &Registry) -> Result<()> {
        let mut recorder =
            Recorder::start(&Scope::Pids(vec![pid]), Mode::Cpu(SAMPLING_FREQUENCY), registry.clone(), Transport::Best)?;
        let start = Instant::now();
        while self.lacks_stacks() && start.elapsed() < LONGEST_SAMPLING && recorder.poll(SAMPLING_POLL)? {
            let profile = recorder.profile.take();
            for sample in profile.sums() {
                let stack =
                    profile.stack(sample.place).map(|frame: &Frame| self.frames.intern(frame.clone())).collect();
                self.fill(profile.origin(sample.place).process.as_ref(), stack);
            }
        }
        Ok(())
    }
}
