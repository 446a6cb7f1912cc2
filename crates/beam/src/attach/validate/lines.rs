//! Validates the layout of a module's line table. It is optional: without it, frames have no files and lines.

use super::modules::Module;
use super::{Validation, Validator, pairs, words_below};
use crate::structures::{is_atom, string};
use beamsight_offsets::Field;
use beamsight_process::Memory;

const FIELDS: [Field; 5] =
    [Field::HeaderLineTable, Field::LinesFunctions, Field::LinesLocationSize, Field::LinesFiles, Field::LinesLocations];

/// Modules, each with the address of its line table.
type LineTables<'a> = Vec<(&'a Module, u64)>;

/// Adds all of [`FIELDS`] to the layout, or none of them.
///
/// Returns the offset of the line table in a module's header if that was found, even if the other fields were not.
pub(super) fn fields(memory: &dyn Memory, validator: &mut Validator, modules: &[Module]) -> Validation<Option<u32>> {
    let candidates = pairs(words_below(validator.layout[Field::HeaderFunctions]), words_below(64));
    let tables_at = |offsets| line_tables(memory, modules, offsets);

    // With `+L` no module has a line table, so nothing speaks for or against the offsets, and they are trusted.
    let neighbours = [Field::HeaderFunctionCount, Field::HeaderFunctions];
    let trusted: Option<Vec<u32>> = FIELDS.iter().map(|&field| validator.trusted_offset(field, &neighbours)).collect();
    let is_null = |offset| modules.iter().all(|module| memory.word(module.range.start, offset) == Some(0));
    if let Some(offsets) = trusted
        && is_null(offsets[0])
        && !candidates.clone().any(|offsets| tables_at(offsets).is_some())
    {
        validator.layout.0.extend(FIELDS.into_iter().zip(offsets));
        return Ok(validator.layout.get(Field::HeaderLineTable));
    }

    let tables = validator.fields([Field::HeaderLineTable, Field::LinesFunctions], candidates, tables_at);
    let offset_in_header = validator.layout.get(Field::HeaderLineTable);
    let result = tables.and_then(|tables| leading_fields(memory, validator, &tables));
    if validator.optional(Field::HeaderLineTable, result)?.is_none() {
        validator.layout.0.retain(|field, _| !FIELDS.contains(field));
    }
    Ok(offset_in_header)
}

/// The line tables of `modules`, if these are the offsets of the table in a header and of `func_tab` in the table.
fn line_tables<'a>(memory: &dyn Memory, modules: &'a [Module], [table, func_tab]: [u32; 2]) -> Option<LineTables<'a>> {
    let tables = modules.iter().map(|module| Some((module, memory.word(module.range.start, table)?)));
    let mut tables: LineTables = tables.collect::<Option<_>>()?;
    // Preloaded and stripped modules have no line table.
    tables.retain(|&(_, table)| table != 0);
    let fits = |&(module, table): &(&Module, u64)| {
        let array = module.range.contains(&table).then(|| table + u64::from(func_tab))?;
        let pointers = memory.words(array, module.functions.len())?;
        // `func_tab` points into an array that directly follows it, and that holds addresses in the module's code.
        let points_past_itself = pointers[0] == array + 8 * pointers.len() as u64 && pointers.is_sorted();
        Some(points_past_itself && module.range.contains(&memory.word(pointers[0], 0)?))
    };
    (!tables.is_empty() && tables.iter().all(|table| fits(table) == Some(true))).then_some(tables)
}

/// Validates the three fields of a line table that come before `func_tab`.
fn leading_fields(memory: &dyn Memory, validator: &mut Validator, tables: &LineTables) -> Validation<()> {
    let func_tab = validator.layout[Field::LinesFunctions];
    let holds_for_all = |test: &dyn Fn(&Module, u64) -> Option<bool>| {
        tables.iter().all(|&(module, table)| test(module, table) == Some(true))
    };
    let size = validator.field(Field::LinesLocationSize, words_below(func_tab), |offset| {
        holds_for_all(&|_, table| Some(matches!(memory.number(table, offset, 4)?, 2 | 4)))
    })?;
    // The file names are strings. In OTP 24 they are atoms, and if there are none, the locations start in their place.
    let fields = [Field::LinesFiles, Field::LinesLocations];
    validator.fields(fields, pairs(words_below(func_tab), words_below(func_tab)), |[files, locations]| {
        let are_distinct =
            files != locations && [files, locations].iter().all(|&offset| offset < func_tab && offset != size);
        let fits = |module: &Module, table| {
            let names = memory.word(table, files)?;
            let locations = memory.word(table, locations)?;
            let is_name = |term| is_atom(term) || string(memory, term).is_some();
            Some(module.range.contains(&locations) && (names == locations || is_name(memory.word(names, 0)?)))
        };
        (are_distinct && holds_for_all(&fits)).then_some(())
    })
}
