//! Runs the checks of one cell and prints the outcome. In a guest it is also PID 1.

use anyhow::{Context, Result};
use beamsight_harness::beam::checks::container;
use beamsight_harness::checks;
use beamsight_harness::matrix::{GUEST_JOB, OUTCOME_MARK, STARTED_MARK};
use rustix::mount::{MountFlags, mount};
use rustix::system::{RebootCommand, reboot};

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let Some((container::HELPER, rest)) = arguments.split_first().map(|(first, rest)| (first.as_str(), rest)) {
        return container::helper(rest);
    }
    if std::process::id() != 1 {
        return run(arguments.first().context("usage: beamsight-cell JOB.json")?);
    }
    if let Err(error) = prepare_guest().and_then(|()| run(GUEST_JOB)) {
        println!("{error:#}");
    }
    // SAFETY: it only waits for the console to take all that was written.
    unsafe { libc::tcdrain(libc::STDOUT_FILENO) };
    // QEMU exits on a reboot, which unlike a power-off needs no driver.
    Ok(reboot(RebootCommand::Restart)?)
}

fn prepare_guest() -> Result<()> {
    for (kind, folder) in [("proc", "/proc"), ("sysfs", "/sys"), ("tmpfs", "/tmp"), ("devtmpfs", "/dev")] {
        match mount(kind, folder, kind, MountFlags::empty(), None) {
            // Some kernels mount /dev themselves.
            Ok(()) | Err(rustix::io::Errno::BUSY) => {}
            Err(error) => return Err(error).with_context(|| format!("cannot mount {folder}")),
        }
    }
    // Turn on the eBPF JIT. A failure is ignored: most kernels have it always on, and refuse the write.
    let _ = std::fs::write("/proc/sys/net/core/bpf_jit_enable", "1");
    // Samples are slow under emulation, and the kernel would lower its limit on their rate.
    Ok(std::fs::write("/proc/sys/kernel/perf_cpu_time_max_percent", "0")?)
}

fn run(job: &str) -> Result<()> {
    let job = serde_json::from_slice(&std::fs::read(job)?)?;
    println!("{STARTED_MARK}");
    println!("{OUTCOME_MARK}{}", serde_json::to_string(&checks::run(&job))?);
    Ok(())
}
