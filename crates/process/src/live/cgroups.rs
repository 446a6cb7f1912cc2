//! The limits that a process's cgroups put on its memory and its CPU time, in version 1 and in version 2.

use super::{LiveProcess, files};
use crate::resident::CgroupMemory;
use procfs::process::{MountInfo, Process};
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

/// Version 1 has a number this large for no limit.
const UNLIMITED: u64 = 1 << 62;

/// The folders of a process's cgroups, from its own outwards. They stay readable after it has exited, until they are removed.
pub struct Cgroups {
    memory: Vec<OwnedFd>,
    cpu: Vec<OwnedFd>,
}

/// A quota of CPU time, and how often it has run out since the cgroup was made.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CpuQuota {
    pub cores: f64,
    /// The periods in which the cgroup had work.
    pub periods: u64,
    pub throttled_periods: u64,
    /// Summed over the CPUs.
    pub throttled: Duration,
}

/// Reads a file of one cgroup by its name. The two versions have different names, so only one's are there.
type Folder<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Cgroups {
    pub fn of(process: &LiveProcess) -> Self {
        let mounts = Process::myself().and_then(|own| own.mountinfo()).map(|mounts| mounts.0).unwrap_or_default();
        let listing = process.text("cgroup");
        let open = |controller: &str| {
            let paths = paths(&listing, &mounts, controller);
            // From another container its cgroup is out of sight, but its own root has that mounted.
            let in_root = [format!("sys/fs/cgroup/{controller}"), "sys/fs/cgroup".into()];
            let in_root = in_root.iter().filter_map(|path| files::handle_in_root(process, Path::new(path)));
            let in_sight = paths.iter().filter_map(|path| files::handle_under(Path::new("/"), path));
            in_sight.chain(in_root.take(1)).collect()
        };
        Self { memory: open("memory"), cpu: open("cpu") }
    }

    /// The one with the lowest limit.
    pub fn memory(&self) -> Option<CgroupMemory> {
        each(&self.memory, memory).min_by_key(|cgroup| cgroup.limit)
    }

    /// The lowest quota.
    pub fn cpu(&self) -> Option<CpuQuota> {
        each(&self.cpu, quota).min_by(|one, other| one.cores.total_cmp(&other.cores))
    }

    /// How many processes of the process's own cgroup the kernel has killed for lack of memory.
    pub fn oom_kills(&self) -> Option<u64> {
        let kills = |read: Folder| field(&read("memory.events").or_else(|| read("memory.oom_control"))?, "oom_kill");
        each(self.memory.get(..1)?, kills).next()
    }
}

fn each<T>(folders: &[OwnedFd], parse: fn(Folder) -> Option<T>) -> impl Iterator<Item = T> {
    folders.iter().filter_map(move |folder| parse(&|name| files::read_cgroup_file(folder, name)))
}

/// `listing` is the text of `/proc/PID/cgroup`, and `mounts` are beamsight's own. A controller that version 1 has is not in
/// version 2.
fn paths(listing: &str, mounts: &[MountInfo], controller: &str) -> Vec<PathBuf> {
    let under = |line: &str, mount: &MountInfo, kind: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let has_it = controllers.split(',').any(|it| it == controller) && mount.super_options.contains_key(controller);
        (mount.fs_type == kind && if kind == "cgroup" { has_it } else { controllers.is_empty() }).then_some(())?;
        let inner = Path::new(path).strip_prefix(&mount.root).ok()?;
        inner.components().all(|part| matches!(part, Component::Normal(_))).then_some(())?;
        Some(inner.ancestors().map(|folder| mount.mount_point.join(folder)).collect())
    };
    let of_kind = |kind| listing.lines().find_map(|line| mounts.iter().find_map(|mount| under(line, mount, kind)));
    of_kind("cgroup").or_else(|| of_kind("cgroup2")).unwrap_or_default()
}

/// The number after `name`, in lines of a name and a number.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

