//! Estimates the blocked time that no context switch shows, by polling a VM's threads at intervals.
//!
//! A VM that schedules its own threads can make one wait without the kernel seeing it. There are two kinds of such a
//! [`HiddenWait`], and Ruby has both from 3.3:
//!
//! - An M:N thread is *parked*: it gives up its native thread while it waits, so the kernel times no block for it.
//! - A thread that another one wakes, as from a `Queue` or a `Mutex`, is only put in the queue for the VM's global lock
//!   (GVL), while its native thread sleeps on. The kernel times one block, whose end was really a wait for the GVL.
//!
//! Each poll gives the time since the previous poll to the waits that it finds, just as a CPU sample stands for a
//! period.

use super::blocks::{BlockPart, LONGEST_PART};
use crate::attached::AttachedVm;
use beamsight_process::clock::{now_ns, own_cpu_ns};
use beamsight_profile::{Estimates, FrameId, Frames, GVL, Kind, Origin, Process, UNKNOWN};
use beamsight_runtime::{Context, Entry, HiddenWait, ProcessTable, Stack, Vitals, Walker};
use foldhash::HashMap;
use std::sync::Arc;
use std::time::Duration;

/// Polls take at most one part in this many of a core.
const CPU_DIVISOR: u64 = 20;
/// A poll that is late, as after beamsight was stopped, stands for at most this much of the time that was missed.
const MAX_DELAY_NS: u64 = 1_000_000_000;
/// An older sighting is dropped. Its block has been added to the profile by then, unless that block's record was lost.
const MAX_SIGHTING_AGE_NS: u64 = 5 * LONGEST_PART.as_nanos() as u64;
/// [`HiddenWaits::carried_over`] is emptied when it has this many entries.
const MAX_CARRIED_OVER: usize = 10_000;

/// What stands for the name of the native thread that a parked thread lacks.
const NO_NATIVE_THREAD: &str = "[m:n]";

/// Identifies one of a VM's threads as its samples do.
#[derive(PartialEq, Eq, Hash)]
struct ThreadKey {
    vm_pid: u32,
    /// See [`Process::pid`].
    thread_pid: Arc<str>,
}

/// Identifies one of a VM's threads as its process table does.
#[derive(PartialEq, Eq, Hash)]
struct ParkedKey {
    serial: u64,
    address: u64,
}

/// A parked thread's wait, which grows for as long as polls find the thread unchanged.
struct Parked {
    vitals: Option<Vitals>,
    waits_for_gvl: bool,
    part: BlockPart,
}

/// A poll that found a thread in the queue for the GVL.
struct Sighting {
    time_ns: u64,
    /// The time that the poll stands for.
    weight_ns: u64,
}

#[derive(Clone, Copy)]
struct Schedule {
    last_poll_ns: u64,
    due_ns: u64,
}

/// The hidden waits of all VMs in the present window.
pub(super) struct HiddenWaits {
    /// The time between two polls, as long as they are cheap.
    period_ns: u64,
    /// `None` while there is nothing to poll.
    schedule: Option<Schedule>,
    parked: HashMap<ParkedKey, Parked>,
    /// The sightings that have not yet been matched with a block that the kernel timed.
    sightings: HashMap<ThreadKey, Vec<Sighting>>,
    /// A sighting may stand for more time than its whole block lasted. The nanoseconds that are left over are kept
    /// here, and are taken from the thread's next blocks at the same stack.
    carried_over: HashMap<(ThreadKey, Vec<FrameId>), u64>,
}

impl HiddenWaits {
    pub fn new(period_ns: u64) -> Self {
        Self {
            period_ns,
            schedule: None,
            parked: HashMap::default(),
            sightings: HashMap::default(),
            carried_over: HashMap::default(),
        }
    }

    /// How long it is until [`Self::poll`] has work to do. `None` while there is nothing to poll.
    pub fn time_until_due(&self) -> Option<Duration> {
        self.schedule.map(|schedule| Duration::from_nanos(schedule.due_ns.saturating_sub(now_ns())))
    }

    /// Has the next call of [`Self::poll`] read the threads, however soon that is.
    pub fn make_due(&mut self) {
        if let Some(schedule) = &mut self.schedule {
            schedule.due_ns = schedule.due_ns.min(now_ns());
        }
    }

