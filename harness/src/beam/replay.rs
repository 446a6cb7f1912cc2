//! The memory that some walks of a real VM read, so that they can be run again anywhere.

use crate::inspector::Inspector;
use beamsight_beam::BeamVm;
use beamsight_beam::attach::SavedVm;
use beamsight_process::{Image, Memory, ReadError};
use beamsight_profile::Frames;
use beamsight_runtime::Symbolizer;
use beamsight_runtime::Walker;
use beamsight_unwinder::registers::{Registers, TRACKED};
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::collections::BTreeMap;

/// Samples in JIT code. Those in C would need the VM's unwind tables too.
#[derive(Serialize, Deserialize)]
pub struct Replay {
    vm: SavedVm,
    samples: Vec<Sample>,
}

#[derive(Serialize, Deserialize)]
struct Sample {
    registers: (u64, u64, [u64; TRACKED]),
    /// Runs of words that are new or have changed since the last sample: an address, and the words in hex.
    memory: Vec<(u64, String)>,
}

/// Words by their address. What `live` has for them is taken in as it is read.
#[derive(Default)]
struct Words<'a> {
    known: RefCell<BTreeMap<u64, u64>>,
    live: Option<&'a dyn Memory>,
}

impl Memory for Words<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError> {
        let mut known = self.known.borrow_mut();
        let mut bytes = Vec::new();
        let end = address.checked_add(into.len() as u64).ok_or(ReadError::NotCopied)?;
        for at in (address / 8 * 8..end).step_by(8) {
            if let Some(live) = self.live {
                known.insert(at, live.word(at, 0).ok_or(ReadError::NotCopied)?);
            }
            bytes.extend(known.get(&at).ok_or(ReadError::NotCopied)?.to_le_bytes());
        }
        let wanted = bytes.get(address as usize % 8..).and_then(|rest| rest.get(..into.len()));
        into.copy_from_slice(wanted.ok_or(ReadError::NotCopied)?);
        Ok(())
    }
}

impl Words<'_> {
    fn apply(&self, sample: &Sample) {
        for (start, run) in &sample.memory {
            let words = run.split(' ').filter_map(|word| u64::from_str_radix(word, 16).ok());
            self.known.borrow_mut().extend((*start..).step_by(8).zip(words));
        }
    }
}

impl Replay {
    /// Of the VM that `inspector` is attached to.
    pub fn new(inspector: &Inspector) -> Self {
        Self { vm: SavedVm::of(&inspector.names.vm), samples: Vec::new() }
    }

    /// Adds a sample of a thread that is stopped.
    pub fn add(&mut self, inspector: &Inspector, registers: Registers) -> Option<()> {
        let (before, now) = (Words::default(), Words { live: Some(&inspector.target), ..Words::default() });
        self.samples.iter().for_each(|sample| before.apply(sample));
        self.stack(&now, registers)?;

        let mut changed = Vec::from_iter(now.known.into_inner());
        changed.retain(|(address, word)| before.known.borrow().get(address) != Some(word));
        let text = |run: &[(u64, u64)]| run.iter().map(|(_, word)| format!("{word:x}")).collect::<Vec<_>>().join(" ");
        let memory =
            changed.chunk_by(|first, second| first.0 + 8 == second.0).map(|run| (run[0].0, text(run))).collect();
        self.samples.push(Sample { registers: (registers.pc, registers.sp, registers.tracked), memory });
        Some(())
    }

    /// Each sample's frames, root first.
    pub fn replay(&self) -> Option<Vec<Vec<String>>> {
        let memory = Words::default();
        let replay = |sample: &Sample| {
            let (pc, sp, tracked) = sample.registers;
            memory.apply(sample);
            self.stack(&memory, Registers { pc, sp, tracked })
        };
        self.samples.iter().map(replay).collect()
    }

    /// The memory and the registers of samples that are this far apart.
    pub(crate) fn moments(&self, apart: usize) -> impl Iterator<Item = (impl Memory + use<>, Registers)> {
        (0..self.samples.len()).step_by(apart).map(|last| {
            let (memory, (pc, sp, tracked)) = (Words::default(), self.samples[last].registers);
            self.samples[..=last].iter().for_each(|sample| memory.apply(sample));
            (memory, Registers { pc, sp, tracked })
        })
    }

    /// The last sample's memory, in ascending runs, and its registers.
    pub(crate) fn last(&self) -> Option<(Vec<Image>, Registers)> {
        let (memory, (pc, sp, tracked)) = (Words::default(), self.samples.last()?.registers);
        self.samples.iter().for_each(|sample| memory.apply(sample));
        let words = Vec::from_iter(memory.known.into_inner());
        let runs = words
            .chunk_by(|first, second| first.0 + 8 == second.0)
            .map(|run| Image { start: run[0].0, bytes: run.iter().flat_map(|(_, word)| word.to_le_bytes()).collect() });
        Some((runs.collect(), Registers { pc, sp, tracked }))
    }

    pub(crate) fn symbolizer(&self, memory: &dyn Memory) -> Option<Symbolizer> {
        Some(Symbolizer::new(Box::new(BeamVm::new(self.vm.restore(memory)?)), Default::default()))
    }

    pub(crate) fn stack(&self, memory: &dyn Memory, registers: Registers) -> Option<Vec<String>> {
        let mut symbolizer = self.symbolizer(memory)?;
        let mut frames = Frames::default();
        let raw = Walker::new(symbolizer.walk_config()).thread(memory, &Default::default(), registers, 0);
        let stack = symbolizer.resolve(&raw, memory, &mut frames);
        Some(stack.frames.iter().map(|&frame| frames.get(frame).name.to_string()).collect())
    }
}
