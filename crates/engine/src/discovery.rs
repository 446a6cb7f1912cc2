//! Finding VMs as they start: all of them, or those below some processes.

use crate::registry::{Registry, Retries};
use beamsight_native::{Libraries, NativeCode};
use beamsight_process::LiveProcess;
use beamsight_process::clock::since;
use beamsight_process::{Error, ErrorKind, ProcessError, Result, Target};
use beamsight_runtime::{Runtime, Vm};
use foldhash::HashMap;
use procfs::process::{Process, Stat, StatFlags};
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::rc::Rc;
use std::time::{Duration, Instant};

/// A process is looked at again after a share of its age: a wrapper becomes a VM soon, or never.
const SOONEST: Duration = Duration::from_millis(4);

/// How hard to look for new VMs.
#[derive(Clone, Copy)]
pub struct ScanPolicy {
    /// Between two scans: at the most while they are cheap, and in any case.
    scans: [Duration; 2],
    /// Within that, scans take one part in this many of a core.
    share: u32,
    slowest_check: Duration,
    /// Between two attempts on a VM that is starting.
    attempts: Duration,
}

impl ScanPolicy {
    /// For a recording, whose VMs may live for a moment.
    const EAGER: Self = Self {
        scans: [Duration::from_millis(100), Duration::from_secs(1)],
        share: 20,
        slowest_check: Duration::from_secs(1),
        attempts: SOONEST,
    };

    /// For a sampler that is left on.
    pub const BACKGROUND: Self = Self {
        scans: [Duration::from_secs(1), Duration::from_secs(2)],
        share: 1000,
        slowest_check: Duration::from_secs(60),
        attempts: Duration::from_millis(100),
    };
}

/// For so long, a new descendant may still turn out to start a VM after its ancestors have exited.
const LAUNCHING: Duration = Duration::from_millis(500);

/// A child that is going to become another program has done so by then.
const FORKING: Duration = Duration::from_millis(4);

/// A fork that the kernel samples by its ancestor's description is attached to only at this age, since most exit sooner.
const SHORT_LIVED: Duration = Duration::from_millis(500);

/// The wait doubles with each failure.
const SOONEST_RETRY: Duration = Duration::from_secs(5);

const MAX_ANCESTORS: usize = 256;
const MAX_PROGRAMS: usize = 4096;

/// Device, inode and time of change.
type ProgramId = (u64, u64, i64);

fn program_id(file: std::fs::Metadata) -> ProgramId {
    (file.dev(), file.ino(), file.mtime())
}

struct Known {
    /// In clock ticks from boot. With the pid, it tells a process from every other.
    started: u64,
    /// That of its folder in `/proc`, which a listing gives for nothing. A successor's differs.
    inode: u64,
    found: Instant,
    age_when_found: Duration,
    /// When to look at it again, if ever.
    due: Option<Instant>,
    parent: i32,
    is_wanted: bool,
    /// Whether its name is a VM's, which can be seen without leave to read it.
    has_vm_name: bool,
    /// The program that it ran when it was taken up.
    taken: Option<ProgramId>,
    has_failed: bool,
    /// For a Ruby, since when the kernel has been sampling its new forks.
    forks_followed: Option<Instant>,
    /// Whether it is such a fork, and attaching to it can wait.
    can_wait: bool,
}

/// A VM that has not finished starting.
struct Starting {
    target: LiveProcess,
    runtime: Rc<dyn Runtime>,
    retries: Retries,
    /// Its files are read while it starts, and this keeps them.
    native: NativeCode,
}

pub(crate) struct Discovery {
    registry: Registry,
    /// `None` for all processes.
    roots: Option<Vec<LiveProcess>>,
    known: HashMap<u32, Known>,
    may_be_vm: HashMap<ProgramId, Option<Rc<dyn Runtime>>>,
    starting: Vec<Starting>,
    refusals: Vec<Error>,
    /// When it began, or last saw a VM start. More often follow, as when a server forks for each job.
    stirred: Instant,
    next_scan: Instant,
    next_attempts: Instant,
    pub policy: ScanPolicy,
}

