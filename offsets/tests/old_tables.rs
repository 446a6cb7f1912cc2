//! Users keep tables that they made for `--offsets`, so a table that an earlier beamsight wrote must still be read
//! whole.
//!
//! The files in `tests/tables/` are byte for byte those of commit 13e557c. Never generate them anew. They lack every
//! field that has been added since, and CONTRIBUTING.md says how to allow for that. `harness/tests/old_tables.rs`
//! attaches to real VMs with them.

use beamsight_offsets::{AnyTable, Arch, Table, ruby};
use serde_json::Value;
use std::collections::BTreeMap;

const ERLANG: &str = include_str!("tables/otp-27-x86_64.json");
const RUBY: &str = include_str!("tables/ruby-3.4.json");

/// The offsets in a file, read without the crate's own types.
fn offsets_in(json: &str) -> BTreeMap<String, u32> {
    let mut document: Value = serde_json::from_str(json).unwrap();
    serde_json::from_value(document["offsets"].take()).unwrap()
}

fn by_name(offsets: &BTreeMap<impl ToString, u32>) -> BTreeMap<String, u32> {
    offsets.iter().map(|(field, &offset)| (field.to_string(), offset)).collect()
}

#[test]
fn an_old_erlang_table_is_read_whole() {
    let table = Table::parse(ERLANG).unwrap();
    assert_eq!((table.release, table.arch), (27, Arch::X86_64));
    assert_eq!(by_name(&table.offsets), offsets_in(ERLANG));
}

#[test]
fn an_old_ruby_table_is_read_whole() {
    let table = ruby::Table::parse(RUBY).unwrap();
    assert_eq!(table.version, ruby::Minor(3, 4));
    assert_eq!(by_name(&table.offsets), offsets_in(RUBY));
}

#[test]
fn an_old_table_is_written_back_as_it_was() {
    for json in [ERLANG, RUBY] {
        assert_eq!(AnyTable::parse(json).unwrap().to_json(), json);
    }
}
