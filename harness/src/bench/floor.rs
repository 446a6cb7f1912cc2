//! Runs the program of `unwinder-ebpf/src/bin/floor.rs` on the profiler's own kind of timer.

use crate::supply::root;
use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{HashMap, MapData, RingBuf};
use aya::programs::PerfEvent;
use beamsight_engine::sampler::Timers;
use beamsight_offsets::Arch;

/// Where `cargo xtask ebpf` leaves it, in the cache.
const OBJECT: &str = "build-ebpf/bpfel-unknown-none/release/floor";

pub(super) struct Floor {
    samples: RingBuf<MapData>,
    _timers: Timers,
}

impl Floor {
    pub fn start(pid: u32, frequency: u32) -> Result<Self> {
        let mut object = Ebpf::load_file(root().join(OBJECT))?;
        HashMap::<_, u32, u32>::try_from(object.map_mut("TARGETS").context("it has no targets")?)?.insert(pid, 0, 0)?;
        let program = object.program_mut(&format!("floor_{}", Arch::HOST)).context("it has no program")?;
        let program: &mut PerfEvent = program.try_into()?;
        program.load()?;
        let timers = Timers::on_cpu_clock(program.fd()?, frequency)?;
        Ok(Self { samples: object.take_map("SAMPLES").context("it has no buffer")?.try_into()?, _timers: timers })
    }

    /// Keeps its buffer from filling up. Returns how many samples that had.
    pub fn discard(&mut self) -> usize {
        std::iter::from_fn(|| self.samples.next().map(drop)).count()
    }
}
