//! A stopped process whose memory has a fuzzer's edits.

use super::edits::Edited;
use beamsight_process::{BlockedThread, LiveProcess, Mappings, Memory, ReadError, Region, Result, Target};
use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

const PAGE: u64 = 4096;

/// Fetches each page once.
pub(super) struct Pages {
    process: LiveProcess,
    known: RefCell<HashMap<u64, Result<Vec<u8>, ReadError>>>,
}

impl Pages {
    pub fn new(process: LiveProcess) -> Self {
        Self { process, known: RefCell::default() }
    }
}

impl Memory for Pages {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError> {
        let (page, offset) = (address / PAGE * PAGE, (address % PAGE) as usize);
        if offset + into.len() > PAGE as usize {
            return self.process.read(address, into);
        }
        let mut known = self.known.borrow_mut();
        let bytes = known.entry(page).or_insert_with(|| self.process.try_bytes(page, PAGE as usize));
        into.copy_from_slice(&bytes.as_ref().map_err(|&error| error)?[offset..][..into.len()]);
        Ok(())
    }
}

pub(super) struct Stopped {
    pub process: LiveProcess,
    pub memory: Edited<Pages>,
}

impl Memory for Stopped {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError> {
        self.memory.read(address, into)
    }
}

impl Target for Stopped {
    fn pid(&self) -> u32 {
        self.process.pid()
    }

    fn namespace_pid(&self) -> u32 {
        self.process.namespace_pid()
    }

    fn name(&self) -> String {
        self.process.name()
    }

    fn arguments(&self) -> Vec<String> {
        self.process.arguments()
    }

    fn container(&self) -> Option<String> {
        self.process.container()
    }

    fn lifetime(&self) -> Duration {
        self.process.lifetime()
    }

    fn multithreaded_for(&self) -> Duration {
        self.process.multithreaded_for()
    }

    fn is_gone(&self) -> bool {
        self.process.is_gone()
    }

    fn mappings(&self) -> Result<Mappings> {
        self.process.mappings()
    }

    fn program_headers(&self) -> Option<(u64, u64)> {
        self.process.program_headers()
    }

    fn code_size(&self) -> Option<u64> {
        self.process.code_size()
    }

    fn open_mapped(&self, region: &Region) -> Option<File> {
        self.process.open_mapped(region)
    }

    fn open_in_root(&self, path: &Path) -> Option<File> {
        self.process.open_in_root(path)
    }

    fn blocked_threads(&self) -> Vec<BlockedThread> {
        self.process.blocked_threads()
    }

    fn is_still_blocked(&self, thread: &BlockedThread) -> bool {
        self.process.is_still_blocked(thread)
    }
}