    /// Reads the threads, if that is due. Returns the waits of parked threads that have ended or grown long.
    pub fn poll(&mut self, vms: &mut [AttachedVm], frames: &mut Frames, estimates: &mut Estimates) -> Vec<BlockPart> {
        let (now, cpu_before) = (now_ns(), own_cpu_ns());
        if !vms.iter().any(|vm| vm.symbolizer.vm.has_hidden_waits()) {
            return self.pause(estimates);
        }
        let Some(Schedule { last_poll_ns, due_ns }) = self.schedule else {
            self.schedule = Some(Schedule { last_poll_ns: now, due_ns: now + self.period_ns });
            return Vec::new();
        };
        if now < due_ns {
            return Vec::new();
        }
        let weight_ns = now.min(due_ns + MAX_DELAY_NS) - last_poll_ns;
        let mut earlier = std::mem::take(&mut self.parked);
        for vm in vms.iter_mut().filter(|vm| vm.symbolizer.vm.has_hidden_waits()) {
            self.read_threads(vm, &mut earlier, now, weight_ns, frames);
        }
        self.sightings.retain(|_, own| {
            own.retain(|sighting| now - sighting.time_ns < MAX_SIGHTING_AGE_NS);
            !own.is_empty()
        });
        let interval_ns = self.period_ns.max((own_cpu_ns() - cpu_before) * CPU_DIVISOR);
        self.schedule = Some(Schedule { last_poll_ns: now, due_ns: now + interval_ns });
        estimates.polls += 1;
        estimates.polled_ns += weight_ns;
        end_waits(earlier, estimates)
    }

    /// Stops polling, and returns the waits of all parked threads.
    pub fn pause(&mut self, estimates: &mut Estimates) -> Vec<BlockPart> {
        self.schedule = None;
        end_waits(std::mem::take(&mut self.parked), estimates)
    }

    /// Polls one VM. `earlier` has the threads that the previous poll found parked. Each wait that goes on is moved
    /// from there to [`Self::parked`], so those that stay behind have ended. `None` if the VM cannot be read.
    fn read_threads(
        &mut self,
        vm: &mut AttachedVm,
        earlier: &mut HashMap<ParkedKey, Parked>,
        now: u64,
        weight_ns: u64,
        frames: &mut Frames,
    ) -> Option<()> {
        let threads = vm.symbolizer.vm.process_table(&vm.target).ok()?;
        let mut walker = None;
        for Entry { address, .. } in threads.list(&vm.target, 0..threads.page_count())? {
            let waits_for_gvl = match threads.hidden_wait(&vm.target, address) {
                None => continue,
                Some(HiddenWait::Woken(thread_pid)) => {
                    let thread = ThreadKey { vm_pid: vm.target.pid, thread_pid };
                    self.sightings.entry(thread).or_default().push(Sighting { time_ns: now, weight_ns });
                    continue;
                }
                Some(HiddenWait::Parked { waits_for_gvl }) => waits_for_gvl,
            };
            let key = ParkedKey { serial: vm.serial, address };
            let vitals = threads.vitals(&vm.target, &[address])[0];
            let goes_on = earlier.get(&key).is_some_and(|it| {
                (it.vitals, it.waits_for_gvl) == (vitals, waits_for_gvl)
                    && it.part.stack.stop.is_none()
                    && it.part.length_ns < LONGEST_PART.as_nanos() as u64
            });
            let parked = if goes_on {
                earlier.remove(&key)
            } else {
                let walker = walker.get_or_insert_with(|| Walker::new(vm.walk_config()));
                saved_stack(vm, &*threads, walker, address, vitals, frames).map(|(mut stack, process)| {
                    if waits_for_gvl {
                        stack.frames.push(frames.named(Kind::Marker, GVL));
                    }
                    let origin = Origin {
                        os_process: vm.os_process.clone(),
                        thread: 0,
                        thread_name: NO_NATIVE_THREAD.into(),
                        process: Some(process),
                    };
                    let part = BlockPart { stack, origin, since_ns: now - weight_ns, length_ns: 0, count: 1 };
                    Parked { vitals, waits_for_gvl, part }
                })
            };
            if let Some(mut parked) = parked {
                parked.part.length_ns += weight_ns;
                self.parked.insert(key, parked);
            }
        }
        Some(())
    }

