//! Where offsets come from.

use super::validate::Basis;
use beamsight_offsets::{Arch, Table};

#[derive(Clone, Debug)]
pub(crate) enum Tables {
    /// One of the VM's release, or failing that, inference.
    BuiltIn(Vec<Table>),
    Only(Table),
    Infer,
}

impl Tables {
    /// What to try on a VM of `release`, in order.
    pub(super) fn choices(&self, release: u32) -> Vec<Basis<'_>> {
        let exactly = |table| Basis { table: Some(table), infer: false };
        match self {
            Self::BuiltIn(all) => {
                let mut fitting: Vec<&Table> = all.iter().filter(|table| table.release == release).collect();
                // Another architecture's table fits a build that differs in the same way: x86_64 on
                // musl has no frame pointers.
                fitting.sort_by_key(|table| table.arch != Arch::HOST);
                let inferred = Basis { table: fitting.first().copied(), infer: true };
                fitting.into_iter().map(exactly).chain([inferred]).collect()
            }
            Self::Only(table) => vec![exactly(table)],
            Self::Infer => vec![Basis { table: None, infer: true }],
        }
    }
}
