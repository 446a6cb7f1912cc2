//! Attaches to an Erlang VM: finds its structures, and a layout that fits them.
//!
//! Nothing here uses symbols, since OTP 29 exports none. The steps are:
//!
//! 1. `executable` finds the banner in the program's memory, which gives the release.
//! 2. `gdb` finds the names and addresses of the JIT's global code, and `global_code` analyses that code.
//! 3. `tables` lists the offset tables to try.
//! 4. `validate` tests the offsets of each in turn against the live VM, and finds the structures.
//!
//! The result is an [`Attached`].

mod attached;
mod executable;
mod gdb;
mod global_code;
mod saved;
mod tables;
mod this_node;
mod validate;

pub use attached::Attached;
pub(crate) use global_code::{BREAKPOINT_FRAGMENT, FETCH_FRAGMENT, Fragment, FragmentKind};
pub use saved::SavedVm;
pub(crate) use tables::Tables;
pub(crate) use validate::first_processes;
pub(crate) use validate::memory::{Entries, IndexTable, LITERALS_START, MemoryStructures};

use crate::error::{BeamError, OLDEST_RELEASE};
use beamsight_offsets::{Arch, Banner, Field, Table};
use beamsight_process::{BudgetedMemory, CachedMemory, ProcessError, ReadBudget, Result, Target};
use executable::Executable;
use global_code::GlobalCode;
use std::collections::BTreeSet;
use std::time::Duration;
use this_node::ThisNode;
use validate::{Strategy, Validated, ValidationError, VmView};

/// Offsets are inferred only once a VM has had its threads for this long. A younger VM has too few processes and
/// modules to show every field.
const MIN_AGE_TO_INFER: Duration = Duration::from_secs(1);

/// The budget for all the searches of one attempt. The longest list that an attempt follows takes a sixteenth of it.
const MAX_READS: u64 = 1 << 26;

const NO_CODE: &str = "the core lacks the JIT's code, which is shared memory, since bit 1 of /proc/PID/coredump_filter was off. \
    So it has no Erlang functions, and no calls or deadlocks. Processes, queues, memory, tables and C stacks are all there";

/// What a cooperating VM has reported about itself, so that more fields can be inferred.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Hints {
    /// The reduction count of `erts_code_purger`.
    pub purger_reductions: Option<u64>,
}

/// Makes one attempt to attach, and leaves any retry to the caller. `None` if `target` is no Erlang VM.
pub(crate) fn try_attach(target: &dyn Target, tables: &Tables, hints: Hints) -> Result<Option<Attached>> {
    let pid = target.pid();
    let Some(executable) = Executable::read(target) else { return Ok(None) };
    let release = executable.banner.release;
    tracing::debug!(pid, release, erts = ?executable.banner.erts, jit = executable.banner.jit, "found the VM's banner");
    if release < OLDEST_RELEASE {
        return Err(BeamError::OldRelease { pid, release }.into());
    }
    if !executable.banner.jit {
        return Err(BeamError::Interpreter { pid, release }.into());
    }

    let mut strategies = tables.strategies(release);
    if target.multithreaded_for() < MIN_AGE_TO_INFER {
        strategies.retain(|strategy| !strategy.infer);
    }
    let failure = match try_strategies(target, &executable, &strategies, hints)? {
        Ok(attached) => return Ok(Some(attached)),
        Err(failure) => failure,
    };
    if target.is_gone() {
        return Err(ProcessError::Exited(pid).into());
    }
    let error = match (failure, tables) {
        (Failure::NoGlobalCode, _) => BeamError::NoGlobalCode { pid, release },
        (Failure::TooManyReads, _) => BeamError::TooManyReads { pid, release },
        (Failure::Offsets(ValidationError(what)), Tables::Only(_)) => BeamError::WrongTable { pid, what },
        (Failure::Offsets(ValidationError(what)), _) => {
            let known: BTreeSet<_> = Table::built_in().iter().map(|table| table.release.to_string()).collect();
            BeamError::NoTableFits { pid, release, known: Vec::from_iter(known).join(", "), what }
        }
    };
    Err(error.into())
}

/// Why an attempt failed on a VM that could be read.
enum Failure {
    NoGlobalCode,
    TooManyReads,
    /// Where the last strategy failed. Another table can mend only this.
    Offsets(ValidationError),
}

