//! Finds VMs as they start: all on the machine, or only those below some root processes.
//!
//! This takes two stages. `scanner` lists `/proc`, and reports each process whose program looks like a VM's. This
//! module then tries to attach to each such candidate until that succeeds or is given up, since a VM that has only just
//! started lacks the structures that attaching looks for. The recorder drives both stages from its own loop.

mod policy;
mod programs;
mod scanner;

pub use policy::ScanPolicy;

use crate::registry::{Registry, Retries};
use beamsight_native::{Libraries, NativeCode};
use beamsight_process::clock::own_cpu_ns;
use beamsight_process::{Error, ErrorKind, LiveProcess, Result, Target};
use beamsight_runtime::{Runtime, Vm};
use scanner::{Candidate, Scanner};
use std::rc::Rc;
use std::time::{Duration, Instant};

/// For this long, a new process may still be on its way to being a VM: it may get a new parent, start a VM after its
/// ancestors have exited, or map the library that has the VM.
const LAUNCH_TIME: Duration = Duration::from_millis(500);

/// A child that is going to run `exec` has done so within this time of its `fork`.
const FORK_TO_EXEC: Duration = Duration::from_millis(4);

/// How many attempts [`Discovery::find_running`] makes. A VM changes while it is read, so one attempt may fail.
const ATTEMPTS_ON_RUNNING_VMS: usize = 3;

/// A VM that has been attached to.
pub(crate) struct FoundVm {
    pub target: LiveProcess,
    pub vm: Box<dyn Vm>,
}

/// A candidate that has not been attached to yet, and may still be starting.
struct StartingVm {
    target: LiveProcess,
    runtime: Rc<dyn Runtime>,
    retries: Retries,
    /// The VM's files are read while it starts, so that they are ready when it is. This keeps them in memory.
    native: NativeCode,
}

pub(crate) struct Discovery {
    scanner: Scanner,
    starting: Vec<StartingVm>,
    /// For the VMs that a scan found and that we may not read, until they are handed to the caller.
    refusals: Vec<Error>,
    /// When discovery began, or a VM last started. Scans are frequent just after that, and then grow rarer.
    last_activity: Instant,
    next_scan: Instant,
    next_attempts: Instant,
    pub policy: ScanPolicy,
}

impl Discovery {
    /// Makes the first scan. With no `roots`, every process on the machine is in scope.
    pub fn new(registry: Registry, roots: Option<Vec<LiveProcess>>) -> Self {
        let now = Instant::now();
        let mut discovery = Self {
            scanner: Scanner::new(registry, roots),
            starting: Vec::new(),
            refusals: Vec::new(),
            last_activity: now,
            next_scan: now,
            next_attempts: now,
            policy: ScanPolicy::EAGER,
        };
        discovery.scan();
        let processes = discovery.scanner.process_count();
        tracing::info!(processes, candidates = discovery.starting.len(), "scanned /proc");
        discovery.scanner.ignore_those_out_of_scope();
        discovery.last_activity = Instant::now();
        discovery
    }

    /// How long it is until [`Self::poll`] has work to do.
    pub fn time_until_due(&self) -> Duration {
        let next = if self.starting.is_empty() { self.next_scan } else { self.next_scan.min(self.next_attempts) };
        next.saturating_duration_since(Instant::now())
    }

    /// Whether more VMs may come. If not, a recording ends with its last VM.
    pub fn may_find_more(&self) -> bool {
        self.has_starting_vms() || self.scanner.may_find_more()
    }

    pub fn has_starting_vms(&self) -> bool {
        !self.starting.is_empty()
    }

    /// Scans and tries to attach, as far as either is due. Returns the VMs that have become ready, and an error for
    /// each that cannot be profiled.
    pub fn poll(&mut self, libraries: &mut Libraries) -> Vec<Result<FoundVm>> {
        let start = Instant::now();
        if start >= self.next_scan {
            // By the wall clock, one wait for a CPU would put off the next scan for the whole life of a brief VM.
            let cpu_before_ns = own_cpu_ns();
            self.scan();
            let cost = Duration::from_nanos(own_cpu_ns() - cpu_before_ns);
            self.next_scan = start + self.policy.scan_interval(self.last_activity.elapsed(), cost);
        }
        let mut results = Vec::from_iter(self.refusals.drain(..).map(Err));
        if self.has_starting_vms() && start >= self.next_attempts {
            self.next_attempts = start + self.policy.attempt_interval;
            for starting in std::mem::take(&mut self.starting) {
                results.extend(self.try_attach(starting, libraries));
            }
        }
        results
    }

