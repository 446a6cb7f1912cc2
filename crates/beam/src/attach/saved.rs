//! What attaching found, in a form that can be stored. With it, a few pages of a VM that is long gone are
//! enough to walk its stacks.

use super::gdb::Symbols;
use super::validate::Validated;
use super::{Attached, OwnCode};
use crate::structures::{Atoms, CodeIndex, Layout};
use beamsight_offsets::{Arch, Banner, Offsets};
use beamsight_process::Memory;
use beamsight_unwinder::Span;
use beamsight_unwinder::beam::Scheduler;
use beamsight_unwinder::beam::record::flag;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct SavedVm {
    release: u32,
    arch: Arch,
    pub offsets: Offsets,
    code_index: CodeIndex,
    atoms: Atoms,
    epoch: Option<u64>,
    normal_exit: u64,
    schedulers: Vec<[u64; 4]>,
    fragments: Symbols,
    stubs: Symbols,
}

impl SavedVm {
    pub fn of(vm: &Attached) -> Self {
        let Validated { ref layout, code_index, atoms, epoch, normal_exit, ref schedulers, .. } = vm.validated;
        let words = |scheduler: &Scheduler| {
            [scheduler.stack.start, scheduler.stack.end, scheduler.current_process, scheduler.registers]
        };
        let fragments =
            vm.own_code.fragments.iter().map(|fragment| (fragment.name.clone(), fragment.span.clone())).collect();
        let (offsets, schedulers, stubs) =
            (layout.0.clone(), schedulers.iter().map(words).collect(), vm.own_code.stubs.clone());
        Self {
            release: vm.banner.release,
            arch: Arch::HOST,
            offsets,
            code_index,
            atoms,
            epoch,
            normal_exit,
            schedulers,
            fragments,
            stubs,
        }
    }

    /// `memory` must have the JIT's own code.
    pub fn restore(&self, memory: &dyn Memory) -> Option<Attached> {
        let Self { release, arch, code_index, atoms, epoch, normal_exit, .. } = *self;
        let scheduler = |&[start, end, current_process, registers]: &[u64; 4]| Scheduler {
            stack: Span { start, end },
            current_process,
            registers,
            sleep_flags: 0,
            kind: if registers == 0 { flag::DIRTY_SCHEDULER } else { flag::SCHEDULER }.into(),
        };
        let (layout, schedulers) = (Layout(self.offsets.clone()), self.schedulers.iter().map(scheduler).collect());
        Some(Attached {
            banner: Banner { release, erts: String::new(), jit: true },
            table: None,
            notices: Vec::new(),
            own_code: OwnCode::analyse(memory, arch, self.fragments.clone(), self.stubs.clone())?,
            validated: Validated {
                layout,
                code_index,
                atoms,
                epoch,
                normal_exit,
                schedulers,
                bifs: Default::default(),
                table: None,
                pids: None,
            },
            schedule_function: None,
            this_node: None,
        })
    }
}
