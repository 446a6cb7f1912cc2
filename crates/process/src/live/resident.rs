//! Reads what the kernel knows of a running process's use of memory.
//!
//! `smaps` would hold the lock on the address space while it counts a whole mapping, and so stall a large VM. `pagemap`
//! gives that up after each 2 MiB.

use super::{LiveProcess, files};
use crate::mappings::Mappings;
use crate::resident::{CgroupMemory, PrivatePages, Residency};
use procfs::process::{MountInfo, Process};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path};

// The bits of an entry of `pagemap`. The kernel's one page of zeros is present, but is not exclusive and not resident.
const PRESENT: u64 = 1 << 63;
const FILE_OR_SHARED: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;

const PAGES_PER_READ: u64 = 8192;
/// With pages of 4 KiB, this is 2 TiB of readable mappings.
const MAX_PAGES: u64 = 1 << 29;
/// Version 1 of cgroups has a number this large for no limit.
const UNLIMITED: u64 = 1 << 62;

/// The files that have the limit and the usage, in version 1 and in version 2.
const VERSION_1: [&str; 2] = ["memory.limit_in_bytes", "memory.usage_in_bytes"];
const VERSION_2: [&str; 2] = ["memory.max", "memory.current"];

pub(super) fn residency(process: &LiveProcess) -> Option<Residency> {
    let status = process.or_log(process.folder.status(), "status")?;
    let bytes = |kibibytes: Option<u64>| kibibytes.map(|it| it << 10);
    Some(Residency {
        total: bytes(status.vmrss)?,
        files: bytes(status.rssfile)?,
        shared: bytes(status.rssshmem)?,
        swapped: bytes(status.vmswap).unwrap_or(0),
        cgroup: cgroup(process),
    })
}

pub(super) fn private_pages(process: &LiveProcess, mappings: &Mappings) -> Option<PrivatePages> {
    let file = process.or_log(process.folder.open_relative("pagemap"), "pagemap")?;
    let page_bytes = procfs::page_size();
    let regions = mappings.0.iter().filter(|region| region.readable);
    let regions = regions.map(|region| region.start / page_bytes..region.end / page_bytes);
    if regions.clone().map(|pages| pages.end - pages.start).sum::<u64>() > MAX_PAGES {
        return None;
    }
    let mut pages = PrivatePages::new(page_bytes);
    let mut buffer = vec![[0; 8]; PAGES_PER_READ as usize];
    for region in regions {
        for first in region.clone().step_by(PAGES_PER_READ as usize) {
            let entries = &mut buffer[..PAGES_PER_READ.min(region.end - first) as usize];
            process.or_log(file.read_exact_at(entries.as_flattened_mut(), 8 * first), "pagemap")?;
            for (page, &entry) in (first..).zip(&*entries) {
                if u64::from_ne_bytes(entry) & (PRESENT | FILE_OR_SHARED | EXCLUSIVE) == PRESENT | EXCLUSIVE {
                    pages.push(page);
                }
            }
        }
    }
    Some(pages)
}

fn cgroup(process: &LiveProcess) -> Option<CgroupMemory> {
    let mounts = Process::myself().and_then(|own| own.mountinfo()).map(|mounts| mounts.0).unwrap_or_default();
    let read = |path: &Path| std::fs::read_to_string(path).ok();
    lowest_limit(&process.text("cgroup"), &mounts, read).or_else(|| {
        // From another container its cgroup is out of sight, but its own root has that mounted.
        [("sys/fs/cgroup", VERSION_2), ("sys/fs/cgroup/memory", VERSION_1)].into_iter().find_map(|(folder, names)| {
            read_limit(Path::new(folder), names, |path| files::read_cgroup_file(process, path))
        })
    })
}

/// `cgroups` is the text of `/proc/PID/cgroup`, and `mounts` are beamsight's own.
fn lowest_limit(cgroups: &str, mounts: &[MountInfo], read: impl Fn(&Path) -> Option<String>) -> Option<CgroupMemory> {
    let limits_of = |line: &str, mount: &MountInfo| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let has_memory = controllers.split(',').any(|it| it == "memory") && mount.super_options.contains_key("memory");
        let names = match &*mount.fs_type {
            "cgroup" if has_memory => VERSION_1,
            "cgroup2" if controllers.is_empty() => VERSION_2,
            _ => return None,
        };
        let inner = Path::new(path).strip_prefix(&mount.root).ok()?;
        inner.components().all(|part| matches!(part, Component::Normal(_))).then_some(())?;
        let limits = inner.ancestors().filter_map(|folder| read_limit(&mount.mount_point.join(folder), names, &read));
        limits.min_by_key(|cgroup| cgroup.limit)
    };
    cgroups.lines().find_map(|line| mounts.iter().find_map(|mount| limits_of(line, mount)))
}

fn read_limit(folder: &Path, names: [&str; 2], read: impl Fn(&Path) -> Option<String>) -> Option<CgroupMemory> {
    let [limit, usage] = names.map(|name| read(&folder.join(name))?.trim().parse().ok());
    Some(CgroupMemory { limit: limit.filter(|&limit| limit < UNLIMITED)?, usage: usage? })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Target;

    #[test]
    fn the_lowest_limit_of_a_cgroup_and_its_ancestors_counts() {
        let limit = |cgroups, mount: &str, files: &[(&str, &str)]| {
            let read = |path: &Path| files.iter().find(|(name, _)| Path::new(name) == path).map(|it| it.1.into());
            lowest_limit(cgroups, &[MountInfo::from_line(mount).unwrap()], read).map(|it| (it.limit, it.usage))
        };
        let unified = "1 0 0:1 / /c rw - cgroup2 cgroup2 rw";
        let files = [
            ("/c/pod/memory.max", "500\n"),
            ("/c/pod/memory.current", "400\n"),
            ("/c/pod/node/memory.max", "max\n"),
            ("/c/pod/node/memory.current", "300\n"),
        ];
        assert_eq!(limit("0::/pod/node\n", unified, &files), Some((500, 400)));
        assert_eq!(limit("0::/../pod\n", unified, &files), None);

        let of_container = "1 0 0:1 /docker/1 /m rw - cgroup cgroup rw,memory";
        let files = |limit| [("/m/memory.limit_in_bytes", limit), ("/m/memory.usage_in_bytes", "7")];
        let cgroups = "3:cpu:/\n2:memory:/docker/1\n0::/\n";
        assert_eq!(limit(cgroups, of_container, &files("9")), Some((9, 7)));
        assert_eq!(limit(cgroups, of_container, &files("9223372036854771712")), None);
    }

    #[test]
    fn a_page_is_private_once_it_is_written_and_not_when_it_is_only_read() {
        // So large a block is a mapping of its own, whose pages are untouched.
        let mut block = vec![0u8; 64 << 20];
        let start = block.as_ptr() as u64;
        block[..8 << 20].fill(1);
        assert_eq!(std::hint::black_box(&block).iter().step_by(4096).filter(|&&byte| byte == 1).count(), 2048);
        let own = LiveProcess::open(std::process::id()).unwrap();
        let bytes = own.private_pages(&own.mappings().unwrap()).unwrap().take(start..start + (64 << 20));
        // A huge page may reach past the end of what was written.
        assert!((8 << 20..=12 << 20).contains(&bytes), "{bytes}");
    }
}
