//! One VM under a recording: its code as it changes, and its records made into stacks.

use super::forks::{self, Forks};
use super::strangers::Strangers;
use crate::native::{KernelSymbols, Libraries, NativeCode};
use crate::profile::{Frames, Origin, OsProcess, printable};
use crate::resolve::{Resolver, Stack};
use crate::runtime::Runtime;
use crate::sample::{Raw, Walker};
use crate::target::{Mappings, RestingThread, Target};
use beamsight_unwinder::{Stop, Subject};
use std::sync::Arc;
use std::time::{Duration, Instant};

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
pub(crate) struct Resting {
    pub stack: Stack,
    pub origin: Origin,
    pub sp: u64,
    /// See [`Raw::native`].
    pub native: Vec<u64>,
    /// See [`Target::time_awake`].
    pub awake: Duration,
}

pub(crate) struct Vm {
    pub target: Target,
    pub resolver: Resolver,
    pub os_process: Arc<OsProcess>,
    /// See [`Subject::serial`].
    pub serial: u64,
    /// How old it was at some moment.
    aged: (Duration, Instant),
    looked_after: Instant,
    /// The size of its native code, and [`Runtime::unloads`].
    code: [Option<u64>; 2],
    mappings_read: Instant,
    /// How long that took.
    mappings_cost: Duration,
    strangers: Strangers,
    pub(super) forks: Forks,
    /// Whether other JITs' files have been read since the last refresh.
    read_foreign_files: bool,
    thread_names: foldhash::HashMap<[u8; 16], Arc<str>>,
}

