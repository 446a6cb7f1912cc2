//! A table of any runtime, so that `cargo xtask offsets` can read, write and compare all tables in the same way.

use crate::document::{TableError, built_in, differences, runtime_of, to_json};
use crate::{beam, ruby};

/// An offset table, of whichever runtime.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AnyTable {
    Beam(beam::Table),
    Ruby(ruby::Table),
}

impl AnyTable {
    /// Reads the JSON of a table, as one of the runtime that it names.
    pub fn parse(text: &str) -> Result<Self, TableError> {
        match runtime_of(text)?.as_str() {
            ruby::RUNTIME => ruby::Table::parse(text).map(Self::Ruby),
            _ => beam::Table::parse(text).map(Self::Beam),
        }
    }

    /// The tables in `tables/`.
    pub fn built_in() -> Vec<Self> {
        let beam = built_in(beam::RUNTIME).into_iter().map(Self::Beam);
        beam.chain(built_in(ruby::RUNTIME).into_iter().map(Self::Ruby)).collect()
    }

    /// The table's name, which is also the name of its file without `.json`.
    pub fn name(&self) -> String {
        match self {
            Self::Beam(table) => table.name(),
            Self::Ruby(table) => table.name(),
        }
    }

    /// The content of the table's file.
    pub fn to_json(&self) -> String {
        match self {
            Self::Beam(table) => to_json(table),
            Self::Ruby(table) => to_json(table),
        }
    }

    /// A line for each field on which two tables disagree.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        match (self, other) {
            (Self::Beam(ours), Self::Beam(theirs)) => differences(&ours.offsets, &theirs.offsets),
            (Self::Ruby(ours), Self::Ruby(theirs)) => differences(&ours.offsets, &theirs.offsets),
            _ => vec!["they are of different runtimes".into()],
        }
    }
}
