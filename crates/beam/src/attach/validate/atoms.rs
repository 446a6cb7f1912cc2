//! The atom table, and the form of an atom.

use super::{Evidence, Proof, Prover, pairs, words_below};
use crate::structures::{AtomText, Atoms, LONGEST_HEAP_BINARY, atom_term};
use beamsight_offsets::Field;
use beamsight_process::Memory;

/// The VM's first two atoms.
const FIRST: [&str; 2] = ["false", "true"];

/// How many atoms are looked at in search of a long one.
const ATOMS_SEARCHED: u64 = 30_000;

pub(super) fn table(evidence: &Evidence, prover: &mut Prover) -> Proof<Atoms> {
    let Evidence { memory, globals, executable, .. } = *evidence;
    let names: Vec<u64> = globals
        .iter()
        .filter(|(_, word)| executable.atom_table_names.contains(word))
        .map(|(address, _)| address)
        .collect();
    let segments =
        prover.settle_together([Field::AtomSegments], words_below(128).map(|offset| [offset]), |[offset]| {
            names.iter().filter_map(|&name| globals.word(name, offset)).find(|&segments| {
                // Each slot holds its own index.
                let holds_index = |at, index| {
                    Atoms::address(memory, segments, atom_term(index)).and_then(|atom| memory.number(atom, at, 4))
                        == Some(index)
                };
                words_below(32).any(|at| (0..8).all(|index| holds_index(at, index)))
            })
        })?;

    // The count of Latin-1 characters is the same number for these, but does not start a word.
    let length = prover.settle(Field::AtomLength, words_below(64), |offset| {
        let length = |index| memory.number(Atoms::address(memory, segments, atom_term(index))?, offset, 2);
        offset % 8 == 0 && (0..).zip(FIRST).all(|(index, text)| length(index) == Some(text.len() as u64))
    })?;
    let reads_right = |text, form| {
        let atoms = Atoms { segments, length, text, form };
        (0..)
            .zip(FIRST)
            .all(|(index, text)| atoms.text(memory, atom_term(index)).as_deref() == Some(text))
            .then_some(atoms)
    };

    let by_pointer = prover.settle_together([Field::AtomText], words_below(64).map(|offset| [offset]), |[text]| {
        reads_right(text, AtomText::Pointer)
    });
    if let Some(atoms) = prover.optional(Field::AtomText, by_pointer)? {
        return Ok(atoms);
    }
    let fields = [Field::AtomBinary, Field::HeapBinaryData];
    let short = prover.settle_together(fields, pairs(words_below(64), words_below(40)), |[text, data]| {
        reads_right(text, AtomText::Binary { data, large_data: None })
    })?;

    // A VM may have no long atom. Then a table is taken at its word, and nothing is inferred.
    let lengths = (0..ATOMS_SEARCHED)
        .map_while(|index| short.length(memory, Atoms::address(memory, segments, atom_term(index))?));
    let long = lengths.zip(0..).find(|&(length, _)| length > LONGEST_HEAP_BINARY).map(|(_, index)| atom_term(index));
    let data = prover.layout[Field::HeapBinaryData];
    let believed = prover.believed(Field::LargeBinaryData, &fields);
    let complete =
        prover.settle_together([Field::LargeBinaryData], words_below(40).map(|offset| [offset]), |[large_data]| {
            let atoms = Atoms { form: AtomText::Binary { data, large_data: Some(large_data) }, ..short };
            long.map_or(believed == Some(large_data), |term| {
                atoms.text(memory, term).is_some_and(|text| !text.contains('\0'))
            })
            .then_some(atoms)
        });
    Ok(prover.optional(Field::LargeBinaryData, complete)?.unwrap_or(short))
}