impl Discovery {
    pub fn new(registry: Registry, roots: Option<Vec<LiveProcess>>) -> Self {
        let (known, may_be_vm, now) = (HashMap::default(), HashMap::default(), Instant::now());
        let mut discovery = Self {
            registry,
            roots,
            known,
            may_be_vm,
            starting: Vec::new(),
            refusals: Vec::new(),
            stirred: now,
            next_scan: now,
            next_attempts: now,
            policy: ScanPolicy::EAGER,
        };
        // The first scan looks at every process, and is not to slow those that follow.
        discovery.scan();
        tracing::info!(processes = discovery.known.len(), candidates = discovery.starting.len(), "scanned /proc");
        discovery.known.values_mut().filter(|known| !known.is_wanted).for_each(|known| known.due = None);
        Self { stirred: Instant::now(), ..discovery }
    }

    /// How long [`Self::look`] can wait.
    pub fn time_until_due(&self) -> Duration {
        let next = if self.starting.is_empty() { self.next_scan } else { self.next_scan.min(self.next_attempts) };
        next.saturating_duration_since(Instant::now())
    }

    /// Whether more VMs may come. Our own process, as a root, does not count.
    pub fn is_open(&self) -> bool {
        let Some(roots) = &self.roots else { return true };
        let is_root = |pid| roots.iter().any(|root| root.pid == pid);
        roots.iter().any(|root| root.pid != std::process::id() && !root.has_exited())
            || !self.starting.is_empty()
            || self.known.iter().any(|(&pid, it)| it.is_wanted && !is_root(pid) && it.found.elapsed() < LAUNCHING)
    }

    /// The VMs that have become ready, and those that cannot be profiled.
    pub fn look(&mut self, libraries: &mut Libraries) -> Vec<Result<(LiveProcess, Box<dyn Vm>)>> {
        let start = Instant::now();
        if start >= self.next_scan {
            self.scan();
            let ScanPolicy { scans: [usual, slowest], share, .. } = self.policy;
            let interval = (self.stirred.elapsed() / 50).clamp(SOONEST, usual);
            self.next_scan = start + interval.max((start.elapsed() * share).min(slowest));
        }
        let mut results = Vec::from_iter(self.refusals.drain(..).map(Err));
        if self.starting.is_empty() || start < self.next_attempts {
            return results;
        }
        self.next_attempts = start + self.policy.attempts;
        for mut vm in std::mem::take(&mut self.starting) {
            vm.native.update(&vm.target, &vm.target.mappings().unwrap_or_default(), libraries);
            // Between `fork` and `exec`, a VM's child has the VM's memory, and must not be taken for one.
            let info = vm.runtime.info();
            let (is_vm, age) = if info.is_multithreaded {
                (vm.target.threads().len() > 1, vm.target.multithreaded_for())
            } else {
                (vm.retries.began.elapsed() > FORKING, Duration::ZERO)
            };
            let outcome = is_vm.then(|| vm.runtime.attach(&vm.target));
            log_attempt(vm.target.pid, &outcome);
            match outcome {
                _ if vm.target.is_gone() => self.look_again(&vm.target),
                Some(Ok(Some(attached))) => {
                    self.stirred = Instant::now();
                    results.push(Ok((vm.target, attached)));
                }
                // It is no VM, unless that is in a library which it has yet to map.
                Some(Ok(None)) if !info.may_be_in_library || vm.retries.began.elapsed() > LAUNCHING => {}
                Some(Err(error)) if error.kind() != ErrorKind::Mismatch => results.push(Err(error)),
                _ if vm.retries.allows_another(age) => self.starting.push(vm),
                failure => {
                    let is_first = self.try_later(&vm.target);
                    results.extend(failure.and_then(Result::err).filter(|_| is_first).map(Err));
                }
            }
        }
        results
    }

    pub fn has_starting_vms(&self) -> bool {
        !self.starting.is_empty()
    }

