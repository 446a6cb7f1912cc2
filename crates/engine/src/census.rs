//! For `top`: sweeps all processes of a VM over and over, a little at a time, and sums them by name.

use crate::attached::AttachedVm;
use crate::sweep::{PAGES_PER_STEP, ProcessReader, read_budget};
use beamsight_process::clock::{now_ns, own_cpu_ns};
use beamsight_process::{ReadBudget, Result, Target};
use beamsight_profile::{FrameId, Frames, Process};
use beamsight_runtime::{Idleness, Peer, Reading};
use foldhash::HashMap;
use std::cmp::Reverse;
use std::rc::Rc;
use std::sync::Arc;

/// The shortest time from the start of one sweep to that of the next.
const INTERVAL_NS: u64 = 1_000_000_000;
/// Sweeps take at most one part in this many of a core, on average.
const CPU_DIVISOR: u64 = 20;
/// The longest that one call works, so that the caller can see to its keys and its samples.
const SLICE_NS: u64 = 20_000_000;
/// Past this many names, a process is summed under its name without its label.
const MAX_NAMES: usize = 20_000;
/// Only this many callees are looked up, those with the most callers first.
const MAX_CALLEES: usize = 1000;

/// The processes that have one [title](Process::title).
#[derive(Clone, Default)]
pub struct Group {
    pub count: u64,
    /// `None` if no member's is known.
    pub message_queue_len: Option<u64>,
    pub memory: Option<u64>,
    /// How many processes are in a call to a member.
    pub callers: u64,
    /// The member that is likeliest to matter: by its callers, then by being busy, then by its queue and its memory.
    pub example: Example,
    rank: (u64, bool, Option<u64>, Option<u64>),
}

#[derive(Clone, Default)]
pub struct Example {
    pub pid: Option<Arc<str>>,
    pub state: &'static str,
    /// Root first. `None` if it was running.
    pub stack: Option<Rc<[FrameId]>>,
    /// The title of the process, port or node that it is in a call to.
    pub waiting_on: Option<Arc<str>>,
    callee: Option<Peer>,
}

pub struct Census {
    reader: ProcessReader,
    /// `None` between sweeps.
    sweep: Option<Sweep>,
    due_ns: u64,
}

struct Sweep {
    started_ns: u64,
    cpu_ns: u64,
    next_page: u64,
    budget: ReadBudget,
    groups: HashMap<Arc<str>, Group>,
    /// By the id and the slot of a callee.
    callers: HashMap<(u64, u64), u64>,
}

impl Census {
    pub fn new(vm: &AttachedVm) -> Result<Self> {
        Ok(Self { reader: ProcessReader::new(vm)?, sweep: None, due_ns: 0 })
    }

    /// Whether a sweep is under way, so that [`Self::poll`] should be called again at once.
    pub fn is_sweeping(&self) -> bool {
        self.sweep.is_some()
    }

    /// Does some work, if any is due. Returns the groups, by title, when that completes a sweep.
    pub fn poll(&mut self, vm: &mut AttachedVm, frames: &mut Frames) -> Option<HashMap<Arc<str>, Group>> {
        let (start_ns, cpu_before_ns) = (now_ns(), own_cpu_ns());
        let mut sweep = match self.sweep.take() {
            Some(sweep) => sweep,
            None if start_ns < self.due_ns => return None,
            None => {
                // The VM may have come to have labels since the last sweep.
                self.reader = ProcessReader::new(vm).ok()?;
                let (groups, callers) = Default::default();
                Sweep { started_ns: start_ns, cpu_ns: 0, next_page: 0, budget: read_budget(), groups, callers }
            }
        };
        let pages = self.reader.table.page_count();
        while sweep.next_page < pages && now_ns() < start_ns + SLICE_NS {
            let mut readings = Vec::new();
            self.reader.read_pages(vm, sweep.next_page, &sweep.budget, frames, |_, it| readings.push(it)).ok()?;
            readings.iter().for_each(|reading| sweep.add(reading, &self.reader));
            sweep.next_page += PAGES_PER_STEP;
        }
        sweep.cpu_ns += own_cpu_ns() - cpu_before_ns;
        if sweep.next_page < pages {
            self.sweep = Some(sweep);
            return None;
        }
        self.due_ns = sweep.started_ns + INTERVAL_NS.max(sweep.cpu_ns * CPU_DIVISOR);
        Some(sweep.finish(&mut self.reader, vm, frames)).filter(|_| !vm.target.is_gone())
    }
}

impl Sweep {
    fn title(&self, reading: &Reading, reader: &ProcessReader) -> Arc<str> {
        let Process { name, label, initial_call, .. } = &*reading.names;
        let label = label.as_ref().filter(|&label| self.groups.len() < MAX_NAMES || self.groups.contains_key(label));
        name.as_ref()
            .or(label)
            .or(initial_call.as_ref())
            .cloned()
            .unwrap_or_else(|| reader.process(reading).title().into())
    }

    fn add(&mut self, reading: &Reading, reader: &ProcessReader) {
        let group = self.groups.entry(self.title(reading, reader)).or_default();
        let sum = |sum: Option<u64>, part: Option<u64>| part.map(|part| part.saturating_add(sum.unwrap_or(0))).or(sum);
        group.count += 1;
        group.message_queue_len = sum(group.message_queue_len, reading.sizes.message_queue_len);
        group.memory = sum(group.memory, reading.sizes.memory);
        group.offer(reading, 0, reader);
        if let Some(&Peer::Process { id, slot }) = reading.call.as_ref().map(|call| &call.callee) {
            *self.callers.entry((id, slot)).or_default() += 1;
        }
    }

    /// Names the callees.
    fn finish(
        mut self,
        reader: &mut ProcessReader,
        vm: &mut AttachedVm,
        frames: &mut Frames,
    ) -> HashMap<Arc<str>, Group> {
        let mut callees = Vec::from_iter(self.callers.drain());
        callees.sort_unstable_by_key(|&(callee, callers)| (Reverse(callers), callee));
        let mut titles = HashMap::default();
        for ((id, slot), callers) in callees.into_iter().take(MAX_CALLEES) {
            let Some((_, reading)) = reader.read_by_id(vm, id, slot, frames) else { continue };
            let title = self.title(&reading, reader);
            let group = self.groups.entry(title.clone()).or_default();
            group.callers += callers;
            group.offer(&reading, callers, reader);
            titles.insert(id, title);
        }
        for example in self.groups.values_mut().map(|group| &mut group.example) {
            example.waiting_on = example.callee.take().and_then(|callee| match callee {
                Peer::Process { id, .. } => titles.get(&id).cloned().or_else(|| reader.table.pid(id)),
                Peer::Port(name) => name,
                Peer::Remote { node, .. } => Some(node),
            });
        }
        self.groups
    }
}

impl Group {
    /// Makes the member of which this is a `reading` the example, if it ranks above the present one.
    fn offer(&mut self, reading: &Reading, callers: u64, reader: &ProcessReader) {
        let rank = (callers, reading.idleness == Idleness::Busy, reading.sizes.message_queue_len, reading.sizes.memory);
        if self.example.pid.is_none() || rank > self.rank {
            self.rank = rank;
            self.example = Example {
                pid: reader.table.pid(reading.vitals.id),
                state: reading.state,
                stack: reading.stack.clone(),
                waiting_on: None,
                callee: reading.call.as_ref().map(|call| call.callee.clone()),
            };
        }
    }
}
