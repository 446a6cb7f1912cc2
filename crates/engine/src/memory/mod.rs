//! Tells who holds a VM's memory. This only reads, and the VM may be stuck or stopped.
//!
//! One [`sweep`] reads every process and table, and keeps the largest. [`resident`] sets the VM's own figures against the
//! kernel's. [`details`] then looks inside the few processes that will be shown. For growth the sweep is repeated, and
//! [`history`] has each figure over time, which [`trend`] judges. A [`watch`] keeps both.
//!
//! What is kept is bounded, however many processes, rows and messages the VM has.

mod atoms;
mod details;
mod history;
mod largest;
mod profile;
mod resident;
mod sweep;
mod watch;

pub use atoms::AtomPattern;
pub use beamsight_diagnosis::trend::{Growth, Trend};
pub use details::{Mailbox, Shape};
pub use history::{Figure, History, Subject};
pub use resident::{Part, Resident};
pub(crate) use sweep::Depth;
pub use sweep::{Group, OwnedTable, TableGroup, weight};
pub(crate) use watch::Watch;

use crate::attached::AttachedVm;
use crate::registry::Registry;
use crate::sweep::{Meanwhile, ProcessReader};
use beamsight_diagnosis::trend;
use beamsight_process::{Error, ErrorKind, LiveProcess, ProcessError, Result, Target};
use beamsight_profile::{Frames, OsProcess};
use beamsight_runtime::Vm;
use beamsight_runtime::accounting::{Accounting, HeapTrace, HeldBinaries, Holder, Module, PersistentTerm, Totals};
use foldhash::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use sweep::Sweep;

/// However few rows are shown, this many are kept of each ranking, so that one that grows is seen before it is the largest.
pub(crate) const LEAST_KEPT: usize = 1000;
/// How many sweeps a duration is divided among. A VM that is slow to read gets fewer, but never fewer than a trend needs.
pub(crate) const SWEEPS: u32 = 32;
/// The pause after a sweep is at least this many times as long as the sweep.
pub(crate) const REST_FACTOR: u32 = 3;

#[derive(Clone, Copy)]
pub struct Options {
    /// How many rows of each ranking are wanted.
    pub top: usize,
    /// For how long to watch for growth.
    pub duration: Option<Duration>,
    /// Whether examples of users' data are wanted.
    pub with_contents: bool,
}

