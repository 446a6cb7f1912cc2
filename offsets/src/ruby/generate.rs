//! Reads a table's fields from debug information.

use super::{Field, Offsets};
use crate::dwarf::{Error, measure};

/// A C file that declares every structure of the table, when compiled in a source tree.
pub const PROBE: &str = include_str!("probe.c");

/// The value of each field that the debug information in this ELF file has. [`super::Table::new`] chooses among them.
pub fn offsets(elf: &[u8]) -> Result<Offsets, Error> {
    let terms = Vec::from_iter(Field::ALL.iter().flat_map(|field| field.names()).copied());
    let values = measure(&object::File::parse(elf)?, &terms)?;
    let value = |field: Field| field.names().iter().find_map(|name| u32::try_from(*values.get(name)?).ok());
    Ok(Field::ALL.iter().filter_map(|&field| Some((field, value(field)?))).collect())
}

/// Returns the source of a Rust library that, once compiled, has the structures and constants of a table in its debug
/// information. `bindings` is Rust source that bindgen made from Ruby's headers.
///
/// The compiler describes only the types that are used, so each gets an exported function. A constant is made into an
/// enumerator, as it is in C.
pub fn bindings_probe(bindings: &str) -> String {
    let mut probe = String::new();
    let mut types = Vec::from_iter(Field::ALL.iter().filter_map(|field| field.name().split('.').next()));
    types.sort_unstable();
    types.dedup();
    for name in types {
        let is_constant = |line: &&str| line.starts_with("pub const ") && line.contains(&format!("_{name}:"));
        let value = bindings.lines().find(is_constant).and_then(|line| line.rsplit_once('=')?.1.strip_suffix(';'));
        let declaration = match value {
            Some(value) => format!(
                "#[repr(u32)] pub enum Holds{name} {{ {name} = {value}, Other = 0 }} type Of{name} = Holds{name};"
            ),
            None if bindings.contains(&format!("pub struct {name} {{")) => format!("type Of{name} = {name};"),
            None => continue,
        };
        probe += &format!("{declaration}\n#[no_mangle] pub fn keep_{name}(_: &Of{name}) {{}}\n");
    }
    format!("{bindings}\n{probe}")
}