impl Vm {
    /// It has no native code until [`Self::read_mappings`].
    pub fn new(target: Target, mut runtime: Box<dyn Runtime>, serial: u64) -> Self {
        let os_process = OsProcess {
            pid: target.pid,
            name: printable(&target.name()),
            runtime: runtime.title(),
            node: runtime.node(&target),
            container: target.container(),
        };
        runtime.catch_up(&target);
        let resolver = Resolver::new(runtime, target.mappings().unwrap_or_default());
        Self {
            aged: (resolver.runtime.age(&target), Instant::now()),
            forks: Forks::new(&target),
            target,
            resolver,
            os_process: os_process.into(),
            serial,
            looked_after: Instant::now(),
            code: [None; 2],
            mappings_read: Instant::now(),
            mappings_cost: Duration::ZERO,
            strangers: Strangers::default(),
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
        if self.is_young() { YOUNG_WAIT } else { self.resolver.runtime.longest_wait(self.age()) }
    }

    pub fn forget_frames(&mut self) {
        self.resolver.runtime.forget_frames();
        self.resolver.native.forget_frames();
        self.thread_names.clear();
    }

    pub fn describe(&self) -> Box<Subject> {
        let mut subject = self.resolver.describe();
        subject.serial = self.serial;
        subject
    }

    /// Says whether its native code has changed.
    pub fn read_mappings(&mut self, libraries: &mut Libraries) -> bool {
        (self.code, self.mappings_read) = (self.code_now(), Instant::now());
        // An exiting process has none, while its last samples still need naming.
        let Some(mappings) = self.target.mappings().ok().filter(|mappings| !mappings.0.is_empty()) else {
            return false;
        };
        (self.resolver.mappings, self.mappings_cost) = (mappings, self.mappings_read.elapsed());
        self.resolver.native.forget_replaced(&self.target);
        update_native(&mut self.resolver.native, &self.target, &self.resolver.mappings, libraries)
    }

    fn code_now(&self) -> [Option<u64>; 2] {
        [self.target.code_size(), self.resolver.runtime.unloads(&self.target)]
    }

    /// Catches up with the VM, if that is due. Says whether the kernel needs a new description.
    pub fn refresh(&mut self, libraries: &mut Libraries) -> bool {
        self.read_foreign_files = false;
        let waited = self.mappings_read.elapsed();
        let routine = self.looked_after.elapsed() >= ROUTINE_INTERVAL;
        // New code brings new atoms, and wakes the recorder.
        let mut changed = self.resolver.runtime.catch_up(&self.target);
        if routine {
            self.resolver.runtime.tidy(&self.target);
            if let Some(node) = self.resolver.runtime.node(&self.target) {
                self.os_process = OsProcess { node: Some(node), ..(*self.os_process).clone() }.into();
            }
            self.forks.tidy();
            self.looked_after = Instant::now();
        }
        let is_due = routine && (waited >= MAPPINGS_INTERVAL || self.code_now() != self.code);
        if is_due || (waited >= self.mappings_cost * MAPPINGS_SHARE && self.strangers.take_alarm()) {
            changed |= self.read_mappings(libraries);
        }
        changed
    }

    pub fn resolve(&mut self, raw: &Raw, kernel: &mut KernelSymbols, frames: &mut Frames) -> (Stack, Origin) {
        let Resolver { runtime, native, mappings } = &mut self.resolver;
        let fork = self.forks.identify(&raw.header, &self.os_process);
        let of_fork = fork
            .as_ref()
            .map(|fork| runtime.read_fork(raw, &self.target, &|| forks::open(&raw.header.ruby.fork, fork.pid)));
        let raw = of_fork.as_ref().unwrap_or(raw);
        let last = raw.native.last().filter(|_| raw.header.native_stop == Stop::UnknownMapping.code());
        if let Some(&address) = last.filter(|&&address| !runtime.has_compiled(address, mappings)) {
            self.strangers.note(address);
            self.forks.outgrown.extend(fork.as_ref().map(|fork| fork.pid));
            if !std::mem::replace(&mut self.read_foreign_files, true) {
                native.foreign.update(&self.target, mappings);
            }
        }
        let mut stack = self.resolver.resolve(raw, &self.target, frames);
        stack.frames.extend(raw.kernel.iter().rev().map(|&address| kernel.frame(address, frames)));

        let name = &raw.header.thread_name;
        let text = || printable(&String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or(name))).into();
        let origin = Origin {
            os_process: fork.unwrap_or_else(|| self.os_process.clone()),
            thread: raw.header.thread,
            thread_name: self.thread_names.entry(*name).or_insert_with(text).clone(),
            process: stack.in_process.then(|| self.resolver.runtime.process(raw, &self.target)),
        };
        (stack, origin)
    }

    /// The stacks of the threads that are blocked or stopped now, which no event will report.
    pub fn resting_stacks(&mut self, libraries: &Libraries, frames: &mut Frames) -> Vec<Resting> {
        let mut walker = Walker::new(self.describe());
        let mut threads = self.target.resting_threads();
        self.resolver.runtime.complete(&mut threads, &self.resolver.mappings, &self.target);
        let stack = |thread: RestingThread| {
            let raw = self.resolver.resting_record(&mut walker, &self.target, libraries, &thread);
            // If it has run during the walk, what the walk read may have gone to another process.
            self.target.has_rested(&thread).then_some(())?;
            let (stack, origin) = self.resolve(&raw, &mut KernelSymbols::default(), frames);
            let origin = Origin { thread: thread.id, thread_name: printable(&thread.name).into(), ..origin };
            Some(Resting { stack, origin, sp: thread.registers.sp, native: raw.native, awake: thread.awake })
        };
        threads.into_iter().filter_map(stack).collect()
    }
}

/// As [`NativeCode::update`]. The files of a process that has just exited cannot be opened, which is worth no note.
pub(super) fn update_native(
    native: &mut NativeCode,
    target: &Target,
    mappings: &Mappings,
    libraries: &mut Libraries,
) -> bool {
    let earlier = libraries.notices.len();
    let changed = native.update(target, mappings, libraries);
    if libraries.notices.len() > earlier && target.is_gone() {
        libraries.notices.truncate(earlier);
    }
    changed
}