/// Who holds one VM's memory. Each ranking has what grows fastest first, and then the largest.
pub struct Survey {
    pub os_process: Arc<OsProcess>,
    pub totals: Totals,
    /// `None` if the target is not a running process.
    pub resident: Option<Resident>,
    /// By their memory together with their share of binaries.
    pub processes: Vec<ProcessRow>,
    /// By their share of binaries.
    pub binary_holders: Vec<ProcessRow>,
    pub groups: Vec<Group>,
    pub mailboxes: Vec<Mailbox>,
    pub tables: Vec<OwnedTable>,
    pub table_groups: Vec<TableGroup>,
    /// `None` if tables cannot be read.
    pub table_count: Option<u64>,
    pub binaries: BinaryTotals,
    pub persistent_terms: Option<PersistentTerms>,
    /// The largest first.
    pub modules: Vec<Module>,
    pub newest_atoms: Vec<AtomPattern>,
    /// `None` without a duration.
    pub history: Option<History>,
    /// Each part that could not be given, with the reason.
    pub missing: Vec<(&'static str, String)>,
    /// What else the user should know of how it was made.
    pub notices: Vec<String>,
    /// By id, for the processes that have a row or own a table that has.
    pub pids: HashMap<u64, Arc<str>>,
}

#[derive(Clone)]
pub struct ProcessRow {
    pub holder: Holder,
    /// The shape of its label, or with contents the label itself. Only the first rows have this and what follows.
    pub label: Option<Arc<str>>,
    /// If it is [anonymous](Holder::is_anonymous), the oldest function on its stack.
    pub function: Option<Arc<str>>,
    pub trace: Option<HeapTrace>,
}

/// The large binaries, by the kind of holder.
#[derive(Clone, Copy, Default)]
pub struct BinaryTotals {
    pub processes: HeldBinaries,
    pub mailboxes: HeldBinaries,
    pub tables: HeldBinaries,
    pub persistent_terms: HeldBinaries,
}

impl BinaryTotals {
    pub fn named(&self) -> [(&'static str, HeldBinaries); 4] {
        let Self { processes, mailboxes, tables, persistent_terms } = *self;
        [("processes", processes), ("mailboxes", mailboxes), ("tables", tables), ("persistent_terms", persistent_terms)]
    }

    /// No binary is in it twice.
    pub fn share(&self) -> u64 {
        self.named().iter().fold(0, |sum, (_, held)| sum.saturating_add(held.share))
    }
}

pub struct PersistentTerms {
    pub count: u64,
    pub memory: u64,
    /// The largest, each with its key.
    pub largest: Vec<(Option<String>, PersistentTerm)>,
}

/// Surveys a running VM. `pause` is called to wait between two sweeps, and returns false to end the watching early.
pub fn of_process(pid: u32, registry: &Registry, options: Options, pause: &dyn Fn(Duration) -> bool) -> Result<Survey> {
    let mut target = LiveProcess::open(pid)?;
    let attached = registry.attach(&mut target)?;
    let is_stopped = target.is_stopped();
    let mut survey = read(target, attached, options, pause)?;
    survey.notices.extend(is_stopped.then(|| "the VM is stopped, by a signal or a debugger".into()));
    Ok(survey)
}

/// Surveys a VM that does not run: a core, or a snapshot.
pub fn of_snapshot(target: impl Target, registry: &Registry, options: Options) -> Result<Survey> {
    let attached = registry.attach_once(&target)?;
    read(target, attached, Options { duration: None, ..options }, &|_| false)
}

/// One VM, with what it takes to read it.
pub(crate) struct Reader<'a, T> {
    pub vm: &'a mut AttachedVm<T>,
    pub processes: &'a mut ProcessReader,
    pub accounting: &'a mut dyn Accounting,
    /// Those of the few stacks that are read.
    pub frames: &'a mut Frames,
    pub meanwhile: Meanwhile<'a, T>,
}

fn read(
    target: impl Target,
    mut attached: Box<dyn Vm>,
    options: Options,
    pause: &dyn Fn(Duration) -> bool,
) -> Result<Survey> {
    let mut notices = attached.take_notices();
    let mut vm = AttachedVm::new(target, attached, 0);
    let Some(accounting) = vm.symbolizer.vm.accounting(&vm.target) else {
        let (pid, runtime) = (vm.target.pid(), vm.os_process.runtime.clone());
        return Err(Error::new(ErrorKind::Other, NoAccounting { pid, runtime }));
    };
    let (accounting, processes) = (&mut *accounting?, &mut ProcessReader::new(&vm)?);
    let reader = &mut Reader {
        vm: &mut vm,
        processes,
        accounting,
        frames: &mut Frames::default(),
        meanwhile: &mut |_, _, _| {},
    };

    let kept = options.top.max(LEAST_KEPT);
    let (sweep, history) = match options.duration {
        None => (Sweep::new(reader, kept, Depth::Whole)?, None),
        Some(duration) => {
            let (sweep, history) = watch(reader, kept, duration, pause, &mut notices)?;
            (sweep, Some(history))
        }
    };
    let mut survey = details::survey(reader, sweep, history.as_ref(), options);
    survey.history = history;
    if survey.history.is_none() && reader.vm.target.is_gone() {
        return Err(ProcessError::Exited(reader.vm.target.pid()).into());
    }
    survey.notices.splice(..0, notices);
    Ok(survey)
}

/// Sweeps for `duration`, and returns the last sweep with the figures of all. If the VM exits meanwhile, as one that runs out
/// of memory does, what was read until then is kept.
fn watch(
    reader: &mut Reader<impl Target>,
    kept: usize,
    duration: Duration,
    pause: &dyn Fn(Duration) -> bool,
    notices: &mut Vec<String>,
) -> Result<(Sweep, History)> {
    let start = Instant::now();
    let mut history = History::default();
    let mut last = Sweep::new(reader, kept, Depth::Sampled)?;
    let mut began = Duration::ZERO;
    loop {
        history.add(began, &last);
        let now = start.elapsed();
        let is_over = began + duration / (2 * SWEEPS) >= duration && history.is_long_enough();
        let rest = (began + duration / (SWEEPS - 1)).saturating_sub(now).max((now - began) * REST_FACTOR);
        if is_over || !pause(rest.min(duration.saturating_sub(now)).min(duration / trend::LEAST_SAMPLES as u32)) {
            break;
        }
        began = start.elapsed();
        match Sweep::new(reader, kept, Depth::Sampled) {
            Ok(sweep) if !reader.vm.target.is_gone() => last = sweep,
            _ => {
                notices.push(format!("the VM exited after {:.1} s, and this is its last state", began.as_secs_f64()));
                break;
            }
        }
    }
    if !reader.vm.target.is_gone() {
        last.read_tables_whole(reader);
    }
    Ok((last, history))
}

#[derive(Debug, thiserror::Error)]
#[error("process {pid} runs {runtime}, and `memory` is only for an Erlang VM")]
struct NoAccounting {
    pid: u32,
    runtime: String,
}
