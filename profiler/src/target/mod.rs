//! A process to be profiled: its identity, its mappings, its memory and its files. All are only read.

mod files;
mod labels;
mod mappings;
mod memory;
mod ration;
mod segments;
mod threads;

pub(crate) use mappings::{Backing, Mappings, Region};
pub(crate) use memory::{Cached, Image, Source};
pub(crate) use ration::{Ration, Rationed, RationedFile};
pub(crate) use segments::{Globals, Piece, Segments};
pub(crate) use threads::RestingThread;

use crate::error::{Cause, Failed, Result};
use procfs::ProcError;
use procfs::process::Process;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

/// Its descriptors are bound to one process and one program, so a reused pid is never taken for it.
pub(crate) struct Target {
    pub pid: u32,
    folder: Process,
    memory: File,
    exit: OwnedFd,
    /// What a fuzzer has put in the place of its memory.
    #[cfg(feature = "proof")]
    pub stand_in: Option<Box<dyn Source + Send + Sync>>,
}

impl Target {
    /// The id of a thread stands for its process.
    pub fn open(id: u32) -> Result<Self> {
        let missing = || Cause::NoSuchProcess(id);
        let thread = Process::new(id.try_into().map_err(|_| missing())?).map_err(|_| missing())?;
        let pid = thread.status().map_err(|_| missing())?.tgid;
        let folder = Process::new(pid).map_err(|_| missing())?;
        let exit = match pidfd_open(Pid::from_raw(pid).ok_or_else(missing)?, PidfdFlags::empty()) {
            Err(rustix::io::Errno::SRCH) => return Err(missing().into()),
            other => other.or_cannot("watch the process")?,
        };
        // Opened last and through the folder, it shows that the pid still meant the same process.
        let memory = folder.mem().map_err(|error| match error {
            ProcError::PermissionDenied(_) => Cause::NoAccess(pid as u32),
            _ if folder.stat().is_ok_and(|stat| stat.state != 'Z') => Cause::KernelThread(pid as u32),
            _ => Cause::Exited(pid as u32),
        })?;
        Ok(Self {
            pid: pid as u32,
            folder,
            memory,
            exit,
            #[cfg(feature = "proof")]
            stand_in: None,
        })
    }

    /// It becomes readable when the process exits.
    pub fn exit_signal(&self) -> BorrowedFd<'_> {
        self.exit.as_fd()
    }

    pub fn has_exited(&self) -> bool {
        poll(&mut [PollFd::new(&self.exit, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    /// Whether it has exited, or has become another program.
    pub fn is_gone(&self) -> bool {
        // An unmapped address is an error while the address space lives, and the end of the file afterwards.
        self.has_exited() || matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    pub fn name(&self) -> String {
        self.folder.stat().map(|stat| stat.comm).unwrap_or_default()
    }

    /// In clock ticks from boot.
    pub fn started(&self) -> Option<u64> {
        self.folder.stat().ok().map(|stat| stat.starttime)
    }

    /// How long it has had a second thread. An Erlang VM has one from its first moments, however long the
    /// script ran that became it.
    pub fn age(&self) -> Duration {
        let second = self.folder.tasks().into_iter().flatten().flatten().find(|task| task.tid as u32 != self.pid);
        second.and_then(|task| task.stat().ok()).map_or(Duration::ZERO, |stat| since(stat.starttime))
    }

    pub fn lifetime(&self) -> Duration {
        since(self.started().unwrap_or(0))
    }

    /// Whether `time` is after its start, as far as the coarse clock of file systems can tell.
    pub fn was_running_at(&self, time: SystemTime) -> bool {
        time.elapsed().unwrap_or_default() <= self.lifetime() + Duration::from_millis(50)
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

    /// The address and count of the main program's segment headers.
    fn program_headers(&self) -> Option<(u64, u64)> {
        let values = self.folder.auxv().ok()?;
        Some((*values.get(&libc::AT_PHDR)?, *values.get(&libc::AT_PHNUM)?))
    }

    pub fn mappings(&self) -> Result<Mappings> {
        let maps = self.folder.open_relative("maps").ok().map(std::io::BufReader::new);
        maps.and_then(Mappings::read).ok_or_else(|| Cause::Exited(self.pid).into())
    }
}

/// The time since `ticks` of the clock after boot.
pub(crate) fn since(ticks: u64) -> Duration {
    let now = Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Boottime)).unwrap_or_default();
    now.saturating_sub(Duration::from_millis(ticks * 1000 / procfs::ticks_per_second()))
}

impl Source for Target {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        #[cfg(feature = "proof")]
        if let Some(stand_in) = &self.stand_in {
            return stand_in.read(address, into);
        }
        self.memory.read_exact_at(into, address).ok()
    }

    fn is_paged(&self) -> bool {
        #[cfg(feature = "proof")]
        if self.stand_in.is_some() {
            return false;
        }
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
        let target = Target::open(child.id()).unwrap();
        assert!(!target.is_gone() && target.name() == "sh");
        for _ in 0..2 {
            child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        }
        lines.next();
        assert!(target.is_gone() && target.name() == "cat");
        child.wait().unwrap();
    }
}
