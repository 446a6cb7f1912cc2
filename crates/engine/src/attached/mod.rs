//! One VM under a recording: its code as it changes, and its records made into stacks.

mod forks;
mod unmapped_code;

use beamsight_native::{KernelSymbols, Libraries};
use beamsight_process::{BlockedThread, LiveProcess, Target};
use beamsight_profile::{Frames, Origin, OsProcess, printable};
use beamsight_runtime::{ProbeTarget, RawSample, Stack, Symbolizer, Vm, Walker};
use beamsight_unwinder::{Stop, WalkConfig};
use forks::Forks;
use std::sync::Arc;
use std::time::{Duration, Instant};
use unmapped_code::UnmappedCode;

/// How often a VM is looked after. Its mappings are then read if its code may have changed...
const ROUTINE_INTERVAL: Duration = Duration::from_secs(2);
/// ...and this often in any case.
const MAPPINGS_INTERVAL: Duration = Duration::from_secs(30);
/// Reading them sooner takes at most one part in this many of a core.
const MAPPINGS_SHARE: u32 = 20;

/// A VM this young is still loading what its description needs, and may be a script that is about to exit.
const YOUNG: Duration = Duration::from_secs(2);
const YOUNG_WAIT: Duration = Duration::from_millis(4);

/// A thread that is blocked or stopped.
pub struct BlockedStack {
    pub stack: Stack,
    pub origin: Origin,
    pub sp: u64,
    /// See [`RawSample::native`].
    pub native: Vec<u64>,
    /// See [`LiveProcess::time_awake`].
    pub awake: Duration,
}

pub struct AttachedVm<T = LiveProcess> {
    pub target: T,
    pub symbolizer: Symbolizer,
    pub os_process: Arc<OsProcess>,
    /// See [`WalkConfig::serial`].
    pub serial: u64,
    /// How old it was at some moment.
    aged: (Duration, Instant),
    looked_after: Instant,
    /// The size of its native code, and [`beamsight_runtime::Describe::unloads`].
    code: [Option<u64>; 2],
    mappings_read: Instant,
    /// How long that took.
    mappings_cost: Duration,
    unmapped_code: UnmappedCode,
    pub(crate) forks: Forks,
    /// Whether other JITs' files have been read since the last refresh.
    read_foreign_files: bool,
    thread_names: foldhash::HashMap<[u8; 16], Arc<str>>,
}

impl<T: Target> AttachedVm<T> {
    /// It has no native code until [`Self::read_mappings`].
    pub fn new(target: T, mut vm: Box<dyn Vm>, serial: u64) -> Self {
        let os_process = OsProcess {
            pid: target.pid(),
            name: printable(&target.name()),
            runtime: vm.title(),
            node: vm.node(&target),
            container: target.container(),
            names_are_constants: vm.info().names_are_constants,
        };
        vm.catch_up(&target);
        let symbolizer = Symbolizer::new(vm, target.mappings().unwrap_or_default());
        Self {
            aged: (symbolizer.vm.info().age(&target), Instant::now()),
            forks: Forks::new(&target),
            target,
            symbolizer,
            os_process: os_process.into(),
            serial,
            looked_after: Instant::now(),
            code: [None; 2],
            mappings_read: Instant::now(),
            mappings_cost: Duration::ZERO,
            unmapped_code: UnmappedCode::default(),
            read_foreign_files: false,
            thread_names: Default::default(),
        }
    }

    fn age(&self) -> Duration {
        self.aged.0 + self.aged.1.elapsed()
    }

    fn is_young(&self) -> bool {
        self.age() < YOUNG
    }

    /// How long its records may wait.
    pub fn longest_wait(&self) -> Duration {
        if self.is_young() { YOUNG_WAIT } else { self.symbolizer.vm.longest_wait(self.age()) }
    }

    pub fn forget_frames(&mut self) {
        self.symbolizer.vm.forget_frames();
        self.symbolizer.native.forget_frames();
        self.thread_names.clear();
    }

    pub fn walk_config(&self) -> Box<WalkConfig> {
        let mut config = self.symbolizer.walk_config();
        config.serial = self.serial;
        config
    }

