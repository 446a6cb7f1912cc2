//! Where a VM was when a signal ended it.

use crate::attached::AttachedVm;
use beamsight_native::Libraries;
use beamsight_process::{Crash, Target};
use beamsight_profile::{FrameId, Frames, Process};

pub struct CrashSite {
    pub crash: Crash,
    /// The process that the thread was running.
    pub process: Option<Process>,
    /// Root first, with the C frames. Empty if no thread of the VM caused the signal.
    pub stack: Vec<FrameId>,
}

impl CrashSite {
    pub(crate) fn of(vm: &mut AttachedVm<impl Target>, frames: &mut Frames) -> Option<Self> {
        let crash = vm.target.crash()?;
        vm.read_mappings(&mut Libraries::default());
        vm.symbolizer.native.read_debug_info_ahead();
        let thread = vm.blocked_stacks(frames).into_iter().find(|it| Some(it.origin.thread) == crash.thread);
        let (process, stack) = thread.map_or((None, Vec::new()), |it| (it.origin.process, it.stack.frames));
        Some(Self { crash, process, stack })
    }
}
