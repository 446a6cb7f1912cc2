//! Blocked time that no context switch shows, estimated by reading a Ruby's threads at intervals.
//!
//! From Ruby 3.3 there are two kinds. An M:N thread gives up its native thread while it waits. And a thread that
//! another one wakes, as from a `Queue` or a `Mutex`, is only put in the queue for the GVL, while its native thread
//! sleeps on. Each poll gives the time since the last one to what it finds, as a sample of the CPU does.

use super::Recorder;
use super::blocks::{LONGEST_PART, Part};
use crate::attached::AttachedVm;
use beamsight_profile::{Estimates, FrameId, Frames, GVL, Kind, Origin, Process, UNKNOWN};
use beamsight_runtime::Stack;

use crate::sampler::Trigger;
use beamsight_process::CachedMemory;
use beamsight_process::clock::{now_ns, own_cpu_ns};
use beamsight_runtime::Walker;
use beamsight_runtime::{Context, HiddenWait, ProcessTable};
use foldhash::HashMap;
use std::sync::Arc;
use std::time::Duration;

/// Polls take at most one part in this many of a core.
const CPU_SHARE: u64 = 20;
/// A poll that is later than this, as after beamsight was stopped, says nothing about the time that was missed.
const MAX_DELAY_NS: u64 = 1_000_000_000;
/// By then a sighting's block has been entered, unless it was lost.
const MAX_SIGHTING_AGE_NS: u64 = 5 * LONGEST_PART.as_nanos() as u64;
/// A map of balances that grows past this starts again.
const MAX_BALANCES: usize = 10_000;

/// What stands for the name of the native thread that a waiting M:N thread lacks.
const NO_NATIVE_THREAD: &str = "[m:n]";

/// A VM's pid, and that of one of its threads.
type ThreadKey = (u32, Arc<str>);

/// An M:N thread's wait, which grows for as long as polls find the thread unchanged.
struct Parked {
    stamp: Option<[u64; 3]>,
    waits_for_gvl: bool,
    part: Part,
}

/// A poll that found a thread in the queue for the GVL.
struct Sighting {
    time_ns: u64,
    weight_ns: u64,
}

pub(super) struct Polls {
    period_ns: u64,
    /// When the last one was, and when the next is due. `None` while there is nothing to poll.
    schedule: Option<(u64, u64)>,
    /// By the VM's serial number and the thread's address.
    parked: HashMap<(u64, u64), Parked>,
    sightings: HashMap<ThreadKey, Vec<Sighting>>,
    /// A sighting may weigh more than its whole block. The rest goes to the thread's next blocks at that stack.
    balances: HashMap<(ThreadKey, Vec<FrameId>), u64>,
}

impl Recorder {
    /// Reads the threads, if that is due and a window is open.
    pub(super) fn poll_hidden_waits(&mut self) {
        if self.sampler.window_since_ns().is_some() {
            self.read_hidden_waits();
        }
    }

    fn read_hidden_waits(&mut self) {
        if self.sampler.trigger == Trigger::LeavingCpu {
            let parts = self.polls.poll(&mut self.vms, &mut self.profile.frames, &mut self.profile.estimates);
            self.add_parts(parts);
        }
    }

    /// For when the kernel has stopped timing blocks. The time until the next poll goes to no thread.
    pub(super) fn pause_polls(&mut self) {
        self.polls.make_due();
        self.read_hidden_waits();
        let parts = self.polls.pause(&mut self.profile.estimates);
        self.add_parts(parts);
    }
}

impl Polls {
    pub fn new(period_ns: u64) -> Self {
        let (parked, sightings, balances) = Default::default();
        Self { period_ns, schedule: None, parked, sightings, balances }
    }

    /// How long [`Self::poll`] can wait.
    pub fn time_until_due(&self) -> Option<Duration> {
        self.schedule.map(|(_, due_ns)| Duration::from_nanos(due_ns.saturating_sub(now_ns())))
    }

