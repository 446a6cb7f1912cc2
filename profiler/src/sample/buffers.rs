//! The way from the kernel to user space: one ring buffer, or before Linux 5.8 a perf buffer for each CPU.

use super::Trigger;
use super::object::Object;
use crate::error::{Failed, Result};
use aya::maps::perf::{PerfEvent, PerfEventArray, PerfEventArrayBuffer};
use aya::maps::{MapData, RingBuf};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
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

pub(super) enum Buffers {
    Ring(RingBuf<MapData>),
    PerCpu(Vec<PerfEventArrayBuffer<MapData>>),
}

impl Buffers {
    pub fn open(object: &mut Object, cpus: &[u32], bytes_per_cpu: u32) -> Result<Self> {
        if object.has_ring_buffer {
            return object.take_map("SAMPLES").map(Self::Ring);
        }
        let mut array: PerfEventArray<MapData> = object.take_map("SAMPLES")?;
        let pages = bytes_per_cpu as usize / procfs::page_size() as usize;
        let buffers = cpus.iter().map(|&cpu| array.open(cpu, Some(pages)).or_cannot("open a perf buffer"));
        buffers.collect::<Result<_>>().map(Self::PerCpu)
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
            Self::PerCpu(buffers) => {
                for buffer in buffers {
                    buffer.for_each(|event| {
                        // The programs count lost samples themselves.
                        if let PerfEvent::Sample { head, tail } = event {
                            take(&[head, tail].concat());
                        }
                    });
                }
                false
            }
        }
    }
}
