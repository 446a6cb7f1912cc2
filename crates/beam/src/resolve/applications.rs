//! Reads which application each module is of, from the table that the application controller keeps.
//!
//! Each loaded application has a row `{{loaded, Name}, #appl{}}` in `ac_tab`. That record starts with the name and an
//! `#appl_data{}`, which has the modules, and ends with the applications that it needs (application_controller.erl).

use super::BeamVm;
use crate::attach::first_processes;
use crate::processes::dictionary::tuple;
use crate::structures::{BOXED_TAG, LIST_TAG, PRIMARY_TAG_MASK};
use crate::terms::Terms;
use crate::{ets, packages};
use beamsight_process::{BudgetedMemory, CachedMemory, Memory, ReadBudget};
use beamsight_profile::Package;
use foldhash::HashMap;
use std::time::{Duration, Instant};

const MAX_ROWS: u64 = 1 << 14;
const MAX_READS: u64 = 1 << 20;
/// Reading them again, as modules are loaded, takes at most one part in this many of a core.
const CPU_DIVISOR: u32 = 500;

#[derive(Default)]
pub(super) struct Applications {
    /// By the module's printed name.
    packages: HashMap<Box<str>, Package>,
    /// How many modules the VM had when they were read, and from when on they may be read again.
    read: Option<(u32, Instant)>,
}

/// An application's name and those that it needs, and its modules.
type Loaded = ((String, Vec<String>), Vec<String>);

impl BeamVm {
    /// See [`beamsight_runtime::Symbolize::package`].
    pub(crate) fn package_of(&mut self, function: &str, memory: &dyn Memory) -> Option<Package> {
        if self.applications.read.is_none() {
            self.follow_applications(memory);
        }
        self.applications.packages.get(packages::module_of(function)?).cloned()
    }

    /// They must be read while the VM lives, since a recording may end with its exit.
    pub(crate) fn follow_applications(&mut self, memory: &dyn Memory) {
        let (start, modules) = (Instant::now(), self.vm.module_count(memory).unwrap_or(0));
        if self.applications.read.is_some_and(|(known, next)| known == modules || start < next) {
            return;
        }
        let reads = &ReadBudget::new(MAX_READS);
        if let Some(loaded) = self.read_applications(&BudgetedMemory { memory: &CachedMemory::small(memory), reads }) {
            let (applications, modules): (Vec<_>, Vec<_>) = loaded.into_iter().unzip();
            for (package, modules) in packages::of_applications(&applications).into_iter().zip(modules) {
                self.applications.packages.extend(modules.into_iter().map(|module| (module.into(), package.clone())));
            }
        }
        let pause = (start.elapsed() * CPU_DIVISOR).min(Duration::from_secs(60));
        self.applications.read = Some((modules, start + pause));
    }

    fn read_applications(&mut self, memory: &dyn Memory) -> Option<Vec<Loaded>> {
        let processes = self.table(memory)?;
        let terms = Terms { memory, vm: &self.vm };
        let validated = &self.vm.validated;
        let addresses = first_processes(memory, &validated.layout, validated.process_table?, validated.normal_exit);
        let headers = processes.layout.copy(memory, &addresses);
        let is_named = |atom, name| terms.atom(atom).as_deref() == Some(name);
        let mut all = (0..addresses.len()).filter_map(|index| headers.get(index));
        let controller = all.find(|header| is_named(header.name(memory), "application_controller"))?;
        let mut table = None;
        ets::owned_by(memory, &processes.offsets, controller, |owned| {
            table = table.take().or(Some(owned).filter(|it| is_named(it.name(), "ac_tab")));
        });

        let atoms = |list: u64| {
            let cell = |term: u64| (term & PRIMARY_TAG_MASK == LIST_TAG).then(|| memory.array::<2>(term - LIST_TAG))?;
            let cells = std::iter::successors(cell(list), |&[_, tail]| cell(tail));
            Vec::from_iter(cells.filter_map(|[head, _]| terms.atom(head)))
        };
        let read = |row: ets::Row| {
            let [key, record] = tuple(memory, row.terms.start + BOXED_TAG)?;
            let [_, name] = tuple(memory, key).filter(|&[tag, _]| is_named(tag, "loaded"))?;
            // The record has lost a field in a later release.
            let (data, needs) = match (tuple::<10>(memory, record), tuple::<9>(memory, record)) {
                (Some([_, _, data, .., needs]), _) | (_, Some([_, _, data, .., needs])) => (data, needs),
                _ => return None,
            };
            let [_, own_name, _, _, _, modules, _, _] = tuple(memory, data)?;
            (own_name == name).then(|| Some(((terms.atom(name)?, atoms(needs)), atoms(modules))))?
        };
        let mut loaded = Vec::new();
        table?.rows(memory, MAX_ROWS, MAX_ROWS, &mut |row| loaded.extend(read(row)))?;
        Some(loaded)
    }
}
