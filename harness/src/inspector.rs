//! The profiler's walk and naming, run in user space on an Erlang VM's thread that the caller has stopped.

use crate::checks::Fault;
use crate::faults;
use anyhow::{Context as _, Result};
use beamsight_beam::BeamVm;
use beamsight_beam::attach::SavedVm;
use beamsight_native::Libraries;
use beamsight_offsets::Field;
use beamsight_process::{LiveProcess, Target};
use beamsight_profile::{Frame, Frames};
use beamsight_runtime::{Context, Symbolizer, Walker};
use beamsight_unwinder::Stop;
use beamsight_unwinder::registers::Registers;
use std::any::Any;

pub struct Inspector {
    pub(crate) target: LiveProcess,
    symbolizer: Symbolizer,
    libraries: Libraries,
    /// A second attachment, which names single addresses.
    pub(crate) names: BeamVm,
    frames: Frames,
}

impl Inspector {
    /// Needs no eBPF. `fault` breaks [`Self::walk`].
    pub fn attach(pid: u32, fault: Option<Fault>) -> Result<Self> {
        let mut target = LiveProcess::open(pid)?;
        let vm = faults::runtimes(fault, &Default::default()).attach(&mut target)?;
        let names: Box<dyn Any> = beamsight::runtimes().attach(&mut target)?;
        let names = *names.downcast().ok().context("it is no Erlang VM")?;
        let symbolizer = Symbolizer::new(vm, target.mappings()?);
        Ok(Self { target, symbolizer, libraries: Libraries::default(), names, frames: Frames::default() })
    }

    /// Breaks [`Self::frame_at`], by moving a field after it has been validated.
    pub fn shift_offset(&mut self, field: Field, bytes: u32) -> Result<()> {
        let mut saved = SavedVm::of(&self.names.vm);
        saved.offsets.entry(field).and_modify(|offset| *offset += bytes);
        self.names = BeamVm::new(saved.restore(&self.target).context("the JIT's own code cannot be read")?);
        Ok(())
    }

    /// The function that holds `address`, with the line that a call there has.
    pub fn frame_at(&mut self, address: u64) -> Option<Frame> {
        let Symbolizer { native, mappings, .. } = &self.symbolizer;
        let context = &mut Context { memory: &self.target, mappings, native, frames: &mut self.frames };
        self.names.frame_at(address, context).map(|frame| self.frames.get(frame).clone())
    }

    /// The stack of the thread that has these registers, root first, and why it is less than whole.
    pub fn walk(&mut self, registers: Registers) -> (Vec<Frame>, Option<Stop>) {
        self.symbolizer.native.update(&self.target, &self.symbolizer.mappings, &mut self.libraries);
        let raw =
            Walker::new(self.symbolizer.walk_config()).thread(&self.target, &self.symbolizer.native, registers, 0);
        let stack = self.symbolizer.resolve(&raw, &self.target, &mut self.frames);
        (stack.frames.iter().map(|&frame| self.frames.get(frame).clone()).collect(), stack.stop)
    }
}
