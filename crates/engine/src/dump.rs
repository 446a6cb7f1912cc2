//! A picture of every Erlang process or Ruby thread at one moment. The VM takes no part, so it may be stuck or stopped.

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

/// A process that ran while it was read is read again.
const ATTEMPTS: usize = 4;

/// How many processes are read between two readings of their stamps.
const BATCH: usize = 64;

/// How a process that is on a CPU is sampled, and for how long at most.
const FREQUENCY: u32 = 997;
const SAMPLING: Duration = Duration::from_millis(200);

pub struct Row {
    pub process: Process,
    pub status: ProcessStatus,
    pub gvl: Option<GvlUse>,
    /// Root first.
    pub stack: Vec<FrameId>,
    address: u64,
    has_label_on_heap: bool,
}

pub struct Dump {
    pub os_process: Arc<OsProcess>,
    /// See [`ProcessTable::heading`].
    pub heading: &'static str,
    pub frames: Frames,
    /// Largest first.
    pub rows: Vec<Row>,
    pub notices: Vec<String>,
    /// The rows that have no stack yet, by pid.
    on_threads: HashMap<Option<Arc<str>>, usize>,
}

/// Of a running VM. The processes that are on a CPU are sampled, which takes eBPF.
pub fn of_process(pid: u32, registry: &Registry) -> Result<Dump> {
    let mut target = LiveProcess::open(pid)?;
    let attached = registry.attach(&mut target)?;
    let pid = target.pid;
    read(target, attached, |dump| dump.sample(pid, registry))
}

/// Of a VM that does not run, such as a snapshot of one. This only reads memory.
pub fn of_still(target: impl Target, registry: &Registry) -> Result<Dump> {
    let attached = registry.attach_once(&target)?;
    read(target, attached, |_| Ok(()))
}

/// `sample_running` is called if some stacks are neither saved nor in the registers of a blocked thread.
fn read(
    target: impl Target,
    mut attached: Box<dyn Vm>,
    sample_running: impl FnOnce(&mut Dump) -> Result<()>,
) -> Result<Dump> {
    let (notices, table) = (attached.take_notices(), attached.process_table(&target)?);
    let addresses = table.addresses(&target).ok_or(ProcessError::Exited(target.pid()))?;
    let mut vm = AttachedVm::new(target, attached, 0);
    let mut frames = Frames::default();
    let rows = read_all(&mut vm, &*table, &addresses, false, &mut frames);
    let lacking = rows.iter().enumerate().filter(|(_, row)| row.stack.is_empty());
    let on_threads = lacking.map(|(index, row)| (row.process.pid.clone(), index)).collect();
    let mut dump =
        Dump { os_process: vm.os_process.clone(), heading: table.heading(), frames, rows, notices, on_threads };

    if dump.lacks_stacks() {
        let mut libraries = Libraries::default();
        vm.read_mappings(&mut libraries);
        for BlockedStack { stack, origin, .. } in vm.blocked_stacks(&libraries, &mut dump.frames) {
            dump.fill(origin.process.as_ref(), stack.frames);
        }
    }
    if dump.lacks_stacks()
        && let Err(error) = sample_running(&mut dump)
    {
        dump.notices.push(format!("processes that are on a CPU have no stacks: {error}"));
    }
    let unknown = dump.frames.named(Kind::Marker, UNKNOWN);
    for row in dump.rows.iter_mut().filter(|row| row.stack.is_empty()) {
        // It may have been scheduled out since.
        let again = read_all(&mut vm, &*table, &[row.address], true, &mut dump.frames).pop();
        let again = again.filter(|again| again.process.pid == row.process.pid && !again.stack.is_empty());
        row.stack = again.map_or(vec![unknown], |again| again.stack);
    }
    dump.mark_gvl_waits();
    if vm.target.is_gone() {
        return Err(ProcessError::Exited(vm.target.pid()).into());
    }
    dump.rows.sort_by_key(|row| std::cmp::Reverse((row.status.memory, row.status.message_queue_len)));
    Ok(dump)
}

