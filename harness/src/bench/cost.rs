//! What a process costs: its own CPU time, and that of the eBPF programs that it has loaded.

use crate::footprint::{descriptors, field};
use anyhow::{Result, ensure};
use std::collections::BTreeMap;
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
        let mut clock = 0;
        // SAFETY: it writes only the clock's id.
        ensure!(unsafe { libc::clock_getcpuclockid(pid as i32, &mut clock) } == 0, "the process is gone");
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: it writes only the time.
        ensure!(unsafe { libc::clock_gettime(clock, &mut time) } == 0, "the process is gone");
        // A process may have several descriptors of one program.
        let timed = |(_, text): &(_, String)| field(text, "prog_id:").zip(field(text, "run_time_ns:"));
        let programs: u64 = BTreeMap::from_iter(descriptors(pid)?.iter().filter_map(timed)).values().sum();
        Ok(Self { process: time.tv_sec as f64 + time.tv_nsec as f64 / 1e9, programs: programs as f64 / 1e9 })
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

/// Runs the profiler, and returns its milliseconds of CPU time, lines of output, and MiB.
pub(super) fn measure(beamsight: &std::path::Path, arguments: &str) -> Result<[f64; 3]> {
    let mut command = std::process::Command::new(crate::supply::host::require("time", "time")?);
    let output = command.args(["-f", "%U %S %M"]).arg(beamsight).args(arguments.split(' ')).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    anyhow::ensure!(output.status.success(), "{errors}");
    let usage =
        errors.lines().last().unwrap_or_default().split(' ').map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    let lines = output.stdout.iter().filter(|&&byte| byte == b'\n').count();
    Ok([(usage[0] + usage[1]) * 1e3, lines as f64, usage[2] / 1024.0])
}
