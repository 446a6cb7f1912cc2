//! The recorder's part in a trace: having the tracer set its probes, and handing over what they saw.

use super::Recorder;
use crate::sampler::Sampler;
use crate::trace::{Event, Totals, Tracer};
use beamsight_process::clock::now_ns;
use beamsight_process::{Error, ErrorKind, Result, Target};
use beamsight_profile::overlap;
use std::ops::Range;

impl Recorder {
    /// Why the newest VM could not be traced, if no VM has ever had its probes.
    pub fn trace_failure(&self) -> Option<&str> {
        self.tracer.as_ref()?.failure()
    }

    /// The events of a trace since the last call. They are in the profile too.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.tracer.as_mut().map(|tracer| std::mem::take(&mut tracer.events)).unwrap_or_default()
    }

    /// Stops a trace, and returns what the kernel counted for each function.
    pub fn take_totals(&mut self) -> Vec<Totals> {
        self.stop_sampler();
        let mut all = self.tracer.as_mut().map(Tracer::take_totals).unwrap_or_default();
        let windows = self.windows();
        let from_start =
            |span: &Range<u64>| span.start.saturating_sub(self.start_ns)..span.end.saturating_sub(self.start_ns);
        for totals in &mut all {
            // A function was traced only while it had its turn and a window was open.
            totals.spans = overlap(&Vec::from_iter(totals.spans.iter().map(from_start)), &windows);
        }
        all
    }

    /// Sets the probes in every VM, and fails if any VM cannot take them. For the start of a trace of named pids.
    pub(super) fn arm_or_fail(&mut self) -> Result<()> {
        let Some((tracer, sampler)) = self.tracer.as_mut().zip(self.sampler.ebpf_mut()) else { return Ok(()) };
        self.vms.iter_mut().try_for_each(|vm| tracer.arm(vm, sampler))
    }

    /// Sets or moves the probes in every VM, unless the budget has them out. For a VM that cannot take them yet the
    /// user gets a note, and a later call tries again.
    pub(super) fn arm_where_possible(&mut self) -> Result<()> {
        if !self.sampler.ebpf().is_some_and(Sampler::takes_probes) {
            return Ok(());
        }
        for index in 0..self.vms.len() {
            let Some((tracer, sampler)) = self.tracer.as_mut().zip(self.sampler.ebpf_mut()) else { break };
            if let Err(error) = tracer.arm(&mut self.vms[index], sampler) {
                self.go_on_without_probes(index, error)?;
            }
        }
        Ok(())
    }

    /// Decides whether the trace survives a failure to set a probe in one VM, and returns the error if not.
    ///
    /// It survives if the VM only lacks what is to be traced. It also survives a refusal by the kernel, if VMs are
    /// being discovered and some VM has had its probes.
    pub(super) fn go_on_without_probes(&mut self, index: usize, error: Error) -> Result<()> {
        let vm = &self.vms[index];
        let tracer = self.tracer.as_mut().filter(|_| !vm.target.is_gone());
        let Some((tracer, sampler)) = tracer.zip(self.sampler.ebpf_mut()) else { return Ok(()) };
        if error.kind() != ErrorKind::Untraceable {
            if self.discovery.is_none() || !tracer.has_probed {
                return Err(error);
            }
            tracer.retry_later(vm.serial, sampler);
        }
        if tracer.is_new_message(vm, &error.to_string()) {
            self.messages.push(format!("note: {error}; trying again as it runs"));
        }
        Ok(())
    }

    /// Has the tracer check the calls that have not returned. The kernel's buffer must have been drained.
    pub(super) fn sweep_open_calls(&mut self) {
        // Sweeps stop at the deadline, so that the calls that were under way then are reported as still open.
        let goes_on = self.budget.as_ref().is_some_and(|budget| !budget.control.has_ended(now_ns()));
        if let Some((tracer, sampler)) = self.tracer.as_mut().filter(|_| goes_on).zip(self.sampler.ebpf_mut()) {
            let Self { vms, profile, start_ns, .. } = self;
            for event in tracer.sweep(vms, sampler, &mut profile.frames, *start_ns) {
                event.add_to(profile, None);
            }
        }
    }
}
