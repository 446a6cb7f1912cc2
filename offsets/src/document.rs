//! What the tables of all runtimes share: reading and writing their JSON, and the list of those that are built in.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

/// The version of the file format, which each table has in its field `format`.
pub(crate) const FORMAT: u32 = 1;

/// The limit on the size of a table's file. A real table is about 2 KiB.
pub const MAX_TABLE_BYTES: u64 = 1 << 20;

/// The limit on each value in a table. No structure that we read is nearly this large.
const MAX_OFFSET: u32 = 1 << 20;

/// Why a table cannot be used. Each message is written to follow the name of the file.
#[derive(Debug, thiserror::Error)]
pub enum TableError {
    #[error("{0}")]
    Json(#[from] serde_json::Error),
    #[error("it has format {0}, and this beamsight reads format {FORMAT}: upgrade beamsight")]
    Format(u32),
    /// The runtime that the table names, and the one that was expected.
    #[error("it is for the runtime {0:?}, not {1:?}")]
    Runtime(String, &'static str),
    #[error("{0} is {1}, past the limit of {MAX_OFFSET}")]
    Offset(String, u32),
    #[error("it lacks {0}")]
    Missing(&'static str),
}

fn read<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    // Some editors start a file with a byte order mark.
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
}

/// The runtime that a table says it is for. The format is checked first, since a newer one may have other fields.
pub fn runtime_of(text: &str) -> Result<String, TableError> {
    #[derive(Deserialize)]
    struct Versioned {
        format: u32,
    }
    #[derive(Deserialize)]
    struct Named {
        runtime: String,
    }
    match read::<Versioned>(text)?.format {
        FORMAT => Ok(read::<Named>(text)?.runtime),
        other => Err(TableError::Format(other)),
    }
}

/// Reads a table, which must be for the runtime `wanted`.
pub(crate) fn parse<T: DeserializeOwned>(text: &str, wanted: &'static str) -> Result<T, TableError> {
    match runtime_of(text)? {
        runtime if runtime == wanted => Ok(read(text)?),
        other => Err(TableError::Runtime(other, wanted)),
    }
}

/// Refuses a value over [`MAX_OFFSET`].
pub(crate) fn check_offsets(offsets: &BTreeMap<impl Display, u32>) -> Result<(), TableError> {
    match offsets.iter().find(|(_, offset)| **offset > MAX_OFFSET) {
        Some((field, &offset)) => Err(TableError::Offset(field.to_string(), offset)),
        None => Ok(()),
    }
}

pub(crate) fn to_json(table: &impl Serialize) -> String {
    serde_json::to_string_pretty(table).expect("a table has only strings as keys") + "\n"
}

/// The tables of one runtime, from among those that `build.rs` has embedded.
pub(crate) fn built_in<T: DeserializeOwned>(runtime: &'static str) -> Vec<T> {
    let texts: &[&str] = include!(concat!(env!("OUT_DIR"), "/tables.rs"));
    let tables =
        texts.iter().map(|text| parse(text, runtime)).filter(|table| !matches!(table, Err(TableError::Runtime(..))));
    tables.map(|table| table.expect("a test parses every built-in table")).collect()
}

/// A line for each field on which two tables disagree.
pub(crate) fn differences<F: Ord + Display>(ours: &BTreeMap<F, u32>, theirs: &BTreeMap<F, u32>) -> Vec<String> {
    let show = |offset: Option<&u32>| offset.map_or("none".into(), u32::to_string);
    let fields: BTreeSet<_> =
        ours.keys().chain(theirs.keys()).filter(|field| ours.get(field) != theirs.get(field)).collect();
    fields
        .into_iter()
        .map(|field| format!("{field}: {} against {}", show(ours.get(field)), show(theirs.get(field))))
        .collect()
}
