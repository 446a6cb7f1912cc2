//! The offset table of one minor version of Ruby.

use super::field::FORMS;
use super::{Field, Minor};
use crate::document::{self, FORMAT, TableError};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What such a table has in its field `runtime`.
pub(crate) const RUNTIME: &str = "ruby";

/// Offsets and sizes in bytes, and a few constants.
pub type Offsets = BTreeMap<Field, u32>;

/// No packaged Ruby has debug information, so something must be compiled to get it. This says what was compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    /// The header that Ruby installs for MJIT, up to 3.2.
    MjitHeader,
    /// The internal headers of a source tree, with an installed Ruby's `config.h`.
    Source,
    /// Rust bindings that were made from the source.
    Bindings,
    /// Nothing: the Ruby was built with debug information.
    Binary,
}

/// Where a table came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub route: Route,
    /// The package, source tree or binary.
    pub source: String,
}

/// The offsets of one minor version of Ruby.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    format: u32,
    runtime: String,
    pub version: Minor,
    pub origin: Origin,
    pub offsets: Offsets,
}

impl Table {
    /// Makes a table from some of the values in `known`: the fields that all versions have, and for each structure that
    /// changed between versions, the fields of one form. It is an error if any of those is missing.
    pub fn new(version: Minor, origin: Origin, known: &Offsets) -> Result<Self, TableError> {
        let lacking = |form: &[Field]| form.iter().filter(|field| !known.contains_key(field)).count();
        // Take the first form that lacks nothing. If there is none, take the one that lacks least, so that the error
        // names a field of the right form.
        let forms = FORMS.iter().filter_map(|forms| forms.iter().min_by_key(|form| lacking(form))).copied().flatten();
        let fields = Field::ALL.iter().filter(|field| !field.depends_on_version()).chain(forms);
        let entry = |&field: &Field| Ok((field, *known.get(&field).ok_or(TableError::Missing(field.name()))?));
        let offsets = fields.map(entry).collect::<Result<_, TableError>>()?;
        document::check_offsets(&offsets)?;
        Ok(Self { format: FORMAT, runtime: RUNTIME.into(), version, origin, offsets })
    }

    /// Reads the JSON of a table, which must have every field that its version needs.
    pub fn parse(text: &str) -> Result<Self, TableError> {
        let Self { version, origin, offsets, .. } = document::parse(text, RUNTIME)?;
        Self::new(version, origin, &offsets)
    }

    /// Such as `ruby-3.4`, which is also its file's stem.
    pub fn name(&self) -> String {
        format!("ruby-{}", self.version)
    }

    /// The tables in `tables/`.
    pub fn built_in() -> Vec<Table> {
        document::built_in(RUNTIME)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn there_is_a_whole_table_for_each_version_from_2_6_to_4_0() {
        let tables = Table::built_in();
        let versions = Vec::from_iter(tables.iter().map(|table| table.version.to_string()));
        assert_eq!(versions[..8], ["2.6", "2.7", "3.0", "3.1", "3.2", "3.3", "3.4", "4.0"]);
        for table in tables {
            assert_eq!(
                Table::parse(&format!("\u{feff}{}", document::to_json(&table).replace('\n', "\r\n"))).unwrap(),
                table
            );
        }
    }

    #[test]
    fn errors_name_the_cause() {
        let table = Table::built_in().into_iter().find(|table| table.version == Minor(3, 4)).unwrap();
        let without = |field| {
            let mut table = table.clone();
            table.offsets.remove(&field);
            Table::parse(&document::to_json(&table)).unwrap_err().to_string()
        };
        assert_eq!(without(Field::FramePc), "it lacks rb_control_frame_struct.pc");
        assert_eq!(without(Field::ClassPath), "it lacks rb_classext_struct.classpath");
        let error = Table::parse(&document::to_json(&table).replace("\"3.4\"", "\"three\"")).unwrap_err();
        assert!(error.to_string().contains("expected a version of Ruby"), "{error}");
    }
}
