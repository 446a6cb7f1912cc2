//! Naming the VM's part of a sample.

use crate::RawSample;
use beamsight_native::NativeCode;
use beamsight_process::{LiveProcess, Mappings, Memory};
use beamsight_profile::{FrameId, Frames, Process};
use beamsight_unwinder::Stop;
use std::time::Duration;

pub trait Symbolize {
    /// Turns the addresses that the walk found on the VM's stack into frames.
    fn resolve(&mut self, raw: &RawSample, context: &mut Context) -> VmStack;

    /// The process, or the thread of the VM's language, that was running.
    fn process(&mut self, raw: &RawSample, memory: &dyn Memory) -> Process;

    /// How long samples may sit in the kernel's buffer, for a VM of this age. Naming a sample reads the VM, so it must
    /// happen before the code is gone. A sample with new code wakes the recorder whatever this says.
    fn longest_wait(&self, _age: Duration) -> Duration {
        Duration::from_secs(1)
    }

    /// Whether `address` is in its JIT's code. The walk through C ended there, in no file that is known.
    fn has_compiled(&self, _address: u64, _mappings: &Mappings) -> bool {
        false
    }

    /// For a sample of one of its forks: reads the code that only the fork has, and returns the sample to resolve.
    /// `open` gives the fork, unless that has exited.
    fn read_fork(
        &mut self,
        raw: &RawSample,
        _parent: &dyn Memory,
        _open: &dyn Fn() -> Option<LiveProcess>,
    ) -> RawSample {
        raw.clone()
    }

    /// Drops what it has cached of code that is gone. It is called every few seconds.
    fn tidy(&mut self, _memory: &dyn Memory) {}

    /// Drops every [`FrameId`], since frames are about to be numbered anew, and the names that have been out of use
    /// since the last call.
    fn forget_frames(&mut self) {}
}

/// What a sample is resolved against.
pub struct Context<'a> {
    pub memory: &'a dyn Memory,
    pub mappings: &'a Mappings,
    pub native: &'a NativeCode,
    pub frames: &'a mut Frames,
}

/// The VM's part of one sample's stack.
#[derive(Clone)]
pub struct VmStack {
    /// Leaf first. They go at the root of the whole stack, under the native frames.
    pub frames: Vec<FrameId>,
    /// How many of the native frames, from the leaf, go on top of them. The others only start the thread.
    pub native_frames: usize,
    /// Why it is less than whole.
    pub stop: Option<Stop>,
    /// Whether it is the work of a [`Process`], and not the VM's own.
    pub in_process: bool,
}