/// A process that is on a thread has no stack yet, unless this is the `last_resort`.
fn read_all(
    vm: &mut AttachedVm<impl Target>,
    table: &dyn ProcessTable,
    addresses: &[u64],
    last_resort: bool,
    frames: &mut Frames,
) -> Vec<Row> {
    let mut walker = Walker::new(vm.walk_config());
    let (live, symbolizer) = (&vm.target, &mut vm.symbolizer);
    let mut read = |memory: &dyn Memory, address| {
        let (status, raw) = (table.status(memory, address)?, symbolizer.vm.walk_saved(&mut walker, memory, address));
        let gvl = table.gvl(memory, address);
        let process = Some(symbolizer.vm.process(&raw, memory)).filter(|process| process.pid.is_some())?;
        let context = &mut Context { memory: live, mappings: &symbolizer.mappings, native: &symbolizer.native, frames };
        let waits = status.is_on_a_thread && !last_resort;
        let stack = if waits { Vec::new() } else { symbolizer.vm.saved_stack(&raw, status.is_on_a_thread, context) };
        Some(Row { process, status, gvl, stack, address, has_label_on_heap: symbolizer.vm.has_label_on_heap(&raw) })
    };
    let mut read = |cached: &CachedMemory, address| read(if table.may_cache_pages() { cached } else { live }, address);
    // What is read of a process holds only if its stamp is the same before all of that and after it. So each
    // cache, of stamps and of the rest, is newer than the last. Neighbours share pages, and so are read together.
    let mut rows = Vec::new();
    for batch in addresses.chunks(BATCH) {
        let mut unsteady = batch.to_vec();
        for attempt in 0..=ATTEMPTS {
            let stamps = || {
                let memory = CachedMemory::new(live);
                Vec::from_iter(unsteady.iter().map(|&address| table.stamp(&memory, address)))
            };
            let (before, memory) = (stamps(), CachedMemory::new(live));
            let found = Vec::from_iter(unsteady.iter().map(|&address| read(&memory, address)));
            let after = stamps();
            let addresses = std::mem::take(&mut unsteady);
            for (index, row) in found.into_iter().enumerate() {
                let is_steady = |row: &Row| [before[index], after[index]] == [Some(row.status.stamp); 2];
                match row {
                    Some(row) if is_steady(&row) && !row.stack.is_empty() => rows.push(row),
                    Some(row) if row.stack.is_empty() || attempt == ATTEMPTS => rows.push(row.without_heap()),
                    _ => unsteady.push(addresses[index]),
                }
            }
        }
    }
    rows
}

impl Row {
    /// For a process whose heap may have been freed while it was read. A sample of it can fill these in.
    fn without_heap(self) -> Self {
        let process = if self.has_label_on_heap { self.process.without_label() } else { self.process };
        Self { stack: Vec::new(), process, ..self }
    }
}

impl Dump {
    fn lacks_stacks(&self) -> bool {
        !self.on_threads.is_empty()
    }

    /// A stack that was sampled later may show another moment, so only a row's own status decide.
    fn mark_gvl_waits(&mut self) {
        let marker = self.frames.named(Kind::Marker, GVL);
        for row in &mut self.rows {
            row.stack.pop_if(|leaf| *leaf == marker);
            row.stack.extend(matches!(row.gvl, Some(GvlUse::Waits(_))).then_some(marker));
        }
    }

    fn fill(&mut self, process: Option<&Process>, mut stack: Vec<FrameId>) {
        if let Some((process, index)) = process.and_then(|it| Some((it, self.on_threads.remove(&it.pid)?))) {
            stack.retain(|&frame| self.frames.get(frame).kind.is_vm());
            // Its dictionary may have been moving when it was first read.
            (self.rows[index].stack, self.rows[index].process) = (stack, process.clone());
        }
    }

    /// Only the kernel can see the registers of a thread that is running.
    fn sample(&mut self, pid: u32, registry: &Registry) -> Result<()> {
        let mut recorder =
            Recorder::start(&Scope::Pids(vec![pid]), Mode::Cpu(FREQUENCY), registry.clone(), Transport::Best)?;
        let start = Instant::now();
        while self.lacks_stacks() && start.elapsed() < SAMPLING && recorder.poll(Duration::from_millis(10))? {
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
