//! Attaching to a Ruby: telling its version, and proving that the table of its minor version fits it.

pub mod accessor;
mod local_storage;
mod locks;
pub mod program;
mod thread_name;
mod validate;

use super::objects::{Heap, Layout};
use super::threads::Threads;
use crate::error::RubyError;
use beamsight_offsets::Arch;
use beamsight_offsets::ruby::{Banner, Field, Table};
use beamsight_process::{BudgetedMemory, CachedMemory, Mappings, Memory, ReadBudget, Target};
use beamsight_process::{ProcessError, Result};
use beamsight_unwinder::Span;
use beamsight_unwinder::ruby::{Code, Config};
use program::Program;
use std::ops::Range;

/// For all the searches of one attempt.
const MAX_READS: u64 = 1 << 24;

/// What attaching has found out about a VM.
pub struct Attached {
    pub(super) banner: Banner,
    /// The name of the table that fits.
    pub(super) table: String,
    pub(super) notices: Vec<String>,
    pub(super) threads: Threads,
    /// See [`Config::context_slot`] and [`Config::first_context`].
    pub(super) context_slot: Option<u64>,
    first_context: u64,
    /// From a `pthread_t` to the thread pointer, where the walk needs that exactly.
    pub(super) pthread_size: u64,
    /// See [`beamsight_unwinder::WalkConfig::thread_id_slot`].
    pub(super) thread_id_slot: Option<u64>,
    /// The addresses of the collector's flags and count.
    collector: Option<[u64; 2]>,
    /// The address of its count of major collections.
    major_count: Option<u64>,
    /// Addresses in the interpreter.
    pub(super) instructions: [u64; 2],
    /// The machine code of the file that holds the VM.
    pub(super) code: Vec<Range<u64>>,
    /// See [`Code::constants`].
    constants: Span,
}

/// One attempt, which does not wait. `None` if it is no Ruby.
pub(crate) fn try_attach(target: &dyn Target, given: Option<&Table>) -> Result<Option<Attached>> {
    let mappings = target.mappings()?;
    let Some(program) = Program::find(target, &mappings) else { return Ok(None) };
    let (pid, version) = (target.pid(), &program.banner.version);
    tracing::debug!(pid, ?version, exports_accessors = program.accessors.is_some(), "found the VM's banner");
    let table = choose_table(pid, &program.banner, given)?;
    tracing::debug!(table = table.name(), "validating an offset table");
    validate_table(target, &mappings, &program, &table).map(Some).map_err(|what| {
        let table = if given.is_some() {
            "the given offset table".into()
        } else {
            format!("the offset table {}", table.name())
        };
        let unproved = RubyError::WrongTable { pid: target.pid(), version: program.banner.version, table, what };
        if target.is_gone() { ProcessError::Exited(target.pid()).into() } else { unproved.into() }
    })
}

/// Another minor version may keep its frames in another way, which no proof would notice.
fn choose_table(pid: u32, banner: &Banner, given: Option<&Table>) -> Result<Table, RubyError> {
    let (all, version) = (given.map_or_else(Table::built_in, |table| vec![table.clone()]), banner.version.clone());
    if let Some(table) = all.iter().find(|table| table.version == banner.minor) {
        return Ok(table.clone());
    }
    let known = Vec::from_iter(all.iter().map(|table| table.version.to_string())).join(", ");
    Err(match all.iter().map(|table| table.version).min() {
        _ if given.is_some() => {
            RubyError::UnknownVersion { pid, version, tables: format!("the given offset table is for {known}") }
        }
        Some(oldest) if banner.minor < oldest => RubyError::OldVersion { pid, version, oldest: oldest.to_string() },
        _ => RubyError::UnknownVersion { pid, version, tables: format!("there are offset tables only for {known}") },
    })
}

