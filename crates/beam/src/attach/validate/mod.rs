//! Finds the VM's structures with no symbols, and proves each offset against the live VM.
//!
//! Each field has one test, made of invariants of the VM's memory and of what its JIT emitted.
//! A table's value is tried first. To infer a field is to find the one candidate that passes.

mod atoms;
mod bifs;
mod inventory;
mod lines;
mod modules;
mod processes;
mod schedulers;

use super::Hints;
use super::executable::Executable;
use super::own_code::OwnCode;
use crate::structures::{Atoms, CodeIndex, Layout, PidForm};
use beamsight_offsets::{Field, Offsets, Table};
use beamsight_process::Globals;
use beamsight_process::{Mappings, Memory};
use beamsight_unwinder::beam::Scheduler;
use std::collections::HashMap;

/// What could not be proved.
#[derive(Debug)]
pub(super) struct Unvalidated(pub String);

type Proof<T> = Result<T, Unvalidated>;

/// What the VM shows of itself.
pub(super) struct Evidence<'a> {
    /// CachedMemory: a moment's view.
    pub memory: &'a dyn Memory,
    /// Not cached.
    pub live: &'a dyn Memory,
    pub mappings: &'a Mappings,
    pub executable: &'a Executable,
    pub globals: &'a Globals,
    pub own_code: &'a OwnCode,
    pub hints: Hints,
}

pub(crate) struct Validated {
    pub layout: Layout,
    pub code_index: CodeIndex,
    pub atoms: Atoms,
    /// The address of the purge epoch.
    pub epoch: Option<u64>,
    /// The continuation pointer at the bottom of every stack.
    pub normal_exit: u64,
    /// Ascending by stack.
    pub schedulers: Vec<Scheduler>,
    /// From a BIF's C function to its row in the table of BIFs.
    pub bifs: HashMap<u64, crate::structures::Mfa>,
    /// The address of the process table's `ErtsPTabReadOnlyData`.
    pub table: Option<u64>,
    pub pids: Option<PidForm>,
}

/// What a proof starts from.
#[derive(Clone, Copy)]
pub(super) struct Basis<'a> {
    pub table: Option<&'a Table>,
    /// Whether what the table lacks, or has wrong, may be inferred.
    pub infer: bool,
}

pub(super) fn layout(evidence: &Evidence, basis: Basis) -> Proof<Validated> {
    let mut prover =
        Prover { table: basis.table.map(|table| &table.offsets), infer: basis.infer, layout: Layout::default() };
    let code_index = modules::code_index(evidence, &mut prover)?;
    let functions = modules::headers(evidence, &mut prover, &code_index)?;
    let atoms = atoms::table(evidence, &mut prover)?;
    let processes = processes::fields(evidence, &mut prover, &atoms)?;
    let schedulers = schedulers::find(evidence, &mut prover, processes.normal_exit)?;
    bifs::export(evidence, &mut prover, &functions)?;
    let bifs = bifs::table(evidence, &mut prover, &atoms)?;
    let epoch = prover.layout.get(Field::ProcessReductions).map(|offset| processes.purger + u64::from(offset));
    let (purger, normal_exit) = (processes.purger, processes.normal_exit);
    let table = inventory::fields(evidence, &mut prover, &atoms, purger, normal_exit)?;
    let capacity = table.and_then(|table| evidence.globals.number(table, prover.layout[Field::TableCapacity], 4));
    let pids = match evidence.memory.word(purger, 0) {
        Some(id) if id >> 32 != 0 => Some(PidForm::Plain),
        _ => capacity.map(|capacity| PidForm::Permuted { index_bits: capacity.ilog2() }),
    };
    Ok(Validated { layout: prover.layout, code_index, atoms, epoch, normal_exit, schedulers, bifs, table, pids })
}

struct Prover<'a> {
    table: Option<&'a Offsets>,
    infer: bool,
    layout: Layout,
}

impl Prover<'_> {
    /// Settles fields that can only be tested together. `test` returns what it found if they pass.
    fn settle_together<const N: usize, T>(
        &mut self,
        fields: [Field; N],
        candidates: impl IntoIterator<Item = [u32; N]>,
        mut test: impl FnMut([u32; N]) -> Option<T>,
    ) -> Proof<T> {
        let mut attempt = |values| Some((values, test(values)?));
        let listed = self
            .table
            .and_then(|table| fields.iter().map(|field| table.get(field).copied()).collect::<Option<Vec<u32>>>());
        let passed = listed.and_then(|values| attempt(values.try_into().ok()?)).or_else(|| {
            let mut passing = candidates.into_iter().filter(|_| self.infer).filter_map(attempt);
            passing.next().filter(|_| passing.next().is_none())
        });
        let (values, found) = passed.ok_or_else(|| Unvalidated(fields.map(Field::name).join(" or ")))?;
        self.layout.0.extend(fields.into_iter().zip(values));
        Ok(found)
    }

    fn settle(
        &mut self,
        field: Field,
        candidates: impl IntoIterator<Item = u32>,
        test: impl Fn(u32) -> bool,
    ) -> Proof<u32> {
        self.settle_together([field], candidates.into_iter().map(|offset| [offset]), |[offset]| {
            test(offset).then_some(offset)
        })
    }

    /// Settles fields that stacks can do without, and that a VM need not show at every moment. Unless
    /// it shows them elsewhere, a table that has been right so far is believed.
    fn settle_if_shown<const N: usize>(
        &mut self,
        fields: [Field; N],
        candidates: impl Iterator<Item = [u32; N]> + Clone,
        shows: impl Fn([u32; N]) -> bool,
    ) -> Proof<()> {
        let so_far: Vec<Field> = self.layout.0.keys().copied().collect();
        let believed = fields.map(|field| self.believed(field, &so_far));
        let proof = self.settle_together(fields, candidates.clone(), |offsets| {
            (shows(offsets) || (offsets.map(Some) == believed && !candidates.clone().any(&shows))).then_some(())
        });
        self.optional(fields[0], proof).map(drop)
    }

    /// The table's value for a field that cannot always be tested. It is believed only if the
    /// table was right about its `neighbours`.
    fn believed(&self, field: Field, neighbours: &[Field]) -> Option<u32> {
        let table = self.table?;
        let unmoved = neighbours.iter().all(|&neighbour| table.get(&neighbour).copied() == self.layout.get(neighbour));
        table.get(&field).copied().filter(|_| unmoved)
    }

    /// For a field that stacks can do without: only a table that must be right about it can fail.
    fn optional<T>(&self, field: Field, proof: Proof<T>) -> Proof<Option<T>> {
        match proof {
            Err(_) if self.infer || self.table.is_none_or(|table| !table.contains_key(&field)) => Ok(None),
            other => other.map(Some),
        }
    }
}

/// The offsets of the words in a structure's first `bytes`.
fn words_below(bytes: u32) -> impl Iterator<Item = u32> + Clone {
    (0..bytes).step_by(8)
}

fn pairs(
    first: impl Iterator<Item = u32> + Clone,
    second: impl Iterator<Item = u32> + Clone,
) -> impl Iterator<Item = [u32; 2]> + Clone {
    first.flat_map(move |a| second.clone().map(move |b| [a, b]))
}
