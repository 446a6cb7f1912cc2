//! The walk that eBPF runs, run from outside on a thread, an Erlang process or a Ruby thread that is not running.

use crate::RawSample;
use beamsight_native::Libraries;
use beamsight_process::Memory;
use beamsight_process::clock::now_ns;
use beamsight_unwinder::native::TableChunk;
use beamsight_unwinder::registers::Registers;
use beamsight_unwinder::{Chunk, CodeCache, Fault, Fingerprints, Walk, WalkConfig, Workspace};

pub struct Walker {
    config: Box<WalkConfig>,
    walk: Box<Walk>,
    chunk: Box<Chunk>,
    code_cache: Box<CodeCache>,
    fingerprints: Box<Fingerprints>,
}

impl Walker {
    pub fn new(config: Box<WalkConfig>) -> Self {
        let mut walk = Box::new(Walk::new());
        (walk.record.header.serial, walk.record.header.time_ns) = (config.serial, now_ns());
        let (code_cache, fingerprints) = (Box::new(CodeCache::EMPTY), Box::new(Fingerprints::EMPTY));
        Self { config, walk, chunk: Box::new([0; _]), code_cache, fingerprints }
    }

    /// What the kernel would send for a thread with these registers. Those that are not known are 0.
    pub fn thread(
        &mut self,
        memory: &dyn Memory,
        libraries: &Libraries,
        registers: Registers,
        thread_pointer: u64,
    ) -> RawSample {
        self.walk.registers = registers;
        let first = self.walk.begin::<WalkMemory>(&self.config, now_ns(), 0, 0);
        self.workspace().finish(first, &WalkMemory { memory, libraries: Some(libraries), thread_pointer });
        self.record()
    }

    /// The registers of the frame at which the last walk through C code ended.
    pub fn last_registers(&self) -> Registers {
        self.walk.registers
    }

    pub fn process(&mut self, memory: &dyn Memory, address: u64) -> RawSample {
        self.workspace().walk_suspended(address, &WalkMemory::new(memory));
        self.record()
    }

    fn workspace(&mut self) -> Workspace<'_> {
        let Self { config, walk, chunk, code_cache, fingerprints } = self;
        Workspace { walk, chunk, config, code_cache, fingerprints }
    }

    fn record(&self) -> RawSample {
        RawSample::new(self.walk.record.header, &self.walk.record.words).unwrap_or_default()
    }
}

/// A target's memory, as the walk takes it.
pub struct WalkMemory<'a> {
    memory: &'a dyn Memory,
    libraries: Option<&'a Libraries>,
    thread_pointer: u64,
}

impl<'a> WalkMemory<'a> {
    /// For what needs only memory.
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self { memory, libraries: None, thread_pointer: 0 }
    }
}

impl beamsight_unwinder::Memory for WalkMemory<'_> {
    fn read_words(&self, address: u64, into: &mut [u64]) -> Result<(), Fault> {
        self.memory.read(address, object::pod::bytes_of_slice_mut(into)).map_err(|_| {
            // As the kernel's helper does.
            into.fill(0);
            Fault
        })
    }

    fn thread_pointer(&self) -> Result<u64, Fault> {
        Ok(self.thread_pointer)
    }

    fn table_chunk(&self, index: u32) -> Option<&TableChunk> {
        self.libraries?.chunks_from(index as usize).next().map(|(_, chunk)| chunk)
    }
}
