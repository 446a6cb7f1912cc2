//! Validates the two ways to name a BIF that JIT code calls directly: its export entry, and the table of BIFs.
//!
//! Both are optional. Without them, a BIF is named only by its C function.

use super::{Validation, Validator, VmView, pairs, words_below};
use crate::attach::FragmentKind;
use crate::code::{Flow, calls};
use crate::structures::{Atoms, Mfa, is_atom};
use beamsight_offsets::Field;
use beamsight_process::Memory;
use std::collections::HashMap;
use std::ops::Range;

const EXPORTS_EXAMINED: usize = 8;

/// A VM has about 600 BIFs.
const MAX_BIFS: u64 = 4096;
const FEWEST_BIFS: usize = 100;
/// How many places that look like the start of the table are tried.
const MAX_TABLE_STARTS: usize = 16;

/// Validates where an export entry has its MFA. Real entries are found in `functions`, as the constants that their code
/// passes to the fragment for light BIFs.
pub(super) fn export(view: &VmView, validator: &mut Validator, functions: &[Range<u64>]) -> Validation<()> {
    let VmView { memory, global_code, .. } = *view;
    let flavour = global_code.flavour;
    let is_light_bif_fragment = |target| {
        let target = flavour.veneer_target(memory, target).unwrap_or(target);
        global_code.fragment(target).is_some_and(|fragment| fragment.kind == FragmentKind::LightBif)
    };
    let exports = functions.iter().filter_map(|span| flavour.decode(memory, span.clone())).flat_map(|instructions| {
        let to_bifs = calls(&instructions)
            .filter(|(call, _)| matches!(call.flow, Flow::Call(Some(target)) if is_light_bif_fragment(target)));
        to_bifs.filter_map(|(_, export)| export).collect::<Vec<_>>()
    });
    let exports: Vec<u64> = exports.take(EXPORTS_EXAMINED).collect();
    let result = validator.field(Field::ExportMfa, words_below(128), |offset| {
        !exports.is_empty() && exports.iter().all(|&export| Mfa::read(memory, export, offset).is_some())
    });
    validator.optional(Field::ExportMfa, result)?;
    Ok(())
}

/// Finds `bif_table`, and returns the name of each BIF by the address of its C function.
///
/// The table is a global array. Each row starts with an MFA, and the first row is that of `erlang:abs/1`.
pub(super) fn table(view: &VmView, validator: &mut Validator, atoms: &Atoms) -> Validation<HashMap<u64, Mfa>> {
    let VmView { memory, globals, executable, .. } = *view;
    let is_abs = |mfa: Mfa| mfa.arity == 1 && atoms.text(memory, mfa.function).is_some_and(|name| name == "abs");
    let starts: Vec<u64> = globals
        .iter()
        .filter(|&(address, word)| is_atom(word) && Mfa::read(globals, address, 0).is_some_and(is_abs))
        .map(|(address, _)| address)
        .take(MAX_TABLE_STARTS)
        .collect();
    let is_code = |address| executable.code.iter().any(|segment| segment.contains(&address));

    let candidates = pairs(words_below(88).skip(4), words_below(48));
    let result = validator.fields([Field::BifSize, Field::BifFunction], candidates, |[row_bytes, function]| {
        let read_row = |row| {
            let code = globals.word(row, function).filter(|&code| is_code(code))?;
            Some((code, Mfa::read(globals, row, 0)?))
        };
        starts.iter().find_map(|&start| {
            let rows: Vec<_> =
                (0..MAX_BIFS).map_while(|index| read_row(start + index * u64::from(row_bytes))).collect();
            // A row has two functions. The first is the one that JIT code calls. For a dirty BIF that is a wrapper, and
            // the second is its implementation.
            let is_first_function = function < row_bytes
                && globals.word(start, function.checked_sub(8)?).is_some_and(|before| !is_code(before));
            (is_first_function && rows.len() >= FEWEST_BIFS).then_some(rows)
        })
    });
    Ok(validator.optional(Field::BifSize, result)?.into_iter().flatten().collect())
}
