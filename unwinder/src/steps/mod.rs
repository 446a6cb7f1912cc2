//! The steps of a walk. In the kernel each is one program, which tail-calls the next.
//!
//! A walk starts with `Native`, unless the sample is in the VM's own code, and ends with `Emit`. In between come:
//!
//! - for an Erlang VM, `Locate` (or `Suspended`), `Identify`, `Scan`, `Place` and `Label`;
//! - for a Ruby, `Enter`, `Gather` and `Fingerprint`.
//!
//! A step with more work than one program can do names itself as the next step, and continues from its cursor.

mod beam;
mod native;
mod ruby;

use crate::registers::{PROCESS, Registers};
use crate::{Chunk, CodeCache, Fingerprints, Memory, Step, Walk, WalkConfig, WalkKind};

/// The memory that a walk works in. In the kernel each part is a map value.
pub struct Workspace<'a> {
    pub walk: &'a mut Walk,
    pub chunk: &'a mut Chunk,
    pub config: &'a WalkConfig,
    pub code_cache: &'a mut CodeCache,
    pub fingerprints: &'a mut Fingerprints,
}

impl Workspace<'_> {
    /// Runs one step, and says which is next.
    #[inline(always)]
    pub fn run<M: Memory>(&mut self, step: Step, memory: &M) -> Step {
        let Self { walk, chunk, config, code_cache: ranges, fingerprints } = self;
        let vm = &config.vm.beam;
        walk.programs += 1;
        match step {
            Step::Native if native::unwind(walk, &config.mappings, memory) => Step::Native,
            Step::Native => config.kind.first_step(),
            Step::Locate => beam::locate(walk, vm, ranges, memory),
            Step::Suspended => {
                beam::locate_suspended(walk, &vm.structures, ranges, walk.registers.tracked[PROCESS], memory)
            }
            Step::Identify => beam::identify(walk, &vm.structures, memory),
            Step::Scan => beam::scan(walk, chunk, memory),
            Step::Place => match beam::place(walk, vm, ranges, fingerprints, memory) {
                Step::Emit => beam::after_stack::<M>(walk),
                more => more,
            },
            Step::Label => beam::copy_label(walk, &vm.structures, memory),
            Step::Enter => ruby::enter(walk, &config.vm.ruby, memory),
            Step::Gather => ruby::gather(walk, &config.vm.ruby, chunk, memory),
            Step::Fingerprint => ruby::fingerprint_frames(walk, &config.vm.ruby.code, fingerprints, memory),
            Step::Emit => Step::Emit,
        }
    }

    /// Walks the Erlang process or Ruby thread at `address` from its saved state alone.
    pub fn walk_suspended<M: Memory>(&mut self, address: u64, memory: &M) {
        self.walk.registers = Registers::default();
        self.walk.begin::<M>(self.config, self.walk.record.header.time_ns, 0, 0);
        let Self { walk, config, code_cache: ranges, .. } = self;
        let step = match config.kind {
            WalkKind::Native => Step::Emit,
            WalkKind::Beam => beam::locate_suspended(walk, &config.vm.beam.structures, ranges, address, memory),
            WalkKind::Ruby => ruby::enter_suspended(walk, &config.vm.ruby, address, memory),
        };
        self.finish(step, memory);
    }

    /// Runs every step from `step` on, as the chain of programs does in the kernel. Returns how many programs the whole
    /// walk would take there, including the one that emits the record.
    pub fn finish<M: Memory>(&mut self, mut step: Step, memory: &M) -> u64 {
        while step != Step::Emit {
            step = self.run(step, memory);
        }
        self.walk.programs + 1
    }
}
