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

/// Every third recording is killed, at a moment from its start to its end. Every fifth is off CPU.
pub fn run(beamsight: &Path, count: u32) -> Result<()> {
    let mut node = node("", &["compiling checked"])?;
    let (before, mut usual, mut killed) = (objects(), Duration::ZERO, 0);
    for round in 0..count {
        let mut command = Command::new(beamsight);
        command.args(["record", "-F997", "-d20ms", "-ffolded", "-o-", &format!("-p{}", node.pid())]);
        command.args((round % 5 == 4).then_some("--off-cpu")).stdout(Stdio::null()).stderr(Stdio::piped());
        let (start, mut child) = (Instant::now(), command.spawn()?);
        if round % 3 == 2 {
            std::thread::sleep(usual.mul_f64((f64::from(round) * 0.618_034).fract()));
            child.kill()?;
            killed += u32::from(child.wait()?.code().is_none());
        } else {
            let output = child.wait_with_output()?;
            ensure!(output.status.success(), "attach {round}: {}", String::from_utf8_lossy(&output.stderr));
            usual = start.elapsed();
        }
    }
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
