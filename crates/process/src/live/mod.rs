//! A running process, read through `/proc`.

mod cgroups;
mod container;
pub(crate) mod files;
mod placement;
mod ranges;
mod resident;
mod threads;
mod usage;

pub use cgroups::{Cgroups, CpuQuota};
pub use placement::{Placement, Pod};
pub use threads::{SchedulerTimes, ThreadWatch};

use crate::clock::since;
use crate::error::{Failed, ProcessError, Result};
use crate::mappings::{Mappings, Region};
use crate::memory::{Memory, ReadError};
use crate::resident::{PrivatePages, Residency};
use crate::target::{BlockedThread, Target};
use procfs::ProcError;
use procfs::process::{Process, Stat, StatFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// No more is read of a text file in `/proc`, such as a command line.
const MAX_TEXT_BYTES: u64 = 1 << 20;

/// A running process, as it is between two calls of `exec`.
///
/// It is held by descriptors, and never by its pid alone, so a later process that gets the same pid is never taken for
/// it.
pub struct LiveProcess {
    pub pid: u32,
    /// Its open folder in `/proc`.
    folder: Process,
    /// Its `mem` file, which is bound to the address space that it had when it was opened.
    memory: File,
    /// A pidfd.
    exit: OwnedFd,
}

impl LiveProcess {
    /// Opens the process that has this id, or that has a thread with this id.
    pub fn open(id: u32) -> Result<Self> {
        let missing = || ProcessError::NoSuchProcess(id);
        let unopened = |error: ProcError| {
            // Any other cause, such as a lack of descriptors, would be hidden by the error that is returned.
            if !matches!(error, ProcError::NotFound(_)) {
                tracing::debug!(pid = id, %error, "cannot open its folder in /proc");
            }
            missing()
        };
        let thread = Process::new(id.try_into().map_err(|_| missing())?).map_err(unopened)?;
        let pid = thread.status().map_err(unopened)?.tgid;
        let folder = Process::new(pid).map_err(unopened)?;
        let exit = match pidfd_open(Pid::from_raw(pid).ok_or_else(missing)?, PidfdFlags::empty()) {
            Err(rustix::io::Errno::SRCH) => return Err(missing().into()),
            other => other.or_cannot("watch the process")?,
        };
        // The memory is opened last, and through the folder. If that works, the pidfd is of the same process as the
        // folder.
        let memory = folder.mem().inspect_err(|error| tracing::debug!(pid, %error, "cannot open its memory"));
        let memory = memory.map_err(|error| match error {
            ProcError::PermissionDenied(_) => ProcessError::NoAccess(pid as u32),
            _ if folder.stat().is_ok_and(|stat| stat.state != 'Z') => ProcessError::KernelThread(pid as u32),
            _ => ProcessError::Exited(pid as u32),
        })?;
        Ok(Self { pid: pid as u32, folder, memory, exit })
    }

    /// A descriptor that becomes readable when the process exits.
    pub fn pidfd(&self) -> BorrowedFd<'_> {
        self.exit.as_fd()
    }

    /// Whether it has been stopped by a signal or by a debugger.
    pub fn is_stopped(&self) -> bool {
        Process::new(self.pid as i32).and_then(|it| it.stat()).is_ok_and(|stat| matches!(stat.state, 'T' | 't'))
    }

    /// Whether the process has exited. Unlike [`Target::is_gone`], this stays false after `exec`.
    pub fn has_exited(&self) -> bool {
        poll(&mut [PollFd::new(&self.exit, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    /// When it was started, in clock ticks after boot. With the pid, this tells it from every other process.
    pub fn started(&self) -> Option<u64> {
        self.or_log(self.folder.stat(), "stat").map(|stat| stat.starttime)
    }

    /// The pid of its parent.
    pub fn parent(&self) -> Option<u32> {
        self.or_log(self.folder.stat(), "stat").map(|stat| stat.ppid as u32)
    }

    /// Whether it is a fork that still runs its parent's program.
    pub fn is_fork(&self) -> bool {
        let is_fork = |stat: Stat| stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0 && stat.state != 'Z';
        self.or_log(self.folder.stat(), "stat").is_some_and(is_fork)
    }

    /// The path of its program, as the process itself sees it.
    pub fn program(&self) -> Option<PathBuf> {
        self.or_log(self.folder.exe(), "exe")
    }

    /// The pids of its children, then of their children, and so on. This reads every process on the machine.
    pub fn descendants(&self) -> Vec<u32> {
        let all = procfs::process::all_processes().into_iter().flatten().flatten();
        let mut rest: Vec<_> = all.filter_map(|process| process.stat().ok()).collect();
        let mut found = vec![self.pid];
        let mut next = 0;
        while let Some(&parent) = found.get(next) {
            found.extend(rest.extract_if(.., |stat| stat.ppid as u32 == parent).map(|stat| stat.pid as u32));
            next += 1;
        }
        found.split_off(1)
    }

    /// The start of the file `name` in its folder of `/proc`, as far as that can be read.
    fn text(&self, name: &str) -> String {
        let mut bytes = Vec::new();
        if let Some(file) = self.or_log(self.folder.open_relative(name), name) {
            self.or_log(file.take(MAX_TEXT_BYTES).read_to_end(&mut bytes), name);
        }
        String::from_utf8_lossy(&bytes).into()
    }

    /// Logs why `file`, in its folder of `/proc`, could not be read. That is routine once the process has exited.
    fn or_log<T>(&self, result: Result<T, impl Into<ProcError>>, file: &str) -> Option<T> {
        let log = |error| tracing::trace!(pid = self.pid, file, error = cause(error), "cannot read a file in /proc");
        result.map_err(Into::into).map_err(log).ok()
    }
}

/// The cause of `error`, for a log. Its own text is not fit for that: it has a path, which can show an address of the
/// target, and it may quote the text that could not be parsed.
fn cause(error: ProcError) -> String {
    match error {
        ProcError::PermissionDenied(_) => "permission denied".into(),
        ProcError::NotFound(_) => "no such file or process".into(),
        ProcError::Io(error, _) => error.to_string(),
        _ => "its contents make no sense".into(),
    }
}

impl Target for LiveProcess {
    fn pid(&self) -> u32 {
        self.pid
    }

    fn namespace_pid(&self) -> u32 {
        let nested = self.or_log(self.folder.status(), "status").and_then(|status| status.nspid?.pop());
        nested.map_or(self.pid, |pid| pid as u32)
    }

    fn name(&self) -> String {
        self.or_log(self.folder.stat(), "stat").map(|stat| stat.comm).unwrap_or_default()
    }

    fn arguments(&self) -> Vec<String> {
        self.text("cmdline").split_terminator('\0').map(String::from).collect()
    }

    fn container(&self) -> Option<String> {
        container::short_id(&self.text("cgroup"))
    }

    fn lifetime(&self) -> Duration {
        since(self.started().unwrap_or(0))
    }

    fn multithreaded_for(&self) -> Duration {
        let second = self.folder.tasks().into_iter().flatten().flatten().find(|task| task.tid as u32 != self.pid);
        second.and_then(|task| task.stat().ok()).map_or(Duration::ZERO, |stat| since(stat.starttime))
    }

    fn is_gone(&self) -> bool {
        // Reading address 0 is an error while the address space lives. After `exec` has replaced it, every read is
        // empty.
        self.has_exited() || matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    fn mappings(&self) -> Result<Mappings> {
        let maps = self.folder.open_relative("maps");
        let maps = maps.inspect_err(|error| tracing::debug!(pid = self.pid, %error, "cannot open the mappings"));
        maps.ok()
            .map(std::io::BufReader::new)
            .and_then(Mappings::read)
            .ok_or_else(|| ProcessError::Exited(self.pid).into())
    }

    fn program_headers(&self) -> Option<(u64, u64)> {
        let values = self.folder.auxv();
        let values = values.inspect_err(|error| tracing::debug!(pid = self.pid, %error, "cannot read auxv")).ok()?;
        Some((*values.get(&libc::AT_PHDR)?, *values.get(&libc::AT_PHNUM)?))
    }

    fn code_size(&self) -> Option<u64> {
        self.text("status").split_once("VmLib:")?.1.split_whitespace().next()?.parse().ok()
    }

    fn residency(&self) -> Option<Residency> {
        resident::residency(self)
    }

    fn private_pages(&self, mappings: &Mappings) -> Option<PrivatePages> {
        resident::private_pages(self, mappings)
    }

    fn open_mapped(&self, region: &Region) -> Option<File> {
        files::open_mapped(self, region)
    }

    fn open_in_root(&self, path: &Path) -> Option<File> {
        files::open_in_root(self, path)
    }

    fn blocked_threads(&self) -> Vec<BlockedThread> {
        self.threads().into_iter().filter_map(|id| self.blocked_thread(id)).collect()
    }

    fn is_still_blocked(&self, thread: &BlockedThread) -> bool {
        self.blocked_registers(thread.id).is_some() && self.time_awake(thread.id) == Some(thread.awake)
    }
}

impl Memory for LiveProcess {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError> {
        self.memory.read_exact_at(into, address).map_err(|error| {
            let error = rustix::io::Errno::from_io_error(&error).map_or(ReadError::Gone, ReadError::Os);
            tracing::trace!(pid = self.pid, bytes = into.len(), %error, "a read failed");
            error
        })
    }

    fn read_ranges(&self, ranges: &[Range<u64>], into: &mut [u8]) -> Vec<bool> {
        ranges::read(self, ranges, into)
    }

    fn is_paged(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Command, Stdio};

    #[test]
    fn a_process_that_becomes_another_program_is_gone() {
        let mut command = Command::new("sh");
        command.args(["-c", "echo; read line; exec cat"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        lines.next();
        let target = LiveProcess::open(child.id()).unwrap();
        assert!(!target.is_gone() && target.name() == "sh");
        for _ in 0..2 {
            child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        }
        lines.next();
        assert!(target.is_gone() && target.name() == "cat");
        child.wait().unwrap();
    }

    #[test]
    fn a_failed_read_keeps_its_errno() {
        let own = LiveProcess::open(std::process::id()).unwrap();
        assert_eq!(own.read(8, &mut [0]), Err(ReadError::Os(rustix::io::Errno::IO)));
    }
}
