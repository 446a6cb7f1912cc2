//! Names the receivers of messages. A probe sees only a pid, so the process is read soon after, and counts only if it
//! still has that pid.

use crate::attached::AttachedVm;
use crate::sweep::ProcessReader;
use beamsight_profile::{Frames, Process};
use foldhash::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// A process may be registered or labelled later, so its names are read again this often.
const LIFETIME: Duration = Duration::from_millis(500);
const MAX_KNOWN: usize = 1 << 14;

/// When a process was last read, and its names.
type Known = (Instant, Option<Rc<Process>>);

#[derive(Default)]
pub(super) struct Receivers {
    /// By the VM's serial number. `None` if its processes cannot be read.
    readers: HashMap<u64, Option<ProcessReader>>,
    /// By that and the pid's term.
    known: HashMap<(u64, u64), Known>,
}

impl Receivers {
    /// The names of the process that `term` is the pid of. Those of one that has exited are as they were last read.
    pub fn names(&mut self, term: u64, vm: &mut AttachedVm, frames: &mut Frames) -> Option<Rc<Process>> {
        let key = (vm.serial, term);
        let earlier = self.known.get(&key).cloned();
        if let Some((_, names)) = earlier.as_ref().filter(|(read, _)| read.elapsed() < LIFETIME) {
            return names.clone();
        }
        let reader = self.readers.entry(vm.serial).or_insert_with(|| ProcessReader::new(vm).ok()).as_mut()?;
        let reading = reader.read_by_id(vm, term, reader.table.slot_of(term)?, frames);
        let names =
            reading.map(|(_, reading)| reading.names).filter(|it| it.name.is_some() || it.initial_call.is_some());
        let names = names.or(earlier.and_then(|(_, names)| names));
        if self.known.len() >= MAX_KNOWN {
            self.known.clear();
        }
        self.known.insert(key, (Instant::now(), names.clone()));
        names
    }

    pub fn forget(&mut self, serial: u64) {
        self.readers.remove(&serial);
    }
}
