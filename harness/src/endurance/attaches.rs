//! Attaches to a busy VM over and over, and looks for anything that this changed or left behind.

use crate::bench::node;
use anyhow::{Result, ensure};
use std::collections::BTreeSet;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// `BPF_PROG_GET_NEXT_ID`, and the same for maps and links.
const LISTINGS: [libc::c_long; 3] = [11, 12, 31];

/// The kernel frees some objects after a grace period.
const FREEING: Duration = Duration::from_secs(10);

/// Short recordings of one VM, of which every third is killed, at a moment from its start to its end.
pub(super) struct Attaches<'a> {
    beamsight: &'a Path,
    pid: u32,
    /// How long the last whole one took.
    usual: Duration,
    pub killed: u32,
}

impl<'a> Attaches<'a> {
    pub fn new(beamsight: &'a Path, pid: u32) -> Self {
        Self { beamsight, pid, usual: Duration::ZERO, killed: 0 }
    }

    /// `round` counts from 0.
    pub fn record(&mut self, round: u32, options: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let mut command = Command::new(self.beamsight);
        command.args(["record", "-ffolded", "-o-", &format!("-p{}", self.pid)]).args(options);
        let (start, mut child) = (Instant::now(), command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?);
        if round % 3 == 2 {
            std::thread::sleep(self.usual.mul_f64((f64::from(round) * 0.618_034).fract()));
            child.kill()?;
            self.killed += u32::from(child.wait()?.code().is_none());
        } else {
            let output = child.wait_with_output()?;
            ensure!(output.status.success(), "attach {round}: {}", String::from_utf8_lossy(&output.stderr));
            self.usual = start.elapsed();
        }
        Ok(())
    }
}

/// Every fifth recording is off CPU.
pub fn run(beamsight: &Path, count: u32) -> Result<()> {
    let mut node = node("", &["compiling checked"])?;
    let (before, mut attaches) = (objects(), Attaches::new(beamsight, node.pid()));
    for round in 0..count {
        attaches.record(round, ["-F997", "-d20ms"].into_iter().chain((round % 5 == 4).then_some("--off-cpu")))?;
    }
    let killed = attaches.killed;
    let (results, start) = (node.run("compiling results")?, Instant::now());
    while !objects().is_subset(&before) && start.elapsed() < FREEING {
        std::thread::sleep(Duration::from_millis(50));
    }
    let left = Vec::from_iter(objects().difference(&before).copied());
    println!("{count} attaches, {killed} ended by SIGKILL. eBPF programs, maps and links left: {}", left.len());
    println!("Compilations meanwhile: {}. With another result: {}", results[0], results[1]);
    ensure!(left.is_empty(), "left in the kernel: {left:?}");
    ensure!(killed > 0 && results[0] != "0" && results[1] == "0", "the VM's results changed, or nothing was tried");
    Ok(())
}

/// Each eBPF object in the kernel: its listing, and its id.
fn objects() -> BTreeSet<(libc::c_long, u32)> {
    let next = |&(listing, id): &(libc::c_long, u32)| {
        let mut attributes = [id, 0, 0];
        // SAFETY: these commands read the first word and write the second.
        let status =
            unsafe { libc::syscall(libc::SYS_bpf, listing, attributes.as_mut_ptr(), size_of_val(&attributes)) };
        (status == 0).then_some((listing, attributes[1]))
    };
    LISTINGS.into_iter().flat_map(|listing| std::iter::successors(next(&(listing, 0)), next)).collect()
}
