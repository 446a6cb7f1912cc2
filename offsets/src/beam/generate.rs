//! Makes a table from the debug information of a VM, or of [`PROBE`] compiled in its source tree.

use super::field::FORMS;
use super::{Banner, Field, Method, Offsets, Origin, Table};
use crate::Arch;
use crate::dwarf::{Error, measure};
use object::{Architecture, Object};
use std::collections::HashMap;

/// A C file that declares every structure of the table.
pub const PROBE: &str = include_str!("probe.c");

/// Makes the table from the bytes of an ELF file. `source` says where that file came from, and is recorded in the
/// table.
pub fn table(elf: &[u8], source: &str) -> Result<Table, Error> {
    let file = object::File::parse(elf)?;
    let arch = match file.architecture() {
        Architecture::X86_64 => Arch::X86_64,
        Architecture::Aarch64 => Arch::Aarch64,
        other => return Err(Error::Architecture(other)),
    };
    let starts = (0..elf.len()).filter(|&at| elf[at..].starts_with(Banner::PREFIX.as_bytes()));
    let banner = starts.filter_map(|at| Banner::parse(&elf[at..])).find(|banner| banner.jit).ok_or(Error::NotJit)?;
    let all_terms = Vec::from_iter(Field::ALL.iter().flat_map(|&field| terms(field)));
    let offsets = select_fields(&measure(&file, &all_terms)?)?;
    let origin = Origin { method: Method::Dwarf, source: source.into(), erts: banner.erts };
    Ok(Table::new(banner.release, arch, origin, offsets))
}

/// The one term of a field, or the two of a field that is a distance, `A - B`.
fn terms(field: Field) -> impl Iterator<Item = &'static str> {
    field.name().split(" - ")
}

/// Computes each field that this release should have, from the values of the terms.
fn select_fields(values: &HashMap<&str, u64>) -> Result<Offsets, Error> {
    let value = |field| {
        let terms: Vec<u64> = terms(field).map(|term| values.get(term).copied()).collect::<Option<_>>()?;
        u32::try_from(terms[0].checked_sub(*terms.get(1).unwrap_or(&0))?).ok()
    };
    let forms = FORMS.map(|[first, second]| if value(first[0]).is_some() { first } else { second }).concat();
    let fields = Field::ALL.iter().filter(|field| !field.depends_on_release() || forms.contains(field));
    fields.map(|&field| Ok((field, value(field).ok_or(Error::Missing(field.name()))?))).collect()
}
