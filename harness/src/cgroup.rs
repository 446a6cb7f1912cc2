//! A cgroup with one limit, for a process that the harness has started. It takes root, and works with either version.

use anyhow::{Context, Result};
use std::fs;
use std::path::{Path, PathBuf};

const ROOT: &str = "/sys/fs/cgroup";

/// It is removed when it is dropped, which must be after its process has ended.
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn with_memory(pid: u32, bytes: u64) -> Result<Self> {
        let limit = bytes.to_string();
        Self::new(
            pid,
            "memory",
            [
                &[("memory.limit_in_bytes", &limit), ("memory.swappiness", "0")],
                &[("memory.max", &limit), ("memory.swap.max", "0")],
            ],
        )
    }

    pub fn with_cores(pid: u32, cores: f64) -> Result<Self> {
        let quota = format!("{:.0}", cores * 100_000.0);
        Self::new(pid, "cpu", [&[("cpu.cfs_quota_us", &quota)], &[("cpu.max", &quota)]])
    }

    /// `settings` are for version 1 and for version 2. A kernel may lack all but the first of each.
    fn new(pid: u32, controller: &str, settings: [&[(&str, &str)]; 2]) -> Result<Self> {
        // In version 1 it goes under the harness's own. In version 2 a cgroup that has processes can have no limited children.
        let listing = fs::read_to_string("/proc/self/cgroup")?;
        let fields = listing.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
        let own = fields.into_iter().find(|(controllers, _)| controllers.split(',').any(|it| it == controller));
        let parent = own.map_or(ROOT.into(), |(_, path)| Path::new(ROOT).join(controller).join(path));
        let path = parent.join(format!("beamsight-test-{pid}"));
        fs::create_dir(&path).with_context(|| format!("cannot make the cgroup {}", path.display()))?;
        let cgroup = Self(path);
        for (index, (name, value)) in settings[usize::from(own.is_none())].iter().enumerate() {
            if index == 0 || cgroup.0.join(name).exists() {
                fs::write(cgroup.0.join(name), value).with_context(|| format!("cannot set {name}"))?;
            }
        }
        fs::write(cgroup.0.join("cgroup.procs"), pid.to_string())?;
        Ok(cgroup)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
