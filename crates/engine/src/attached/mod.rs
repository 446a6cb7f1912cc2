//! One VM under a recording: follows its native code as that changes, and turns its records into stacks.

mod forks;
mod unmapped_code;

use beamsight_native::{KernelSymbols, Libraries};
use beamsight_process::{BlockedThread, LiveProcess, Target};
use beamsight_profile::{Frames, Origin, OsProcess, Profile, printable};
use beamsight_runtime::{ProbeTarget, RawSample, Stack, Symbolizer, Vm, Walker};
use beamsight_unwinder::{Stop, WalkConfig};
use forks::Forks;
use std::sync::Arc;
use std::time::{Duration, Instant};
use unmapped_code::UnmappedCode;

/// How often a VM's caches are tidied, and its mappings read again if its [`CodeVersion`] has changed.
const ROUTINE_INTERVAL: Duration = Duration::from_secs(2);
/// How often its mappings are read again even if nothing suggests a change.
const MAPPINGS_INTERVAL: Duration = Duration::from_secs(30);
/// Samples in unknown code have the mappings read sooner. That takes at most one part in this many of a core.
const MAPPINGS_CPU_DIVISOR: u32 = 20;

/// A VM this young is still making the structures that its config needs, and may be a script that is about to exit.
const YOUNG: Duration = Duration::from_secs(2);
/// How long the samples of such a VM may sit in the kernel's buffer. Once it has exited, they cannot be named.
const LONGEST_WAIT_WHILE_YOUNG: Duration = Duration::from_millis(4);

/// The stack of a thread that is blocked or stopped.
pub(crate) struct BlockedStack {
    pub stack: Stack,
    pub origin: Origin,
    /// The thread's stack pointer.
    pub sp: u64,
    /// See [`RawSample::native`].
    pub native: Vec<u64>,
    /// See [`LiveProcess::time_awake`].
    pub awake: Duration,
}

/// Two figures that are cheap to read, one of which changes when a VM loads or unloads a native library.
#[derive(Default, PartialEq)]
struct CodeVersion {
    /// See [`Target::code_size`].
    size: Option<u64>,
    /// See [`beamsight_runtime::Describe::unloads`].
    unloads: Option<u64>,
}

/// A VM that has been attached to, with all that it takes to name its samples. `T` is the process, or a snapshot of it.
pub struct AttachedVm<T = LiveProcess> {
    pub target: T,
    pub symbolizer: Symbolizer,
    /// How a profile identifies this VM.
    pub os_process: Arc<OsProcess>,
    /// See [`WalkConfig::serial`].
    pub serial: u64,
    age_when_attached: Duration,
    attached_at: Instant,
    /// When the work of [`ROUTINE_INTERVAL`] was last done.
    last_routine: Instant,
    /// As it was when the mappings were last read.
    code_version: CodeVersion,
    mappings_read: Instant,
    /// How long the last reading of the mappings took.
    mappings_cost: Duration,
    unmapped_code: UnmappedCode,
    pub(crate) forks: Forks,
    /// Whether the perf maps and jitdumps of other JITs in the process have been read since the last [`Self::refresh`].
    has_read_foreign_files: bool,
    /// The text of each thread's name, by the bytes that records carry.
    thread_names: foldhash::HashMap<[u8; 16], Arc<str>>,
}

