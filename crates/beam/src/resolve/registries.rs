//! The names that processes have in `global` and in Elixir's `Registry`. The VM knows nothing of those: each is a row in an
//! ETS table that a *keeper* owns.
//!
//! | Keeper | Table | Row | The name is shown as |
//! |---|---|---|---|
//! | `global_name_server` | `global_names` | `{Name, Pid, ...}` | `{global,Name}` |
//! | `R.PIDPartition0` and so on | `R.KeyPartition0`, which is a set only if the keys are unique | `{Key, {Pid, Value}}` | `{R,Key}` |

use super::BeamVm;
use crate::label::Label;
use crate::structures::{BOXED_TAG, is_pid};
use crate::terms::Terms;
use crate::{binaries, ets};
use beamsight_process::{CachedMemory, Image, Memory};
use beamsight_profile::printable;
use beamsight_runtime::ProcessTable;
use beamsight_unwinder::beam::label::MAX_BINARY_BYTES;
use foldhash::HashSet;
use std::sync::Arc;

/// Only this many rows of a table are read.
const MAX_ROWS: u64 = 1 << 17;

impl BeamVm {
    /// See [`beamsight_runtime::Inspect::names_kept_by`].
    pub(crate) fn read_kept_names(&mut self, keeper: &str, slot: u64, live: &dyn Memory) -> Vec<(u64, Arc<str>)> {
        let (registry, table) = match keeper.rsplit_once(".PIDPartition") {
            Some((registry, number)) => (Some(registry), format!("{registry}.KeyPartition{number}")),
            None if keeper == "global_name_server" => (None, "global_names".into()),
            None => return Vec::new(),
        };
        // A row that was freed and reused while it was read is not in the table with those contents a second time.
        let mut read = || self.names_in(&table, registry, slot, &CachedMemory::new(live)).unwrap_or_default();
        let first = HashSet::from_iter(read());
        let mut names = read();
        names.retain(|name| first.contains(name));
        names
    }

    /// `registry` is `None` for `global`.
    fn names_in(
        &mut self,
        table: &str,
        registry: Option<&str>,
        slot: u64,
        memory: &dyn Memory,
    ) -> Option<Vec<(u64, Arc<str>)>> {
        let processes = self.table(memory)?;
        let addresses = [processes.look_up(memory, &[slot])[0]?];
        let headers = processes.layout.copy(memory, &addresses);
        let terms = Terms { memory, vm: &self.vm };
        let mut set = None;
        ets::owned_by(memory, &processes.offsets, headers.get(0)?, |owned| {
            if owned.kind() == Some("set") && !owned.is_fixed() && terms.atom(owned.name()).as_deref() == Some(table) {
                set = Some(owned);
            }
        });

        let has_bitstrings = self.vm.binary_form().has_bitstrings;
        let binary = |address| binaries::read(memory, address, has_bitstrings, MAX_BINARY_BYTES);
        let atom_or_pid = |term| terms.atom_or_pid(term);
        let name = |row: Image| {
            let (key, second) = row.word(row.start, 8).zip(row.word(row.start, 16))?;
            let pid = if registry.is_some() { row.word(second.checked_sub(BOXED_TAG)?, 8)? } else { second };
            is_pid(pid).then_some(())?;
            let key = Label::in_heap(row, key, &binary, &atom_or_pid).as_term();
            Some((pid, printable(&format!("{{{},{key}}}", registry.unwrap_or("global"))).into()))
        };
        let mut names = Vec::new();
        set?.rows(memory, MAX_ROWS, MAX_ROWS, &mut |row| names.extend(row.copy(memory).and_then(name)))?;
        Some(names)
    }
}