/// The error says what could not be proved.
fn validate_table(
    target: &dyn Target,
    mappings: &Mappings,
    program: &Program,
    table: &Table,
) -> Result<Attached, &'static str> {
    let memory = &BudgetedMemory { memory: &CachedMemory::new(target), reads: &ReadBudget::new(MAX_READS) };
    let globals = program.segments.globals(target).inspect_err(|error| tracing::debug!(%error, "cannot read globals"));
    let pointers = validate::pointers(&globals.or(Err("its globals"))?, mappings);
    let mut layout =
        Layout { offsets: table.offsets.clone(), symbols: None, shapes: 0, hidden_names: Default::default() };
    validate::has_whole_containers(&layout).then_some(()).ok_or("the layout of strings and arrays")?;
    let heap = Heap { layout: &layout, memory };
    let (main, first_context) = validate::main_thread(heap, &pointers).ok_or("the main thread")?;
    let shift = validate::thread_shift(heap, main).ok_or("the layout of threads")?;
    let has_local_storage = layout.get(Field::VmRactors).is_some();
    let local_storage = has_local_storage.then(|| local_storage::find(Arch::HOST, heap, main)).flatten();
    layout.symbols = validate::symbols(heap, &pointers);
    for field in [Field::ThreadPriority, Field::ThreadInterrupts, Field::ThreadRootFiber] {
        layout.offsets.entry(field).and_modify(|offset| *offset = offset.saturating_add_signed(shift));
    }
    validate::is_whole_thread(Heap { layout: &layout, memory }, main, mappings)
        .then_some(())
        .ok_or("the layout of threads")?;

    let follow = |function| accessor::last_load(Arch::HOST, function, memory);
    let collector = program.accessors.and_then(|[flags, count]| Some([follow(flags)?, follow(count)?]));
    let code = program.segments.code();
    let texts = program.segments.with_strings();
    let start = texts.iter().map(|segment| segment.start).min().unwrap_or(0);
    let constants = Span { start, end: texts.iter().map(|segment| segment.end).max().unwrap_or(0) };
    let locks = locks::find(Heap { layout: &layout, memory: target }, main, program.banner.minor).unwrap_or_default();
    let pthread_size = local_storage.as_ref().map_or(0, |storage| storage.pthread_size);
    let heap = Heap { layout: &layout, memory };
    let thread_id_slot = local_storage::thread_id_slot(Arch::HOST, heap, main, target.namespace_pid(), pthread_size);
    let mut vm = Attached {
        banner: program.banner.clone(),
        table: table.name(),
        notices: Vec::new(),
        threads: Threads { name: thread_name::find(heap, main, &code), layout, main, locks },
        context_slot: local_storage.as_ref().map(|storage| storage.slot),
        first_context,
        pthread_size,
        thread_id_slot,
        // Both are fields of one structure, the flags early in it.
        collector: collector.filter(|[flags, count]| (1..16 << 10).contains(&count.wrapping_sub(*flags))),
        major_count: None,
        instructions: [0; 2],
        code,
        constants,
    };
    let body;
    (body, vm.instructions) = validate::oldest_code(&vm, target).ok_or("the layout of frames and code")?;
    vm.threads.layout.symbols.ok_or("the table of symbols")?;
    vm.threads.layout = validate::with_classes(vm.heap(memory), main, body).ok_or("the names of classes")?;
    validate::names_methods(&vm, target).then_some(()).ok_or("the names of methods")?;

    let losses = [
        (vm.collector.is_none(), "this Ruby's collector was not found, so there is no [gc] and samples cost more"),
        (!locks.are_known(), "this Ruby's GVL was not found, so there is no [gvl], and Ractors share their [gc]"),
        (vm.threads.name.is_none(), "this Ruby's threads have no names, since their place was not found"),
        (
            has_local_storage && vm.context_slot.is_none(),
            "this Ruby was loaded by dlopen, so only the first 128 threads of its main Ractor have stacks",
        ),
    ];
    vm.notices = losses.into_iter().filter(|(is_lost, _)| *is_lost).map(|(_, notice)| notice.into()).collect();
    Ok(vm)
}

impl Attached {
    pub(super) fn heap<'a>(&'a self, memory: &'a dyn Memory) -> Heap<'a> {
        Heap { layout: &self.threads.layout, memory }
    }

    /// Says whether it has found the count of major collections, which shows only once there have been some.
    pub(super) fn find_major_count(&mut self, memory: &dyn Memory) -> bool {
        let Some([_, count]) = self.collector.filter(|_| self.major_count.is_none()) else { return false };
        self.major_count = validate::major_count(memory, count);
        self.major_count.is_some()
    }

    /// What the walk needs to know, but for the interpreter's extent.
    pub(super) fn description(&self) -> Config {
        let offset = |field| self.threads.layout.offset(field);
        let [collector_flags, collector_count] = self.collector.unwrap_or_default();
        let (thread_name, thread_priority) = (self.threads.name.map_or(0, u64::from), offset(Field::ThreadPriority));
        let locks = self.threads.locks;
        Config {
            context_slot: self.context_slot.unwrap_or(0),
            first_context: self.first_context,
            main_thread: self.threads.main,
            interpreter: Default::default(),
            collector_flags,
            collector_count,
            collector_majors: self.major_count.unwrap_or(0),
            context_stack: offset(Field::ContextStack),
            context_stack_size: offset(Field::ContextStackSize),
            context_frame: offset(Field::ContextFrame),
            context_thread: offset(Field::ContextThread),
            thread_object: offset(Field::ThreadObject),
            thread_context: offset(Field::ThreadContext),
            thread_native: offset(Field::ThreadNative),
            // A table has one of the two.
            thread_id: offset(Field::ThreadId) + offset(Field::NativeThreadId),
            thread_status: thread_priority.saturating_sub(1),
            thread_name,
            thread_bytes: thread_name.max(thread_priority).max(locks.thread_queue).max(locks.thread_unblock) / 8 * 8
                + 8,
            frame_size: offset(Field::FrameSize),
            frame_pc: offset(Field::FramePc),
            frame_iseq: offset(Field::FrameIseq),
            frame_environment: offset(Field::FrameEnvironment),
            locks,
            code: Code {
                // A class gets a new serial number with each new method, so in 2.6 no fingerprint is kept for long.
                old_flags: if offset(Field::DefinitionSerial) == 0 { u64::MAX } else { offset(Field::OldFlags) },
                constants: self.constants,
                iseq_body: offset(Field::IseqBody),
                body_type: offset(Field::BodyType),
                body_code: offset(Field::BodyCode),
                body_path: offset(Field::BodyPath),
                body_label: offset(Field::BodyLabel),
                body_lines: offset(Field::BodyLines),
                body_line_count: offset(Field::BodyLineCount),
                body_parent: offset(Field::BodyParent),
                line_entry_size: offset(Field::LineEntrySize),
                entry_definition: offset(Field::EntryDefinition),
                entry_owner: offset(Field::EntryOwner),
                // Both are the first word of a union.
                definition_iseq: offset(Field::DefinitionFunction),
                definition_name: offset(Field::DefinitionName),
                definition_serial: offset(Field::DefinitionSerial),
                class_extension: offset(Field::ClassExtension),
                class_serial: offset(Field::ClassSerial),
                string_length: offset(Field::StringLength),
                string_pointer: offset(Field::StringPointer),
                string_embedded: offset(Field::StringEmbedded),
                array_embedded: offset(Field::ArrayLength),
            },
        }
    }
}
