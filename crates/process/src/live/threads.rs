//! What `/proc` shows of a target's threads.

use super::LiveProcess;
use crate::target::BlockedThread;
use beamsight_unwinder::registers::Registers;
use std::time::Duration;

impl LiveProcess {
    pub fn threads(&self) -> Vec<u32> {
        self.folder.tasks().into_iter().flatten().flatten().map(|task| task.tid as u32).collect()
    }

    fn thread_file(&self, id: u32, name: &str) -> Option<String> {
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut self.folder.open_relative(format!("task/{id}/{name}")).ok()?, &mut bytes)
            .ok()?;
        Some(String::from_utf8_lossy(bytes.trim_ascii_end()).into())
    }

    pub(super) fn blocked_thread(&self, id: u32) -> Option<BlockedThread> {
        let awake = self.time_awake(id)?;
        let registers = self.blocked_registers(id)?;
        Some(BlockedThread { id, name: self.thread_file(id, "comm")?, registers, thread_pointer: 0, awake })
    }

    /// Only the program counter and the stack pointer. `None` while the thread is on a CPU, or waits for one.
    pub fn blocked_registers(&self, id: u32) -> Option<Registers> {
        // "running", or numbers of which the last two are the stack pointer and the program counter.
        let call = self.thread_file(id, "syscall")?;
        let mut numbers = call.rsplit(' ').map(|text| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok());
        Some(Registers { pc: numbers.next()??, sp: numbers.next()??, ..Registers::default() })
    }

    /// How long a thread has run or waited for a CPU. A wait counts only once it is over. Where the kernel keeps no
    /// `schedstat`, this is the time that it has run, to the clock's tick.
    pub fn time_awake(&self, id: u32) -> Option<Duration> {
        self.scheduler_times(id).map(|[ran, waited]| ran + waited).filter(|time| !time.is_zero()).or_else(|| {
            let stat = self.folder.task_from_tid(id as i32).ok()?.stat().ok()?;
            Some(Duration::from_millis((stat.utime + stat.stime) * 1000 / procfs::ticks_per_second()))
        })
    }

    /// How long a thread has run, and how long it has waited for a CPU.
    pub fn scheduler_times(&self, id: u32) -> Option<[Duration; 2]> {
        let times = self.folder.task_from_tid(id as i32).ok()?.schedstat().ok()?;
        Some([times.sum_exec_runtime, times.run_delay].map(Duration::from_nanos))
    }
}
