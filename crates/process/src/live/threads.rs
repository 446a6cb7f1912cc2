//! What `/proc` shows of a target's threads.

use super::LiveProcess;
use crate::clock::from_ticks;
use crate::target::BlockedThread;
use beamsight_unwinder::registers::Registers;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::str::SplitAsciiWhitespace;
use std::time::Duration;

/// What the scheduler has counted for one thread, since that thread started.
#[derive(Clone, Copy, Default)]
pub struct SchedulerTimes {
    /// The time on a CPU.
    pub ran: Duration,
    /// The time spent runnable, waiting for a CPU. A wait is counted only once it is over.
    pub waited: Duration,
    /// How often it has been given a CPU.
    pub turns: u64,
}

/// The open files in `/proc` of one thread, for a caller who reads them many times a second.
pub struct ThreadWatch {
    stat: File,
    schedstat: Option<File>,
}

impl ThreadWatch {
    /// Calls `parse` with the thread's name, and the fields of `stat` that follow it.
    fn read_stat<T>(&self, parse: impl FnOnce(&[u8], SplitAsciiWhitespace) -> Option<T>) -> Option<T> {
        let mut bytes = [0; 1024];
        let length = self.stat.read_at(&mut bytes, 0).ok()?;
        let line = &bytes[..length];
        let (open, close) = (memchr::memchr(b'(', line)?, memchr::memrchr(b')', line)?);
        parse(line.get(open + 1..close)?, str::from_utf8(&line[close + 1..]).ok()?.split_ascii_whitespace())
    }

    /// If it is on a CPU or waits for one: its name, padded with zeros, and that CPU.
    pub fn runnable(&self) -> Option<([u8; 16], usize)> {
        self.read_stat(|name, mut fields| {
            fields.next().filter(|&state| state == "R")?;
            // `processor` is the 37th field after the name.
            let cpu = fields.nth(35)?.parse().ok()?;
            Some((std::array::from_fn(|index| name.get(index).copied().unwrap_or(0)), cpu))
        })
    }

    /// Where the kernel keeps no `schedstat`, only the time on a CPU is known, and only to the clock's tick.
    pub fn times(&self) -> Option<SchedulerTimes> {
        let exact = self.schedstat.as_ref().and_then(|file| {
            let mut bytes = [0; 64];
            let length = file.read_at(&mut bytes, 0).ok()?;
            let mut fields = str::from_utf8(&bytes[..length]).ok()?.split_ascii_whitespace();
            let mut number = || fields.next()?.parse().ok();
            let (ran, waited) = (Duration::from_nanos(number()?), Duration::from_nanos(number()?));
            Some(SchedulerTimes { ran, waited, turns: number()? })
        });
        exact.filter(|times| times.turns > 0).or_else(|| {
            // `utime` and `stime` are the 12th and 13th fields after the name.
            let ticks = self.read_stat(|_, fields| fields.skip(11).take(2).map(|it| it.parse::<u64>().ok()).sum())?;
            Some(SchedulerTimes { ran: from_ticks(ticks), ..SchedulerTimes::default() })
        })
    }
}

impl LiveProcess {
    /// The ids of its threads. Empty if they cannot be listed, as once it has exited.
    pub fn threads(&self) -> Vec<u32> {
        self.folder.tasks().into_iter().flatten().flatten().map(|task| task.tid as u32).collect()
    }

    /// `None` if the thread has exited.
    pub fn watch_thread(&self, id: u32) -> Option<ThreadWatch> {
        let open = |name| self.or_log(self.folder.open_relative(format!("task/{id}/{name}")), name);
        Some(ThreadWatch { stat: open("stat")?, schedstat: open("schedstat") })
    }

    fn thread_file(&self, id: u32, name: &str) -> Option<String> {
        let mut file = self.or_log(self.folder.open_relative(format!("task/{id}/{name}")), name)?;
        let mut bytes = Vec::new();
        self.or_log(file.read_to_end(&mut bytes), name)?;
        Some(String::from_utf8_lossy(bytes.trim_ascii_end()).into())
    }

    pub(super) fn blocked_thread(&self, id: u32) -> Option<BlockedThread> {
        let awake = self.time_awake(id)?;
        let registers = self.blocked_registers(id)?;
        Some(BlockedThread { id, name: self.thread_file(id, "comm")?, registers, thread_pointer: 0, awake })
    }

    /// The program counter and the stack pointer of the thread `id`. The other registers are 0. `None` while the thread
    /// is on a CPU, or waits for one.
    pub fn blocked_registers(&self, id: u32) -> Option<Registers> {
        // The file has the word "running", or numbers of which the last two are the stack pointer and the program
        // counter.
        let call = self.thread_file(id, "syscall")?;
        let mut numbers = call.rsplit(' ').map(|text| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok());
        Some(Registers { pc: numbers.next()??, sp: numbers.next()??, ..Registers::default() })
    }

    /// How long a thread has not been blocked: the sum of its [`SchedulerTimes`]. Where the kernel keeps no
    /// `schedstat`, this is only the time that the thread has run, to the clock's tick.
    pub fn time_awake(&self, id: u32) -> Option<Duration> {
        let exact = self.scheduler_times(id).map(|times| times.ran + times.waited);
        exact.filter(|time| !time.is_zero()).or_else(|| {
            let stat = self.folder.task_from_tid(id as i32).ok()?.stat().ok()?;
            Some(from_ticks(stat.utime + stat.stime))
        })
    }

    /// `None` if the thread has exited, or the kernel keeps no `schedstat`.
    pub fn scheduler_times(&self, id: u32) -> Option<SchedulerTimes> {
        let times = self.folder.task_from_tid(id as i32).ok()?.schedstat().ok()?;
        Some(SchedulerTimes {
            ran: Duration::from_nanos(times.sum_exec_runtime),
            waited: Duration::from_nanos(times.run_delay),
            turns: times.pcount,
        })
    }
}
