//! Attaches to a Ruby: tells its version, takes the offset table of that minor version, and validates the table against
//! the running VM.
//!
//! If the threads, frames or names cannot be read by the table, attaching fails. The collector, the GVL, the names of
//! threads and the thread-local storage are optional: without one of them, the user gets a notice.

pub mod accessor;
mod attached;
mod collector;
mod local_storage;
mod locks;
pub mod program;
mod thread_name;
mod validate;

pub use attached::Attached;

use crate::error::RubyError;
use crate::objects::{Heap, Layout};
use crate::threads::Threads;
use attached::Instructions;
use beamsight_offsets::Arch;
use beamsight_offsets::ruby::{Banner, Field, Table};
use beamsight_process::{BudgetedMemory, CachedMemory, Mappings, ProcessError, ReadBudget, Result, Target};
use beamsight_unwinder::Span;
use collector::Collector;
use program::Program;

/// The budget of reads for all the searches of one attempt.
const MAX_READS: u64 = 1 << 24;

/// Makes one attempt to attach, and does not wait for a VM that is still starting. `None` if the target is not a Ruby.
/// `given` is the user's own table, if there is one.
pub(crate) fn try_attach(target: &dyn Target, given: Option<&Table>) -> Result<Option<Attached>> {
    let mappings = target.mappings()?;
    let Some(program) = Program::find(target, &mappings) else { return Ok(None) };
    let pid = target.pid();
    let version = &program.banner.version;
    tracing::debug!(pid, ?version, exports_accessors = program.accessors.is_some(), "found the VM's banner");
    let table = choose_table(pid, &program.banner, given)?;
    tracing::debug!(table = table.name(), "validating an offset table");
    match validate_table(target, &mappings, &program, &table) {
        Ok(attached) => Ok(Some(attached)),
        Err(_) if target.is_gone() => Err(ProcessError::Exited(pid).into()),
        Err(what) => {
            let table = match given {
                Some(_) => "the given offset table".into(),
                None => format!("the offset table {}", table.name()),
            };
            Err(RubyError::WrongTable { pid, version: program.banner.version, table, what }.into())
        }
    }
}

/// Takes only a table of exactly this minor version. Another version may keep its frames in another way, and validation
/// would not notice that.
fn choose_table(pid: u32, banner: &Banner, given: Option<&Table>) -> Result<Table, RubyError> {
    let tables = given.map_or_else(Table::built_in, |table| vec![table.clone()]);
    if let Some(table) = tables.iter().find(|table| table.version == banner.minor) {
        return Ok(table.clone());
    }
    let version = banner.version.clone();
    let known = Vec::from_iter(tables.iter().map(|table| table.version.to_string())).join(", ");
    Err(match tables.iter().map(|table| table.version).min() {
        _ if given.is_some() => {
            RubyError::UnknownVersion { pid, version, tables: format!("the given offset table is for {known}") }
        }
        Some(oldest) if banner.minor < oldest => RubyError::OldVersion { pid, version, oldest: oldest.to_string() },
        _ => RubyError::UnknownVersion { pid, version, tables: format!("there are offset tables only for {known}") },
    })
}

/// Finds the VM's structures by `table`. The error names the part that did not fit, for [`RubyError::WrongTable`].
fn validate_table(
    target: &dyn Target,
    mappings: &Mappings,
    program: &Program,
    table: &Table,
) -> Result<Attached, &'static str> {
    // Searches read through this cache. What changes as the VM runs, such as a stack or a lock, is read from `target`.
    let cached = &BudgetedMemory { memory: &CachedMemory::new(target), reads: &ReadBudget::new(MAX_READS) };
    let globals = program.segments.globals(target).inspect_err(|error| tracing::debug!(%error, "cannot read globals"));
    let pointers = validate::global_pointers(&globals.or(Err("its globals"))?, mappings);
    let mut layout = Layout::new(table.offsets.clone());
    if !validate::has_plausible_strings_and_arrays(&layout) {
        return Err("the layout of strings and arrays");
    }

    // The main thread and the symbol table. A missing symbol table is reported further down, after the frames.
    let heap = Heap { layout: &layout, memory: cached };
    let main_thread = validate::find_main_thread(heap, &pointers).ok_or("the main thread")?;
    let main = main_thread.address;
    let shift = validate::find_thread_shift(heap, main).ok_or("the layout of threads")?;
    // `ruby_current_ec` came in the same version as Ractors.
    let local_storage = if layout.has_ractors() { local_storage::find(Arch::HOST, heap, main) } else { None };
    layout.symbols = validate::find_symbols(heap, &pointers);
    for field in [Field::ThreadPriority, Field::ThreadInterrupts, Field::ThreadRootFiber] {
        layout.offsets.entry(field).and_modify(|offset| *offset = offset.saturating_add_signed(shift));
    }
    let heap = Heap { layout: &layout, memory: cached };
    if !validate::has_plausible_thread(heap, main, mappings) {
        return Err("the layout of threads");
    }

    // The optional parts.
    let collector = program.accessors.and_then(|accessors| Collector::find(accessors, cached));
    let locks = locks::find(Heap { memory: target, ..heap }, main, program.banner.minor).unwrap_or_default();
    let pthread_size = local_storage.as_ref().map_or(0, |storage| storage.pthread_size);
    let thread_id_slot = local_storage::thread_id_slot(Arch::HOST, heap, main, target.namespace_pid(), pthread_size);
    let machine_code = program.segments.code();
    let name_offset = thread_name::find(heap, main, &machine_code);
    let mut vm = Attached {
        banner: program.banner.clone(),
        table_name: table.name(),
        notices: Vec::new(),
        threads: Threads { layout, main, locks, name_offset },
        context_slot: local_storage.map(|storage| storage.context_slot),
        first_context: main_thread.first_context,
        pthread_size,
        thread_id_slot,
        collector,
        major_count: None,
        instructions: Instructions::default(),
        machine_code,
        constants: constants(program),
    };

    // Frames, and their names.
    let oldest = validate::find_oldest_iseq(&vm, target).ok_or("the layout of frames and code")?;
    vm.instructions = oldest.instructions;
    if vm.threads.layout.symbols.is_none() {
        return Err("the table of symbols");
    }
    vm.threads.layout =
        validate::layout_with_classes(vm.heap(cached), main, oldest.body).ok_or("the names of classes")?;
    if !validate::can_name_methods(&vm, target) {
        return Err("the names of methods");
    }
    vm.notices = notices(&vm);
    Ok(vm)
}

/// The span of the segments in which the VM's file has its constant strings.
fn constants(program: &Program) -> Span {
    let segments = program.segments.with_strings();
    Span {
        start: segments.iter().map(|segment| segment.start).min().unwrap_or(0),
        end: segments.iter().map(|segment| segment.end).max().unwrap_or(0),
    }
}

/// Tells the user what is lost with each optional part that was not found.
fn notices(vm: &Attached) -> Vec<String> {
    let mut notices = Vec::new();
    if vm.collector.is_none() {
        notices.push("this Ruby's collector was not found, so there is no [gc] and samples cost more");
    }
    if !vm.threads.locks.are_known() {
        notices.push("this Ruby's GVL was not found, so there is no [gvl], and Ractors share their [gc]");
    }
    if vm.threads.name_offset.is_none() {
        notices.push("this Ruby's threads have no names, since their place was not found");
    }
    if vm.threads.layout.has_ractors() && vm.context_slot.is_none() {
        notices.push("this Ruby was loaded by dlopen, so only the first 128 threads of its main Ractor have stacks");
    }
    notices.into_iter().map(String::from).collect()
}
