//! Finds the atom table, and validates how an atom holds its text.

use super::{Validation, Validator, VmView, pairs, singles, words_below};
use crate::structures::{AtomText, Atoms, LONGEST_HEAP_BINARY, atom_term};
use beamsight_offsets::Field;
use beamsight_process::Memory;

/// Every VM's first two atoms.
const FIRST_ATOMS: [&str; 2] = ["false", "true"];

/// How many atoms must hold their own index, for a table to count as the atom table.
const INDICES_CHECKED: u64 = 8;

/// How many atoms are looked at in search of a long one.
const ATOMS_SEARCHED: u64 = 30_000;

pub(super) fn table(view: &VmView, validator: &mut Validator) -> Validation<Atoms> {
    let memory = view.memory;
    let segments = segments(view, validator)?;

    // An atom's count of Latin-1 characters is the same number for these two atoms, but does not start a word.
    let length = validator.field(Field::AtomLength, words_below(64), |offset| {
        let length = |index| memory.number(Atoms::address(memory, segments, atom_term(index))?, offset, 2);
        offset % 8 == 0 && (0..).zip(FIRST_ATOMS).all(|(index, text)| length(index) == Some(text.len() as u64))
    })?;
    let if_first_atoms_match = |text, form| {
        let atoms = Atoms { segments, length, text, form };
        let matches = |(index, text)| atoms.text(memory, atom_term(index)).as_deref() == Some(text);
        (0..).zip(FIRST_ATOMS).all(matches).then_some(atoms)
    };

    // Up to OTP 27 an atom points to its text.
    let by_pointer = validator
        .fields([Field::AtomText], singles(words_below(64)), |[text]| if_first_atoms_match(text, AtomText::Pointer));
    if let Some(atoms) = validator.optional(Field::AtomText, by_pointer)? {
        return Ok(atoms);
    }

    // From OTP 28 it holds a binary, which has one form if the text is short and another if it is long.
    let fields = [Field::AtomBinary, Field::HeapBinaryData];
    let short_only = validator.fields(fields, pairs(words_below(64), words_below(40)), |[text, data]| {
        if_first_atoms_match(text, AtomText::Binary { data, large_data: None })
    })?;

    // A VM may have no long atom yet. Then the table is trusted, and nothing is inferred.
    let mut lengths = (0..ATOMS_SEARCHED)
        .map_while(|index| short_only.length(memory, Atoms::address(memory, segments, atom_term(index))?));
    let long_atom = lengths.position(|length| length > LONGEST_HEAP_BINARY).map(|index| atom_term(index as u64));
    let data = validator.layout[Field::HeapBinaryData];
    let trusted = validator.trusted_offset(Field::LargeBinaryData, &fields);
    let complete = validator.fields([Field::LargeBinaryData], singles(words_below(40)), |[large_data]| {
        let atoms = Atoms { form: AtomText::Binary { data, large_data: Some(large_data) }, ..short_only };
        let passes = match long_atom {
            Some(term) => atoms.text(memory, term).is_some_and(|text| !text.contains('\0')),
            None => trusted == Some(large_data),
        };
        passes.then_some(atoms)
    });
    Ok(validator.optional(Field::LargeBinaryData, complete)?.unwrap_or(short_only))
}

/// The atom table's `seg_table`. The table is a global, which is found by its pointer to its own name.
fn segments(view: &VmView, validator: &mut Validator) -> Validation<u64> {
    let VmView { memory, globals, executable, .. } = *view;
    let name_fields: Vec<u64> = globals
        .iter()
        .filter(|(_, word)| executable.atom_table_names.contains(word))
        .map(|(address, _)| address)
        .collect();
    // Each atom holds its own index, in one of its first words.
    let leads_to_atoms = |&segments: &u64| {
        let holds_index = |offset, index| {
            let atom = Atoms::address(memory, segments, atom_term(index));
            atom.and_then(|atom| memory.number(atom, offset, 4)) == Some(index)
        };
        words_below(32).any(|offset| (0..INDICES_CHECKED).all(|index| holds_index(offset, index)))
    };
    validator.fields([Field::AtomSegments], singles(words_below(128)), |[distance]| {
        name_fields.iter().filter_map(|&name_field| globals.word(name_field, distance)).find(leads_to_atoms)
    })
}
