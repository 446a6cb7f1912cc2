//! The recorder's part in `--off-cpu`: moving blocked time into the profile.
//!
//! That time has two sources. [`super::blocks`] has the blocks that the kernel timed, and [`super::hidden_waits`] has
//! the waits that only polling finds. In any other kind of recording these methods have nothing to add.

use super::blocks::{BlockPart, LONGEST_PART, LastBlocks};
use super::{Recorder, add_sample};
use crate::sampler::Trigger;
use beamsight_process::clock::now_ns;
use beamsight_profile::Profile;
use std::ops::Range;
use std::time::Duration;

impl Recorder {
    pub(super) fn is_off_cpu(&self) -> bool {
        self.sampler.ebpf().is_some_and(|sampler| sampler.trigger == Trigger::LeavingCpu)
    }

    fn is_timing_blocks(&self) -> bool {
        self.is_off_cpu() && self.sampler.window_since_ns().is_some()
    }

    /// Each time that the recording's length passes a multiple of [`LONGEST_PART`], adds the blocks that have lasted
    /// that long. `previous_duration` is the length before this poll.
    pub(super) fn add_long_blocks(&mut self, previous_duration: Duration) {
        let whole_parts = |duration: Duration| duration.as_nanos() / LONGEST_PART.as_nanos();
        if whole_parts(previous_duration) < whole_parts(self.profile.duration) {
            self.add_open_blocks(0..self.vms.len(), LONGEST_PART);
        }
    }

    /// Adds, up to now, the blocks that no record has ended and that began at least `shortest` ago. `vms` are indices.
    pub(super) fn add_open_blocks(&mut self, vms: Range<usize>, shortest: Duration) {
        // The clock is read before the window is checked, so that this time is within the window.
        let until_ns = now_ns();
        if self.sampler.window_since_ns().is_some() {
            self.add_open_blocks_until(vms, shortest, until_ns);
        }
    }

    /// The same up to `until_ns`, whether or not a window is open.
    pub(super) fn add_open_blocks_until(&mut self, vms: Range<usize>, shortest: Duration, until_ns: u64) {
        let Some(sampler) = self.sampler.ebpf().filter(|_| self.is_off_cpu()) else { return };
        let vms = &self.vms[vms];
        let last = LastBlocks::read(&self.blocks, vms, sampler);
        for vm in vms {
            self.blocks.catch_up(vm, &last, until_ns, shortest);
        }
        self.add_ready_blocks();
    }

    /// Starts timing the threads of one VM that are blocked already. No event will report those, so this is needed when
    /// a VM joins the recording, and when a window opens.
    pub(super) fn inherit_blocks(&mut self, index: usize) {
        if self.is_timing_blocks() {
            let since_ns = now_ns();
            let vm = &mut self.vms[index];
            let threads = vm.blocked_stacks(&mut self.profile.frames);
            self.blocks.inherit(vm, threads, since_ns);
        }
    }

    /// For a new VM that may have been sampled as a fork so far. Its blocked threads are about to be inherited, and
    /// would count twice if the blocks that it began as a fork stayed open.
    pub(super) fn end_blocks_of_fork(&mut self, pid: u32) {
        if self.is_off_cpu() {
            self.drain();
            self.add_open_blocks(0..self.vms.len(), Duration::ZERO);
            self.blocks.forget_fork(pid);
        }
    }

    /// Adds the blocks, and parts of blocks, whose length has become known.
    pub(super) fn add_ready_blocks(&mut self) {
        let Profile { frames, estimates, .. } = &mut self.profile;
        let parts = self.hidden_waits.split_off_gvl_waits(std::mem::take(&mut self.blocks.ready), frames, estimates);
        self.add_parts(parts);
    }

    /// Looks for the waits that the kernel cannot see, if that is due and a window is open.
    pub(super) fn poll_hidden_waits(&mut self) {
        if self.sampler.window_since_ns().is_some() {
            self.read_hidden_waits();
        }
    }

    /// For the end of a window: polls once more, and ends all hidden waits. The time from now until the first poll of
    /// the next window is given to no thread.
    pub(super) fn pause_hidden_waits(&mut self) {
        self.hidden_waits.make_due();
        self.read_hidden_waits();
        let parts = self.hidden_waits.pause(&mut self.profile.estimates);
        self.add_parts(parts);
    }

    fn read_hidden_waits(&mut self) {
        if self.is_off_cpu() {
            let parts = self.hidden_waits.poll(&mut self.vms, &mut self.profile.frames, &mut self.profile.estimates);
            self.add_parts(parts);
        }
    }

    fn add_parts(&mut self, parts: Vec<BlockPart>) {
        for BlockPart { stack, origin, since_ns, length_ns, count } in parts {
            add_sample(&mut self.profile, stack, origin, since_ns.saturating_sub(self.start_ns), count, length_ns);
        }
    }
}
