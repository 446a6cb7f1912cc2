//! One recording, from attaching to its VMs to handing over the profile.
//!
//! A caller makes a [`Recorder`] with [`Recorder::start`], calls [`Recorder::poll`] in a loop, and ends with
//! [`Recorder::into_parts`]. This file has that loop's steps. The recorder's other methods are grouped by their job:
//!
//! - `start` attaches to the first VMs, and loads the sampler. `source` has what the two kinds of sampler share.
//! - `members` adds and removes VMs, and replaces a sampler that has become too small for them.
//! - `probes` has the probes of a trace set, and hands over its results.
//! - `off_cpu` adds blocked time to the profile, from `blocks` and `hidden_waits`.
//! - `wall` runs wall-clock sampling.
//! - `windows` follows the overhead budget, which takes probes out and lets them back in.

mod blocks;
mod contention;
mod hidden_waits;
mod members;
mod off_cpu;
mod options;
mod probes;
mod source;
mod start;
mod waker;
mod wall;
mod windows;

pub use crate::wall::WallOptions;
pub use options::{DEFAULT_FREQUENCY, Mode, Scope};
pub use source::{Method, SampleSource};
pub use waker::Waker;

use crate::attached::AttachedVm;
use crate::discovery::{Discovery, ScanPolicy};
use crate::registry::Registry;
use crate::sampler::Budget;
use crate::trace::Tracer;
use crate::wall::WallSampler;
use beamsight_native::{KernelSymbols, Libraries};
use beamsight_process::clock::now_ns;
use beamsight_process::{LiveProcess, Result};
use beamsight_profile::{Origin, Profile, Sample};
use beamsight_runtime::Stack;
use blocks::Blocks;
use hidden_waits::HiddenWaits;
use std::time::Duration;
use windows::Windows;

/// The longest that a poll waits while there is no VM.
const LONGEST_IDLE_WAIT: Duration = Duration::from_secs(1);

/// The longest that a poll waits under an overhead budget. It bounds how late the end of a window or of a pause is
/// seen.
const LONGEST_BUDGETED_WAIT: Duration = Duration::from_millis(20);

/// A recording in progress. It only reads its VMs, and leaves nothing behind when it is dropped.
pub struct Recorder {
    /// The VMs that are being recorded now.
    pub vms: Vec<AttachedVm>,
    pub sampler: SampleSource,
    /// What has been recorded so far. A caller may take samples out between polls.
    pub profile: Profile,
    registry: Registry,
    /// `None` if the caller named its VMs by [`Scope::Pids`].
    discovery: Option<Discovery>,
    /// The unwind tables and symbols of native files, which all VMs share.
    libraries: Libraries,
    kernel: KernelSymbols,
    blocks: Blocks,
    hidden_waits: HiddenWaits,
    /// `None` unless wall-clock sampling is under way.
    wall: Option<WallSampler>,
    /// `None` unless this is a trace.
    tracer: Option<Tracer>,
    /// See [`Mode::budget`].
    budget: Option<Budget>,
    windows: Windows,
    waker: Option<Waker>,
    /// How many VMs have ever been attached to. This is also the serial number that the next one gets.
    pub attached: u64,
    /// How many VMs were found and could not be recorded.
    pub left_out: u64,
    /// When the recording began, by the clock of [`now_ns`].
    start_ns: u64,
    /// When the sampler was stopped. `None` while it runs.
    stop_ns: Option<u64>,
    lost_by_earlier_samplers: u64,
    /// In a trace whose probes must be set in each process: how many forks the user has yet to be warned of.
    late_forks: u64,
    /// Lines for the user, until [`Self::take_messages`].
    messages: Vec<String>,
}

impl Recorder {
    /// Waits for at most `limit`, and then adds the samples that have arrived to the profile. Returns false once every
    /// VM has exited and no other can come.
    ///
    /// Call it again without delay. A sample is named by reading its VM, so code that is purged first has no name.
    pub fn poll(&mut self, limit: Duration) -> Result<bool> {
        let priority = self.wall.as_ref().and_then(WallSampler::priority);
        self.wait(limit);
        self.tick(false, priority);
        self.poll_hidden_waits();

        let previous_duration = self.profile.duration;
        let drained_ns = now_ns();
        let has_more_records = self.drain();
        if !has_more_records {
            self.sweep_open_calls();
            self.finish_chains(drained_ns);
        }
        self.follow_windows()?;
        self.add_long_blocks(previous_duration);

        self.refresh_vms()?;
        self.add_discovered_vms()?;
        self.arm_where_possible()?;
        Ok(!self.vms.is_empty() || self.discovery.as_ref().is_some_and(Discovery::may_find_more))
    }

    /// Sleeps until some step of [`Self::poll`] is due, records are urgent, a VM exits or the [`Waker`] is used.
    fn wait(&mut self, limit: Duration) {
        let deadlines = [
            Some(self.vms.iter().map(AttachedVm::longest_wait).min().unwrap_or(LONGEST_IDLE_WAIT)),
            self.discovery.as_ref().map(Discovery::time_until_due),
            self.hidden_waits.time_until_due(),
            self.wall.as_ref().map(WallSampler::time_until_due),
            self.budget.as_ref().map(|_| LONGEST_BUDGETED_WAIT),
            self.tracer.as_ref().map(Tracer::time_to_sweep),
        ];
        let timeout = deadlines.into_iter().flatten().fold(limit, Duration::min);
        let exits = self.vms.iter().map(|vm| vm.target.pidfd());
        self.sampler.wait(exits.chain(self.waker.as_ref().map(Waker::signal)).collect(), timeout);
        if let Some(waker) = &self.waker {
            waker.reset();
        }
    }

