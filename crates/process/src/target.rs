//! What beamsight can ask of a process, whether that is running, or is a core file or a snapshot.

use crate::error::Result;
use crate::mappings::{Mappings, Region};
use crate::memory::Memory;
use crate::resident::{PrivatePages, Residency};
use beamsight_unwinder::registers::Registers;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

/// A process that is being examined. It controls much of what these methods return, so none of that is trusted.
pub trait Target: Memory {
    /// Its id in beamsight's PID namespace.
    fn pid(&self) -> u32;
    /// Its id in its own PID namespace, which differs in a container.
    fn namespace_pid(&self) -> u32;
    /// The kernel's name for it, as `ps` shows it.
    fn name(&self) -> String;
    /// Its command line, from the program's name on.
    fn arguments(&self) -> Vec<String>;
    /// The short id of its container, if it is in one.
    fn container(&self) -> Option<String>;

    /// How long ago it was started.
    fn lifetime(&self) -> Duration;
    /// How long it has had a second thread. Zero if it has only one.
    fn multithreaded_for(&self) -> Duration;
    /// Whether it has exited, or has become another program by `exec`.
    fn is_gone(&self) -> bool;

    /// Reads its address space as it is now.
    fn mappings(&self) -> Result<Mappings>;
    /// The address and the count of its main program's ELF program headers.
    fn program_headers(&self) -> Option<(u64, u64)>;
    /// How many KiB of library code it has mapped. This is cheap to read, and a change shows that the mappings are
    /// worth reading again.
    fn code_size(&self) -> Option<u64>;

    /// How much of its memory is in RAM. Only a running process has that.
    fn residency(&self) -> Option<Residency> {
        None
    }

    /// Which pages of `mappings` are in RAM, and are its own.
    fn private_pages(&self, _mappings: &Mappings) -> Option<PrivatePages> {
        None
    }

    /// The signal that has ended it. Only a core file has one.
    fn crash(&self) -> Option<Crash> {
        None
    }

    /// Whether it had memory at `address` that has been left out of this copy of it.
    fn has_left_out(&self, _address: u64) -> bool {
        false
    }

    /// Opens the file that `region` maps. Where the kernel allows, that works even if the file has been deleted or
    /// replaced.
    fn open_mapped(&self, region: &Region) -> Option<File>;
    /// Opens a regular file by a path as the target sees it. Neither `..` nor a link can lead out of the target's root.
    fn open_in_root(&self, path: &Path) -> Option<File>;

    /// The threads that are neither on a CPU nor waiting for one.
    fn blocked_threads(&self) -> Vec<BlockedThread>;
    /// Whether `thread` has not run since it was listed. If so, all that was read of it meanwhile is of one moment.
    fn is_still_blocked(&self, thread: &BlockedThread) -> bool;
}

/// A thread that is blocked or stopped.
#[derive(Clone)]
pub struct BlockedThread {
    /// Its id in beamsight's PID namespace.
    pub id: u32,
    pub name: String,
    /// Of a running process only the program counter and the stack pointer are known, until its runtime recovers more.
    pub registers: Registers,
    /// The base of its thread-local storage. 0 until its runtime has recovered it.
    pub thread_pointer: u64,
    /// Its [time awake](crate::LiveProcess::time_awake) when it was listed.
    pub awake: Duration,
}

/// The signal for which a core file was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Crash {
    pub signal: i32,
    /// The [thread](BlockedThread::id) that caused it. `None` if another process sent it.
    pub thread: Option<u32>,
    /// The address at which a fault occurred.
    pub address: Option<u64>,
}

/// Such as `SIGSEGV`.
pub fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), String::from)
}
