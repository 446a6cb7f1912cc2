//! The stages of the pipeline, each ready to be run alone by a benchmark.

use crate::beam::replay::Replay;
use beamsight_native::{Libraries, NativeCode};
use beamsight_process::Error;
use beamsight_process::{Image, LiveProcess, Memory, ReadError, Target};
use beamsight_profile::Frames;
use beamsight_runtime::Symbolizer;
use beamsight_runtime::{RawSample, Walker};
use beamsight_unwinder::registers::Registers;

/// Runs of memory, ascending.
struct Runs(Vec<Image>);

impl Memory for Runs {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError> {
        self.0[..self.0.partition_point(|run| run.start <= address)]
            .last()
            .ok_or(ReadError::NotCopied)?
            .read(address, into)
    }
}

/// One sample of a snapshot, on a VM that has just been attached to.
pub struct Stages {
    memory: Runs,
    registers: Registers,
    walker: Walker,
    raw: RawSample,
    symbolizer: Symbolizer,
    frames: Frames,
}

impl Stages {
    /// Of the snapshot's last sample.
    pub fn new(snapshot: &Replay) -> Option<Self> {
        let (runs, registers) = snapshot.last()?;
        let memory = Runs(runs);
        let symbolizer = snapshot.symbolizer(&memory)?;
        let mut walker = Walker::new(symbolizer.walk_config());
        let raw = walker.thread(&memory, &symbolizer.native, registers, 0);
        Some(Self { memory, registers, walker, raw, symbolizer, frames: Frames::default() })
    }

    /// What eBPF does.
    pub fn walk(&mut self) {
        self.raw = self.walker.thread(&self.memory, &self.symbolizer.native, self.registers, 0);
    }

    /// What user space does with the last walk. Returns the number of frames, if the stack is whole.
    pub fn name(&mut self) -> Option<usize> {
        let stack = self.symbolizer.resolve(&self.raw, &self.memory, &mut self.frames);
        stack.stop.is_none().then_some(stack.frames.len())
    }
}

/// Reads the symbols and builds the unwind tables of all that `pid` maps. Returns the tables' number of chunks.
pub fn build_tables(pid: u32) -> Result<usize, Error> {
    let (target, mut libraries) = (LiveProcess::open(pid)?, Libraries::default());
    let mut native = NativeCode::default();
    native.update(&target, &target.mappings()?, &mut libraries);
    Ok(libraries.chunks_used())
}
