//! Follows CPUs that come online during a recording.
//!
//! A perf event cannot be opened on a CPU that is offline, and an event whose CPU goes offline stays dead when the CPU
//! comes back. So eBPF counts the steps by which each CPU changes its state, and a CPU whose count has moved gets new
//! events. That also catches a CPU that went and came back between two polls, as in a suspend.

use super::Sampler;
use super::object::BpfObject;
use beamsight_process::{Failed, Result};
use beamsight_unwinder::interface::Counter;

/// The state of each CPU that this machine can ever have.
pub(super) struct Cpus {
    /// By the CPU's id: its count of steps when its events were last opened.
    steps: Vec<u64>,
}

impl Cpus {
    pub fn new() -> Result<Self> {
        let possible = aya::util::nr_cpus().map_err(|(_, error)| error).or_cannot("list the possible CPUs")?;
        Ok(Self { steps: vec![0; possible] })
    }

    /// One more than the highest id that a CPU can have.
    pub fn possible(&self) -> u32 {
        self.steps.len() as u32
    }
}

pub(super) fn online_cpus() -> Result<Vec<u32>> {
    aya::util::online_cpus().map_err(|(_, error)| error).or_cannot("list the online CPUs")
}

/// Has eBPF count the steps. No change is missed if CPUs are listed, and their events opened, only after this.
pub(super) fn start_counting(object: &mut BpfObject) -> Result<()> {
    let program = if object.has_ring_buffer { "hotplug_ring_buffer" } else { "hotplug_perf_buffer" };
    object.keep_on_tracepoint(program, "cpuhp_exit")
}

/// Turns the failure to open an event on a CPU that is offline into `None`.
pub(super) fn unless_offline<T, E: std::error::Error + 'static>(opened: Result<T, E>) -> Result<Option<T>, E> {
    match opened {
        Err(error) if beamsight_process::errno(&error) == Some(libc::ENODEV) => Ok(None),
        other => other.map(Some),
    }
}

impl Sampler {
    /// Opens the events of each CPU that has changed its state since the last call.
    pub(super) fn follow_cpus(&mut self) {
        let Ok(steps) = self.counters.get(&(Counter::HotplugSteps as u32), 0) else { return };
        for (cpu, &steps) in steps.iter().enumerate() {
            if std::mem::replace(&mut self.cpus.steps[cpu], steps) != steps
                && let Err(error) = self.reopen(cpu as u32)
            {
                let notice = format!("CPU {cpu} came online, and is not sampled: {error}");
                if !self.notices.contains(&notice) {
                    self.notices.push(notice);
                }
            }
        }
    }

    fn reopen(&mut self, cpu: u32) -> Result<()> {
        tracing::debug!(cpu, "a CPU has come online or gone offline");
        self.buffers.open_on(cpu)?;
        self.timers.open_on(cpu)
    }
}
