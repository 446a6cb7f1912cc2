//! Runs the same stack walk as eBPF does, from user space.
//!
//! No event reports a stack that is not running: that of a blocked thread, or of a process that its VM has scheduled
//! out. This walks such stacks through [`Memory`], and gives the record that the kernel would have sent.

use crate::RawSample;
use beamsight_native::NativeCode;
use beamsight_process::Memory;
use beamsight_process::clock::now_ns;
use beamsight_unwinder::native::TableChunk;
use beamsight_unwinder::registers::Registers;
use beamsight_unwinder::{Chunk, CodeCache, Fault, Fingerprints, Walk, WalkConfig, Workspace};

/// The state of a walk, which eBPF keeps in its maps. It is large, so callers use one walker for many stacks of a VM.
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
        walk.record.header.serial = config.serial;
        walk.record.header.time_ns = now_ns();
        Self {
            config,
            walk,
            chunk: Box::new([0; _]),
            code_cache: Box::new(CodeCache::EMPTY),
            fingerprints: Box::new(Fingerprints::EMPTY),
        }
    }

    /// Dates the walks that follow to now. What a walker has cached of the VM's code is checked against that date.
    pub fn restart_clock(&mut self) {
        self.walk.record.header.time_ns = now_ns();
    }

    /// Walks the stack of a native thread that has these registers. A register that is not known must be 0.
    pub fn thread(
        &mut self,
        memory: &dyn Memory,
        native: &NativeCode,
        registers: Registers,
        thread_pointer: u64,
    ) -> RawSample {
        self.walk.registers = registers;
        let first = self.walk.begin::<WalkMemory>(&self.config, now_ns(), 0, 0);
        self.workspace().finish(first, &WalkMemory { memory, native: Some(native), thread_pointer });
        self.record()
    }

    /// The registers of the frame at which the last walk through C code ended.
    pub(crate) fn last_registers(&self) -> Registers {
        self.walk.registers
    }

    /// Walks the stack of the process whose structure is at `address`, from the state that the VM saved for it.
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

/// Adapts a target's [`Memory`] to the trait through which the unwinder reads.
pub struct WalkMemory<'a> {
    memory: &'a dyn Memory,
    native: Option<&'a NativeCode>,
    thread_pointer: u64,
}

impl<'a> WalkMemory<'a> {
    /// With no unwind tables and no thread pointer. That is enough for any part of the walk that does not unwind C.
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self { memory, native: None, thread_pointer: 0 }
    }
}

impl beamsight_unwinder::Memory for WalkMemory<'_> {
    fn read_words(&self, address: u64, into: &mut [u64]) -> Result<(), Fault> {
        self.memory.read(address, object::pod::bytes_of_slice_mut(into)).map_err(|_| {
            // The kernel's helper also zeroes the buffer when it fails.
            into.fill(0);
            Fault
        })
    }

    fn thread_pointer(&self) -> Result<u64, Fault> {
        Ok(self.thread_pointer)
    }

    fn table_chunk(&self, index: u32) -> Option<&TableChunk> {
        self.native?.table_chunk(index as usize)
    }
}
