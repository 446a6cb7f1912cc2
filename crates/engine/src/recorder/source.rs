//! The recorder's source of records: eBPF, or ptrace. These methods are those that both have.

use crate::ptrace::{PtraceSampler, StopControl};
use crate::sampler::{Beat, Sampler, Transport};
use beamsight_process::Result;
use beamsight_runtime::RawSample;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

/// How a caller wants samples to be taken.
#[derive(Clone)]
pub enum Method {
    Ebpf(Transport),
    /// It serves only the modes that have a timer and no budget.
    Ptrace(Arc<StopControl>),
}

impl Default for Method {
    fn default() -> Self {
        Self::Ebpf(Transport::Best)
    }
}

/// See [`Sampler`] for what each method does.
pub enum SampleSource {
    Ebpf(Box<Sampler>),
    Ptrace(PtraceSampler),
}

impl SampleSource {
    /// Probes and `--off-cpu` have only this.
    pub fn ebpf(&self) -> Option<&Sampler> {
        if let Self::Ebpf(sampler) = self { Some(sampler) } else { None }
    }

    pub(super) fn ebpf_mut(&mut self) -> Option<&mut Sampler> {
        if let Self::Ebpf(sampler) = self { Some(sampler) } else { None }
    }

    pub fn start(&mut self) -> Result<()> {
        match self {
            Self::Ebpf(sampler) => sampler.start()?,
            Self::Ptrace(sampler) => sampler.start(),
        }
        Ok(())
    }

    pub fn stop(&mut self) {
        match self {
            Self::Ebpf(sampler) => sampler.stop(),
            Self::Ptrace(sampler) => sampler.stop(),
        }
    }

    pub(super) fn remove(&mut self, serial: u64) {
        match self {
            Self::Ebpf(sampler) => sampler.remove(serial),
            Self::Ptrace(sampler) => sampler.remove(serial),
        }
    }

    pub(super) fn align_timers(&self) -> Option<Beat> {
        match self {
            Self::Ebpf(sampler) => sampler.align_timers(),
            Self::Ptrace(sampler) => Some(sampler.beat),
        }
    }

    pub(super) fn wait(&mut self, others: Vec<BorrowedFd>, timeout: Duration) {
        match self {
            Self::Ebpf(sampler) => sampler.wait(others, timeout),
            Self::Ptrace(sampler) => sampler.wait(others, timeout),
        }
    }

    pub fn drain(&mut self, take: impl FnMut(&RawSample)) -> bool {
        match self {
            Self::Ebpf(sampler) => return sampler.drain(take),
            Self::Ptrace(sampler) => sampler.drain(take),
        }
        false
    }

    pub(super) fn lost(&self) -> u64 {
        match self {
            Self::Ebpf(sampler) => sampler.lost(),
            Self::Ptrace(sampler) => sampler.lost(),
        }
    }

    pub(super) fn take_notices(&mut self) -> Vec<String> {
        match self {
            Self::Ebpf(sampler) => std::mem::take(&mut sampler.notices),
            Self::Ptrace(sampler) => sampler.take_notices(),
        }
    }

    /// When the budget's present window began. `None` between windows, or if there is no budget.
    pub(super) fn window_since_ns(&self) -> Option<u64> {
        self.ebpf()?.window_since_ns()
    }
}
