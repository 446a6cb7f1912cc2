//! A running process, read through `/proc`.

mod files;
mod identity;
mod threads;

use crate::clock::since;
use crate::error::{Failed, ProcessError, Result};
use crate::mappings::{Mappings, Region};
use crate::memory::{Memory, ReadError};
use crate::target::{BlockedThread, Target};
use procfs::ProcError;
use procfs::process::Process;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Its descriptors are bound to one process and one program, so a reused pid is never taken for it.
pub struct LiveProcess {
    pub pid: u32,
    folder: Process,
    memory: File,
    exit: OwnedFd,
}

impl LiveProcess {
    /// The id of a thread stands for its process.
    pub fn open(id: u32) -> Result<Self> {
        let missing = || ProcessError::NoSuchProcess(id);
        let thread = Process::new(id.try_into().map_err(|_| missing())?).map_err(|_| missing())?;
        let pid = thread.status().map_err(|_| missing())?.tgid;
        let folder = Process::new(pid).map_err(|_| missing())?;
        let exit = match pidfd_open(Pid::from_raw(pid).ok_or_else(missing)?, PidfdFlags::empty()) {
            Err(rustix::io::Errno::SRCH) => return Err(missing().into()),
            other => other.or_cannot("watch the process")?,
        };
        // Opened last and through the folder, it shows that the pid still meant the same process.
        let memory = folder.mem().inspect_err(|error| tracing::debug!(pid, %error, "cannot open its memory"));
        let memory = memory.map_err(|error| match error {
            ProcError::PermissionDenied(_) => ProcessError::NoAccess(pid as u32),
            _ if folder.stat().is_ok_and(|stat| stat.state != 'Z') => ProcessError::KernelThread(pid as u32),
            _ => ProcessError::Exited(pid as u32),
        })?;
        Ok(Self { pid: pid as u32, folder, memory, exit })
    }

    /// It becomes readable when the process exits.
    pub fn exit_signal(&self) -> BorrowedFd<'_> {
        self.exit.as_fd()
    }

    pub fn has_exited(&self) -> bool {
        poll(&mut [PollFd::new(&self.exit, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    /// When it was started, in clock ticks after boot. With the pid, this tells it from every other process.
    pub fn started(&self) -> Option<u64> {
        self.folder.stat().ok().map(|stat| stat.starttime)
    }

    /// The path of its program, as it sees that itself.
    pub fn program(&self) -> Option<PathBuf> {
        self.folder.exe().ok()
    }

    /// Nearest first.
    pub fn descendants(&self) -> Vec<u32> {
        let all = procfs::process::all_processes().into_iter().flatten().flatten();
        let mut rest: Vec<_> = all.filter_map(|process| process.stat().ok()).collect();
        let (mut found, mut next) = (vec![self.pid], 0);
        while let Some(&parent) = found.get(next) {
            found.extend(rest.extract_if(.., |stat| stat.ppid as u32 == parent).map(|stat| stat.pid as u32));
            next += 1;
        }
        found.split_off(1)
    }
}

impl Target for LiveProcess {
    fn pid(&self) -> u32 {
        self.pid
    }

    fn namespace_pid(&self) -> u32 {
        let nested = self.folder.status().ok().and_then(|status| status.nspid?.pop());
        nested.map_or(self.pid, |pid| pid as u32)
    }

    fn name(&self) -> String {
        self.folder.stat().map(|stat| stat.comm).unwrap_or_default()
    }

    fn arguments(&self) -> Vec<String> {
        self.text("cmdline").split_terminator('\0').map(String::from).collect()
    }

    fn container(&self) -> Option<String> {
        identity::container(&self.text("cgroup"))
    }

    fn lifetime(&self) -> Duration {
        since(self.started().unwrap_or(0))
    }

    fn multithreaded_for(&self) -> Duration {
        let second = self.folder.tasks().into_iter().flatten().flatten().find(|task| task.tid as u32 != self.pid);
        second.and_then(|task| task.stat().ok()).map_or(Duration::ZERO, |stat| since(stat.starttime))
    }

    fn is_gone(&self) -> bool {
        // An unmapped address is an error while the address space lives, and the end of the file afterwards.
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
