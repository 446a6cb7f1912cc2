//! Scans `/proc` for processes that may be VMs, and remembers enough of each process to keep later scans cheap.
//!
//! A process that is no VM can become one at any time, by `exec`. So each process that is in scope is checked again
//! and again, ever more rarely as it ages.

use super::programs::{ProgramId, Programs};
use super::{LAUNCH_TIME, ScanPolicy};
use crate::registry::Registry;
use beamsight_process::clock::since;
use beamsight_process::{ErrorKind, LiveProcess, ProcessError, Result};
use beamsight_runtime::Runtime;
use foldhash::HashMap;
use procfs::process::{Process, Stat, StatFlags};
use std::io;
use std::os::unix::fs::DirEntryExt;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// A fork that the kernel samples by its ancestor's config is attached to only at this age, since most exit sooner.
const FORK_ATTACH_AGE: Duration = Duration::from_millis(500);

/// The least wait before a VM that failed validation is tried again. The wait doubles with each failure.
const SHORTEST_RETRY: Duration = Duration::from_secs(5);

/// How many parents are followed in search of a root.
const MAX_ANCESTORS: usize = 256;

/// A process whose program looks like a VM's. Only attaching shows whether it is one.
pub(super) struct Candidate {
    pub target: LiveProcess,
    pub runtime: Rc<dyn Runtime>,
}

/// What the scanner remembers of one process.
struct KnownProcess {
    /// In clock ticks from boot. With the pid, this tells the process from every other.
    start_ticks: u64,
    /// The inode of its folder in `/proc`. A listing gives this at no cost, and it changes when the pid is reused.
    inode: u64,
    found_at: Instant,
    age_when_found: Duration,
    /// `None` if the process is never to be checked again.
    next_check: Option<Instant>,
    parent: i32,
    /// Whether the user asked for this process: it is a root or is below one, or there are no roots.
    is_in_scope: bool,
    /// Whether its name is a VM's. The name can be seen without permission to read the process.
    has_vm_name: bool,
    /// The program that it ran when it was last reported, so that it is reported only once for each program.
    reported_as: Option<ProgramId>,
    /// Whether attaching to it has ever been given up.
    has_failed: bool,
    /// For a VM that forks workers: since when the kernel has been sampling its new forks.
    forks_followed_since: Option<Instant>,
    /// Whether it is such a fork. The kernel samples it already, so attaching to it is put off.
    is_deferred_fork: bool,
}

pub(super) struct Scanner {
    registry: Registry,
    /// Only these processes and their descendants are in scope. With `None`, all processes are.
    roots: Option<Vec<LiveProcess>>,
    known: HashMap<u32, KnownProcess>,
    programs: Programs,
}

impl Scanner {
    pub fn new(registry: Registry, roots: Option<Vec<LiveProcess>>) -> Self {
        Self { registry, roots, known: HashMap::default(), programs: Programs::default() }
    }

    /// Lists `/proc`, and checks each process that is new or whose check is due. Returns the new candidates, and an
    /// error for each process that looks like a VM and that we may not read.
    pub fn scan(&mut self, policy: &ScanPolicy) -> Vec<Result<Candidate>> {
        let mut found = Vec::new();
        let inodes = match list_processes() {
            Ok(inodes) => inodes,
            // As when no descriptor is free. What is known stays as it is.
            Err(error) => {
                tracing::debug!(%error, "cannot list /proc");
                return found;
            }
        };
        self.known.retain(|pid, _| inodes.contains_key(pid));
        let now = Instant::now();
        for (pid, inode) in inodes {
            let is_fresh = |known: &KnownProcess| known.inode == inode && known.next_check.is_none_or(|due| now < due);
            if self.known.get(&pid).is_some_and(is_fresh) {
                continue;
            }
            if self.refresh(pid, MAX_ANCESTORS) {
                found.extend(self.check_program(pid));
            }
            if let Some(known) = self.known.get_mut(&pid) {
                let known_for = now.saturating_duration_since(known.found_at);
                // A process that is out of scope is checked again only while it is new, and may be getting a new
                // parent.
                let needs_check = known.is_in_scope || known_for < LAUNCH_TIME;
                known.inode = inode;
                known.next_check =
                    needs_check.then(|| now + policy.check_interval(known_for.max(known.age_when_found)));
            }
        }
        found
    }