    /// Takes blocks that the kernel timed, and cuts each in two if its thread was woken and then waited for the GVL.
    pub fn split_off_gvl_waits(
        &mut self,
        mut parts: Vec<BlockPart>,
        frames: &mut Frames,
        estimates: &mut Estimates,
    ) -> Vec<BlockPart> {
        let waits = Vec::from_iter(parts.iter_mut().filter_map(|part| self.split_off_gvl(part, frames, estimates)));
        parts.extend(waits);
        parts
    }

    /// Shortens `part` by the time for which its thread was sighted in the queue for the GVL, and returns that time as
    /// a part of its own. `None` if there is no such time.
    fn split_off_gvl(
        &mut self,
        part: &mut BlockPart,
        frames: &mut Frames,
        estimates: &mut Estimates,
    ) -> Option<BlockPart> {
        if self.sightings.is_empty() && self.carried_over.is_empty() {
            return None;
        }
        let thread_pid = part.origin.process.as_ref()?.pid.clone()?;
        let thread = ThreadKey { vm_pid: part.origin.os_process.pid, thread_pid };
        let end_ns = part.since_ns + part.length_ns;
        let sightings = self.sightings.get_mut(&thread).map(|own| own.extract_if(.., |it| it.time_ns < end_ns));
        let during = sightings.into_iter().flatten().filter(|it| it.time_ns >= part.since_ns);
        let seen_ns: u64 = during.map(|it| it.weight_ns).sum();
        let marker = frames.named(Kind::Marker, GVL);
        // The whole block is known to be a wait for the GVL already.
        if part.stack.frames.contains(&marker) {
            return None;
        }

        let key = (thread, part.stack.frames.clone());
        let owed_ns = seen_ns + self.carried_over.remove(&key).unwrap_or(0);
        let length_ns = Some(owed_ns.min(part.length_ns)).filter(|&length| length > 0)?;
        if self.carried_over.len() >= MAX_CARRIED_OVER {
            self.carried_over.clear();
        }
        if owed_ns > length_ns {
            self.carried_over.insert(key, owed_ns - length_ns);
        }
        part.length_ns -= length_ns;
        estimates.gvl_ns += length_ns;
        let mut stack = part.stack.clone();
        let above_vm = stack.frames.iter().rposition(|&id| frames.get(id).kind.is_vm()).map_or(0, |last| last + 1);
        stack.frames.insert(above_vm, marker);
        Some(BlockPart { stack, origin: part.origin.clone(), since_ns: end_ns - length_ns, length_ns, count: 0 })
    }

    /// Drops all that holds a [`FrameId`], since frames are about to be numbered anew.
    pub fn forget_frames(&mut self) {
        self.parked.clear();
        self.carried_over.clear();
    }
}

/// Returns the parts of `waits`, and counts their time as estimated.
fn end_waits(waits: HashMap<ParkedKey, Parked>, estimates: &mut Estimates) -> Vec<BlockPart> {
    let parts = Vec::from_iter(waits.into_values().map(|parked| parked.part));
    estimates.parked_ns += parts.iter().map(|part| part.length_ns).sum::<u64>();
    parts
}

/// The stack and the identity of the parked thread at `address`, which had `vitals` a moment ago. `None` if the thread
/// has yet to start, or has ended.
fn saved_stack(
    vm: &mut AttachedVm,
    threads: &dyn ProcessTable,
    walker: &mut Walker,
    address: u64,
    vitals: Option<Vitals>,
    frames: &mut Frames,
) -> Option<(Stack, Process)> {
    let (memory, symbolizer) = (&vm.target, &mut vm.symbolizer);
    let raw = symbolizer.vm.walk_saved(walker, memory, address);
    // If the thread ran during the walk, the frames may be a mixture of two stacks.
    let has_run = threads.vitals(memory, &[address])[0] != vitals;
    let stop = threads.stop_if_moved().filter(|_| has_run);
    let process = Some(symbolizer.vm.process(&raw, memory)).filter(|process| process.pid.is_some())?;
    let context = &mut Context { memory, mappings: &symbolizer.mappings, native: &symbolizer.native, frames };
    let frames = if has_run {
        vec![context.frames.named(Kind::Marker, UNKNOWN)]
    } else {
        Some(symbolizer.vm.saved_stack(&raw, context)).filter(|frames| !frames.is_empty())?
    };
    Some((Stack { frames, stop, in_process: true }, process))
}
