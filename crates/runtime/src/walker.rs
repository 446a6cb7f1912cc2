//! Runs the same stack walk as eBPF does, from user space.
//!
//! No event reports a stack that is not running: that of a blocked thread, or of a process that its VM has scheduled
//! out. This walks such stacks through [`Memory`], and those of the threads that the ptrace sampler has stopped. It gives
//! the record that the kernel would have sent.

use crate::RawSample;
use beamsight_native::{NativeCode, UnwindTables};
use beamsight_process::Memory;
use beamsight_process::clock::now_ns;
use beamsight_unwinder::native::TableChunk;
use beamsight_unwinder::record::Fork;
use beamsight_unwinder::registers::{AARCH64_GENERAL, Registers};
use beamsight_unwinder::{Chunk, CodeCache, Fault, Fingerprints, Walk, WalkConfig, Workspace};

/// A thread that has been stopped while it ran, with all its registers.
pub struct StoppedThread {
    pub id: u32,
    pub registers: Registers,
    /// See [`Walk::general_registers`].
    pub general_registers: [u64; AARCH64_GENERAL],
    pub thread_pointer: u64,
    /// Set if its process is a fork of the VM, which is walked by the VM's config.
    pub fork: Fork,
}

/// What eBPF keeps in its maps. It is large, so one serves many walks, which may be of different VMs.
pub struct WalkState {
    walk: Box<Walk>,
    chunk: Box<Chunk>,
    code_cache: Box<CodeCache>,
    fingerprints: Box<Fingerprints>,
}

impl Default for WalkState {
    fn default() -> Self {
        Self {
            walk: Box::new(Walk::new()),
            chunk: Box::new([0; _]),
            code_cache: Box::new(CodeCache::EMPTY),
            fingerprints: Box::new(Fingerprints::EMPTY),
        }
    }
}

impl WalkState {
    /// Walks the stack of `thread`, which can then run again. [`Self::record`] has the result.
    pub fn stopped_thread(
        &mut self,
        config: &WalkConfig,
        memory: &dyn Memory,
        tables: &UnwindTables,
        thread: &StoppedThread,
    ) {
        self.walk.record.header.serial = config.serial;
        self.walk.record.header.fork = thread.fork;
        self.walk.registers = thread.registers;
        self.walk.general_registers = thread.general_registers;
        let first = self.walk.begin::<WalkMemory>(config, now_ns(), thread.id, 0);
        let memory = WalkMemory { memory, tables: Some(tables), thread_pointer: thread.thread_pointer };
        self.workspace(config).finish(first, &memory);
    }

    fn workspace<'a>(&'a mut self, config: &'a WalkConfig) -> Workspace<'a> {
        let Self { walk, chunk, code_cache, fingerprints } = self;
        Workspace { walk, chunk, config, code_cache, fingerprints }
    }

    /// The record of the last walk.
    pub fn record(&self) -> RawSample {
        RawSample::new(self.walk.record.header, &self.walk.record.words).unwrap_or_default()
    }
}

/// Walks many stacks of one VM.
pub struct Walker {
    config: Box<WalkConfig>,
    state: WalkState,
}

impl Walker {
    pub fn new(config: Box<WalkConfig>) -> Self {
        let mut walker = Self { config, state: WalkState::default() };
        walker.state.walk.record.header.serial = walker.config.serial;
        walker.restart_clock();
        walker
    }

    /// Dates the walks that follow to now. What a walker has cached of the VM's code is checked against that date.
    pub fn restart_clock(&mut self) {
        self.state.walk.record.header.time_ns = now_ns();
    }

    /// Walks the stack of a native thread that has these registers. A register that is not known must be 0.
    pub fn thread(
        &mut self,
        memory: &dyn Memory,
        native: &NativeCode,
        registers: Registers,
        thread_pointer: u64,
    ) -> RawSample {
        let thread =
            StoppedThread { id: 0, registers, general_registers: [0; _], thread_pointer, fork: Fork::default() };
        self.state.stopped_thread(&self.config, memory, &native.unwind_tables(), &thread);
        self.state.record()
    }

    /// The registers of the frame at which the last walk through C code ended.
    pub(crate) fn last_registers(&self) -> Registers {
        self.state.walk.registers
    }

    /// Walks the stack of the process whose structure is at `address`, from the state that the VM saved for it.
    pub fn process(&mut self, memory: &dyn Memory, address: u64) -> RawSample {
        self.state.workspace(&self.config).walk_suspended(address, &WalkMemory::new(memory));
        self.state.record()
    }
}

/// Adapts a target's [`Memory`] to the trait through which the unwinder reads.
pub struct WalkMemory<'a> {
    memory: &'a dyn Memory,
    tables: Option<&'a UnwindTables>,
    thread_pointer: u64,
}

impl<'a> WalkMemory<'a> {
    /// With no unwind tables and no thread pointer. That is enough for any part of the walk that does not unwind C.
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self { memory, tables: None, thread_pointer: 0 }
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
        self.tables?.chunk(index as usize)
    }
}