    pub fn process_count(&self) -> usize {
        self.known.len()
    }

    /// Never checks again the processes that are out of scope now. The first scan finds every process on the machine
    /// to be new, and checking them all again would slow the scans that follow.
    pub fn ignore_those_out_of_scope(&mut self) {
        for known in self.known.values_mut().filter(|known| !known.is_in_scope) {
            known.next_check = None;
        }
    }

    /// Whether a process that is in scope may still start a VM. Our own process, as a root, does not count.
    pub fn may_find_more(&self) -> bool {
        let Some(roots) = &self.roots else { return true };
        let is_root = |pid| roots.iter().any(|root| root.pid == pid);
        let is_new_descendant = |(&pid, known): (&u32, &KnownProcess)| {
            known.is_in_scope && !is_root(pid) && known.found_at.elapsed() < LAUNCH_TIME
        };
        roots.iter().any(|root| root.pid != std::process::id() && !root.has_exited())
            || self.known.iter().any(is_new_descendant)
    }

    /// Has a VM that could not be validated reported again later: it may be paused, or short of CPU time. Returns true
    /// if this is its first failure.
    pub fn retry_later(&mut self, pid: u32) -> bool {
        let Some(known) = self.known.get_mut(&pid) else { return true };
        let wait = known.found_at.elapsed().max(SHORTEST_RETRY);
        known.reported_as = None;
        known.next_check = Some(Instant::now() + wait);
        tracing::debug!(pid, ?wait, "gave up attaching for now");
        !std::mem::replace(&mut known.has_failed, true)
    }

    /// For a VM that is gone. If its process lives on, it has run `exec`, and is treated as new. Returns true if so.
    pub fn recheck_after_exec(&mut self, target: &LiveProcess) -> bool {
        let Some(known) = self.known.get_mut(&target.pid) else { return false };
        known.forks_followed_since = None;
        if target.has_exited() {
            return false;
        }
        let now = Instant::now();
        known.reported_as = None;
        known.found_at = now;
        known.age_when_found = Duration::ZERO;
        known.next_check = Some(now);
        true
    }

    pub fn note_forks_followed(&mut self, pid: u32) {
        if let Some(known) = self.known.get_mut(&pid) {
            known.forks_followed_since = Some(Instant::now());
        }
    }

    pub fn deferred_forks(&self) -> Vec<u32> {
        self.known.iter().filter(|(_, known)| known.is_deferred_fork).map(|(&pid, _)| pid).collect()
    }

    /// Has the next scan report the fork `pid`, however young it is. Returns false if it is no deferred fork.
    pub fn stop_deferring(&mut self, pid: u32) -> bool {
        if !self.known.contains_key(&pid) {
            self.refresh(pid, MAX_ANCESTORS);
        }
        let Some(known) = self.known.get_mut(&pid).filter(|known| known.is_deferred_fork) else { return false };
        known.is_deferred_fork = false;
        known.next_check = Some(Instant::now());
        true
    }