    /// Attaches to the VMs that the first scan found. Any that is still booting is left for a later [`Self::poll`].
    pub fn find_running(&mut self, libraries: &mut Libraries) -> Vec<Result<FoundVm>> {
        let mut results = Vec::new();
        for _ in 0..ATTEMPTS_ON_RUNNING_VMS {
            if self.has_starting_vms() {
                std::thread::sleep(FORK_TO_EXEC.max(self.policy.attempt_interval));
                results.extend(self.poll(libraries));
            }
        }
        results
    }

    /// For a VM that is gone. Its process may have run `exec` on the same program and be a VM again, as a server does
    /// to restart, and as Ruby's Bundler does.
    pub fn recheck_after_exec(&mut self, target: &LiveProcess) {
        if self.scanner.recheck_after_exec(target) {
            self.last_activity = Instant::now();
            self.next_scan = self.last_activity;
        }
    }

    /// Notes that from now on the kernel samples the new forks of the VM `pid` by that VM's config. Attaching to such a
    /// fork is deferred, since most exit soon.
    pub fn note_forks_followed(&mut self, pid: u32) {
        self.scanner.note_forks_followed(pid);
    }

    /// Has the next poll start attaching to a deferred fork, because its ancestor's config no longer fits it.
    pub fn stop_deferring_fork(&mut self, pid: u32) {
        if self.scanner.stop_deferring(pid) {
            self.next_scan = Instant::now();
        }
    }

    /// The same for every fork, because the kernel has stopped sampling some of them.
    pub fn stop_deferring_forks(&mut self) {
        for pid in self.scanner.deferred_forks() {
            self.scanner.stop_deferring(pid);
        }
        // The scan is due in any case, since some forks may be too young to be known.
        self.next_scan = Instant::now();
    }

    fn scan(&mut self) {
        for found in self.scanner.scan(&self.policy) {
            match found {
                Ok(Candidate { target, runtime }) => {
                    let starting =
                        StartingVm { target, runtime, retries: Retries::new(), native: NativeCode::default() };
                    self.starting.push(starting);
                }
                Err(error) => self.refusals.push(error),
            }
        }
    }

    /// Makes one attempt, and puts the candidate back if it is to get another. `None` if there is nothing to report.
    fn try_attach(&mut self, mut starting: StartingVm, libraries: &mut Libraries) -> Option<Result<FoundVm>> {
        let StartingVm { target, runtime, retries, native } = &mut starting;
        native.update(target, &target.mappings().unwrap_or_default(), libraries);
        // Between `fork` and `exec`, a VM's child has the VM's memory, and must not be taken for a VM.
        let info = runtime.info();
        let (is_past_fork, age) = if info.is_multithreaded {
            (target.threads().len() > 1, target.multithreaded_for())
        } else {
            (retries.began.elapsed() > FORK_TO_EXEC, Duration::ZERO)
        };
        let outcome = is_past_fork.then(|| runtime.attach(target));
        log_attempt(target.pid, &outcome);
        if target.is_gone() {
            tracing::debug!(pid = target.pid, "the process has exited or run exec during the attempt");
            self.recheck_after_exec(target);
            return None;
        }
        let mismatch = match outcome {
            Some(Ok(Some(vm))) => {
                self.last_activity = Instant::now();
                return Some(Ok(FoundVm { target: starting.target, vm }));
            }
            // The process has yet to map the library that has the VM.
            Some(Ok(None)) if info.may_be_in_library && retries.began.elapsed() <= LAUNCH_TIME => None,
            Some(Ok(None)) => return None,
            Some(Err(error)) if error.kind() == ErrorKind::Mismatch => Some(error),
            Some(Err(error)) => return Some(Err(error)),
            None => None,
        };
        if retries.allows_another(age) {
            self.starting.push(starting);
            return None;
        }
        // The user hears of a VM that does not fit only once, however often it is tried.
        let is_first_failure = self.scanner.retry_later(target.pid);
        mismatch.filter(|_| is_first_failure).map(Err)
    }
}

/// `outcome` is `None` if no attempt was made.
fn log_attempt(pid: u32, outcome: &Option<Result<Option<Box<dyn Vm>>>>) {
    match outcome {
        None => tracing::trace!(pid, "it may be a child that is about to run exec"),
        Some(Ok(None)) => tracing::debug!(pid, "no VM is in its memory"),
        Some(Ok(Some(vm))) => tracing::info!(pid, vm = vm.title(), "attached"),
        Some(Err(error)) => tracing::info!(pid, error = error as &dyn std::error::Error, "an attempt failed"),
    }
}
