//! What attaching has found out about a VM, and how that is passed on to the eBPF program.

use super::MAX_READS;
use super::executable::Executable;
use super::global_code::{BREAKPOINT_FRAGMENT, GlobalCode};
use super::this_node::ThisNode;
use super::validate::Validated;
use super::validate::memory::{self, MemoryStructures};
use crate::allocators::ABSURD_BYTES;
use crate::references::BinaryForm;
use crate::structures::{COLLECTING_BIT, FIRST_RELEASE_WITH_BITSTRINGS, Layout, MFA_BYTES};
use beamsight_offsets::{Arch, Banner, Field, Method, Origin, Table};
use beamsight_process::{BudgetedMemory, CachedMemory, Memory, ReadBudget, Target};
use beamsight_unwinder::Span;
use beamsight_unwinder::beam::{Config, Scheduler, Structures};
use beamsight_unwinder::registers::{Registers, SPARE_A};
use std::ops::Range;

/// Where a VM's structures are and how they are laid out. None of this changes while the VM lives.
pub struct Attached {
    pub(crate) banner: Banner,
    /// The table that fits. `None` if any of the layout was inferred.
    pub(crate) table: Option<Table>,
    /// What the user should be told about inferred and missing fields.
    pub(crate) notices: Vec<String>,
    pub(crate) global_code: GlobalCode,
    pub(crate) validated: Validated,
    /// The address of `erts_schedule`.
    pub(crate) schedule_function: Option<u64>,
    pub(crate) this_node: Option<ThisNode>,
}

impl Attached {
    /// How many schedulers are normal ones. Only those have registers.
    pub(crate) fn normal_schedulers(&self) -> usize {
        self.validated.schedulers.iter().filter(|scheduler| scheduler.registers != 0).count()
    }

    pub(crate) fn dirty_schedulers(&self) -> usize {
        self.validated.schedulers.len() - self.normal_schedulers()
    }

    /// How many modules are loaded now.
    pub(crate) fn module_count(&self, memory: &dyn Memory) -> Option<u32> {
        self.validated.code_index.active_ranges(memory).map(|ranges| ranges.count)
    }

    pub(crate) fn binary_form(&self) -> BinaryForm {
        BinaryForm { has_bitstrings: self.banner.release >= FIRST_RELEASE_WITH_BITSTRINGS, max_bytes: ABSURD_BYTES }
    }

    /// The table that fits, unless that has no fields for memory. Then a built-in one of the release.
    fn table_for_memory(&self) -> Option<Table> {
        let mut tables = self.table.iter().cloned().chain(std::iter::once_with(Table::built_in).flatten());
        tables.find(|table| table.release == self.banner.release && table.offsets.contains_key(&Field::EtsOwner))
    }

    /// The validated offsets, with those of a process's binaries and its ETS tables.
    pub(crate) fn validate_process_memory(&self, memory: &dyn Memory) -> Layout {
        let memory = &BudgetedMemory { memory: &CachedMemory::new(memory), reads: &ReadBudget::new(MAX_READS) };
        memory::of_processes(memory, &self.validated, self.table_for_memory().as_ref())
    }

    /// Validates all fields that are for memory. `None` if the VM cannot be read.
    pub(crate) fn validate_memory(&self, target: &dyn Target) -> Option<MemoryStructures> {
        self.validate_memory_by(target, self.table_for_memory().as_ref())
    }

    fn validate_memory_by(&self, target: &dyn Target, table: Option<&Table>) -> Option<MemoryStructures> {
        let executable = &Executable::read(target)?;
        let (mappings, globals) = (&target.mappings().ok()?, &executable.globals(target).ok()?);
        let memory = &BudgetedMemory { memory: &CachedMemory::new(target), reads: &ReadBudget::new(MAX_READS) };
        let view = memory::View { memory, mappings, executable, globals };
        let found = memory::all(&view, &self.validated, table);
        let missing = Field::ALL.iter().filter(|&&field| field.is_for_memory() && found.layout.get(field).is_none());
        let missing = Vec::from_iter(missing.map(|field| field.name()));
        let (allocators, has_caches) = (found.allocators.kinds.len(), found.segment_caches.is_some());
        tracing::debug!(allocators, has_caches, ?missing, "validated the fields for memory");
        // A search that was cut short may have missed a second candidate.
        (!memory.reads.is_exhausted()).then_some(found)
    }