    /// Brings what is known of `pid` up to date, and returns whether it is in scope. To find that out, it does the same
    /// for at most `ancestors` of the process's ancestors.
    fn refresh(&mut self, pid: u32, ancestors: usize) -> bool {
        let stat = Process::new(pid as i32).and_then(|process| process.stat());
        let Ok(stat) = stat.inspect_err(|error| tracing::trace!(pid, %error, "cannot read the state of a process"))
        else {
            return false;
        };
        // A process that was once below a root stays in scope when it is orphaned. One that is out of scope is judged
        // again if it has a new parent: its old parent may have exited just as it was checked, leaving it to a root.
        let is_scope_settled = |known: &KnownProcess| {
            known.start_ticks == stat.starttime && (known.is_in_scope || known.parent == stat.ppid)
        };
        if !self.known.get(&pid).is_some_and(is_scope_settled) {
            self.add(pid, &stat, ancestors);
        }
        let Some(known) = self.known.get_mut(&pid) else { return false };
        // A process also shows as a zombie when only its main thread has exited.
        let has_exited = stat.state == 'Z' && stat.num_threads <= 1;
        let has_run_exec = stat.flags & StatFlags::PF_FORKNOEXEC.bits() == 0;
        known.is_in_scope &= !has_exited;
        known.is_deferred_fork &=
            !has_run_exec && known.parent == stat.ppid && since(known.start_ticks) < FORK_ATTACH_AGE;
        known.has_vm_name = self.registry.has_vm_name(&stat.comm);
        known.is_in_scope
    }

    fn add(&mut self, pid: u32, stat: &Stat, ancestors: usize) {
        let found_at = Instant::now();
        let is_root = |roots: &Vec<LiveProcess>| roots.iter().any(|root| root.pid == pid && !root.has_exited());
        let is_in_scope =
            self.roots.as_ref().is_none_or(is_root) || (ancestors > 0 && self.refresh(stat.ppid as u32, ancestors - 1));
        let known = KnownProcess {
            start_ticks: stat.starttime,
            inode: 0,
            found_at,
            age_when_found: since(stat.starttime),
            next_check: None,
            parent: stat.ppid,
            is_in_scope,
            has_vm_name: false,
            reported_as: None,
            has_failed: false,
            forks_followed_since: None,
            is_deferred_fork: self.is_followed_fork(stat),
        };
        self.known.insert(pid, known);
    }

    /// Whether the kernel was following the forks of a new process's parent when that process was forked.
    fn is_followed_fork(&self, stat: &Stat) -> bool {
        self.known.get(&(stat.ppid as u32)).is_some_and(|parent| {
            parent.is_deferred_fork
                || parent.forks_followed_since.is_some_and(|followed| since(stat.starttime) < followed.elapsed())
        })
    }

    /// Looks at the program that `pid` runs. `None` if there is nothing new to report.
    fn check_program(&mut self, pid: u32) -> Option<Result<Candidate>> {
        let known = self.known.get_mut(&pid).filter(|known| !known.is_deferred_fork)?;
        let program = match ProgramId::of_process(pid) {
            Ok(program) => program,
            Err(error) => {
                tracing::trace!(pid, %error, "cannot tell which program a process runs");
                if error.kind() != io::ErrorKind::PermissionDenied || !known.has_vm_name {
                    return None;
                }
                // The default id stands for a program that cannot be seen.
                let is_first_report = known.reported_as.replace(ProgramId::default()).is_none();
                return is_first_report.then(|| Err(ProcessError::NoAccess(pid).into()));
            }
        };
        if known.reported_as == Some(program) {
            return None;
        }
        let runtime = self.programs.runtime_of(pid, program, &self.registry)?;
        tracing::info!(pid, runtime = runtime.info().name, "found a process that may be a VM");
        known.reported_as = Some(program);
        match LiveProcess::open(pid) {
            Ok(target) if target.started() == Some(known.start_ticks) => {
                return Some(Ok(Candidate { target, runtime }));
            }
            Ok(_) => tracing::debug!(pid, "the process has exited, or its pid has been reused"),
            Err(error) if error.kind() == ErrorKind::NoAccess => return Some(Err(error)),
            Err(error) => tracing::debug!(pid, error = &error as &dyn std::error::Error, "cannot open the process"),
        }
        known.reported_as = None;
        None
    }
}

/// The inode of each process's folder in `/proc`, by pid.
fn list_processes() -> io::Result<HashMap<u32, u64>> {
    let pid_and_inode = |entry: std::fs::DirEntry| Some((entry.file_name().to_str()?.parse().ok()?, entry.ino()));
    Ok(std::fs::read_dir("/proc")?.flatten().filter_map(pid_and_inode).collect())
}
