//! Chooses which offset tables to try on a VM, and whether to fall back on inference.

use super::validate::Strategy;
use beamsight_offsets::{Arch, Table};

/// Where offsets may come from.
#[derive(Clone, Debug)]
pub(crate) enum Tables {
    /// Any of these tables that is for the VM's release, or failing that, inference.
    BuiltIn(Vec<Table>),
    /// The table that the user gave with `--offsets`. It must fit as it is.
    Only(Table),
    /// Inference alone, to make a new table.
    Infer,
}

impl Tables {
    /// What to try on a VM of `release`, in order.
    pub(super) fn strategies(&self, release: u32) -> Vec<Strategy<'_>> {
        let exactly = |table| Strategy { table: Some(table), infer: false };
        match self {
            Self::BuiltIn(all) => {
                let mut of_release: Vec<&Table> = all.iter().filter(|table| table.release == release).collect();
                // Another architecture's table is tried too. x86_64 on musl, like aarch64, is built without support for
                // frame pointers, so its `Process` lacks the same field.
                of_release.sort_by_key(|table| table.arch != Arch::HOST);
                let inferred = Strategy { table: of_release.first().copied(), infer: true };
                of_release.into_iter().map(exactly).chain([inferred]).collect()
            }
            Self::Only(table) => vec![exactly(table)],
            Self::Infer => vec![Strategy { table: None, infer: true }],
        }
    }
}