    /// Like [`Self::look`], for the VMs that the first scan found. Those that are still booting are left for later.
    pub fn find_running(&mut self, libraries: &mut Libraries) -> Vec<Result<(LiveProcess, Box<dyn Vm>)>> {
        let mut results = Vec::new();
        // A VM changes while it is read, so one attempt may fail.
        for _ in 0..3 {
            if self.has_starting_vms() {
                std::thread::sleep(FORKING.max(self.policy.attempts));
                results.extend(self.look(libraries));
            }
        }
        results
    }

    /// For a VM that could not be validated: it may be paused, or short of CPU time. Says whether this is the first time.
    fn try_later(&mut self, target: &LiveProcess) -> bool {
        let Some(known) = self.known.get_mut(&target.pid) else { return true };
        (known.taken, known.due) = (None, Some(Instant::now() + known.found.elapsed().max(SOONEST_RETRY)));
        !std::mem::replace(&mut known.has_failed, true)
    }

    /// For a VM that is gone. It may have run `exec` on the same program, as Bundler does, and as servers do to restart.
    pub fn look_again(&mut self, target: &LiveProcess) {
        self.known.entry(target.pid).and_modify(|known| known.forks_followed = None);
        if let Some(known) = self.known.get_mut(&target.pid).filter(|_| !target.has_exited()) {
            let now = Instant::now();
            (known.taken, known.found, known.age_when_found, known.due) = (None, now, Duration::ZERO, Some(now));
            (self.stirred, self.next_scan) = (now, now);
        }
    }

    pub fn note_forks_followed(&mut self, pid: u32) {
        self.known.entry(pid).and_modify(|known| known.forks_followed = Some(Instant::now()));
    }

    /// For a fork that its ancestor's description no longer serves.
    pub fn hurry_fork(&mut self, pid: u32) {
        if !self.known.contains_key(&pid) {
            self.is_wanted(pid, MAX_ANCESTORS);
        }
        if let Some(known) = self.known.get_mut(&pid).filter(|known| known.can_wait) {
            (known.can_wait, known.due, self.next_scan) = (false, Some(Instant::now()), Instant::now());
        }
    }

    pub fn hurry_all_forks(&mut self) {
        let waiting = Vec::from_iter(self.known.iter().filter(|(_, known)| known.can_wait).map(|(&pid, _)| pid));
        waiting.into_iter().for_each(|pid| self.hurry_fork(pid));
        // Others may be too young to be known.
        self.next_scan = Instant::now();
    }

    /// Whether a new process was forked by one whose forks the kernel was following by then.
    fn is_followed_fork(&self, stat: &Stat) -> bool {
        self.known.get(&(stat.ppid as u32)).is_some_and(|parent| {
            parent.can_wait || parent.forks_followed.is_some_and(|time| since(stat.starttime) < time.elapsed())
        })
    }

    fn scan(&mut self) {
        // Without a descriptor to spare, what is known stays as it is.
        let Ok(entries) = std::fs::read_dir("/proc") else { return };
        let listed = |entry: std::fs::DirEntry| Some((entry.file_name().to_str()?.parse().ok()?, entry.ino()));
        let pids: HashMap<u32, u64> = entries.flatten().filter_map(listed).collect();
        self.known.retain(|pid, _| pids.contains_key(pid));
        let now = Instant::now();
        for (pid, inode) in pids {
            if self.known.get(&pid).is_some_and(|known| known.inode == inode && known.due.is_none_or(|due| now < due)) {
                continue;
            }
            if self.is_wanted(pid, MAX_ANCESTORS) {
                self.take_up(pid);
            }
            if let Some(known) = self.known.get_mut(&pid) {
                // One that is not wanted is looked at again only while it may be leaving its parent.
                let age = now.saturating_duration_since(known.found);
                let goes_on = known.is_wanted || age < LAUNCHING;
                let wait = (age.max(known.age_when_found) / 16).min(self.policy.slowest_check);
                (known.inode, known.due) = (inode, goes_on.then(|| now + wait));
            }
        }
    }