    fn make_due(&mut self) {
        self.schedule = self.schedule.map(|(last_ns, due_ns)| (last_ns, due_ns.min(now_ns())));
    }

    /// Returns the waits of M:N threads that have ended or grown long.
    fn poll(&mut self, vms: &mut [AttachedVm], frames: &mut Frames, estimates: &mut Estimates) -> Vec<Part> {
        let (now, cpu_before) = (now_ns(), own_cpu_ns());
        if !vms.iter().any(|vm| vm.symbolizer.vm.has_hidden_waits()) {
            return self.pause(estimates);
        }
        let Some((last_ns, due_ns)) = self.schedule else {
            self.schedule = Some((now, now + self.period_ns));
            return Vec::new();
        };
        if now < due_ns {
            return Vec::new();
        }
        let weight_ns = now.min(due_ns + MAX_DELAY_NS) - last_ns;
        let mut earlier = std::mem::take(&mut self.parked);
        for vm in vms.iter_mut().filter(|vm| vm.symbolizer.vm.has_hidden_waits()) {
            self.read_threads(vm, &mut earlier, now, weight_ns, frames);
        }
        self.sightings.retain(|_, own| {
            own.retain(|sighting| now - sighting.time_ns < MAX_SIGHTING_AGE_NS);
            !own.is_empty()
        });
        self.schedule = Some((now, now + self.period_ns.max((own_cpu_ns() - cpu_before) * CPU_SHARE)));
        estimates.polls += 1;
        estimates.polled_ns += weight_ns;
        finish(earlier, estimates)
    }

    /// Ends all waits.
    fn pause(&mut self, estimates: &mut Estimates) -> Vec<Part> {
        self.schedule = None;
        finish(std::mem::take(&mut self.parked), estimates)
    }

    /// Takes from `earlier` the waits that go on.
    fn read_threads(
        &mut self,
        vm: &mut AttachedVm,
        earlier: &mut HashMap<(u64, u64), Parked>,
        now: u64,
        weight_ns: u64,
        frames: &mut Frames,
    ) -> Option<()> {
        let threads = vm.symbolizer.vm.process_table(&vm.target).ok()?;
        let mut walker = None;
        for address in threads.addresses(&CachedMemory::small(&vm.target))? {
            let waits_for_gvl = match threads.hidden_wait(&vm.target, address) {
                None => continue,
                Some(HiddenWait::Woken(pid)) => {
                    self.sightings.entry((vm.target.pid, pid)).or_default().push(Sighting { time_ns: now, weight_ns });
                    continue;
                }
                Some(HiddenWait::Parked { waits_for_gvl }) => waits_for_gvl,
            };
            let (key, stamp) = ((vm.serial, address), threads.stamp(&vm.target, address));
            let goes_on = earlier.get(&key).is_some_and(|it| {
                (it.stamp, it.waits_for_gvl) == (stamp, waits_for_gvl)
                    && it.part.stack.stop.is_none()
                    && it.part.length_ns < LONGEST_PART.as_nanos() as u64
            });
            let parked = if goes_on {
                earlier.remove(&key)
            } else {
                let walker = walker.get_or_insert_with(|| Walker::new(vm.walk_config()));
                saved_stack(vm, &*threads, walker, address, stamp, frames).map(|(mut stack, process)| {
                    stack.frames.extend(waits_for_gvl.then(|| frames.named(Kind::Marker, GVL)));
                    let (os_process, thread_name) = (vm.os_process.clone(), NO_NATIVE_THREAD.into());
                    let origin = Origin { os_process, thread: 0, thread_name, process: Some(process) };
                    let part = Part { stack, origin, since_ns: now - weight_ns, length_ns: 0, count: 1 };
                    Parked { stamp, waits_for_gvl, part }
                })
            };
            if let Some(mut parked) = parked {
                parked.part.length_ns += weight_ns;
                self.parked.insert(key, parked);
            }
        }
        Some(())
    }

