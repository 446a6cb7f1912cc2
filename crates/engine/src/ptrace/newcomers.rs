//! Finds the processes and threads that have begun since the last tick, by the last id that the kernel has given out.

use procfs::process::Process;
use procfs::{Current, LoadAverage};

/// Of more new ids than this, only the newest are looked at. Each takes some 30 µs.
const MAX_PER_TICK: u32 = 32;

pub(super) struct Newcomer {
    pub id: u32,
    /// The process that it is, or is a thread of.
    pub process: u32,
    pub parent: u32,
}

#[derive(Default)]
pub(super) struct Newcomers {
    last_id: u32,
}

impl Newcomers {
    /// From the oldest. The first call also gives some that are not new.
    pub fn take(&mut self) -> Vec<Newcomer> {
        let Ok(LoadAverage { latest_pid, .. }) = LoadAverage::current() else { return Vec::new() };
        let before = std::mem::replace(&mut self.last_id, latest_pid);
        // Ids start again from the bottom once they reach `kernel.pid_max`.
        let before = if before > latest_pid { 0 } else { before };
        let examine = |id| {
            let status = Process::new(id as i32).ok()?.status().ok()?;
            Some(Newcomer { id, process: status.tgid as u32, parent: status.ppid as u32 })
        };
        (before.max(latest_pid.saturating_sub(MAX_PER_TICK)) + 1..=latest_pid).filter_map(examine).collect()
    }
}
