//! A copy of a process at one moment, which can be examined after the process has gone.

use crate::error::Result;
use crate::mappings::{Mappings, Region};
use crate::memory::{Memory, PAGE, ReadError};
use crate::target::{BlockedThread, Target};
use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

/// A [`Target`] that needs no running process. Each public field is the answer to that trait's method of the same name.
#[derive(Default)]
pub struct Snapshot {
    pub pid: u32,
    pub namespace_pid: u32,
    pub name: String,
    pub arguments: Vec<String>,
    pub container: Option<String>,
    pub lifetime: Duration,
    pub multithreaded_for: Duration,
    pub mappings: Mappings,
    pub program_headers: Option<(u64, u64)>,
    pub blocked_threads: Vec<BlockedThread>,
    /// The pages, by their addresses. `None` stands for a page of zeros, as most of a VM's address space is.
    pages: BTreeMap<u64, Option<Box<[u8; PAGE as usize]>>>,
    /// The mapped files, by the start of each region. An open file stays readable even after it has been deleted.
    files: BTreeMap<u64, File>,
}

impl Snapshot {
    /// Copies every page of `target` that can be read. The copy is of one moment only if the target is stopped.
    pub fn of(target: &dyn Target) -> Result<Self> {
        let mut snapshot = Self {
            pid: target.pid(),
            namespace_pid: target.namespace_pid(),
            name: target.name(),
            arguments: target.arguments(),
            container: target.container(),
            lifetime: target.lifetime(),
            multithreaded_for: target.multithreaded_for(),
            mappings: target.mappings()?,
            program_headers: target.program_headers(),
            blocked_threads: target.blocked_threads(),
            ..Self::default()
        };
        let mut page = [0; PAGE as usize];
        for region in snapshot.mappings.0.iter().filter(|region| region.readable) {
            if let Some(file) = target.open_mapped(region) {
                snapshot.files.insert(region.start, file);
            }
            for address in (region.start..region.end).step_by(PAGE as usize) {
                if target.read(address, &mut page).is_ok() {
                    snapshot.pages.insert(address, (page != [0; _]).then(|| Box::new(page)));
                }
            }
        }
        Ok(snapshot)
    }

    /// Puts `bytes` at `address` in this copy. If that adds a page, the rest of the page is zeros.
    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        for (address, &byte) in (address..).zip(bytes) {
            let page = self.pages.entry(address / PAGE * PAGE).or_default();
            page.get_or_insert_with(|| Box::new([0; _]))[(address % PAGE) as usize] = byte;
        }
    }
}

impl Memory for Snapshot {
    fn read(&self, mut address: u64, mut into: &mut [u8]) -> Result<(), ReadError> {
        while !into.is_empty() {
            let offset = (address % PAGE) as usize;
            let (part, rest) = into.split_at_mut(into.len().min(PAGE as usize - offset));
            match self.pages.get(&(address - offset as u64)).ok_or(ReadError::NotCopied)? {
                Some(page) => part.copy_from_slice(&page[offset..][..part.len()]),
                None => part.fill(0),
            }
            address = address.wrapping_add(part.len() as u64);
            into = rest;
        }
        Ok(())
    }
}

impl Target for Snapshot {
    fn pid(&self) -> u32 {
        self.pid
    }

    fn namespace_pid(&self) -> u32 {
        self.namespace_pid
    }

    fn name(&self) -> String {
        self.name.clone()
    }

    fn arguments(&self) -> Vec<String> {
        self.arguments.clone()
    }

    fn container(&self) -> Option<String> {
        self.container.clone()
    }

    fn lifetime(&self) -> Duration {
        self.lifetime
    }

    fn multithreaded_for(&self) -> Duration {
        self.multithreaded_for
    }

    fn is_gone(&self) -> bool {
        false
    }

    fn mappings(&self) -> Result<Mappings> {
        Ok(self.mappings.clone())
    }

    fn program_headers(&self) -> Option<(u64, u64)> {
        self.program_headers
    }

    fn code_size(&self) -> Option<u64> {
        None
    }

    fn blocked_threads(&self) -> Vec<BlockedThread> {
        self.blocked_threads.clone()
    }

    fn open_mapped(&self, region: &Region) -> Option<File> {
        self.files.get(&region.start)?.try_clone().ok()
    }

    fn open_in_root(&self, _path: &Path) -> Option<File> {
        None
    }

    fn is_still_blocked(&self, _thread: &BlockedThread) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_crosses_pages_and_fails_where_one_is_missing() {
        let mut snapshot = Snapshot::default();
        snapshot.write(2 * PAGE - 2, &[1, 2, 3]);
        assert_eq!(snapshot.bytes(2 * PAGE - 3, 5), Some(vec![0, 1, 2, 3, 0]));
        assert_eq!(snapshot.read(3 * PAGE - 1, &mut [0; 2]), Err(ReadError::NotCopied));
    }
}
