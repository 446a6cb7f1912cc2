//! Finds the VM's structures without symbols, and validates each offset against the live VM.
//!
//! A wrong offset would give wrong stacks without any error, so even a built-in table is not taken on trust. Each field
//! has one *test*, which says whether an offset can be the right one. A test uses invariants of the VM's memory (the
//! first atoms are `false` and `true`, every stack ends in `normal_exit`), or reads the offset from the code that the
//! JIT emitted. The same test serves two purposes:
//!
//! 1. **Checking.** If the table's offset passes, it is taken.
//! 2. **Inferring.** Otherwise, if the [`Strategy`] allows it, every *candidate* offset is tested, and one is taken
//!    only if no other passes.
//!
//! [`Validator`] has that logic, and each submodule has the tests for one part of the VM. Later tests use the fields
//! that earlier ones have validated, so the order in [`validate`] matters.
//!
//! Some fields are *optional*: stacks can do without them, and a failure only loses a feature. Some cannot be observed
//! at every moment, as when the VM is idle. For those the table is *trusted*, if nothing contradicts it and it was
//! right about the fields around them. `docs/offsets.md` lists both kinds.

mod atoms;
mod bifs;
mod lines;
pub(super) mod memory;
mod modules;
mod process_table;
mod processes;
mod schedulers;

pub(crate) use process_table::first_processes;

use super::Hints;
use super::executable::Executable;
use super::global_code::GlobalCode;
use crate::structures::{Atoms, CodeIndex, Layout, Mfa, PidForm};
use beamsight_offsets::{Field, Offsets, Table};
use beamsight_process::{Globals, Mappings, Memory};
use beamsight_unwinder::beam::Scheduler;
use std::collections::HashMap;

/// Names the field or the structure that could not be validated, in words that fit into an error message.
#[derive(Debug)]
pub(super) struct ValidationError(pub String);

pub(super) type Validation<T> = Result<T, ValidationError>;

/// All that the tests can look at.
pub(super) struct VmView<'a> {
    /// The VM's memory through a cache, so that repeated reads are cheap and agree with each other.
    pub memory: &'a dyn Memory,
    /// The same memory with no cache, for a test that waits for something to change.
    pub live: &'a dyn Memory,
    pub mappings: &'a Mappings,
    pub executable: &'a Executable,
    /// A copy of the program's global variables.
    pub globals: &'a Globals,
    pub global_code: &'a GlobalCode,
    /// False for a core that lacks the JIT's code. The fields that only that can prove are then taken from the table.
    pub has_code: bool,
    pub hints: Hints,
}

/// The offsets that passed, and the structures that were found along the way.
pub(crate) struct Validated {
    pub layout: Layout,
    pub code_index: CodeIndex,
    pub atoms: Atoms,
    /// The address of the purge epoch, which is the reduction count of `erts_code_purger`.
    pub epoch: Option<u64>,
    /// The continuation pointer at the root of every stack.
    pub normal_exit: u64,
    /// By the ascending addresses of their C stacks.
    pub schedulers: Vec<Scheduler>,
    /// The name of each BIF, by the address of its C function.
    pub bifs: HashMap<u64, Mfa>,
    /// The address of the process table's `ErtsPTabReadOnlyData`.
    pub process_table: Option<u64>,
    pub pids: Option<PidForm>,
    /// The ids of ports have the same form, with an index into a table of their own.
    pub ports: Option<PidForm>,
}

/// Where one round of validation gets its offsets from.
#[derive(Clone, Copy)]
pub(super) struct Strategy<'a> {
    pub table: Option<&'a Table>,
    /// Whether what the table lacks, or has wrong, may be inferred.
    pub infer: bool,
}

const PROVED_BY_CODE: [Field; 11] = {
    use Field::*;
    [
        RangesCount,
        RangesSize,
        HeaderFunctionCount,
        HeaderFunctions,
        HeaderMd5,
        CodeInfoMfa,
        CodeInfoSize,
        ProcessStop,
        ProcessPc,
        ProcessCurrent,
        ProcessState,
    ]
};

/// Validates every field, and stops at the first that is needed and fails.
pub(super) fn validate(view: &VmView, strategy: Strategy) -> Validation<Validated> {
    let table = strategy.table.map(|table| &table.offsets);
    let mut validator = Validator { table, infer: strategy.infer, layout: Layout::default() };

    let (code_index, functions) = if view.has_code {
        let code_index = modules::code_index(view, &mut validator)?;
        (code_index, Some(modules::headers(view, &mut validator, &code_index)?))
    } else {
        validator.fields(PROVED_BY_CODE, [], |_| Some(()))?;
        (CodeIndex { active: 0, ranges: 0, count: 0, size: 0 }, None)
    };
    let atoms = atoms::table(view, &mut validator)?;
    let processes::Found { purger, normal_exit } = processes::fields(view, &mut validator, &atoms)?;
    let schedulers = schedulers::find(view, &mut validator, normal_exit)?;
    functions.map(|functions| bifs::export(view, &mut validator, &functions)).transpose()?;
    let bifs = bifs::table(view, &mut validator, &atoms)?;
    let process_table = process_table::fields(view, &mut validator, &atoms, purger, normal_exit)?;

    let layout = validator.layout;
    let epoch = layout.get(Field::ProcessReductions).map(|offset| purger + u64::from(offset));
    let capacity = process_table.and_then(|table| view.globals.number(table, layout[Field::TableCapacity], 4));
    // The purger's index in the process table is not 0, so its pid shows whether pids have that index in their upper
    // half.
    let pids = match view.memory.word(purger, 0) {
        Some(pid) if pid >> 32 != 0 => Some(PidForm::Plain),
        _ => capacity.map(|capacity| PidForm::Permuted { index_bits: capacity.ilog2() }),
    };
    let ports = match pids {
        Some(PidForm::Permuted { .. }) => {
            let table = process_table::port_table(view.memory, view.globals, &layout);
            table.map(|(_, ports)| PidForm::Permuted { index_bits: ports.ilog2() })
        }
        plain => plain,
    };
    Ok(Validated { layout, code_index, atoms, epoch, normal_exit, schedulers, bifs, process_table, pids, ports })
}

