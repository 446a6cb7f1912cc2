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
            // "running", or numbers of which the last two are the stack pointer and the program counter.
            let call = self.thread_file(id, "syscall")?;
            let mut numbers = call.rsplit(' ').map(|text| u64::from_str_radix(text.strip_prefix("0x")?, 16).ok());
            let registers = Registers { pc: numbers.next()??, sp: numbers.next()??, ..Registers::default() };
            Some(RestingThread { id, name: self.thread_file(id, "comm")?, registers, thread_pointer: 0 })
        };
        self.threads().into_iter().filter_map(resting).collect()
    }

    /// How long a thread has run, to the clock's tick.
    pub fn cpu_time(&self, id: u32) -> Option<Duration> {
        let stat = self.folder.task_from_tid(id as i32).ok()?.stat().ok()?;
        Some(Duration::from_millis((stat.utime + stat.stime) * 1000 / procfs::ticks_per_second()))
    }
}
