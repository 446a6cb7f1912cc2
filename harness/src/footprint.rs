//! What a process holds: memory, descriptors, and eBPF objects.

use anyhow::{Context, Result};
use std::fs;

/// Sizes are in MiB.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub resident: f64,
    pub most_resident: f64,
    /// Of its eBPF maps and programs. A buffer that it has mapped is resident too, and is not counted here.
    pub in_kernel: f64,
    pub maps: usize,
    pub descriptors: usize,
}

impl Footprint {
    pub fn of(pid: u32) -> Result<Self> {
        const RING_BUFFER: u64 = 27;
        let (status, mut all) = (fs::read_to_string(format!("/proc/{pid}/status"))?, descriptors(pid)?);
        let size = |name| field(&status, name).map(|kib| kib as f64 / 1024.0).context("the process is gone");
        let (descriptors, id) = (all.len(), |text: &String| [field(text, "map_id:"), field(text, "prog_id:")]);
        all.retain(|(_, text)| field(text, "memlock:").is_some() && field(text, "map_type:") != Some(RING_BUFFER));
        all.sort_by_key(|(_, text)| id(text));
        all.dedup_by_key(|(_, text)| id(text));
        Ok(Self {
            resident: size("VmRSS:")?,
            most_resident: size("VmHWM:")?,
            in_kernel: all.iter().filter_map(|(_, text)| field(text, "memlock:")).sum::<u64>() as f64 / 1048576.0,
            maps: all.iter().filter(|(_, text)| field(text, "map_id:").is_some()).count(),
            descriptors,
        })
    }
}

/// The path and the text of each file in its `fdinfo`.
pub(crate) fn descriptors(pid: u32) -> Result<Vec<(std::path::PathBuf, String)>> {
    let entries = fs::read_dir(format!("/proc/{pid}/fdinfo")).context("the process is gone")?.flatten();
    Ok(entries.filter_map(|entry| Some((entry.path(), fs::read_to_string(entry.path()).ok()?))).collect())
}

/// The number on the line that starts with `name`.
pub(crate) fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

/// The threads of a process that are stopped or have a tracer, each with its state.
pub fn held_threads(pid: u32) -> Result<Vec<String>> {
    let mut held = Vec::new();
    for thread in std::fs::read_dir(format!("/proc/{pid}/task"))? {
        let Ok(status) = std::fs::read_to_string(thread?.path().join("status")) else { continue };
        if status.contains("stop") || field(&status, "TracerPid:") != Some(0) {
            held.push(Vec::from_iter(status.lines().take(3)).join(" "));
        }
    }
    Ok(held)
}
