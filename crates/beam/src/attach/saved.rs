//! What attaching found, in a form that can be stored. With it, a few pages of a VM that is long gone are
//! enough to walk its stacks.

use super::gdb::Symbols;
use super::validate::Validated;
use super::{Attached, GlobalCode};
use crate::structures::{Atoms, CodeIndex, Layout};
use beamsight_offsets::{Arch, Banner, Offsets};
use beamsight_process::Memory;
use beamsight_unwinder::Span;
use beamsight_unwinder::beam::Scheduler;
use beamsight_unwinder::beam::record::flag;
use serde::{Deserialize, Serialize};

/// The part of an [`Attached`] that walks need. Stored fixtures have the names of these fields, so they must not
/// change.
#[derive(Serialize, Deserialize)]
pub struct SavedVm {
    release: u32,
    arch: Arch,
    /// The validated offsets.
    pub offsets: Offsets,
    code_index: CodeIndex,
    atoms: Atoms,
    epoch: Option<u64>,
    normal_exit: u64,
    /// For each scheduler: the start and end of its C stack, and the addresses of its `current_process` and its
    /// registers.
    schedulers: Vec<[u64; 4]>,
    fragments: Symbols,
    stubs: Symbols,
}

impl SavedVm {
    /// Saves what `vm` needs to walk stacks. The table of BIFs and the process table are left out.
    pub fn of(vm: &Attached) -> Self {
        let Validated { ref layout, code_index, atoms, epoch, normal_exit, ref schedulers, .. } = vm.validated;
        let words = |scheduler: &Scheduler| {
            [scheduler.stack.start, scheduler.stack.end, scheduler.current_process, scheduler.registers]
        };
        let fragments = vm.global_code.fragments.iter();
        Self {
            release: vm.banner.release,
            arch: Arch::HOST,
            offsets: layout.0.clone(),
            code_index,
            atoms,
            epoch,
            normal_exit,
            schedulers: schedulers.iter().map(words).collect(),
            fragments: fragments.map(|fragment| (fragment.name.clone(), fragment.span.clone())).collect(),
            stubs: vm.global_code.stubs.clone(),
        }
    }

    /// Attaches again, with no validation. The fragments are analysed anew, so `memory` must have their code.
    pub fn restore(&self, memory: &dyn Memory) -> Option<Attached> {
        let Self { release, arch, code_index, atoms, epoch, normal_exit, .. } = *self;
        let scheduler = |&[start, end, current_process, registers]: &[u64; 4]| Scheduler {
            stack: Span { start, end },
            current_process,
            registers,
            sleep_flags: 0,
            kind: if registers == 0 { flag::DIRTY_SCHEDULER } else { flag::SCHEDULER }.into(),
        };
        Some(Attached {
            banner: Banner { release, erts: String::new(), jit: true },
            table: None,
            notices: Vec::new(),
            global_code: GlobalCode::analyse(memory, arch, self.fragments.clone(), self.stubs.clone())?,
            validated: Validated {
                layout: Layout(self.offsets.clone()),
                code_index,
                atoms,
                epoch,
                normal_exit,
                schedulers: self.schedulers.iter().map(scheduler).collect(),
                bifs: Default::default(),
                process_table: None,
                pids: None,
                ports: None,
            },
            schedule_function: None,
            this_node: None,
        })
    }
}