fn memory(read: Folder) -> Option<CgroupMemory> {
    let number = |name| read(name)?.trim().parse::<u64>().ok();
    let (limit, usage, prefix) = match number("memory.max") {
        Some(limit) => (limit, "memory.current", ""),
        None => {
            (number("memory.limit_in_bytes").filter(|&limit| limit < UNLIMITED)?, "memory.usage_in_bytes", "total_")
        }
    };
    let statistics = read("memory.stat").unwrap_or_default();
    let caches = ["active_file", "inactive_file", "slab_reclaimable"];
    let cached = caches.iter().filter_map(|name| field(&statistics, &format!("{prefix}{name}")));
    Some(CgroupMemory { limit, usage: number(usage)?, reclaimable: cached.fold(0, u64::saturating_add) })
}

fn quota(read: Folder) -> Option<CpuQuota> {
    let both = read("cpu.max").or_else(|| Some(read("cpu.cfs_quota_us")? + &read("cpu.cfs_period_us")?))?;
    let mut numbers = both.split_whitespace().map(|number| number.parse::<u64>().ok());
    let cores = numbers.next()?? as f64 / numbers.next()??.max(1) as f64;
    let statistics = &read("cpu.stat")?;
    let throttled = field(statistics, "throttled_usec").map(Duration::from_micros);
    Some(CpuQuota {
        cores,
        periods: field(statistics, "nr_periods")?,
        throttled_periods: field(statistics, "nr_throttled")?,
        throttled: throttled.or(field(statistics, "throttled_time").map(Duration::from_nanos))?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed<T>(parse: fn(Folder) -> Option<T>, files: &[(&str, &str)]) -> Option<T> {
        parse(&|wanted| files.iter().find(|(name, _)| *name == wanted).map(|(_, text)| format!("{text}\n")))
    }

    #[test]
    fn a_cgroup_is_found_with_its_ancestors_in_either_version() {
        let mounts = ["1 0 0:1 / /c rw - cgroup2 cgroup2 rw", "1 0 0:1 /docker/1 /m rw - cgroup cgroup rw,memory"];
        let mounts = mounts.map(|line| MountInfo::from_line(line).unwrap());
        assert_eq!(paths("0::/pod/node\n", &mounts, "cpu"), ["/c/pod/node", "/c/pod", "/c"].map(Path::new));
        assert_eq!(paths("0::/\n3:cpu:/\n2:memory:/docker/1\n", &mounts, "memory"), [Path::new("/m")]);
        assert!(paths("0::/../pod\n", &mounts, "memory").is_empty());
    }

    #[test]
    fn limits_are_read_in_either_version() {
        let expected = Some(CgroupMemory { limit: 9, usage: 7, reclaimable: 3 });
        let new = |limit| {
            [
                ("memory.max", limit),
                ("memory.current", "7"),
                ("memory.stat", "inactive_file 1\nactive_file 1\nslab_reclaimable 1"),
            ]
        };
        let statistics = ("memory.stat", "active_file 1\ntotal_active_file 3");
        let old = |limit| [("memory.limit_in_bytes", limit), ("memory.usage_in_bytes", "7"), statistics];
        let cases = [new("9"), old("9"), new("max"), old("9223372036854771712")];
        assert_eq!(cases.map(|files| parsed(memory, &files)), [expected, expected, None, None]);

        let expected =
            Some(CpuQuota { cores: 0.5, periods: 9, throttled_periods: 4, throttled: Duration::from_micros(2) });
        let new = |quota| vec![("cpu.max", quota), ("cpu.stat", "nr_periods 9\nnr_throttled 4\nthrottled_usec 2")];
        let statistics = ("cpu.stat", "nr_periods 9\nnr_throttled 4\nthrottled_time 2000");
        let old = |quota| vec![("cpu.cfs_quota_us", quota), ("cpu.cfs_period_us", "100"), statistics];
        let cases = [new("50 100"), old("50"), new("max 100"), old("-1")];
        assert_eq!(cases.map(|files| parsed(quota, &files)), [expected, expected, None, None]);
    }
}
