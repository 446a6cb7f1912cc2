//! Reads what the kernel knows of a running process's use of memory.
//!
//! `smaps` would hold the lock on the address space while it counts a whole mapping, and so stall a large VM. `pagemap`
//! gives that up after each 2 MiB.

use super::{Cgroups, LiveProcess};
use crate::mappings::Mappings;
use crate::resident::{PrivatePages, Residency};
use std::os::unix::fs::FileExt;

// The bits of an entry of `pagemap`. The kernel's one page of zeros is present, but is not exclusive and not resident.
const PRESENT: u64 = 1 << 63;
const FILE_OR_SHARED: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;

const PAGES_PER_READ: u64 = 8192;
/// With pages of 4 KiB, this is 2 TiB of readable mappings.
const MAX_PAGES: u64 = 1 << 29;

pub(super) fn residency(process: &LiveProcess) -> Option<Residency> {
    let status = process.or_log(process.folder.status(), "status")?;
    let bytes = |kibibytes: Option<u64>| kibibytes.map(|it| it << 10);
    Some(Residency {
        total: bytes(status.vmrss)?,
        files: bytes(status.rssfile)?,
        shared: bytes(status.rssshmem)?,
        swapped: bytes(status.vmswap).unwrap_or(0),
        cgroup: Cgroups::of(process).memory(),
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Target;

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
