//! Tells who holds an Erlang VM's memory.
//!
//! - [`totals`] adds up the classes of `erlang:memory/0`, and reads the limits.
//! - [`holders`] reads many processes, and [`tables`] the ETS tables that they own.
//! - [`mailboxes`] and [`heaps`] look inside a few processes, with [`shapes`] for the text of terms.
//! - [`literals`] has persistent terms and modules.

mod heaps;
mod holders;
mod literals;
mod mailboxes;
mod shapes;
mod tables;
mod totals;

use crate::attach::{Attached, MemoryStructures};
use crate::process_table::ErlangProcesses;
use crate::processes::header::Header;
use crate::references::BinaryForm;
use crate::structures::{Atoms, CodeIndex, Mfa, atom_term};
use beamsight_process::{CachedMemory, Memory, ProcessError, ReadBudget, Result, Target};
use beamsight_profile::{Process, printable};
use beamsight_runtime::accounting::{
    Accounting, Carrier, HeapTrace, HeldBinaries, Holder, Message, Module, Part, PersistentTerm, ProcessAt, Table,
    Totals,
};
use beamsight_unwinder::beam::Key;
use foldhash::HashMap;
use std::ops::Range;
use std::rc::Rc;
use totals::AtomTexts;

pub(crate) struct BeamAccounting {
    release: u32,
    found: MemoryStructures,
    processes: ErlangProcesses,
    /// The address of the process table's `ErtsPTabReadOnlyData`.
    process_table: u64,
    atoms: Atoms,
    code_index: CodeIndex,
    initial_call_key: Key,
    /// Its limit on sizes is also that on the memory of a process. It follows the VM's total.
    form: BinaryForm,
    /// How many pairs of counters a table with `decentralized_counters` has.
    counter_pairs: usize,
    atom_texts: AtomTexts,
    /// By the atom of the registered name, or 0, and the initial call.
    names: HashMap<(u64, Option<Mfa>), Rc<Process>>,
}

impl BeamAccounting {
    pub fn new(vm: &Attached, initial_call_key: Key, target: &dyn Target) -> Result<Self> {
        let processes = ErlangProcesses::new(vm, target)?;
        let found = vm.validate_memory(target);
        if target.is_gone() {
            return Err(ProcessError::Exited(target.pid()).into());
        }
        let mappings = target.mappings()?;
        let mapped = mappings.0.iter().filter(|region| region.readable).map(|region| region.end - region.start);
        Ok(Self {
            release: vm.banner.release,
            found: found
                .unwrap_or_else(|| MemoryStructures { layout: vm.validated.layout.clone(), ..Default::default() }),
            processes,
            process_table: vm.validated.process_table.unwrap_or(0),
            atoms: vm.validated.atoms,
            code_index: vm.validated.code_index,
            initial_call_key,
            form: BinaryForm { max_bytes: with_room_to_grow(mapped.sum()), ..vm.binary_form() },
            counter_pairs: tables::counter_pairs(vm.normal_schedulers(), &target.arguments()),
            atom_texts: AtomTexts::new(&mappings),
            names: HashMap::default(),
        })
    }

    /// Calls `read` with a new copy of a process's header. `None` if the process has exited.
    fn with_header<T>(&self, memory: &dyn Memory, at: ProcessAt, read: impl FnOnce(Header) -> T) -> Option<T> {
        let addresses = [at.address];
        self.processes.layout.copy(memory, &addresses).get(0).filter(|header| header.pid() == at.id).map(read)
    }

    /// An atom as it is printed.
    fn atom(&self, memory: &dyn Memory, term: u64) -> Option<String> {
        Some(printable(&crate::names::name(&self.atoms.text(memory, term)?, self.release)))
    }
}

/// A bound on the size of any one thing in a VM that has lately had `bytes` in all.
fn with_room_to_grow(bytes: u64) -> u64 {
    bytes.saturating_mul(2).saturating_add(256 << 20)
}

impl Accounting for BeamAccounting {
    fn totals(&mut self, memory: &dyn Memory) -> Totals {
        let totals = self.read_totals(memory);
        if let Ok(classes) = totals.classes {
            self.form.max_bytes = with_room_to_grow(classes.total);
        }
        totals
    }

    fn carriers(&self, memory: &dyn Memory, take: &mut dyn FnMut(Carrier)) {
        self.found.allocators.carriers(memory, &self.found.layout, take);
        for range in self.found.segment_caches.iter().flat_map(|caches| caches.segments(memory)) {
            // A segment keeps the header that it had, unless it is what was left over of a larger one.
            take(Carrier { allocator: self.unlisted_carrier(memory, range.start).and_then(|it| it.allocator), range });
        }
    }

    fn unlisted_carrier(&self, memory: &dyn Memory, address: u64) -> Option<Carrier> {
        self.found.allocators.unlisted_carrier(memory, address)
    }

    fn holders(&mut self, memory: &dyn Memory, addresses: &[u64], budget: &ReadBudget) -> Vec<Option<Holder>> {
        self.read_holders(memory, addresses, budget)
    }

    fn tables(&self, memory: &dyn Memory, owner: ProcessAt, take: &mut dyn FnMut(Table)) -> bool {
        self.read_tables(memory, owner, take)
    }

    fn binaries_in(&self, memory: &dyn Memory, table: &Table, max_rows: u64) -> Option<HeldBinaries> {
        self.read_binaries_in(memory, table, max_rows)
    }

    fn messages(&self, memory: &dyn Memory, process: ProcessAt, with_contents: bool) -> Vec<Message> {
        self.sample_messages(memory, process, with_contents)
    }

    fn trace_heap(&self, memory: &dyn Memory, process: ProcessAt) -> Option<HeapTrace> {
        self.trace(memory, process)
    }

    fn persistent_terms(&self, memory: &dyn Memory, take: &mut dyn FnMut(PersistentTerm)) -> Part<(u64, u64)> {
        self.read_persistent_terms(memory, take).ok_or("their table could not be found")
    }

    fn key_of(&self, memory: &dyn Memory, term: &PersistentTerm, with_contents: bool) -> Option<String> {
        self.read_key(memory, term, with_contents)
    }

    fn modules(&self, memory: &dyn Memory) -> Vec<Module> {
        self.read_modules(memory).unwrap_or_default()
    }

    fn atoms(&self, memory: &dyn Memory, indices: Range<u64>) -> Vec<String> {
        let memory = &CachedMemory::small(memory);
        indices.filter_map(|index| self.atoms.text(memory, atom_term(index))).collect()
    }
}