    /// The VM's native code, for finding places for probes.
    pub(crate) fn probe_target(&self) -> ProbeTarget<'_> {
        ProbeTarget::of(&self.target, &self.symbolizer.native, &self.symbolizer.mappings)
    }

    /// Says whether its native code has changed.
    pub fn read_mappings(&mut self, libraries: &mut Libraries) -> bool {
        (self.code, self.mappings_read) = (self.code_now(), Instant::now());
        // An exiting process has none, while its last samples still need naming.
        let Some(mappings) = self.target.mappings().ok().filter(|mappings| !mappings.0.is_empty()) else {
            return false;
        };
        (self.symbolizer.mappings, self.mappings_cost) = (mappings, self.mappings_read.elapsed());
        self.symbolizer.native.forget_replaced(&self.target);
        self.symbolizer.native.update(&self.target, &self.symbolizer.mappings, libraries)
    }

    fn code_now(&self) -> [Option<u64>; 2] {
        [self.target.code_size(), self.symbolizer.vm.unloads(&self.target)]
    }

    /// Catches up with the VM, if that is due. Says whether the kernel needs a new description.
    pub fn refresh(&mut self, libraries: &mut Libraries) -> bool {
        self.read_foreign_files = false;
        let waited = self.mappings_read.elapsed();
        let routine = self.looked_after.elapsed() >= ROUTINE_INTERVAL;
        // New code brings new atoms, and wakes the recorder.
        let mut changed = self.symbolizer.vm.catch_up(&self.target);
        if routine {
            self.symbolizer.vm.tidy(&self.target);
            if let Some(node) = self.symbolizer.vm.node(&self.target) {
                self.os_process = OsProcess { node: Some(node), ..(*self.os_process).clone() }.into();
            }
            self.forks.tidy();
            self.looked_after = Instant::now();
        }
        let is_due = routine && (waited >= MAPPINGS_INTERVAL || self.code_now() != self.code);
        if is_due || (waited >= self.mappings_cost * MAPPINGS_SHARE && self.unmapped_code.take_alarm()) {
            changed |= self.read_mappings(libraries);
        }
        changed
    }

    pub fn resolve(&mut self, raw: &RawSample, kernel: &mut KernelSymbols, frames: &mut Frames) -> (Stack, Origin) {
        let Symbolizer { vm, native, mappings } = &mut self.symbolizer;
        let fork = self.forks.identify(&raw.header, &self.os_process);
        let of_fork =
            fork.as_ref().map(|fork| vm.read_fork(raw, &self.target, &|| forks::open(&raw.header.fork, fork.pid)));
        let raw = of_fork.as_ref().unwrap_or(raw);
        let last = raw.native.last().filter(|_| raw.header.native_stop == Stop::UnknownMapping.code());
        if let Some(&address) = last.filter(|&&address| !vm.has_compiled(address, mappings)) {
            self.unmapped_code.note(address);
            self.forks.outgrown.extend(fork.as_ref().map(|fork| fork.pid));
            if !std::mem::replace(&mut self.read_foreign_files, true) {
                native.foreign.update(&self.target, mappings);
            }
        }
        let mut stack = self.symbolizer.resolve(raw, &self.target, frames);
        stack.frames.extend(raw.kernel.iter().rev().map(|&address| kernel.frame(address, frames)));

        let name = &raw.header.thread_name;
        let text = || printable(&String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or(name))).into();
        let origin = Origin {
            os_process: fork.unwrap_or_else(|| self.os_process.clone()),
            thread: raw.header.thread,
            thread_name: self.thread_names.entry(*name).or_insert_with(text).clone(),
            process: stack.in_process.then(|| self.symbolizer.vm.process(raw, &self.target)),
        };
        (stack, origin)
    }

    /// The stacks of the threads that are blocked or stopped now, which no event will report.
    pub fn blocked_stacks(&mut self, libraries: &Libraries, frames: &mut Frames) -> Vec<BlockedStack> {
        let mut walker = Walker::new(self.walk_config());
        let mut threads = self.target.blocked_threads();
        self.symbolizer.vm.recover_registers(&mut threads, &self.symbolizer.mappings, &self.target);
        let stack = |thread: BlockedThread| {
            let raw = self.symbolizer.blocked_sample(&mut walker, &self.target, libraries, &thread);
            // If it has run during the walk, what the walk read may have gone to another process.
            self.target.is_still_blocked(&thread).then_some(())?;
            let (stack, origin) = self.resolve(&raw, &mut KernelSymbols::default(), frames);
            let origin = Origin { thread: thread.id, thread_name: printable(&thread.name).into(), ..origin };
            Some(BlockedStack { stack, origin, sp: thread.registers.sp, native: raw.native, awake: thread.awake })
        };
        threads.into_iter().filter_map(stack).collect()
    }
}
