//! The offset table of one release of the Erlang VM, on one architecture.

use super::Field;
use crate::Arch;
use crate::document::{self, FORMAT, TableError};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// What such a table has in its field `runtime`.
pub(crate) const RUNTIME: &str = "erlang";

/// Offsets and sizes, in bytes.
pub type Offsets = BTreeMap<Field, u32>;

/// How a table was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// Read from debug information.
    Dwarf,
    /// Found by searching a running VM, and validated against it.
    Inferred,
}

/// Where a table came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub method: Method,
    /// The package, source tree or binary.
    pub source: String,
    /// The version of that VM's runtime system.
    pub erts: String,
}

/// The offsets of one release of OTP on one architecture.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    format: u32,
    runtime: String,
    pub release: u32,
    pub arch: Arch,
    pub origin: Origin,
    pub offsets: Offsets,
}

impl Table {
    pub fn new(release: u32, arch: Arch, origin: Origin, offsets: Offsets) -> Self {
        Self { format: FORMAT, runtime: RUNTIME.into(), release, arch, origin, offsets }
    }

    /// Reads the JSON of a table. Unlike a Ruby table, it may lack fields.
    pub fn parse(text: &str) -> Result<Self, TableError> {
        let table: Table = document::parse(text, RUNTIME)?;
        document::check_offsets(&table.offsets)?;
        Ok(table)
    }

    /// The content of the table's file.
    pub fn to_json(&self) -> String {
        document::to_json(self)
    }

    /// Such as `otp-27-x86_64`, which is also its file's stem.
    pub fn name(&self) -> String {
        format!("otp-{}-{}", self.release, self.arch)
    }

    /// The tables in `tables/`.
    pub fn built_in() -> Vec<Table> {
        document::built_in(RUNTIME)
    }

    /// A line for each field on which two tables disagree.
    pub fn differences(&self, other: &Table) -> Vec<String> {
        document::differences(&self.offsets, &other.offsets)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Table {
        let origin = Origin { method: Method::Dwarf, source: "a test".into(), erts: "1.0".into() };
        Table::new(27, Arch::X86_64, origin, [(Field::ProcessStop, 88)].into())
    }

    #[test]
    fn built_in_tables_have_every_field_that_all_releases_have() {
        let tables = Table::built_in();
        assert!(!tables.is_empty());
        for table in tables {
            for field in Field::ALL.iter().filter(|field| !field.depends_on_release()) {
                assert!(table.offsets.contains_key(field), "{} lacks {field}", table.name());
            }
        }
    }

    #[test]
    fn a_table_saved_on_windows_reads_the_same() {
        let text = format!("\u{feff}{}", sample().to_json().replace('\n', "\r\n"));
        assert_eq!(Table::parse(&text).unwrap(), sample());
    }

    #[test]
    fn errors_name_the_cause() {
        let error = |from, to| Table::parse(&sample().to_json().replace(from, to)).unwrap_err().to_string();
        assert!(error("\"format\": 1", "\"format\": 2").contains("format 2"));
        assert!(error("erlang", "ruby").contains("\"ruby\""));
        assert!(error("88", "99999999").contains("Process.stop is 99999999"));
        assert!(error("88", "-8").contains("line 12"));
        assert!(error("Process.stop", "Process.stopp").contains("Process.stopp"));
    }

    #[test]
    fn differences_name_each_field() {
        let mut other = sample();
        other.offsets = [(Field::ProcessStop, 96), (Field::ProcessPc, 8)].into();
        assert_eq!(sample().differences(&other), ["Process.stop: 88 against 96", "Process.i: none against 8"]);
    }
}
