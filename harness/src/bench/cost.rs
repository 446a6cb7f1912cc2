//! What a process costs: its own CPU time, and that of the eBPF programs that it has loaded.

use anyhow::{Context, Result, ensure};
use std::fs;
use std::os::fd::{FromRawFd, OwnedFd};
use std::time::{Duration, Instant};

const BPF_ENABLE_STATS: libc::c_long = 32;

/// The kernel times eBPF programs for as long as this lives. It takes Linux 5.8.
pub(super) fn time_programs() -> Result<OwnedFd> {
    let run_time = 0u32;
    // SAFETY: this command reads only the four bytes that it is given.
    let descriptor = unsafe { libc::syscall(libc::SYS_bpf, BPF_ENABLE_STATS, &run_time, size_of_val(&run_time)) };
    ensure!(descriptor >= 0, "cannot time eBPF programs: {}", std::io::Error::last_os_error());
    // SAFETY: the descriptor is new, and so has no other owner.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
}

/// In seconds, so far.
#[derive(Clone, Copy)]
pub(super) struct Cost {
    /// In user space and in system calls.
    pub process: f64,
    pub programs: f64,
}

impl Cost {
    pub fn of(pid: u32) -> Result<Self> {
        let files = |folder: &str, name: &str| {
            let entries = fs::read_dir(format!("/proc/{pid}/{folder}")).context("the process is gone")?;
            let read = |entry: fs::DirEntry| fs::read_to_string(format!("{}{name}", entry.path().display())).ok();
            anyhow::Ok(Vec::from_iter(entries.flatten().filter_map(read)))
        };
        let seconds = |text: &str| Some(text.split_whitespace().next()?.parse::<f64>().ok()? / 1e9);
        let run_time = |text: &String| seconds(text.split_once("run_time_ns:")?.1);
        Ok(Self {
            process: files("task", "/schedstat")?.iter().filter_map(|text| seconds(text)).sum(),
            programs: files("fdinfo", "")?.iter().filter_map(run_time).sum(),
        })
    }

    pub fn since(self, before: Self) -> Self {
        Self { process: self.process - before.process, programs: self.programs - before.programs }
    }
}

/// The share of its time that a spinning thread loses to interrupts, which no process is charged for.
pub(super) fn interrupted_share() -> f64 {
    let (start, mut lost) = (Instant::now(), Duration::ZERO);
    let mut last = start;
    while last - start < Duration::from_secs(1) {
        let gap = last.elapsed();
        // A shorter gap is the clock's own, and a longer one is another thread's turn.
        lost +=
            if (Duration::from_nanos(500)..Duration::from_micros(100)).contains(&gap) { gap } else { Duration::ZERO };
        last += gap;
    }
    lost.as_secs_f64() / (last - start).as_secs_f64()
}

/// The median, the least and the most.
pub(super) fn spread(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [values[values.len() / 2], values[0], values[values.len() - 1]]
}
