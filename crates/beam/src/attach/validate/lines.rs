//! The layout of a module's line table.

use super::modules::Module;
use super::{Proof, Prover, pairs, words_below};
use crate::structures::{is_atom, string};
use beamsight_offsets::Field;
use beamsight_process::Memory;

const FIELDS: [Field; 5] =
    [Field::HeaderLineTable, Field::LinesFunctions, Field::LinesLocationSize, Field::LinesFiles, Field::LinesLocations];

/// Modules, each with the address of its table.
type Tables<'a> = Vec<(&'a Module, u64)>;

/// Settles all of [`FIELDS`] or none. Returns the offset of the line table in the header, if that is known.
pub(super) fn fields(memory: &dyn Memory, prover: &mut Prover, modules: &[Module]) -> Proof<Option<u32>> {
    let candidates = pairs(words_below(prover.layout[Field::HeaderFunctions]), words_below(64));
    let shown = |offsets| tables(memory, modules, offsets);

    // With `+L` no module has a table, and so nothing speaks against the offsets.
    let believed = FIELDS.map(|field| prover.believed(field, &[Field::HeaderFunctionCount, Field::HeaderFunctions]));
    let is_null = |offset| modules.iter().all(|module| memory.word(module.range.start, offset) == Some(0));
    if let Some(offsets) = believed.into_iter().collect::<Option<Vec<u32>>>()
        && is_null(offsets[0])
        && !candidates.clone().any(|offsets| shown(offsets).is_some())
    {
        prover.layout.0.extend(FIELDS.into_iter().zip(offsets));
        return Ok(believed[0]);
    }

    let tables = prover.settle_together([Field::HeaderLineTable, Field::LinesFunctions], candidates, shown);
    let (offset, proof) = (prover.layout.get(FIELDS[0]), tables.and_then(|tables| contents(memory, prover, &tables)));
    if prover.optional(FIELDS[0], proof)?.is_none() {
        prover.layout.0.retain(|field, _| !FIELDS.contains(field));
    }
    Ok(offset)
}

fn tables<'a>(memory: &dyn Memory, modules: &'a [Module], [table, functions]: [u32; 2]) -> Option<Tables<'a>> {
    let tables = modules.iter().map(|module| Some((module, memory.word(module.range.start, table)?)));
    let mut tables: Tables = tables.collect::<Option<_>>()?;
    // Preloaded and stripped modules have none.
    tables.retain(|&(_, table)| table != 0);
    let fits = |&(module, table): &(&Module, u64)| {
        let array = module.range.contains(&table).then(|| table + u64::from(functions))?;
        let starts = memory.words(array, module.functions.len())?;
        // The addresses of the lines follow that array, and are in the module's code.
        let follows = starts[0] == array + 8 * starts.len() as u64 && starts.is_sorted();
        (follows && module.range.contains(&memory.word(starts[0], 0)?)).then_some(())
    };
    (!tables.is_empty() && tables.iter().all(|table| fits(table).is_some())).then_some(tables)
}

fn contents(memory: &dyn Memory, prover: &mut Prover, tables: &Tables) -> Proof<()> {
    let inner = prover.layout[Field::LinesFunctions];
    let all = |test: &dyn Fn(&Module, u64) -> Option<bool>| {
        tables.iter().all(|&(module, table)| test(module, table) == Some(true))
    };
    let size = prover.settle(Field::LinesLocationSize, words_below(inner), |offset| {
        all(&|_, table| Some(matches!(memory.number(table, offset, 4)?, 2 | 4)))
    })?;
    // The names are strings. In OTP 24 they are atoms, and where there are none the locations start in their place.
    let fields = [Field::LinesFiles, Field::LinesLocations];
    prover.settle_together(fields, pairs(words_below(inner), words_below(inner)), |[files, locations]| {
        let are_apart = files != locations && [files, locations].iter().all(|&offset| offset < inner && offset != size);
        let fit = |module: &Module, table| {
            let (names, locations) = (memory.word(table, files)?, memory.word(table, locations)?);
            let is_name = |term| is_atom(term) || string(memory, term).is_some();
            Some(module.range.contains(&locations) && (names == locations || is_name(memory.word(names, 0)?)))
        };
        (are_apart && all(&fit)).then_some(())
    })
}
