//! Runs one cell, on the host or in a guest, and reads its verdict from its console.

use super::declarations::{Cell, Kernel, Runtime};
use super::report::CellReport;
use super::{OUTCOME_MARK, Options, Place, STARTED_MARK, guest};
use crate::checks::{Job, Outcome, Verdict, Vm};
use crate::ruby;
use crate::supply::debian::Suite;
use crate::supply::programs::{Programs, Toolchain};
use crate::supply::{host, scratch};
use anyhow::{Context, Result};
use beamsight_offsets::Arch;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// All that a cell needs, ready to start.
pub(super) struct Prepared {
    command: Command,
    _work: tempfile::TempDir,
}

/// Fills the cache with what a cell needs. What fails here fails again when the cell runs, and is reported then.
pub fn prefetch(cell: &Cell) {
    let _ = match &cell.runtime {
        Runtime::Beam(runtime) => runtime.prefix(cell.arch).and_then(|_| runtime.workloads()).map(drop),
        Runtime::Ruby(runtime) if matches!(cell.kernel, Kernel::Host) => runtime.on_host().map(drop),
        Runtime::Ruby(_) => Ok(()),
    };
    if let (Kernel::Debian(kernel), Some(root)) = (&cell.kernel, &cell.root) {
        let _ = Suite::open(&kernel.suite, cell.arch).and_then(|suite| suite.kernel());
        let _ = Suite::open(&root.suite, cell.arch).and_then(|suite| suite.unpack(&root.packages, true));
        let _ = (guest::program(cell.arch), Toolchain::for_arch(cell.arch).and_then(|toolchain| toolchain.linker()));
    }
}

pub(super) fn prepare(cell: &Cell, programs: &Programs, options: &Options) -> Result<Prepared> {
    let work = scratch()?;
    let emulated = !matches!(cell.kernel, Kernel::Host);
    let job = |place: Place| {
        let (vm, workloads) = match &cell.runtime {
            Runtime::Beam(runtime) => (Vm::Beam(runtime.install(cell.arch, place)?), runtime.workloads()?),
            Runtime::Ruby(runtime) => {
                (Vm::Ruby(runtime.install(cell.arch, emulated.then_some(place))?), ruby::workloads()?)
            }
        };
        let (workloads, beamsight) = (place(&workloads, "workloads")?, place(&programs.beamsight, "beamsight")?);
        let Cell { flags, peer, thorough, trace, wall, memory, machine, ptrace, .. } = cell.clone();
        Ok(Job {
            vm,
            flags,
            workloads,
            beamsight,
            emulated,
            peer,
            thorough,
            trace,
            // These checks run the real binary, which no fault reaches.
            wall: wall && options.fault.is_none(),
            memory,
            machine,
            ptrace,
            fault: options.fault,
        })
    };
    let kernel = match &cell.kernel {
        Kernel::Host => {
            let path = work.path().join("job.json");
            fs::write(&path, serde_json::to_string(&job(&|path, _| Ok(path.into()))?)?)?;
            let mut command = Command::new(host::sudo());
            command.arg(&programs.cell).arg(path);
            return Ok(Prepared { command, _work: work });
        }
        Kernel::Debian(kernel) => Suite::open(&kernel.suite, cell.arch)?.kernel()?,
        Kernel::Image(image) => image.clone(),
    };
    let disk =
        guest::disk(work.path(), cell, cell.root.as_ref().context("the runtime has no root")?, &programs.cell, job)?;
    Ok(Prepared { command: guest::qemu(cell, &kernel, &disk, options.kvm && cell.arch == Arch::HOST)?, _work: work })
}

/// The console, with any verifier log in it, is kept at `console`.
pub(super) fn run(cell: &Cell, mut prepared: Prepared, timeout: Duration, console: &Path) -> Result<CellReport> {
    let log = File::create(console)?;
    let command = prepared.command.stdin(Stdio::null()).stderr(log.try_clone()?).stdout(log);
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe {
        command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?))
    };
    let mut child = command.spawn().context("cannot start the cell")?;
    let start = Instant::now();
    let mut timed_out = false;
    while child.try_wait()?.is_none() {
        if start.elapsed() > timeout && !std::mem::replace(&mut timed_out, true) {
            // sudo passes this on, and the VM exits when its driver's input closes.
            rustix::process::kill_process(rustix::process::Pid::from_child(&child), rustix::process::Signal::TERM)?;
        }
        if start.elapsed() > timeout + Duration::from_secs(10) {
            let _ = child.kill();
        }
        std::thread::sleep(Duration::from_millis(100));
    }

    let (verdict, mut outcome) = judge(&String::from_utf8_lossy(&fs::read(console)?));
    if timed_out {
        outcome.error = Some(format!("it timed out after {} s", timeout.as_secs()));
    }

    Ok(CellReport::new(cell, verdict, outcome, start.elapsed()))
}

/// A missing, garbled or doubled outcome is a failure.
fn judge(console: &str) -> (Verdict, Outcome) {
    let failure = |verdict, why: &str| (verdict, Outcome { error: Some(why.into()), ..Outcome::default() });
    if !console.contains(STARTED_MARK) {
        return failure(Verdict::BootFailed, "it never reached the checks");
    }
    let outcomes: Vec<_> = console
        .lines()
        .filter_map(|line| line.split_once(OUTCOME_MARK))
        .map(|(_, json)| serde_json::from_str::<Outcome>(json))
        .collect();
    match &outcomes[..] {
        [Ok(outcome)] if outcome.passed() => (Verdict::Passed, outcome.clone()),
        [Ok(outcome)] => (Verdict::Failed, outcome.clone()),
        _ => failure(Verdict::Failed, "it did not report exactly one outcome"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checks::Check;

    #[test]
    fn only_one_whole_outcome_with_passed_checks_is_a_pass() {
        let line = |verdicts: &[Verdict]| {
            let checks = verdicts
                .iter()
                .map(|&verdict| Check { name: "x".into(), verdict, good: 0, total: 0, notes: Vec::new() })
                .collect();
            format!("{OUTCOME_MARK}{}\r\n", serde_json::to_string(&Outcome { checks, ..Outcome::default() }).unwrap())
        };
        let verdict = |after: &str| judge(&format!("{STARTED_MARK}\r\n{after}")).0;
        let passed = line(&[Verdict::Passed, Verdict::NotRun]);
        assert_eq!(verdict(&passed), Verdict::Passed);
        for bad in [
            "",
            &passed.repeat(2),
            &passed[..60],
            &line(&[Verdict::Passed, Verdict::Failed]),
            &line(&[Verdict::NotRun]),
            &line(&[]),
        ] {
            assert_eq!(verdict(bad), Verdict::Failed, "{bad}");
        }
        assert_eq!(judge("Kernel panic - not syncing").0, Verdict::BootFailed);
    }
}
