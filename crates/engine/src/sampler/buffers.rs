//! Carries records from the kernel to user space: through one ring buffer, or before Linux 5.8 through a perf buffer
//! for each CPU.

use super::Trigger;
use super::hotplug::{online_cpus, unless_offline};
use super::object::BpfObject;
use aya::maps::perf::{PerfEvent, PerfEventArray, PerfEventArrayBuffer};
use aya::maps::{MapData, RingBuf};
use beamsight_process::{Failed, Privilege, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

/// One drain of a ring buffer takes at most this many, so that a caller who has fallen behind still sees its deadline.
const RECORDS_PER_DRAIN: usize = 4096;

/// How often perf buffers are drained at the least. They are not waited on, since they would wake us for every sample.
const PERF_BUFFER_INTERVAL: Duration = Duration::from_millis(10);

/// The room for each hertz of a timer: half a second of samples of 4 KiB, which is a stack of about 230 frames.
const BYTES_PER_HERTZ: u32 = 2048;
const MIN_BYTES_PER_CPU: u32 = 256 << 10;
const MAX_BYTES_PER_CPU: u32 = 8 << 20;

/// CPUs are seldom all in such deep stacks at once, so the ring buffer has one CPU's room for this many CPUs.
const CPUS_PER_SHARE: u32 = 4;
const MIN_SHARES: u32 = 2;
const MIN_RING_BYTES: u32 = 1 << 20;
const MAX_RING_BYTES: u32 = 32 << 20;

/// The room that one CPU's records need. A trigger that is no timer has no known rate, and gets the most.
pub(super) fn bytes_per_cpu(trigger: Trigger) -> u32 {
    let frequency = if let Trigger::Timer(frequency) = trigger { frequency } else { u32::MAX };
    frequency.saturating_mul(BYTES_PER_HERTZ).clamp(MIN_BYTES_PER_CPU, MAX_BYTES_PER_CPU).next_power_of_two()
}

/// The size of the ring buffer that all `cpus` share.
pub(super) fn ring_bytes(bytes_per_cpu: u32, cpus: usize) -> u32 {
    let shares = (cpus as u32 / CPUS_PER_SHARE).max(MIN_SHARES);
    bytes_per_cpu.saturating_mul(shares).clamp(MIN_RING_BYTES, MAX_RING_BYTES).next_power_of_two()
}

/// How records are to reach user space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// A ring buffer if the kernel has them, and otherwise perf buffers.
    Best,
    /// Perf buffers on any kernel, so that they can be checked on a new one.
    PerfBuffers,
}

pub(super) enum Buffers {
    Ring(RingBuf<MapData>),
    PerCpu(PerfBuffers),
}

pub(super) struct PerfBuffers {
    array: PerfEventArray<MapData>,
    /// The size of each buffer.
    pages: usize,
    by_cpu: BTreeMap<u32, PerfEventArrayBuffer<MapData>>,
    /// The old buffers of CPUs that went offline and came back, until their last records have been drained.
    replaced: Vec<PerfEventArrayBuffer<MapData>>,
}

impl Buffers {
    pub fn open(object: &mut BpfObject, bytes_per_cpu: u32) -> Result<Self> {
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

    /// See [`super::Sampler::wait`].
    pub fn wait(&self, others: Vec<BorrowedFd>, mut timeout: Duration) {
        let mut sources = others;
        match self {
            // A ring buffer is readable whenever it is not empty, but it wakes a sleeper only when eBPF asks for that.
            Self::Ring(ring) => sources.push(ring.as_fd()),
            Self::PerCpu(_) => timeout = timeout.min(PERF_BUFFER_INTERVAL),
        }
        let mut sources: Vec<_> = sources.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // Whatever ended the wait, a signal included, the caller looks at everything again.
        let _ = poll(&mut sources, Timespec::try_from(timeout).ok().as_ref());
    }

    /// See [`super::Sampler::drain`].
    pub fn drain(&mut self, mut take: impl FnMut(&[u8])) -> bool {
        match self {
            Self::Ring(ring) => (0..RECORDS_PER_DRAIN).all(|_| ring.next().map(|record| take(&record)).is_some()),
            Self::PerCpu(PerfBuffers { by_cpu, replaced, .. }) => {
                for buffer in replaced.iter_mut().chain(by_cpu.values_mut()) {
                    buffer.for_each(|event| {
                        // The kernel's events for lost samples are ignored, since the programs count those themselves.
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
