//! The two ways to name a BIF that JIT code calls directly: its export entry, and the table of BIFs.

use super::{Evidence, Proof, Prover, pairs, words_below};
use crate::attach::own_code::Role;
use crate::code::{Flow, calls};
use crate::structures::{Atoms, Mfa};
use beamsight_offsets::Field;
use beamsight_process::Memory;
use std::collections::HashMap;
use std::ops::Range;

const EXPORTS_EXAMINED: usize = 8;

/// There are about 600.
const MAX_BIFS: u64 = 4096;
const FEWEST_BIFS: usize = 100;
const MAX_CANDIDATES: usize = 16;

/// `functions` is code in which to look for calls.
pub(super) fn export(evidence: &Evidence, prover: &mut Prover, functions: &[Range<u64>]) -> Proof<()> {
    let Evidence { memory, own_code, .. } = *evidence;
    let calls_light_bif = |target| {
        let target = own_code.flavour.veneer_target(memory, target).unwrap_or(target);
        own_code.fragment(target).is_some_and(|fragment| fragment.role == Role::LightBif)
    };
    let exports =
        functions.iter().filter_map(|span| own_code.flavour.decode(memory, span.clone())).flat_map(|instructions| {
            let to_bifs = calls(&instructions)
                .filter(|(call, _)| matches!(call.flow, Flow::Call(Some(target)) if calls_light_bif(target)));
            to_bifs.filter_map(|(_, export)| export).collect::<Vec<_>>()
        });
    let exports: Vec<u64> = exports.take(EXPORTS_EXAMINED).collect();
    let proof = prover.settle(Field::ExportMfa, words_below(128), |offset| {
        !exports.is_empty() && exports.iter().all(|&export| Mfa::read(memory, export, offset).is_some())
    });
    prover.optional(Field::ExportMfa, proof).map(drop)
}

/// Its rows start with an MFA, and the first is that of `erlang:abs/1`.
pub(super) fn table(evidence: &Evidence, prover: &mut Prover, atoms: &Atoms) -> Proof<HashMap<u64, Mfa>> {
    let Evidence { memory, globals, executable, .. } = *evidence;
    let is_abs = |mfa: Mfa| mfa.arity == 1 && atoms.text(memory, mfa.function).is_some_and(|name| name == "abs");
    let starts = globals.iter().filter(|&(_, word)| crate::structures::is_atom(word));
    let starts: Vec<u64> = starts
        .map(|(address, _)| address)
        .filter(|&address| Mfa::read(globals, address, 0).is_some_and(is_abs))
        .take(MAX_CANDIDATES)
        .collect();
    let is_code = |address| executable.code.iter().any(|segment| segment.contains(&address));

    let proof = prover.settle_together(
        [Field::BifSize, Field::BifFunction],
        pairs(words_below(88).skip(4), words_below(48)),
        |[size, function]| {
            starts.iter().find_map(|&start| {
                let rows = (0..MAX_BIFS).map(|index| start + index * u64::from(size));
                let rows: Vec<_> = rows
                    .map_while(|row| {
                        Some((globals.word(row, function).filter(|&code| is_code(code))?, Mfa::read(globals, row, 0)?))
                    })
                    .collect();
                // The wrapper of a dirty BIF comes first, and is what gets called. Its implementation follows.
                let is_first = function < size
                    && globals.word(start, function.checked_sub(8)?).is_some_and(|before| !is_code(before));
                (is_first && rows.len() >= FEWEST_BIFS).then_some(rows)
            })
        },
    );
    Ok(prover.optional(Field::BifSize, proof)?.into_iter().flatten().collect())
}
