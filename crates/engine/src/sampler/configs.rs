//! Tells the kernel which processes to sample, and gives it each one's [`WalkConfig`].
//!
//! eBPF finds a config through three maps:
//!
//! ```text
//! process id --TARGETS--> target's index --CURRENT--> slot --CONFIGS--> WalkConfig
//! ```
//!
//! A walk may be using a config at any moment, so a config is never rewritten. A new version goes into a free slot, and
//! one write to `CURRENT` then switches to it.

use super::object::{BpfObject, Plain, REGISTER};
use super::{Sampler, UPDATE};
use aya::maps::{Array, HashMap, MapData};
use aya::programs::perf_event::{PerfEventConfig, PerfEventLinkId, PerfEventScope, SamplePolicy, SoftwareEvent};
use beamsight_process::{Failed, LiveProcess, Privilege, Result, Target};
use beamsight_unwinder::interface::{REGISTERING_PERIOD, SPARE_CONFIGS};
use beamsight_unwinder::{CACHE_PER_CPU, WalkConfig};
use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;

/// The inode of the initial PID namespace: the kernel's `PROC_PID_INIT_INO`.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

/// Whether we are in the initial PID namespace, so that processes and threads have the same ids for us as for eBPF.
pub(crate) fn sees_global_ids() -> bool {
    // A kernel without PID namespaces has no such file.
    std::fs::metadata("/proc/self/ns/pid").map_or(true, |namespace| namespace.ino() == INITIAL_PID_NAMESPACE)
}

/// One target.
struct Entry {
    serial: u64,
    /// Where its newest config is.
    slot: u32,
    /// The timers on its threads that [`register`] set. They are closed once one of them has fired.
    registering: Vec<PerfEventLinkId>,
}

pub(super) struct Configs {
    targets: HashMap<MapData, u32, u32>,
    current: Array<MapData, u32>,
    configs: Array<MapData, Plain<WalkConfig>>,
    /// By the target's index. `None` for an index that is free.
    entries: Vec<Option<Entry>>,
    /// The slot that has been free for longest is first, and is used next, since no walk can still be reading it.
    free_slots: VecDeque<u32>,
    /// Whether eBPF keeps a cache of code ranges for each CPU, and not for each target. That takes fewer when there are
    /// more targets than CPUs.
    cache_per_cpu: bool,
}

impl Configs {
    /// Also has the kernel drop a target from `TARGETS` at `exit` and `exec`, so that a reused pid is never sampled.
    pub fn new(object: &mut BpfObject, capacity: u32, cache_per_cpu: bool) -> Result<Self> {
        object.keep_on_tracepoint("forget", "sched_process_exit")?;
        object.keep_on_tracepoint("forget", "sched_process_exec")?;
        Ok(Self {
            targets: object.take_map("TARGETS")?,
            current: object.take_map("CURRENT")?,
            configs: object.take_map("CONFIGS")?,
            entries: (0..capacity).map(|_| None).collect(),
            free_slots: (0..capacity + SPARE_CONFIGS).collect(),
            cache_per_cpu,
        })
    }

    /// The index of the target with this serial number, or for `None` the first free index.
    fn index(&self, serial: Option<u64>) -> Option<usize> {
        self.entries.iter().position(|entry| entry.as_ref().map(|entry| entry.serial) == serial)
    }

    /// Adds a target, or replaces its config.
    pub fn set(&mut self, object: &mut BpfObject, target: &LiveProcess, config: &WalkConfig) -> Result<()> {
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
        // From now on the kernel drops the target when it exits. If it exited before, its id may be another process's.
        if target.is_gone() {
            self.forget_ids(index);
        }
        self.free_slots.pop_front();
        self.entries[index] = Some(Entry { serial: config.serial, slot, registering });
        Ok(())
    }

    pub fn remove(&mut self, object: &mut BpfObject, serial: u64) {
        let Some(index) = self.index(Some(serial)) else { return };
        if let Some(entry) = self.entries[index].take() {
            detach(object, entry.registering);
            self.forget_ids(index);
            self.free_slots.push_back(entry.slot);
        }
    }

    /// Removes from `TARGETS` every process id that leads to `index`.
    fn forget_ids(&mut self, index: usize) {
        let own: Vec<_> = self.targets.iter().flatten().filter(|&(_, value)| value as usize == index).collect();
        for (id, _) in own {
            // This fails if the kernel has just removed the id itself.
            let _ = self.targets.remove(&id);
        }
    }

    /// Closes the timers of the targets that have [registered](register) themselves.
    pub fn end_registrations(&mut self, object: &mut BpfObject) {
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
    /// From now on, the forks of a VM whose runtime forks workers are sampled by that VM's config, until they get their
    /// own.
    pub(crate) fn follow_forks(&mut self) -> Result<()> {
        self.object.keep_on_tracepoint("follow_fork", "task_newtask")
    }
}

/// Has a target enter its own id in `TARGETS`, for when we are in a PID namespace and do not know that id.
///
/// Each of its threads gets a timer, which fires when the thread first runs. The timer's period tells the program the
/// target's `index`.
fn register(object: &mut BpfObject, target: &LiveProcess, index: usize) -> Result<Vec<PerfEventLinkId>> {
    let program = object.perf_program(REGISTER)?;
    let period = SamplePolicy::Period(REGISTERING_PERIOD + index as u64);
    let clock = PerfEventConfig::Software(SoftwareEvent::CpuClock);
    let attach = |pid| program.attach(clock, PerfEventScope::OneProcess { pid, cpu: None }, period, false);
    // A thread may have ended since it was listed, so failures count only if no thread of a live target got a timer.
    let (attached, failed): (Vec<_>, Vec<_>) = target.threads().into_iter().map(attach).partition(Result::is_ok);
    tracing::debug!(
        pid = target.pid,
        threads = attached.len(),
        failed = failed.len(),
        "set timers to learn a global pid"
    );
    let results = if attached.is_empty() && !target.is_gone() { failed } else { attached };
    results.into_iter().collect::<Result<_, _>>().or_denied("open a perf event", Privilege::PerfEvents)
}

fn detach(object: &mut BpfObject, links: Vec<PerfEventLinkId>) {
    for link in links {
        if let Ok(Err(error)) = object.perf_program(REGISTER).map(|program| program.detach(link)) {
            tracing::debug!(error = &error as &dyn std::error::Error, "cannot close a timer");
        }
    }
}
