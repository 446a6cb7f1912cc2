//! Attaching to a VM: telling its release and flavour, and finding a layout that is proved to fit it.

mod executable;
mod gdb;
mod own_code;
mod saved;
mod tables;
mod this_node;
mod validate;

pub(super) use own_code::{BREAKPOINT, Fragment, OwnCode, Role};
pub use saved::SavedVm;
pub(crate) use tables::Tables;

use super::structures::COLLECTING_BIT;
use crate::error::{BeamError, OLDEST_RELEASE};
use beamsight_offsets::{Arch, Banner, Field, Method, Origin, Table};
use beamsight_process::{BudgetedMemory, CachedMemory, Memory, ReadBudget, Target};
use beamsight_process::{ProcessError, Result};
use beamsight_unwinder::Span;
use beamsight_unwinder::beam::{Config, Scheduler, Structures};
use beamsight_unwinder::registers::{Registers, SPARE_A};
use executable::Executable;
use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;
use this_node::ThisNode;
use validate::{Basis, Evidence, Unvalidated, Validated};

/// Before this, a VM does not show enough of itself for every field to be inferred.
const INFERABLE: Duration = Duration::from_secs(1);

/// For all the searches of one attempt. The longest list that it follows takes a sixteenth.
const MAX_READS: u64 = 1 << 26;

/// What a cooperating VM has said about itself, to make more of it inferable.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Hints {
    pub purger_reductions: Option<u64>,
}

/// What attaching has found out about a VM.
pub struct Attached {
    pub banner: Banner,
    /// The table that fits. `None` if any of the layout was inferred.
    pub table: Option<Table>,
    pub notices: Vec<String>,
    pub(super) own_code: OwnCode,
    pub(super) validated: Validated,
    /// The address of `erts_schedule`.
    pub(super) schedule_function: Option<u64>,
    pub(super) this_node: Option<ThisNode>,
}

/// One attempt, which does not wait. `None` if it is no Erlang VM.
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

    let (mut choices, is_inferable) = (tables.choices(release), target.multithreaded_for() >= INFERABLE);
    choices.retain(|basis| is_inferable || !basis.infer);
    let what = match attempt(target, &executable, &choices, hints)? {
        Ok(attached) => return Ok(Some(attached)),
        Err(Unvalidated(what)) => what,
    };
    let known: BTreeSet<_> = Table::built_in().iter().map(|table| table.release.to_string()).collect();
    Err(match tables {
        _ if target.is_gone() => return Err(ProcessError::Exited(pid).into()),
        Tables::Only(_) => BeamError::WrongTable { pid, what },
        _ => BeamError::NoTableFits { pid, release, known: Vec::from_iter(known).join(", "), what },
    }
    .into())
}

/// Tries each choice on one view of the VM.
fn attempt(
    target: &dyn Target,
    executable: &Executable,
    choices: &[Basis],
    hints: Hints,
) -> Result<Result<Attached, Unvalidated>> {
    let mappings = &target.mappings()?;
    let memory = &BudgetedMemory { memory: &CachedMemory::new(target), reads: &ReadBudget::new(MAX_READS) };
    let globals = &executable.globals(target).map_err(|source| match target.is_gone() {
        true => ProcessError::Exited(target.pid()),
        false => ProcessError::Unreadable { pid: target.pid(), what: "the global variables", source },
    })?;
    let symbols = gdb::own_code(&BudgetedMemory { memory: &CachedMemory::small(target), ..*memory }, globals, mappings);
    let Some(mut own_code) =
        symbols.and_then(|(fragments, stubs)| OwnCode::analyse(memory, Arch::HOST, fragments, stubs))
    else {
        return Ok(Err(Unvalidated("the JIT's own code".into())));
    };

    tracing::debug!(stack = own_code.flavour.text(), fragments = own_code.fragments.len(), "found the JIT's own code");

    let evidence = Evidence { memory, live: target, mappings, executable, globals, own_code: &own_code, hints };
    let mut result = Err(Unvalidated("anything".into()));
    for &basis in choices {
        result = validate::layout(&evidence, basis).map(|validated| (basis, validated));
        let (table, infer) = (basis.table.map(Table::name), basis.infer);
        match &result {
            Ok(_) => {
                tracing::debug!(table, infer, "the offsets fit");
                break;
            }
            Err(Unvalidated(what)) => tracing::debug!(table, infer, failed = what, "the offsets do not fit"),
        }
    }
    // A search that was cut short proves nothing.
    if memory.reads.is_exhausted() {
        return Ok(Err(Unvalidated("anything within the limit on reads".into())));
    }
    Ok(result.map(|(basis, validated)| {
        own_code.name_normal_exit(validated.normal_exit);
        let banner = executable.banner.clone();
        let notices = if basis.infer { inference_notices(&banner, basis.table, &validated) } else { Vec::new() };
        let (table, schedule_function) =
            (basis.table.filter(|_| !basis.infer).cloned(), own_code.schedule_function(memory));
        let this_node = ThisNode::find(memory, globals, mappings, &validated.atoms);
        Attached { banner, table, notices, own_code, validated, schedule_function, this_node }
    }))
}