    /// Takes a batch of records from the kernel, names their stacks, and adds them to the profile. Returns true if more
    /// records may be waiting.
    fn drain(&mut self) -> bool {
        let is_off_cpu = self.is_off_cpu();
        let is_wall = self.is_wall();
        let period_ns = self.profile.heading.period_ns;
        let has_more = self.sampler.drain(|raw| {
            let Some(vm) = self.vms.iter_mut().find(|vm| vm.serial == raw.header.serial) else { return };
            let (stack, origin) = vm.resolve(raw, &mut self.kernel, &mut self.profile.frames);
            if let Some(wall) = &mut self.wall {
                wall.add_sample(vm, raw, &stack, &origin);
            }
            if let Some(tracer) = &mut self.tracer {
                let frames = &mut self.profile.frames;
                if let Some(event) = tracer.event(raw, vm, stack.frames, origin, frames, self.start_ns) {
                    event.add_to(&mut self.profile, stack.stop);
                }
            } else if is_off_cpu {
                self.blocks.begin(vm, &raw.header, stack, origin);
            } else if !is_wall {
                let time_ns = raw.header.time_ns.saturating_sub(self.start_ns);
                add_sample(&mut self.profile, stack, origin, time_ns, 1, period_ns);
            }
        });
        self.add_ready_blocks();
        self.update_duration();
        has_more
    }

    fn update_duration(&mut self) {
        // The probes are out from the deadline on, however long it takes until that is noticed here.
        let deadline_ns = self.budget.as_ref().and_then(|budget| budget.control.deadline_ns());
        let end_ns = self.stop_ns.unwrap_or_else(now_ns).min(deadline_ns.unwrap_or(u64::MAX));
        self.profile.duration = Duration::from_nanos(end_ns.saturating_sub(self.start_ns));
    }

    /// Whether a VM has been found that is not ready to be sampled yet. That lasts for a few seconds at most.
    pub fn is_attaching(&self) -> bool {
        self.discovery.as_ref().is_some_and(Discovery::has_starting_vms)
    }

    /// Moves the start of the recording to now. The profile must not have any sample yet.
    pub fn restart_clock(&mut self) {
        let now = now_ns();
        self.profile.heading.start_unix_ns += now - self.start_ns;
        self.profile.duration = Duration::ZERO;
        self.start_ns = now;
        self.wall.iter_mut().for_each(WallSampler::restart_clock);
    }

    /// Makes a handle with which another thread can end the wait in [`Self::poll`]. Any earlier one stops working.
    pub fn waker(&mut self) -> std::io::Result<Waker> {
        Ok(self.waker.insert(Waker::new()?).clone())
    }

    /// Sets how hard to look for new VMs. This has no effect with [`Scope::Pids`].
    pub fn set_scan_policy(&mut self, policy: ScanPolicy) {
        if let Some(discovery) = &mut self.discovery {
            discovery.policy = policy;
        }
    }

    /// Drops all samples and frames, so that a recording that never ends does not grow. Frames are numbered anew.
    pub fn forget_frames(&mut self) {
        for vm in &mut self.vms {
            vm.forget_frames();
        }
        self.kernel.forget_frames();
        self.hidden_waits.forget_frames();
        self.wall.iter_mut().for_each(WallSampler::forget_frames);
        self.profile.forget_samples();
        self.profile.frames = Default::default();
        self.profile.packages = Default::default();
    }

    /// Updates the profile's account of what it lacks: lost samples, and time that was not traced.
    pub fn update_losses(&mut self) {
        self.profile.lost = self.lost_by_earlier_samplers + self.sampler.lost();
        self.profile.coverage = self.coverage();
    }

    /// The lines for the user that have come up since the last call.
    pub fn take_messages(&mut self) -> Vec<String> {
        let notices = self.libraries.notices.drain(..).chain(self.sampler.take_notices());
        self.messages.drain(..).chain(notices.map(|notice| format!("note: {notice}"))).collect()
    }

    /// Tells whose code the functions of `profile` are, which has samples of this recording.
    pub fn assign_packages(&mut self, profile: &mut Profile) {
        // These are from the VMs that have exited.
        profile.assign_packages(|frame| self.profile.packages.get(&frame.name).cloned());
        self.vms.iter_mut().for_each(|vm| vm.assign_packages(profile));
        self.registry.guess_packages(profile);
    }

    /// Stops sampling. Returns all that was recorded, and the VMs that are still running.
    pub fn into_parts(mut self) -> (Profile, Vec<LiveProcess>) {
        self.stop_sampler();
        let mut profile = std::mem::take(&mut self.profile);
        self.assign_packages(&mut profile);
        (profile, self.vms.into_iter().map(|vm| vm.target).collect())
    }
}

/// `time_ns` counts from the start of the recording.
fn add_sample(profile: &mut Profile, stack: Stack, origin: Origin, time_ns: u64, count: u64, weight: u64) {
    let (place, stop) = profile.place(&stack.frames, origin);
    profile.add(Sample { place, time_ns, count, weight }, stop.or(stack.stop));
}
