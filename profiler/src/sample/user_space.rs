//! The walk that eBPF runs, run from outside on a thread, an Erlang process or a Ruby thread that is not running.

use super::{Raw, now_ns};
use crate::native::Libraries;
use crate::target::Source;
use beamsight_unwinder::beam::Ranges;
use beamsight_unwinder::native::TableChunk;
use beamsight_unwinder::registers::Registers;
use beamsight_unwinder::{Chunk, Fault, Fingerprints, Memory, Subject, Walk, Workspace};

pub(crate) struct Walker {
    subject: Box<Subject>,
    walk: Box<Walk>,
    chunk: Box<Chunk>,
    ranges: Box<Ranges>,
    fingerprints: Box<Fingerprints>,
}

impl Walker {
    pub fn new(subject: Box<Subject>) -> Self {
        let mut walk = Box::new(Walk::new());
        (walk.record.header.serial, walk.record.header.time_ns) = (subject.serial, now_ns());
        let (ranges, fingerprints) = (Box::new(Ranges::EMPTY), Box::new(Fingerprints::EMPTY));
        Self { subject, walk, chunk: Box::new([0; _]), ranges, fingerprints }
    }

    /// What the kernel would send for a thread with these registers. Those that are not known are 0.
    pub fn thread(
        &mut self,
        memory: &dyn Source,
        libraries: &Libraries,
        registers: Registers,
        thread_pointer: u64,
    ) -> Raw {
        self.walk.registers = registers;
        let first = self.walk.begin::<Outside>(&self.subject, now_ns(), 0, 0);
        self.workspace().finish(first, &Outside { memory, libraries: Some(libraries), thread_pointer });
        self.record()
    }

    /// The registers of the frame at which the last walk through C code ended.
    pub fn last_registers(&self) -> Registers {
        self.walk.registers
    }

    pub fn process(&mut self, memory: &dyn Source, address: u64) -> Raw {
        self.workspace().walk_suspended(address, &Outside::new(memory));
        self.record()
    }

    fn workspace(&mut self) -> Workspace<'_> {
        let Self { subject, walk, chunk, ranges, fingerprints } = self;
        Workspace { walk, chunk, subject, ranges, fingerprints }
    }

    fn record(&self) -> Raw {
        Raw::new(self.walk.record.header, &self.walk.record.words).unwrap_or_default()
    }
}

pub(crate) struct Outside<'a> {
    memory: &'a dyn Source,
    libraries: Option<&'a Libraries>,
    thread_pointer: u64,
}

impl<'a> Outside<'a> {
    /// For what needs only memory.
    pub fn new(memory: &'a dyn Source) -> Self {
        Self { memory, libraries: None, thread_pointer: 0 }
    }
}

impl Memory for Outside<'_> {
    fn read_words(&self, address: u64, into: &mut [u64]) -> Result<(), Fault> {
        self.memory.read(address, object::pod::bytes_of_slice_mut(into)).ok_or_else(|| {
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