    /// A process that was once below a root stays wanted when it is orphaned.
    fn is_wanted(&mut self, pid: u32, ancestors: usize) -> bool {
        let Ok(stat) = Process::new(pid as i32).and_then(|process| process.stat()) else { return false };
        let now = Instant::now();
        // One whose parent exited just as it was looked at may have come to a root since.
        let is_settled =
            |known: &Known| known.started == stat.starttime && (known.is_wanted || known.parent == stat.ppid);
        if !self.known.get(&pid).is_some_and(is_settled) {
            let is_root = |roots: &Vec<LiveProcess>| roots.iter().any(|root| root.pid == pid && !root.has_exited());
            let is_wanted = self.roots.as_ref().is_none_or(is_root)
                || (ancestors > 0 && self.is_wanted(stat.ppid as u32, ancestors - 1));
            let (started, parent, can_wait) = (stat.starttime, stat.ppid, self.is_followed_fork(&stat));
            self.known.insert(
                pid,
                Known {
                    started,
                    inode: 0,
                    found: now,
                    age_when_found: since(started),
                    due: None,
                    parent,
                    is_wanted,
                    has_vm_name: false,
                    taken: None,
                    has_failed: false,
                    forks_followed: None,
                    can_wait,
                },
            );
        }
        self.known.get_mut(&pid).is_some_and(|known| {
            known.is_wanted &= stat.state != 'Z' || stat.num_threads > 1;
            let has_not_run_exec = stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0;
            known.can_wait &= has_not_run_exec && known.parent == stat.ppid && since(known.started) < SHORT_LIVED;
            known.has_vm_name = self.registry.has_vm_name(&stat.comm);
            known.is_wanted
        })
    }

    fn take_up(&mut self, pid: u32) -> Option<()> {
        let path = format!("/proc/{pid}/exe");
        let known = self.known.get_mut(&pid).filter(|known| !known.can_wait)?;
        let program = match std::fs::metadata(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied && known.has_vm_name => {
                self.refusals.extend(
                    known.taken.replace(ProgramId::default()).is_none().then(|| ProcessError::NoAccess(pid).into()),
                );
                return None;
            }
            metadata => Some(program_id(metadata.ok()?)).filter(|&program| known.taken != Some(program))?,
        };
        if self.may_be_vm.len() >= MAX_PROGRAMS {
            self.may_be_vm.clear();
        }
        if !self.may_be_vm.contains_key(&program) {
            // It may have become another program since.
            let file = std::fs::File::open(&path).ok()?;
            let opened = program_id(file.metadata().ok()?);
            let program = std::fs::read_link(&path).ok()?;
            let runtime = self.registry.detect(file, &program);
            tracing::debug!(pid, ?program, runtime = runtime.as_ref().map(|it| it.info().name), "examined a program");
            self.may_be_vm.insert(opened, runtime);
        }
        if let Some(runtime) = self.may_be_vm.get(&program)?.clone() {
            tracing::info!(pid, runtime = runtime.info().name, "found a process that may be a VM");
            known.taken = Some(program);
            match LiveProcess::open(pid) {
                Ok(target) if target.started() == Some(known.started) => {
                    self.starting.push(Starting {
                        target,
                        runtime,
                        retries: Retries::new(),
                        native: NativeCode::default(),
                    });
                }
                Err(error) if error.kind() == ErrorKind::NoAccess => self.refusals.push(error),
                _ => known.taken = None,
            }
        }
        Some(())
    }
}

fn log_attempt(pid: u32, outcome: &Option<Result<Option<Box<dyn Vm>>>>) {
    match outcome {
        None => tracing::trace!(pid, "it may be a child that is about to run exec"),
        Some(Ok(None)) => tracing::debug!(pid, "no VM is in its memory"),
        Some(Ok(Some(vm))) => tracing::info!(pid, vm = vm.title(), "attached"),
        Some(Err(error)) => tracing::info!(pid, error = error as &dyn std::error::Error, "an attempt failed"),
    }
}
