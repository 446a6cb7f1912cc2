//! Naming the VM's part of a sample.

use crate::RawSample;
use beamsight_native::NativeCode;
use beamsight_process::{LiveProcess, Mappings, Memory};
use beamsight_profile::{FrameId, Frames, Package, Process};
use beamsight_unwinder::Stop;
use std::time::Duration;

/// How a VM names its frames, and how it manages what it has cached for that.
pub trait Symbolize {
    /// Turns the addresses that the walk found on the VM's stack into frames.
    fn resolve(&mut self, raw: &RawSample, context: &mut Context) -> VmStack;

    /// Identifies the process that was running: an Erlang process, say, or a Ruby thread. The engine asks only if
    /// [`VmStack::in_process`] is set, or if `raw` is the saved state of a process.
    fn process(&mut self, raw: &RawSample, memory: &dyn Memory) -> Process;

    /// The package of the function with this `name`, if the VM itself keeps that. The VM may have exited.
    fn package(&mut self, _name: &str, _memory: &dyn Memory) -> Option<Package> {
        None
    }

    /// How long samples may sit in the kernel's buffer, for a VM of this age. Naming a sample reads the VM, so it must
    /// happen before the code is gone. A sample with new code wakes the recorder whatever this says.
    fn longest_wait(&self, _age: Duration) -> Duration {
        Duration::from_secs(1)
    }

    /// Whether `address` is in code that the VM's own JIT has generated. The engine asks when the walk through C ended
    /// at an address in no known file. If the answer is no, it reads the mappings again to look for a new library.
    fn has_compiled(&self, _address: u64, _mappings: &Mappings) -> bool {
        false
    }

    /// Prepares a sample that was taken in one of this VM's forks: reads the code that only the fork has, and returns
    /// the sample to pass to [`Self::resolve`]. `open` opens the fork, and gives `None` if that has exited.
    fn read_fork(
        &mut self,
        raw: &RawSample,
        _parent: &dyn Memory,
        _open: &dyn Fn() -> Option<LiveProcess>,
    ) -> RawSample {
        raw.clone()
    }

    /// Drops what is cached of code that the VM no longer has. The engine calls this every few seconds.
    fn tidy(&mut self, _memory: &dyn Memory) {}

    /// Drops every cached [`FrameId`], since frames are about to be numbered anew. Also drops the names that have not
    /// been used since the last call.
    fn forget_frames(&mut self) {}
}

/// What a sample is resolved against.
pub struct Context<'a> {
    pub memory: &'a dyn Memory,
    pub mappings: &'a Mappings,
    pub native: &'a NativeCode,
    /// Where new frames are interned.
    pub frames: &'a mut Frames,
}

/// The VM's part of one sample's stack.
#[derive(Clone)]
pub struct VmStack {
    /// The VM's frames, leaf first. They go at the root of the whole stack, under the native frames.
    pub frames: Vec<FrameId>,
    /// How many of the sample's native frames to keep, counted from the leaf. The others, such as the thread's start
    /// routine and the VM's main loop, are dropped.
    pub native_frames: usize,
    /// Why the stack is incomplete, if it is.
    pub stop: Option<Stop>,
    /// Whether the sample is the work of a [`Process`], as opposed to the VM's own work, such as scheduling.
    pub in_process: bool,
}