    /// The validated offsets, as a table that says that it was inferred from `source`.
    pub(crate) fn inferred_table(&self, target: &dyn Target, source: String) -> Table {
        let origin = Origin { method: Method::Inferred, source, erts: self.banner.erts.clone() };
        let layout = self.validate_memory_by(target, None).map_or(self.validated.layout.clone(), |found| found.layout);
        Table::new(self.banner.release, Arch::HOST, origin, layout.0)
    }

    /// Fills in rbx for a blocked thread, of which `/proc` gives only the program counter and the stack pointer.
    ///
    /// With the native stack, the walk tells which scheduler JIT code runs on only by rbx, which points to that
    /// scheduler's registers. Here the scheduler is told by the stack pointer, which is in its C stack or in the heap
    /// block of its current process.
    pub(crate) fn recover_registers(&self, registers: &mut Registers, memory: &dyn Memory) {
        if !self.global_code.flavour.uses_native_stack() || registers.tracked[SPARE_A] != 0 {
            return;
        }
        let sp = registers.sp;
        let owns_stack = |scheduler: &&Scheduler| {
            let field = |field| memory.word(memory.word(scheduler.current_process, 0)?, self.validated.layout[field]);
            let heap_block = field(Field::ProcessHeap).zip(field(Field::ProcessHend));
            scheduler.stack.contains(sp) || heap_block.is_some_and(|(start, end)| (start..=end).contains(&sp))
        };
        let scheduler = self.validated.schedulers.iter().find(owns_stack);
        registers.tracked[SPARE_A] = scheduler.map_or(0, |scheduler| scheduler.registers);
    }

    /// Fills in what the eBPF program must know, except for the keys of dictionaries. What is not known is 0.
    pub(crate) fn describe(&self, vm: &mut Config) {
        let Validated { layout, code_index, epoch, normal_exit, schedulers, .. } = &self.validated;
        let global_code = &self.global_code;
        let flavour = global_code.flavour;
        let span = |range: Option<Range<u64>>| {
            range.map_or(Span::default(), |range| Span { start: range.start, end: range.end })
        };
        let fragment_span = |name| span(global_code.named(name).map(|fragment| fragment.span.clone()));
        let (fragments, stubs) = global_code.extents().unzip();
        let offset = |field| layout.get(field).map_or(0, u64::from);

        // The eBPF program copies a process in one read, which must reach the last word that it uses.
        let word_fields = [
            Field::ProcessStop,
            Field::ProcessHend,
            Field::ProcessPc,
            Field::ProcessCurrent,
            Field::ProcessState,
            Field::ProcessReductions,
            Field::ProcessRegistration,
            Field::ProcessDictionary,
        ];
        let initial_arity = offset(Field::ProcessInitial) + u64::from(MFA_BYTES) - 8;
        let last_word = word_fields.map(offset).into_iter().fold(initial_arity, u64::max);
        let port = layout.get(Field::SchedulerPort).zip(layout.get(Field::SchedulerProcess));
        let patterns = flavour.stack_pointer_patterns(layout[Field::ProcessStop]);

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
            process_main: span(global_code.process_main()),
            uses_current: ["call_bif_shared", "call_nif_shared"].map(fragment_span),
            breakpoint: fragment_span(BREAKPOINT_FRAGMENT),
            normal_exit: *normal_exit,
            native_stack: flavour.uses_native_stack().into(),
            stack_register: flavour.stack_register() as u64,
            stop_patterns: patterns.in_stop,
            register_patterns: patterns.in_register,
            ..Structures::default()
        };
        vm.scheduler_count = schedulers.len() as u64;
        vm.schedulers[..schedulers.len()].copy_from_slice(schedulers);
    }
}
