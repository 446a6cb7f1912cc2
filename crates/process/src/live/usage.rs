//! What a process uses of the system as a whole, and how it has ended.

use super::LiveProcess;
use crate::clock::from_ticks;
use procfs::process::LimitValue;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::ioctl::{Updater, ioctl, opcode};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// The first version of `struct pidfd_info` (linux/pidfd.h).
#[derive(Default)]
#[repr(C)]
struct PidfdInfo {
    mask: u64,
    cgroup: u64,
    ids: [u32; 11],
    exit_code: i32,
}

const PIDFD_GET_INFO: rustix::ioctl::Opcode = opcode::read_write::<PidfdInfo>(0xff, 11);
const PIDFD_INFO_EXIT: u64 = 1 << 3;

/// How often the status of a process is read while it is exiting.
const EXIT_POLL: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

impl LiveProcess {
    /// Its resident size, and the CPU time of all its threads. This takes one read.
    pub fn usage(&self) -> Option<(u64, Duration)> {
        let stat = self.or_log(self.folder.stat(), "stat").filter(|stat| stat.rss > 0)?;
        Some((stat.rss * procfs::page_size(), from_ticks(stat.utime + stat.stime)))
    }

    /// The CPU time of all its threads, exactly and cheaply. It is asked for by pid, so it may be a later process's.
    pub fn cpu_time(&self) -> Option<Duration> {
        // The kernel's `MAKE_PROCESS_CPUCLOCK(pid, CPUCLOCK_SCHED)`.
        let clock = (!(self.pid as libc::clockid_t) << 3) | 2;
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: it writes only the time.
        (unsafe { libc::clock_gettime(clock, &mut time) } == 0)
            .then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    /// Whether SIGKILL is on its way to it. The kernel ends all threads of a process by that.
    pub fn is_being_killed(&self) -> bool {
        self.folder.status().is_ok_and(|status| (status.sigpnd | status.shdpnd) >> (libc::SIGKILL - 1) & 1 == 1)
    }

    /// How many files it has open, and how many it may have.
    pub fn open_files(&self) -> Option<(u64, u64)> {
        let LimitValue::Value(limit) = self.or_log(self.folder.limits(), "limits")?.max_open_files.soft_limit else {
            return None;
        };
        Some((self.or_log(self.folder.fd_count(), "fd")? as u64, limit))
    }

    /// Waits for at most `limit` for a process that is exiting, and returns its status.
    ///
    /// Only its parent is sure to learn that. `/proc` has it until the parent has, and from Linux 6.15 the pidfd keeps it.
    pub fn exit_status(&self, limit: Duration) -> Option<ExitStatus> {
        let start = Instant::now();
        while start.elapsed() < limit {
            let Ok(stat) = self.folder.stat() else { return self.status_in_pidfd() };
            // While its memory is being freed, 0 may only mean that the status is not set yet.
            match stat.exit_code {
                Some(code) if code != 0 || stat.state == 'Z' && stat.num_threads <= 1 => {
                    return Some(ExitStatus::from_raw(code));
                }
                _ => _ = poll(&mut [PollFd::new(&self.exit, PollFlags::IN)], Some(&EXIT_POLL)),
            }
        }
        None
    }

    fn status_in_pidfd(&self) -> Option<ExitStatus> {
        let mut info = PidfdInfo { mask: PIDFD_INFO_EXIT, ..PidfdInfo::default() };
        // SAFETY: the opcode has the size of `info`, and the kernel writes no more than that. Any bytes are a valid value.
        unsafe { ioctl(&self.exit, Updater::<PIDFD_GET_INFO, _>::new(&mut info)) }.ok()?;
        (info.mask & PIDFD_INFO_EXIT != 0).then(|| ExitStatus::from_raw(info.exit_code))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::{Command, Stdio};

    #[test]
    fn the_status_is_that_which_the_parent_gets_or_is_unknown() {
        for script in ["read line; exit 3", "read line; kill -9 $$", "read line; true"] {
            let mut child = Command::new("sh").args(["-c", script]).stdin(Stdio::piped()).spawn().unwrap();
            let process = LiveProcess::open(child.id()).unwrap();
            drop(child.stdin.take());
            let before = process.exit_status(Duration::from_secs(60));
            let status = child.wait().unwrap();
            assert_eq!(before, Some(status));
            assert!(process.exit_status(Duration::from_secs(60)).is_none_or(|after| after == status));
        }
    }
}