impl<T: Target> AttachedVm<T> {
    /// The result knows no native code until [`Self::read_mappings`] has been called.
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
            age_when_attached: symbolizer.vm.info().age(&target),
            attached_at: Instant::now(),
            forks: Forks::new(&target),
            target,
            symbolizer,
            os_process: os_process.into(),
            serial,
            last_routine: Instant::now(),
            code_version: CodeVersion::default(),
            mappings_read: Instant::now(),
            mappings_cost: Duration::ZERO,
            unmapped_code: UnmappedCode::default(),
            has_read_foreign_files: false,
            thread_names: Default::default(),
        }
    }

    pub(crate) fn age(&self) -> Duration {
        self.age_when_attached + self.attached_at.elapsed()
    }

    fn is_young(&self) -> bool {
        self.age() < YOUNG
    }

    /// How long this VM's records may sit in the kernel's buffer before the recorder must name them.
    pub fn longest_wait(&self) -> Duration {
        if self.is_young() { LONGEST_WAIT_WHILE_YOUNG } else { self.symbolizer.vm.longest_wait(self.age()) }
    }

    /// Drops every cached frame, since frames are about to be numbered anew.
    pub fn forget_frames(&mut self) {
        self.symbolizer.vm.forget_frames();
        self.symbolizer.native.forget_frames();
        self.thread_names.clear();
    }

    /// Gives the functions of `profile` the packages that this VM has for them.
    pub(crate) fn assign_packages(&mut self, profile: &mut Profile) {
        let vm = &mut self.symbolizer.vm;
        let kind = vm.info().function_kind;
        profile.assign_packages(|frame| (frame.kind == kind).then(|| vm.package(&frame.name, &self.target))?);
    }

    /// What the walk needs to know of this VM as it is now.
    pub fn walk_config(&self) -> Box<WalkConfig> {
        let mut config = self.symbolizer.walk_config();
        config.serial = self.serial;
        config
    }

    /// The VM's native code, for finding places for probes.
    pub(crate) fn probe_target(&self) -> ProbeTarget<'_> {
        ProbeTarget::of(&self.target, &self.symbolizer.native, &self.symbolizer.mappings)
    }

    /// Reads the VM's mappings, and adds any new native files to `libraries`. Returns true if its native code has
    /// changed.
    pub fn read_mappings(&mut self, libraries: &mut Libraries) -> bool {
        self.code_version = self.current_code_version();
        self.mappings_read = Instant::now();
        // An exiting process has no mappings. The old ones are kept, since its last samples still need naming.
        let Some(mappings) = self.target.mappings().ok().filter(|mappings| !mappings.0.is_empty()) else {
            return false;
        };
        self.mappings_cost = self.mappings_read.elapsed();
        self.symbolizer.mappings = mappings;
        self.symbolizer.native.forget_replaced(&self.target);
        let has_changed = self.symbolizer.native.update(&self.target, &self.symbolizer.mappings, libraries);
        let regions = self.symbolizer.mappings.0.len();
        tracing::debug!(pid = self.target.pid(), regions, has_changed, "read the mappings");
        has_changed
    }

    fn current_code_version(&self) -> CodeVersion {
        CodeVersion { size: self.target.code_size(), unloads: self.symbolizer.vm.unloads(&self.target) }
    }

    /// Catches up with changes in the VM. The recorder calls this at each poll, and each step here has its own pace.
    /// Returns true if the kernel needs a new config.
    pub fn refresh(&mut self, libraries: &mut Libraries) -> bool {
        self.has_read_foreign_files = false;
        let mappings_age = self.mappings_read.elapsed();
        let is_routine_due = self.last_routine.elapsed() >= ROUTINE_INTERVAL;
        // This is asked at each poll, since what the VM lacked comes with new code, and new code wakes the recorder.
        let mut needs_config = self.symbolizer.vm.catch_up(&self.target);
        if is_routine_due {
            self.tidy();
        }
        let may_be_stale =
            is_routine_due && (mappings_age >= MAPPINGS_INTERVAL || self.current_code_version() != self.code_version);
        let can_afford_reading = mappings_age >= self.mappings_cost * MAPPINGS_CPU_DIVISOR;
        if may_be_stale || (can_afford_reading && self.unmapped_code.take_request()) {
            needs_config |= self.read_mappings(libraries);
        }
        needs_config
    }

    /// Drops what is cached of code and forks that are gone, and picks up a node name that the VM has got since.
    fn tidy(&mut self) {
        self.symbolizer.vm.tidy(&self.target);
        if let Some(node) = self.symbolizer.vm.node(&self.target) {
            self.os_process = OsProcess { node: Some(node), ..(*self.os_process).clone() }.into();
        }
        self.forks.tidy();
        self.last_routine = Instant::now();
    }

    /// Names a record's whole stack, from the VM's frames to the kernel's, and tells whose stack it is.
    pub fn resolve(&mut self, raw: &RawSample, kernel: &mut KernelSymbols, frames: &mut Frames) -> (Stack, Origin) {
        let fork = self.forks.identify(&raw.header, &self.os_process);
        let raw_of_fork = fork.as_ref().map(|fork| {
            let open_fork = || forks::open(&raw.header.fork, fork.pid);
            self.symbolizer.vm.read_fork(raw, &self.target, &open_fork)
        });
        let raw = raw_of_fork.as_ref().unwrap_or(raw);
        self.follow_unmapped_code(raw, fork.as_deref());

        self.symbolizer.native.postpone_large_dwarf(self.is_young());
        let mut stack = self.symbolizer.resolve(raw, &self.target, frames);
        kernel.push_frames(&raw.kernel, frames, &mut stack.frames);
        let origin = Origin {
            os_process: fork.unwrap_or_else(|| self.os_process.clone()),
            thread: raw.header.thread,
            thread_name: self.thread_name(&raw.header.thread_name),
            process: stack.in_process.then(|| self.symbolizer.vm.process(raw, &self.target)),
        };
        (stack, origin)
    }

    /// If the walk through C ended in code that is neither a known file's nor the VM's own, tries to find out whose it
    /// is.
    fn follow_unmapped_code(&mut self, raw: &RawSample, fork: Option<&OsProcess>) {
        let Symbolizer { vm, native, mappings } = &mut self.symbolizer;
        let Some(&address) = raw.native.last() else { return };
        if raw.header.native_stop != Stop::UnknownMapping.code() || vm.has_compiled(address, mappings) {
            return;
        }
        self.unmapped_code.note(address);
        if let Some(fork) = fork {
            self.forks.with_own_code.insert(fork.pid);
        }
        if !self.has_read_foreign_files {
            self.has_read_foreign_files = true;
            native.jit_symbols.update(&self.target, mappings);
        }
    }

    /// `bytes` is a name as the kernel keeps it, padded with zeros.
    fn thread_name(&mut self, bytes: &[u8; 16]) -> Arc<str> {
        let text = || {
            let name = bytes.split(|&byte| byte == 0).next().unwrap_or(bytes);
            printable(&String::from_utf8_lossy(name)).into()
        };
        self.thread_names.entry(*bytes).or_insert_with(text).clone()
    }

    /// The stacks of the threads that are blocked or stopped now, which no event will report.
    pub(crate) fn blocked_stacks(&mut self, frames: &mut Frames) -> Vec<BlockedStack> {
        let mut walker = Walker::new(self.walk_config());
        let mut threads = self.target.blocked_threads();
        self.symbolizer.vm.recover_registers(&mut threads, &self.symbolizer.mappings, &self.target);
        let stack = |thread: BlockedThread| {
            let raw = self.symbolizer.blocked_sample(&mut walker, &self.target, &thread);
            // If the thread has run during the walk, memory that the walk read may have gone to another of the VM's
            // processes.
            if !self.target.is_still_blocked(&thread) {
                return None;
            }
            let (stack, origin) = self.resolve(&raw, &mut KernelSymbols::default(), frames);
            let origin = Origin { thread: thread.id, thread_name: printable(&thread.name).into(), ..origin };
            Some(BlockedStack { stack, origin, sp: thread.registers.sp, native: raw.native, awake: thread.awake })
        };
        threads.into_iter().filter_map(stack).collect()
    }
}
