//! The way from the kernel to user space: one ring buffer, or before Linux 5.8 a perf buffer for each CPU.

use super::Trigger;
use super::hotplug::{online_cpus, unless_offline};
use super::object::Object;
use aya::maps::perf::{PerfEvent, PerfEventArray, PerfEventArrayBuffer};
use aya::maps::{MapData, RingBuf};
use beamsight_process::Privilege;
use beamsight_process::{Failed, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

/// One drain takes no more, so that a caller who has fallen behind still sees its deadline.
const RECORDS_PER_DRAIN: usize = 4096;

/// Room for half a second of samples of 4 KiB, which is a stack of about 230 frames.
pub(super) fn bytes_per_cpu(trigger: Trigger) -> u32 {
    let frequency = if let Trigger::Timer(frequency) = trigger { frequency } else { u32::MAX };
    frequency.saturating_mul(2048).clamp(256 << 10, 8 << 20).next_power_of_two()
}

/// CPUs share it, and are seldom all in such stacks.
pub(super) fn ring_bytes(bytes_per_cpu: u32, cpus: usize) -> u32 {
    bytes_per_cpu.saturating_mul((cpus as u32 / 4).max(2)).clamp(1 << 20, 32 << 20).next_power_of_two()
}

/// How records are to reach user space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// A ring buffer if the kernel has them.
    Best,
    PerfBuffers,
}

pub(super) enum Buffers {
    Ring(RingBuf<MapData>),
    PerCpu(PerfBuffers),
}

pub(super) struct PerfBuffers {
    array: PerfEventArray<MapData>,
    pages: usize,
    by_cpu: BTreeMap<u32, PerfEventArrayBuffer<MapData>>,
    /// Those that have been replaced, until their last records are drained.
    replaced: Vec<PerfEventArrayBuffer<MapData>>,
}

impl Buffers {
    pub fn open(object: &mut Object, bytes_per_cpu: u32) -> Result<Self> {
        if object.has_ring_buffer {
            return object.take_map("SAMPLES").map(Self::Ring);
        }
        let array = object.take_map("SAMPLES")?;
        let pages = bytes_per_cpu as usize / procfs::page_size() as usize;
        let mut buffers = Self::PerCpu(PerfBuffers { array, pages, by_cpu: BTreeMap::new(), replaced: Vec::new() });
        online_cpus()?.into_iter().try_for_each(|cpu| buffers.open_on(cpu))?;
        Ok(buffers)
    }

    /// Replaces the perf buffer of one CPU, unless it is offline. A ring buffer serves any CPU as it is.
    pub fn open_on(&mut self, cpu: u32) -> Result<()> {
        if let Self::PerCpu(PerfBuffers { array, pages, by_cpu, replaced }) = self {
            let opened = unless_offline(array.open(cpu, Some(*pages)));
            if let Some(buffer) = opened.or_denied("open a perf buffer", Privilege::PerfEvents)? {
                replaced.extend(by_cpu.insert(cpu, buffer));
            }
        }
        Ok(())
    }

    pub fn wait(&self, others: Vec<BorrowedFd>, mut timeout: Duration) {
        let mut sources = others;
        match self {
            // It counts as readable whenever it is not empty, but wakes a sleeper only when the program asks.
            Self::Ring(ring) => sources.push(ring.as_fd()),
            // These would wake us for every sample.
            Self::PerCpu(_) => timeout = timeout.min(Duration::from_millis(10)),
        }
        let mut sources: Vec<_> = sources.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // Whatever ended the wait, a signal included, the caller looks at everything again.
        let _ = poll(&mut sources, Timespec::try_from(timeout).ok().as_ref());
    }

    pub fn drain(&mut self, mut take: impl FnMut(&[u8])) -> bool {
        match self {
            Self::Ring(ring) => (0..RECORDS_PER_DRAIN).all(|_| ring.next().map(|record| take(&record)).is_some()),
            Self::PerCpu(PerfBuffers { by_cpu, replaced, .. }) => {
                for buffer in replaced.iter_mut().chain(by_cpu.values_mut()) {
                    buffer.for_each(|event| {
                        // The programs count lost samples themselves.
                        if let PerfEvent::Sample { head, tail } = event {
                            take(&[head, tail].concat());
                        }
                    });
                }
                replaced.clear();
                false
            }
        }
    }
}