/// Runs the fields' tests, and collects the offsets that pass.
struct Validator<'a> {
    table: Option<&'a Offsets>,
    infer: bool,
    /// The offsets that have passed so far.
    layout: Layout,
}

impl Validator<'_> {
    /// Validates fields that can only be tested together, and adds their offsets to the layout.
    ///
    /// `test` is given an offset for each field. If those pass, it returns whatever it found with them, which becomes
    /// the result. `candidates` are tried only to infer the fields.
    fn fields<const N: usize, T>(
        &mut self,
        fields: [Field; N],
        candidates: impl IntoIterator<Item = [u32; N]>,
        mut test: impl FnMut([u32; N]) -> Option<T>,
    ) -> Validation<T> {
        let mut attempt = |offsets| Some((offsets, test(offsets)?));
        let mut passed = self.offsets_in_table(fields).and_then(&mut attempt);
        if passed.is_none() && self.infer {
            passed = only(candidates.into_iter().filter_map(attempt));
        }
        let (offsets, found) = passed.ok_or_else(|| ValidationError(fields.map(Field::name).join(" or ")))?;
        self.layout.0.extend(fields.into_iter().zip(offsets));
        Ok(found)
    }

    /// [`Self::fields`] for a single field. Returns its offset.
    fn field(
        &mut self,
        field: Field,
        candidates: impl IntoIterator<Item = u32>,
        test: impl Fn(u32) -> bool,
    ) -> Validation<u32> {
        self.fields([field], singles(candidates.into_iter()), |[offset]| test(offset).then_some(offset))
    }

    /// Validates optional fields that cannot be observed at every moment.
    ///
    /// If `is_observed` holds for no candidate at all, the table's offsets are trusted, provided that the table has
    /// been right about every field so far.
    fn optional_fields<const N: usize>(
        &mut self,
        fields: [Field; N],
        candidates: impl Iterator<Item = [u32; N]> + Clone,
        is_observed: impl Fn([u32; N]) -> bool,
    ) -> Validation<()> {
        let so_far: Vec<Field> = self.layout.0.keys().copied().collect();
        let trusted = fields.map(|field| self.trusted_offset(field, &so_far));
        let result = self.fields(fields, candidates.clone(), |offsets| {
            let is_trusted = || offsets.map(Some) == trusted && !candidates.clone().any(&is_observed);
            (is_observed(offsets) || is_trusted()).then_some(())
        });
        self.optional(fields[0], result)?;
        Ok(())
    }

    /// The table's offset for a field that cannot always be tested, if the table was right about its `neighbours`.
    fn trusted_offset(&self, field: Field, neighbours: &[Field]) -> Option<u32> {
        let table = self.table?;
        let unmoved = neighbours.iter().all(|&neighbour| table.get(&neighbour).copied() == self.layout.get(neighbour));
        table.get(&field).copied().filter(|_| unmoved)
    }

    /// Turns the failure of an optional field into `None`. It stays an error only if the table has the field and must
    /// fit as it is, because that table is then shown to be wrong.
    fn optional<T>(&self, field: Field, result: Validation<T>) -> Validation<Option<T>> {
        match result {
            Err(_) if self.infer || self.table.is_none_or(|table| !table.contains_key(&field)) => Ok(None),
            other => other.map(Some),
        }
    }

    /// `None` unless the table has all of `fields`.
    fn offsets_in_table<const N: usize>(&self, fields: [Field; N]) -> Option<[u32; N]> {
        let mut offsets = [0; N];
        for (offset, field) in offsets.iter_mut().zip(fields) {
            *offset = *self.table?.get(&field)?;
        }
        Some(offsets)
    }
}

/// The item of an iterator that has exactly one.
pub(super) fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    let first = items.next()?;
    items.next().is_none().then_some(first)
}

/// The offsets of the words in a structure's first `bytes`: the usual candidates for a field.
fn words_below(bytes: u32) -> impl Iterator<Item = u32> + Clone {
    (0..bytes).step_by(8)
}

/// The candidates for one field, in the form that [`Validator::fields`] takes.
fn singles<I: Iterator<Item = u32>>(offsets: I) -> std::iter::Map<I, fn(u32) -> [u32; 1]> {
    offsets.map(|offset| [offset])
}

/// The candidates for two fields: every combination of one from `first` and one from `second`.
fn pairs(
    first: impl Iterator<Item = u32> + Clone,
    second: impl Iterator<Item = u32> + Clone,
) -> impl Iterator<Item = [u32; 2]> + Clone {
    first.flat_map(move |a| second.clone().map(move |b| [a, b]))
}
