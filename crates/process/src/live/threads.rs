//! What `/proc` shows of a target's threads.

use super::LiveProcess;
use crate::clock::from_ticks;
use crate::target::BlockedThread;
use beamsight_unwinder::registers::Registers;
use std::io::Read;
use std::time::Duration;

/// What the scheduler has counted for one thread, since that thread started.
#[derive(Clone, Copy, Default)]
pub struct SchedulerTimes {
    /// The time on a CPU.
    pub ran: Duration,
    /// The time spent runnable, waiting for a CPU. A wait is counted only once it is over.
    pub waited: Duration,
}

impl LiveProcess {
    /// The ids of its threads. Empty if they cannot be listed, as once it has exited.
    pub fn threads(&self) -> Vec<u32> {
        self.folder.tasks().into_iter().flatten().flatten().map(|task| task.tid as u32).collect()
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
        })
    }
}
