//! The stages of the pipeline, each ready to be run alone by a benchmark.

use super::Snapshot;
use crate::Error;
use crate::native::{Libraries, NativeCode};
use crate::profile::Frames;
use crate::resolve::Resolver;
use crate::sample::{Raw, Walker};
use crate::target::{Image, Source, Target};
use beamsight_unwinder::registers::Registers;

/// Runs of memory, ascending.
struct Runs(Vec<Image>);

impl Source for Runs {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self.0[..self.0.partition_point(|run| run.start <= address)].last()?.read(address, into)
    }
}

/// One sample of a snapshot, on a VM that has just been attached to.
pub struct Stages {
    memory: Runs,
    registers: Registers,
    libraries: Libraries,
    walker: Walker,
    raw: Raw,
    resolver: Resolver,
    frames: Frames,
}

impl Stages {
    /// Of the snapshot's last sample.
    pub fn new(snapshot: &Snapshot) -> Option<Self> {
        let (runs, registers) = snapshot.last()?;
        let (memory, libraries) = (Runs(runs), Libraries::default());
        let resolver = snapshot.resolver(&memory)?;
        let mut walker = Walker::new(resolver.describe());
        let raw = walker.thread(&memory, &libraries, registers, 0);
        Some(Self { memory, registers, libraries, walker, raw, resolver, frames: Frames::default() })
    }

    /// What eBPF does.
    pub fn walk(&mut self) {
        self.raw = self.walker.thread(&self.memory, &self.libraries, self.registers, 0);
    }

    /// What user space does with the last walk. Returns the number of frames, if the stack is whole.
    pub fn name(&mut self) -> Option<usize> {
        let stack = self.resolver.resolve(&self.raw, &self.memory, &mut self.frames);
        stack.stop.is_none().then_some(stack.frames.len())
    }
}

/// Reads the symbols and builds the unwind tables of all that `pid` maps. Returns the tables' number of chunks.
pub fn build_tables(pid: u32) -> Result<usize, Error> {
    let (target, mut libraries) = (Target::open(pid)?, Libraries::default());
    let mut native = NativeCode::default();
    native.update(&target, &target.mappings()?, &mut libraries);
    Ok(libraries.chunks_used())
}
