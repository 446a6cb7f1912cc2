//! Wall-clock sampling: where each process's elapsed time goes, whether it runs or waits.
//!
//! Two sources share the work. The timer counts the time of processes that are on a scheduler, with their exact stacks.
//! *Ticks* count all other time. A tick ([`pace`]) reads a sample of the processes ([`population`], [`visits`]), and follows
//! each one's call to its callee, and so on ([`chains`]).
//!
//! A callee that is running has no saved stack, so its stack must come from the timer, and must be of a moment at which
//! the chain held. For that, the timers of all CPUs fire together, at a [`Beat`], and a tick is placed around one:
//!
//! ```text
//!            read such chains       beat     check them again     read all other chains
//! ──sleep──┤━━━━━━━━━━━━━━━━━━━━├─sleep─┼────┤━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━├──sleep──
//! ```
//!
//! The proof is in the times: a sample counts for a chain only if it was taken between the two readings of it. The
//! samples arrive later, and [`stacks`] then joins them with the chains.

mod chains;
mod pace;
mod pages;
mod plan;
mod population;
mod sets;
mod stacks;
mod stand_ins;
mod visits;

pub use stacks::WallSample;

use crate::attached::AttachedVm;
use crate::realtime::RealTime;
use crate::sampler::Beat;
use beamsight_process::clock::now_ns;
use beamsight_process::{Result, Target};
use beamsight_profile::{Frames, Origin};
use beamsight_runtime::{RawSample, Stack};
use foldhash::HashMap;
use pace::Pace;
use population::Population;
use std::time::Duration;

/// How long after a beat's last timer its samples are taken to have begun.
const BEAT_LATENCY_NS: u64 = 20_000;
/// How long after a tick all samples of its beat are sure to be in the kernel's buffer.
const DELIVERY_NS: u64 = 2_000_000;

/// What a wall-clock recording shows.
#[derive(Clone, Copy, Debug, Default)]
pub struct WallOptions {
    /// Show idle processes too.
    pub idle: bool,
    /// Keep users' data out of the names of callees.
    pub private: bool,
}

/// The wall-clock sampling of all VMs of a recording.
pub(crate) struct WallSampler {
    options: WallOptions,
    pace: Pace,
    /// By the serial number of each VM.
    populations: HashMap<u64, Population>,
    /// The samples that are ready for a profile.
    pub finished: Vec<WallSample>,
}

impl WallSampler {
    pub fn new(options: WallOptions, beat: Beat) -> Self {
        Self { options, pace: Pace::new(beat), populations: HashMap::default(), finished: Vec::new() }
    }

    /// Starts on a VM, by looking at each of its processes once. For a VM that is known already, this only takes in its
    /// new config.
    pub fn admit(&mut self, vm: &mut AttachedVm, frames: &mut Frames) -> Result<()> {
        match self.populations.get_mut(&vm.serial) {
            Some(population) => population.take_config(vm),
            None => drop(self.populations.insert(vm.serial, Population::new(vm, self.options.idle, frames)?)),
        }
        Ok(())
    }

    /// Stops on a VM. Its samples must have been drained.
    pub fn remove(&mut self, vm: &mut AttachedVm, frames: &mut Frames) {
        if let Some(mut population) = self.populations.remove(&vm.serial) {
            stacks::finish(&mut population, u64::MAX, self.options, vm, frames, &mut self.finished);
        }
    }

    pub fn time_until_due(&self) -> Duration {
        Duration::from_nanos(self.pace.due_ns().saturating_sub(now_ns()))
    }

    /// To be held from the sleep before a tick until its end. `None` while ticks are on time without it.
    pub fn priority(&self) -> Option<RealTime> {
        self.pace.is_often_late().then(RealTime::enter)?
    }

    /// Whether the timers have drifted apart, so that they should be aligned again.
    pub fn has_lost_the_beat(&mut self) -> bool {
        self.pace.has_lost_the_beat()
    }

    pub fn set_beat(&mut self, beat: Beat) {
        self.pace.set_beat(beat);
    }

    /// Leaves the time up to now uncounted.
    pub fn restart_clock(&mut self) {
        self.pace.restart();
    }

    /// Does a tick, if one is due. `is_last` makes it due, for the time since the one before.
    pub fn tick(&mut self, vms: &mut [AttachedVm], frames: &mut Frames, is_last: bool, priority: Option<RealTime>) {
        let processes = self.populations.values().map(Population::size).sum();
        let Some(tick) = self.pace.begin(processes, self.populations.len(), is_last) else { return };
        tick.priority.set(priority);
        let mut each = |work: &mut dyn FnMut(&mut Population, &mut AttachedVm)| {
            for vm in vms.iter_mut() {
                self.populations.get_mut(&vm.serial).into_iter().for_each(|population| work(population, vm));
            }
        };

        let mut needs_beat = false;
        each(&mut |population, vm| needs_beat |= population.read_timed(&tick, vm, frames));
        let ready_ns = now_ns();
        if needs_beat && !is_last && ready_ns < tick.beat.end {
            pace::sleep_until(tick.beat.end + BEAT_LATENCY_NS);
        }
        each(&mut |population, vm| population.check_again(&tick, vm, frames));
        each(&mut |population, vm| {
            population.read_rest(&tick, vm, frames);
            // Some reads name the VM by its pid, which may have passed to another program.
            if vm.target.is_gone() {
                population.visitor.chains.retain(|chain| chain.until_ns < tick.start_ns);
            }
        });
        self.pace.end(&tick, ready_ns);
    }

    /// Takes a sample of the timer.
    pub fn add_sample(&mut self, vm: &AttachedVm, raw: &RawSample, stack: &Stack, origin: &Origin) {
        let time_ns = raw.header.time_ns;
        self.pace.note_sample(time_ns);
        let Some(population) = self.populations.get_mut(&vm.serial).filter(|_| stack.in_process) else { return };
        let slot = vm.symbolizer.vm.slot_if_running(raw);
        // No tick reads a young fork, until it is attached to as a VM of its own.
        let is_fork = origin.os_process.pid != vm.os_process.pid;
        let sample =
            WallSample { stack: stack.clone(), origin: origin.clone(), time_ns, weight: self.pace.period_ns() };
        if slot.is_some() || is_fork {
            self.finished.push(sample.clone());
        }
        if !is_fork {
            population.add_sample(sample, slot);
        }
    }

    /// Finishes the chains whose samples were due by `drained_ns`, at which time the kernel's buffer was empty.
    pub fn finish_chains(&mut self, vms: &mut [AttachedVm], frames: &mut Frames, drained_ns: u64) {
        let until_ns = drained_ns.saturating_sub(DELIVERY_NS);
        for vm in vms {
            if let Some(population) = self.populations.get_mut(&vm.serial) {
                stacks::finish(population, until_ns, self.options, vm, frames, &mut self.finished);
            }
        }
    }

    /// Drops all that holds a frame's id, since frames are about to be numbered anew.
    pub fn forget_frames(&mut self) {
        self.finished.clear();
        self.populations.values_mut().for_each(Population::forget_frames);
    }
}
