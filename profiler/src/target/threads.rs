//! What `/proc` shows of a target's threads.

use super::Target;
use beamsight_unwinder::registers::Registers;
use std::time::Duration;

/// A thread that is blocked or stopped.
pub(crate) struct RestingThread {
    pub id: u32,
    pub name: String,
    /// Only the program counter and the stack pointer.
    pub registers: Registers,
    /// 0 until its runtime has worked it out.
    pub thread_pointer: u64,
    /// See [`Target::time_awake`].
    pub awake: Duration,
}

impl Target {
    pub fn threads(&self) -> Vec<u32> {
        self.folder.tasks().into_iter().flatten().flatten().map(|task| task.tid as u32).collect()
    }

    fn thread_file(&self, id: u32, name: &str) -> Option<String> {
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut self.folder.open_relative(format!("task/{id}/{name}")).ok()?, &mut bytes)
            .ok()?;
        Some(String::from_utf8_lossy(bytes.trim_ascii_end()).into())
    }

    pub fn resting_threads(&self) -> Vec<RestingThread> {
        let resting = |id| {
            let (awake, registers) = (self.time_awake(id)?, self.resting_registers(id)?);
            Some(RestingThread { id, name: self.thread_file(id, "comm")?, registers, thread_pointer: 0, awake })
        };
        self.threads().into_iter().filter_map(resting).collect()
    }

    /// Only the program counter and the stack pointer. `None` while the thread is on a CPU, or waits for one.
    pub fn resting_registers(&self, id: u32) -> Option<Registers> {
        // "running", or numbers of which the last two are the stack pointer and the program counter.
        let call = self.thread_file(id, "syscall")?;
        let mut numbers = call.rsplit(' ').map(|text| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok());
        Some(Registers { pc: numbers.next()??, sp: numbers.next()??, ..Registers::default() })
    }

    /// Whether it has not run since it was listed, so that what has been read of it meanwhile is of one moment.
    pub fn has_rested(&self, thread: &RestingThread) -> bool {
        self.resting_registers(thread.id).is_some() && self.time_awake(thread.id) == Some(thread.awake)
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
