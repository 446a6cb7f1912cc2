//! What a caller asks a recorder to record.

use crate::sampler::{Budget, Hook, Trigger};
use crate::trace::Request;
use crate::wall::WallOptions;
use beamsight_profile::Measure;

/// Samples for each second of CPU time, unless the user says otherwise.
pub const DEFAULT_FREQUENCY: u32 = 99;

/// A trace takes no samples, but every profile states a period. This gives one of a millisecond.
const NOMINAL_TRACE_FREQUENCY: u32 = 1000;

/// Which VMs to record.
pub enum Scope {
    /// Exactly these processes, each of which must be a VM.
    Pids(Vec<u32>),
    /// The VMs among these processes and their descendants, present and future.
    Below(Vec<u32>),
    /// Every VM on the machine, present and future.
    All,
}

/// What to record.
#[derive(Clone)]
pub enum Mode {
    /// CPU time, with this many samples for each second of it.
    Cpu(u32),
    /// The same with no large DWARF, which takes tens of MiB and a tenth of a second for each file.
    LeanCpu(u32),
    /// The time that elapses for each process, whether it runs or waits. The timer has this frequency.
    Wall(u32, WallOptions),
    /// The time for which threads are blocked. Waits that the kernel cannot see are polled for this many times a
    /// second.
    OffCpu(u32, Budget),
    /// The events that probes see.
    Trace(Request, Budget),
}

impl Mode {
    /// [`Self::OffCpu`] if `off_cpu` is set, and otherwise [`Self::Cpu`]. See [`Budget::max_overhead`].
    pub fn sampling(frequency: u32, off_cpu: bool, max_overhead: Option<f64>) -> Self {
        if off_cpu { Self::OffCpu(frequency, Budget::new(max_overhead)) } else { Self::Cpu(frequency) }
    }

    /// The limit on what the recording may cost its targets. Sampling CPU time needs none, since the frequency bounds
    /// its cost.
    pub fn budget(&self) -> Option<&Budget> {
        match self {
            Self::Cpu(_) | Self::LeanCpu(_) | Self::Wall(..) => None,
            Self::OffCpu(_, budget) | Self::Trace(_, budget) => Some(budget),
        }
    }

    pub(super) fn trace_request(&self) -> Option<&Request> {
        match self {
            Self::Trace(request, _) => Some(request),
            Self::Cpu(_) | Self::LeanCpu(_) | Self::Wall(..) | Self::OffCpu(..) => None,
        }
    }

    pub(super) fn trigger(&self) -> Trigger {
        match self {
            Self::Cpu(frequency) | Self::LeanCpu(frequency) | Self::Wall(frequency, _) => Trigger::Timer(*frequency),
            Self::OffCpu(..) => Trigger::LeavingCpu,
            Self::Trace(request, _) => Trigger::Probe(Hook::of(&request.probe), request.threshold),
        }
    }

    pub(super) fn measure(&self) -> Measure {
        match self {
            Self::Cpu(_) | Self::LeanCpu(_) => Measure::Cpu,
            Self::Wall(..) => Measure::Wall,
            Self::OffCpu(..) => Measure::Blocked,
            Self::Trace(request, _) => request.probe.measure(),
        }
    }

    pub(super) fn period_ns(&self) -> u64 {
        let frequency = match self {
            Self::Cpu(frequency) | Self::LeanCpu(frequency) | Self::Wall(frequency, _) | Self::OffCpu(frequency, _) => {
                *frequency
            }
            Self::Trace(..) => NOMINAL_TRACE_FREQUENCY,
        };
        1_000_000_000 / u64::from(frequency.max(1))
    }
}