    /// The blocks that the kernel timed, each cut in two if its Ruby thread was woken and then waited for the GVL.
    pub fn split_off_gvl_waits(
        &mut self,
        mut parts: Vec<Part>,
        frames: &mut Frames,
        estimates: &mut Estimates,
    ) -> Vec<Part> {
        let waits = Vec::from_iter(parts.iter_mut().filter_map(|part| self.split_off_gvl(part, frames, estimates)));
        parts.extend(waits);
        parts
    }

    /// Takes the wait for the GVL from the end of a block.
    fn split_off_gvl(&mut self, part: &mut Part, frames: &mut Frames, estimates: &mut Estimates) -> Option<Part> {
        if self.sightings.is_empty() && self.balances.is_empty() {
            return None;
        }
        let thread = (part.origin.os_process.pid, part.origin.process.as_ref()?.pid.clone()?);
        let end_ns = part.since_ns + part.length_ns;
        let sightings = self.sightings.get_mut(&thread).map(|own| own.extract_if(.., |it| it.time_ns < end_ns));
        let during = sightings.into_iter().flatten().filter(|it| it.time_ns >= part.since_ns);
        let seen_ns: u64 = during.map(|it| it.weight_ns).sum();
        let marker = frames.named(Kind::Marker, GVL);
        if part.stack.frames.contains(&marker) {
            return None;
        }

        let key = (thread, part.stack.frames.clone());
        let owed_ns = seen_ns + self.balances.remove(&key).unwrap_or(0);
        let length_ns = Some(owed_ns.min(part.length_ns)).filter(|&length| length > 0)?;
        if self.balances.len() >= MAX_BALANCES {
            self.balances.clear();
        }
        self.balances.extend((owed_ns > length_ns).then_some((key, owed_ns - length_ns)));
        part.length_ns -= length_ns;
        estimates.gvl_ns += length_ns;
        let mut stack = part.stack.clone();
        let above_vm = stack.frames.iter().rposition(|&id| frames.get(id).kind.is_vm()).map_or(0, |last| last + 1);
        stack.frames.insert(above_vm, marker);
        Some(Part { stack, origin: part.origin.clone(), since_ns: end_ns - length_ns, length_ns, count: 0 })
    }

    /// Frames are about to be numbered anew.
    pub fn forget_frames(&mut self) {
        self.parked.clear();
        self.balances.clear();
    }
}

fn finish(waits: HashMap<(u64, u64), Parked>, estimates: &mut Estimates) -> Vec<Part> {
    let parts = Vec::from_iter(waits.into_values().map(|parked| parked.part));
    estimates.parked_ns += parts.iter().map(|part| part.length_ns).sum::<u64>();
    parts
}

/// The stack of a thread that had this stamp a moment ago. `None` if it has yet to start, or has ended.
fn saved_stack(
    vm: &mut AttachedVm,
    threads: &dyn ProcessTable,
    walker: &mut Walker,
    address: u64,
    stamp: Option<[u64; 3]>,
    frames: &mut Frames,
) -> Option<(Stack, Process)> {
    let (memory, symbolizer) = (&vm.target, &mut vm.symbolizer);
    let raw = symbolizer.vm.walk_saved(walker, memory, address);
    // If it ran meanwhile, the frames may be of two stacks.
    let has_run = threads.stamp(memory, address) != stamp;
    let stop = threads.stop_if_moved().filter(|_| has_run);
    let process = Some(symbolizer.vm.process(&raw, memory)).filter(|process| process.pid.is_some())?;
    let context = &mut Context { memory, mappings: &symbolizer.mappings, native: &symbolizer.native, frames };
    let frames = match has_run {
        false => Some(symbolizer.vm.saved_stack(&raw, false, context)).filter(|frames| !frames.is_empty())?,
        true => vec![context.frames.named(Kind::Marker, UNKNOWN)],
    };
    Some((Stack { frames, stop, in_process: true }, process))
}
