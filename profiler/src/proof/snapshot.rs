//! The memory that some walks of a real VM read, so that they can be run again anywhere.

use super::Inspector;
use crate::beam::{self, Description};
use crate::profile::Frames;
use crate::resolve::Resolver;
use crate::sample::Walker;
use crate::target::{Image, Source};
use beamsight_unwinder::registers::{Registers, TRACKED};
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::collections::BTreeMap;

/// Samples in JIT code. Those in C would need the VM's unwind tables too.
#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    vm: Description,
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
    live: Option<&'a dyn Source>,
}

impl Source for Words<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        let mut known = self.known.borrow_mut();
        let mut bytes = Vec::new();
        for at in (address / 8 * 8..address.checked_add(into.len() as u64)?).step_by(8) {
            if let Some(live) = self.live {
                known.insert(at, live.word(at, 0)?);
            }
            bytes.extend(known.get(&at)?.to_le_bytes());
        }
        into.copy_from_slice(bytes.get(address as usize % 8..)?.get(..into.len())?);
        Some(())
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

impl Snapshot {
    /// Of the VM that `inspector` is attached to.
    pub fn new(inspector: &mut Inspector) -> Self {
        Self { vm: Description::of(&inspector.resolver.beam().vm), samples: Vec::new() }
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
    pub(super) fn moments(&self, apart: usize) -> impl Iterator<Item = (impl Source + use<>, Registers)> {
        (0..self.samples.len()).step_by(apart).map(|last| {
            let (memory, (pc, sp, tracked)) = (Words::default(), self.samples[last].registers);
            self.samples[..=last].iter().for_each(|sample| memory.apply(sample));
            (memory, Registers { pc, sp, tracked })
        })
    }

    /// The last sample's memory, in ascending runs, and its registers.
    pub(super) fn last(&self) -> Option<(Vec<Image>, Registers)> {
        let (memory, (pc, sp, tracked)) = (Words::default(), self.samples.last()?.registers);
        self.samples.iter().for_each(|sample| memory.apply(sample));
        let words = Vec::from_iter(memory.known.into_inner());
        let runs = words
            .chunk_by(|first, second| first.0 + 8 == second.0)
            .map(|run| Image { start: run[0].0, bytes: run.iter().flat_map(|(_, word)| word.to_le_bytes()).collect() });
        Some((runs.collect(), Registers { pc, sp, tracked }))
    }

    pub(super) fn resolver(&self, memory: &dyn Source) -> Option<Resolver> {
        Some(Resolver::new(Box::new(beam::Resolver::new(self.vm.attach(memory)?)), Default::default()))
    }

    pub(super) fn stack(&self, memory: &dyn Source, registers: Registers) -> Option<Vec<String>> {
        let mut resolver = self.resolver(memory)?;
        let mut frames = Frames::default();
        let raw = Walker::new(resolver.describe()).thread(memory, &Default::default(), registers, 0);
        let stack = resolver.resolve(&raw, memory, &mut frames);
        Some(stack.frames.iter().map(|&frame| frames.get(frame).name.to_string()).collect())
    }
}