/// Tries each strategy on the same cached view of the VM, until one fits.
///
/// The outer error is for a VM that cannot be read at all.
fn try_strategies(
    target: &dyn Target,
    executable: &Executable,
    strategies: &[Strategy],
    hints: Hints,
) -> Result<Result<Attached, Failure>> {
    let pid = target.pid();
    let mappings = &target.mappings()?;
    let memory = &BudgetedMemory { memory: &CachedMemory::new(target), reads: &ReadBudget::new(MAX_READS) };
    let globals = &executable.globals(target).map_err(|source| {
        if target.is_gone() {
            ProcessError::Exited(pid)
        } else {
            ProcessError::Unreadable { pid, what: "the global variables", source }
        }
    })?;

    // The list for GDB may be long and is read only once, so it gets a small cache of its own.
    let symbols =
        gdb::global_symbols(&BudgetedMemory { memory: &CachedMemory::small(target), ..*memory }, globals, mappings);
    let first_fragment = symbols.as_ref().and_then(|symbols| symbols.fragments.first());
    let has_code = first_fragment.is_none_or(|(_, span)| !target.has_left_out(span.start));
    let Some(mut global_code) = symbols.and_then(|symbols| match has_code {
        true => GlobalCode::analyse(memory, Arch::HOST, symbols.fragments, symbols.stubs),
        false => GlobalCode::unread(Arch::HOST, symbols.fragments, symbols.stubs),
    }) else {
        return Ok(Err(Failure::NoGlobalCode));
    };
    tracing::debug!(
        stack = global_code.flavour.text(),
        fragments = global_code.fragments.len(),
        "found the JIT's own code"
    );

    let view =
        VmView { memory, live: target, mappings, executable, globals, global_code: &global_code, has_code, hints };
    let mut result = Err(ValidationError("the layout of so young a VM".into()));
    for &strategy in strategies {
        result = validate::validate(&view, strategy).map(|validated| (strategy, validated));
        let table = strategy.table.map(Table::name);
        let infer = strategy.infer;
        match &result {
            Ok(_) => {
                tracing::debug!(table, infer, "the offsets fit");
                break;
            }
            Err(ValidationError(what)) => tracing::debug!(table, infer, failed = what, "the offsets do not fit"),
        }
    }
    // A search that was cut short may have missed a second candidate, so even a success does not count.
    if memory.reads.is_exhausted() {
        return Ok(Err(Failure::TooManyReads));
    }
    Ok(result.map_err(Failure::Offsets).map(|(strategy, validated)| {
        global_code.name_normal_exit(validated.normal_exit);
        let banner = executable.banner.clone();
        let table = if strategy.infer { None } else { strategy.table.cloned() };
        let mut notices =
            if strategy.infer { inference_notices(&banner, strategy.table, &validated) } else { Vec::new() };
        notices.extend((!has_code).then(|| NO_CODE.into()));
        let schedule_function = global_code.schedule_function(memory);
        let this_node = ThisNode::find(memory, globals, mappings, &validated.atoms);
        Attached { banner, table, notices, global_code, validated, schedule_function, this_node }
    }))
}

/// What the user is told after inference: first that it took place, and then what each missing field costs.
fn inference_notices(banner: &Banner, table: Option<&Table>, validated: &Validated) -> Vec<String> {
    let release = banner.release;
    let first = match table {
        Some(table) => {
            let fields = Field::ALL.iter().filter(|field| !field.is_for_memory());
            let moved = fields.filter(|&&field| table.offsets.get(&field).copied() != validated.layout.get(field));
            let moved: Vec<_> = moved.map(|field| field.name()).collect();
            format!(
                "this build of OTP {release} differs from its offset table in {}, which was inferred from the running VM",
                moved.join(", ")
            )
        }
        None => format!("there is no offset table for OTP {release}, so the offsets were inferred from the running VM"),
    };
    let losses = [
        (Field::ProcessReductions, "samples cost more, and the first in each module have no lines"),
        (Field::HeaderLineTable, "frames have no lines"),
        (Field::SchedulerProcess, "work on dirty schedulers has no Erlang stack"),
        (Field::ExportMfa, "most BIFs are named only by their C functions"),
        (Field::BifSize, "guard BIFs are named only by their C functions"),
        (Field::ProcessRegistration, "processes have no registered names"),
        (Field::ProcessDictionary, "processes have no labels, and OTP's have proc_lib as their initial call"),
        (Field::TableCapacity, "there is no dump"),
        (Field::SleepFlags, "busy-waiting counts as [scheduler]"),
        (Field::SchedulerPort, "the work of ports counts as [scheduler]"),
    ];
    let missing = losses.into_iter().filter(|&(field, _)| validated.layout.get(field).is_none());
    let mut notices = vec![first];
    notices.extend(missing.map(|(field, loss)| format!("{field} could not be proved, so {loss}")));
    notices
}