fn inference_notices(banner: &Banner, table: Option<&Table>, validated: &Validated) -> Vec<String> {
    let release = banner.release;
    let first = match table {
        Some(table) => {
            let moved =
                Field::ALL.iter().filter(|&&field| table.offsets.get(&field).copied() != validated.layout.get(field));
            let moved: Vec<_> = moved.map(|field| field.name()).collect();
            format!(
                "this build of OTP {release} differs from its offset table in {}, which was inferred from the running VM",
                moved.join(", ")
            )
        }
        None => format!("there is no offset table for OTP {release}, so the offsets were inferred from the running VM"),
    };
    let needs = [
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
    let missing = needs.into_iter().filter(|&(field, _)| validated.layout.get(field).is_none());
    let mut notices = vec![first];
    notices.extend(missing.map(|(field, loss)| format!("{field} could not be validated, so {loss}")));
    notices
}

impl Attached {
    pub fn flavour(&self) -> &'static str {
        self.own_code.flavour.text()
    }

    /// How many normal and how many dirty schedulers there are.
    pub fn schedulers(&self) -> (usize, usize) {
        let normal = self.validated.schedulers.iter().filter(|scheduler| scheduler.registers != 0).count();
        (normal, self.validated.schedulers.len() - normal)
    }

    pub fn modules(&self, target: &dyn Target) -> Option<u32> {
        self.validated.code_index.active_ranges(target).map(|(_, count)| count)
    }

    /// The proved offsets, as a table that says it was inferred from `source`.
    pub fn inferred_table(&self, source: String) -> Table {
        let origin = Origin { method: Method::Inferred, source, erts: self.banner.erts.clone() };
        Table::new(self.banner.release, Arch::HOST, origin, self.validated.layout.0.clone())
    }

    /// Guesses what a blocked thread's registers lack. With the native stack, JIT code is known to be
    /// on a scheduler only by rbx.
    pub fn complete(&self, registers: &mut Registers, memory: &dyn Memory) {
        let runs_there = |scheduler: &&Scheduler| {
            let field = |field| memory.word(memory.word(scheduler.current_process, 0)?, self.validated.layout[field]);
            let block = field(Field::ProcessHeap).zip(field(Field::ProcessHend));
            scheduler.stack.contains(registers.sp)
                || block.is_some_and(|(start, end)| (start..=end).contains(&registers.sp))
        };
        if self.own_code.flavour.uses_native_stack() {
            registers.tracked[SPARE_A] = self.validated.schedulers.iter().find(runs_there).map_or(0, |it| it.registers);
        }
    }

    /// What the walk needs to know, but for the keys of dictionaries.
    pub(super) fn describe(&self, vm: &mut Config) {
        let Validated { layout, code_index, epoch, normal_exit, schedulers, .. } = &self.validated;
        let (own_code, flavour) = (&self.own_code, self.own_code.flavour);
        let span = |range: Option<Range<u64>>| {
            range.map_or(Span::default(), |range| Span { start: range.start, end: range.end })
        };
        let (fragments, stubs) = own_code.extents().unzip();
        let offset = |field| layout.get(field).map_or(0, u64::from);
        let words = [
            Field::ProcessStop,
            Field::ProcessHend,
            Field::ProcessPc,
            Field::ProcessCurrent,
            Field::ProcessState,
            Field::ProcessReductions,
            Field::ProcessRegistration,
            Field::ProcessDictionary,
        ];
        let last_word = words.map(offset).into_iter().fold(offset(Field::ProcessInitial) + 16, u64::max);
        let port = layout.get(Field::SchedulerPort).zip(layout.get(Field::SchedulerProcess));
        let (stop_patterns, register_patterns) = flavour.patterns(layout[Field::ProcessStop]);

        vm.structures = Structures {
            active_code_index: code_index.active,
            ranges: code_index.ranges,
            ranges_count: code_index.count.into(),
            ranges_size: code_index.size.into(),
            epoch: epoch.unwrap_or(0),
            header_md5: layout[Field::HeaderMd5].into(),
            process_stop: offset(Field::ProcessStop),
            process_heap: offset(Field::ProcessHeap),
            process_hend: offset(Field::ProcessHend),
            process_i: offset(Field::ProcessPc),
            process_current: offset(Field::ProcessCurrent),
            process_state: offset(Field::ProcessState),
            process_initial: offset(Field::ProcessInitial),
            process_reductions: offset(Field::ProcessReductions),
            process_registration: offset(Field::ProcessRegistration),
            process_dictionary: offset(Field::ProcessDictionary),
            process_bytes: last_word / 8 * 8 + 8,
            registered_name: offset(Field::RegisteredName),
            port_distance: port.map_or(0, |(port, process)| u64::from(port).wrapping_sub(process.into())),
            collecting_bit: COLLECTING_BIT,
            fragments: span(fragments),
            stubs: span(stubs),
            process_main: span(own_code.process_main()),
            uses_current: ["call_bif_shared", "call_nif_shared"]
                .map(|name| span(own_code.named(name).map(|fragment| fragment.span.clone()))),
            breakpoint: span(own_code.named(BREAKPOINT).map(|fragment| fragment.span.clone())),
            normal_exit: *normal_exit,
            native_stack: flavour.uses_native_stack().into(),
            stack_register: flavour.stack_register() as u64,
            stop_patterns,
            register_patterns,
            ..Structures::default()
        };
        vm.scheduler_count = schedulers.len() as u64;
        vm.schedulers[..schedulers.len()].copy_from_slice(schedulers);
    }
}
