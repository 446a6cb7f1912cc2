//! Where offsets come from.

use crate::beam;
use crate::error::{Cause, Result};
use crate::user_rights::as_user;
use beamsight_offsets::{AnyTable, MAX_TABLE_BYTES, Table, ruby};
use std::io::Read;
use std::path::Path;

/// A table that was given takes the place of its own runtime's built-in ones.
pub(crate) struct Tables {
    pub(super) beam: beam::Tables,
    pub(super) ruby: Option<ruby::Table>,
}

impl Tables {
    pub fn from_file(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self { beam: built_in(), ruby: None }) };
        let unusable = |error: Box<dyn std::error::Error>| Cause::BadTable {
            path: path.display().to_string(),
            reason: error.to_string(),
        };
        Ok(Self::only(read(path).map_err(unusable)?))
    }

    pub fn only(table: AnyTable) -> Self {
        match table {
            AnyTable::Beam(table) => Self { beam: beam::Tables::Only(table), ruby: None },
            AnyTable::Ruby(table) => Self { beam: built_in(), ruby: Some(table) },
        }
    }

    /// The runtime of the table that was given.
    pub(super) fn given_for(&self) -> Option<beamsight_unwinder::Runtime> {
        let beam = matches!(self.beam, beam::Tables::Only(_)).then_some(beamsight_unwinder::Runtime::Beam);
        beam.or(self.ruby.as_ref().map(|_| beamsight_unwinder::Runtime::Ruby))
    }
}

fn built_in() -> beam::Tables {
    beam::Tables::BuiltIn(Table::built_in())
}

fn read(path: &Path) -> Result<AnyTable, Box<dyn std::error::Error>> {
    let mut bytes = Vec::new();
    as_user(|| std::fs::File::open(path)?.take(MAX_TABLE_BYTES + 1).read_to_end(&mut bytes))?;
    if bytes.len() as u64 > MAX_TABLE_BYTES {
        return Err("it is over 1 MiB, and a table is about 2 KiB".into());
    }
    Ok(AnyTable::parse(str::from_utf8(&bytes)?)?)
}
