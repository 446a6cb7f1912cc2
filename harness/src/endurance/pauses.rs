//! Samples a node with ptrace over and over, while it does I/O and takes signals, and looks for anything that this changed.

use super::attaches::Attaches;
use crate::bench::node;
use crate::footprint::held_threads;
use crate::supply::scratch;
use anyhow::{Result, ensure};
use std::path::Path;

/// At this rate a busy thread is stopped for a good part of the time, so SIGKILL often comes while it is.
const OPTIONS: [&str; 3] = ["--sampler=ptrace", "-F2999", "-d60ms"];

/// Every fifth recording is by the wall clock.
pub fn run(beamsight: &Path, count: u32) -> Result<()> {
    let folder = scratch()?;
    let mut node = node("+sbwt none", &[&format!("exchanges checked {}", folder.path().display())])?;
    let mut attaches = Attaches::new(beamsight, node.pid());
    for round in 0..count {
        attaches.record(round, OPTIONS.into_iter().chain((round % 5 == 4).then_some("--wall")))?;
        let held = held_threads(node.pid())?;
        ensure!(held.is_empty(), "attach {round} has left threads stopped or traced: {held:?}");
    }
    println!(
        "{count} attaches with ptrace, {} ended by SIGKILL. No thread was left stopped or traced",
        attaches.killed
    );
    ensure!(attaches.killed > 0, "no recording was killed");
    for line in node.run("exchanges results")? {
        let [kind, all, wrong] = Vec::from_iter(line.split(' '))[..] else { anyhow::bail!("the node said: {line}") };
        println!("Exchanges by {kind} meanwhile: {all}. With another result: {wrong}");
        ensure!(all.parse::<u32>()? >= count && wrong == "0", "the node's results changed, or too little was tried");
    }
    Ok(())
}
