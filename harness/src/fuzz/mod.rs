//! The fuzz targets, and what they start from: seeds, and stopped VMs. `cargo xtask fuzz` and the seeded tests share them.

mod code;
mod cores;
mod documents;
mod edits;
mod files;
mod scenes;
mod seeds;
mod stopped;
mod targets;

pub use scenes::{add_snapshot, add_vm, scene_names};
pub use seeds::seeds;
pub use targets::{Entry, TARGETS, entry};

use crate::driven::Node;
use crate::matrix::{Declarations, Runtime};
use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

/// For each target, runtimes that lay out their memory differently, each with its workload.
const VMS: [(&str, &str, &str); 9] = [
    ("beam", "conda-27", "waiting"),
    ("beam", "stripped-28", "hoard fill"),
    ("beam", "debian-25", "hoard fill"),
    ("beam", "conda-29", "crowd named"),
    ("beam", "stripped-24", "waiting"),
    ("ruby", "ruby-40", RUBY_WORKLOAD),
    ("ruby", "ruby-26", RUBY_WORKLOAD),
    ("ruby", "ruby-32", RUBY_WORKLOAD),
    ("ruby", "ruby-31", RUBY_WORKLOAD),
];
const RUBY_WORKLOAD: &str = "parked sleeping in_a_fiber spinning";

/// The VMs of `target`, each started and then stopped, so that an input always meets the same memory.
pub fn vms(target: &str) -> impl Iterator<Item = Result<Node>> {
    VMS.iter().filter(move |(own, ..)| *own == target).map(|&(_, runtime, workload)| {
        let mut node = match Declarations::of_repository()?.runtimes.remove(runtime).context(runtime)? {
            Runtime::Beam(it) => Node::start(&it.on_host()?, &it.workloads()?, &["+S".into(), "2".into()])?,
            Runtime::Ruby(it) => it.on_host()?.start(&crate::ruby::workloads()?, &[])?,
        };
        node.run(workload)?;
        // The driver has answered, and is about to wait.
        std::thread::sleep(std::time::Duration::from_millis(100));
        let pid = Pid::from_raw(node.pid() as i32).context("the VM has no pid")?;
        kill_process(pid, Signal::STOP)?;
        waitpid(Some(pid), WaitOptions::UNTRACED)?;
        Ok(node)
    })
}

/// The files of captured memory that `target` also uses.
pub fn snapshots(target: &str) -> Vec<std::path::PathBuf> {
    let names = ["debian-25", "conda-27"].into_iter().filter(|_| target == "beam");
    names.map(|name| crate::repository().join(format!("harness/tests/captures/{name}.json"))).collect()
}
