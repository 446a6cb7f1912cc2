//! Which processes the kernel samples, and what it knows of each.

use super::object::{Object, Plain, REGISTER};
use super::{Sampler, UPDATE};
use aya::maps::{Array, HashMap, MapData};
use aya::programs::perf_event::{PerfEventConfig, PerfEventLinkId, PerfEventScope, SamplePolicy, SoftwareEvent};
use beamsight_process::Privilege;
use beamsight_process::{Failed, Result};
use beamsight_process::{LiveProcess, Target};
use beamsight_unwinder::interface::{REGISTERING_PERIOD, SPARE_CONFIGS};
use beamsight_unwinder::{CACHE_PER_CPU, WalkConfig};
use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;

/// `PROC_PID_INIT_INO`
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

/// Whether the ids of processes and threads are to us what they are to the kernel.
pub fn sees_global_ids() -> bool {
    // A kernel without PID namespaces has no such file.
    std::fs::metadata("/proc/self/ns/pid").map_or(true, |namespace| namespace.ino() == INITIAL_PID_NAMESPACE)
}

struct Entry {
    serial: u64,
    slot: u32,
    /// Events on its threads, until one of them has told the kernel its global id.
    registering: Vec<PerfEventLinkId>,
}

pub(super) struct Configs {
    targets: HashMap<MapData, u32, u32>,
    current: Array<MapData, u32>,
    configs: Array<MapData, Plain<WalkConfig>>,
    /// By index in `current`.
    entries: Vec<Option<Entry>>,
    /// The one that has rested longest is first.
    free_slots: VecDeque<u32>,
    cache_per_cpu: bool,
}

impl Configs {
    pub fn new(object: &mut Object, capacity: u32, cache_per_cpu: bool) -> Result<Self> {
        object.trace("forget", "sched_process_exit")?;
        object.trace("forget", "sched_process_exec")?;
        Ok(Self {
            targets: object.take_map("TARGETS")?,
            current: object.take_map("CURRENT")?,
            configs: object.take_map("CONFIGS")?,
            entries: (0..capacity).map(|_| None).collect(),
            free_slots: (0..capacity + SPARE_CONFIGS).collect(),
            cache_per_cpu,
        })
    }

    fn index(&self, serial: Option<u64>) -> Option<usize> {
        self.entries.iter().position(|entry| entry.as_ref().map(|entry| entry.serial) == serial)
    }

    pub fn describe(&mut self, object: &mut Object, target: &LiveProcess, config: &WalkConfig) -> Result<()> {
        let room = "the recorder keeps within the sampler's capacity";
        let index = self.index(Some(config.serial)).or(self.index(None)).expect(room);
        let slot = *self.free_slots.front().expect(room);
        let code_cache = if self.cache_per_cpu { CACHE_PER_CPU } else { index as u64 };
        self.configs.set(slot, Plain(WalkConfig { code_cache, ..*config }), 0).or_cannot(UPDATE)?;
        self.current.set(index as u32, slot, 0).or_cannot(UPDATE)?;
        if let Some(entry) = &mut self.entries[index] {
            self.free_slots.pop_front();
            self.free_slots.push_back(std::mem::replace(&mut entry.slot, slot));
            return Ok(());
        }

        let registering = if sees_global_ids() {
            self.targets.insert(target.pid, index as u32, 0).or_cannot(UPDATE)?;
            Vec::new()
        } else {
            register(object, target, index)?
        };
        // From here on the kernel forgets it when it exits. Until here, its id may have passed to another.
        if target.is_gone() {
            self.forget_ids(index);
        }
        self.free_slots.pop_front();
        self.entries[index] = Some(Entry { serial: config.serial, slot, registering });
        Ok(())
    }

    pub fn remove(&mut self, object: &mut Object, serial: u64) {
        let Some(index) = self.index(Some(serial)) else { return };
        if let Some(entry) = self.entries[index].take() {
            detach(object, entry.registering);
            self.forget_ids(index);
            self.free_slots.push_back(entry.slot);
        }
    }

    fn forget_ids(&mut self, index: usize) {
        let own: Vec<_> = self.targets.iter().flatten().filter(|&(_, value)| value as usize == index).collect();
        // The kernel may have been quicker.
        own.into_iter().for_each(|(id, _)| drop(self.targets.remove(&id)));
    }

    /// Closes the events of targets that have registered.
    pub fn end_registrations(&mut self, object: &mut Object) {
        if self.entries.iter().flatten().any(|entry| !entry.registering.is_empty()) {
            for (_, index) in self.targets.iter().flatten() {
                if let Some(Some(entry)) = self.entries.get_mut(index as usize) {
                    detach(object, std::mem::take(&mut entry.registering));
                }
            }
        }
    }
}

impl Sampler {
    /// From now on each Ruby's forks are sampled by its description, until they have their own.
    pub fn follow_forks(&mut self) -> Result<()> {
        self.object.trace("follow_fork", "task_newtask")
    }
}

/// Inside a PID namespace: has the target register itself the first time that it runs.
fn register(object: &mut Object, target: &LiveProcess, index: usize) -> Result<Vec<PerfEventLinkId>> {
    let program = object.perf_program(REGISTER)?;
    let period = SamplePolicy::Period(REGISTERING_PERIOD + index as u64);
    let clock = PerfEventConfig::Software(SoftwareEvent::CpuClock);
    let attach = |pid| program.attach(clock, PerfEventScope::OneProcess { pid, cpu: None }, period, false);
    // A thread may have ended since it was listed.
    let (attached, failed): (Vec<_>, Vec<_>) = target.threads().into_iter().map(attach).partition(Result::is_ok);
    let results = if attached.is_empty() && !target.is_gone() { failed } else { attached };
    results.into_iter().collect::<Result<_, _>>().or_denied("open a perf event", Privilege::PerfEvents)
}

fn detach(object: &mut Object, links: Vec<PerfEventLinkId>) {
    for link in links {
        let _ = object.perf_program(REGISTER).map(|program| program.detach(link));
    }
}
