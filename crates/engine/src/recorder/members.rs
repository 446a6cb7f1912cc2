//! VMs as they join and leave a recording, and a sampler that has room for them.
//!
//! eBPF maps cannot grow. When the VMs or their unwind tables no longer fit, a larger sampler is loaded while the old
//! one goes on, and then takes its place.

use super::{Recorder, SampleSource};
use crate::attached::AttachedVm;
use crate::discovery::FoundVm;
use crate::sampler::{Capacity, Sampler, refusal_of_ebpf};
use beamsight_process::clock::now_ns;
use beamsight_process::{Error, Result, Target};
use beamsight_runtime::Probe;
use std::time::Duration;

/// How many batches of records are drained before a VM is removed. Its last records may be behind those of other VMs,
/// which may never stop coming.
const MAX_DRAINS_BEFORE_REMOVAL: usize = 16;

/// Why the kernel is given a VM's config.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Admission {
    /// The sampler does not know the VM yet.
    New,
    /// The VM has changed, as by loading a library.
    Update,
}

impl Recorder {
    /// Releases each VM that is gone, and gives the kernel a new config for each that has changed.
    pub(super) fn refresh_vms(&mut self) -> Result<()> {
        // From the last, since a VM may be removed.
        for index in (0..self.vms.len()).rev() {
            if self.vms[index].target.is_gone() {
                self.release(index)?;
            } else if self.vms[index].refresh(&mut self.libraries) {
                self.admit(index, Admission::Update)?;
            }
        }
        Ok(())
    }

    pub(super) fn add_discovered_vms(&mut self) -> Result<()> {
        let forks_with_own_code = self.vms.iter_mut().flat_map(|vm| vm.forks.with_own_code.drain());
        for pid in forks_with_own_code {
            if let Some(discovery) = &mut self.discovery {
                discovery.stop_deferring_fork(pid);
            }
        }
        let Some(discovery) = &mut self.discovery else { return Ok(()) };
        for found in discovery.poll(&mut self.libraries) {
            match found {
                Ok(found) => self.add(found)?,
                Err(error) => self.leave_out(error),
            }
        }
        Ok(())
    }

    fn add(&mut self, found: FoundVm) -> Result<()> {
        let mut vm = prepare(found, self.attached, &mut self.messages);
        vm.read_mappings(&mut self.libraries);
        self.messages.push(announcement(&vm));
        self.attached += 1;
        self.end_blocks_of_fork(vm.target.pid);
        self.vms.push(vm);
        self.admit(self.vms.len() - 1, Admission::New)
    }

    /// Counts a VM that was discovered and cannot be recorded, and tells the user why.
    pub(super) fn leave_out(&mut self, why: Error) {
        tracing::debug!(error = &why as &dyn std::error::Error, "a VM is left out");
        self.left_out += 1;
        self.messages.push(format!("note: a VM is left out: {why}"));
    }

    /// Has the kernel sample a VM as it now is, with a larger sampler if need be. If VMs are being discovered, a
    /// failure only leaves this VM out, and the recording goes on.
    pub(super) fn admit(&mut self, index: usize, admission: Admission) -> Result<()> {
        let is_full = |sampler: &&Sampler| {
            self.vms.len() > sampler.capacity.targets || self.libraries.chunks_used() > sampler.capacity.table_chunks
        };
        let outcome = match self.sampler.ebpf().filter(is_full).map(|full| self.load_larger_sampler(full)) {
            None => self.send_config(index, admission),
            Some(Ok(larger)) => return self.replace_sampler(larger),
            Some(Err(error)) => Err(error),
        };
        match outcome {
            Err(error) if self.discovery.is_some() => {
                self.remove(index);
                if let Some(sampler) = self.sampler.ebpf() {
                    self.libraries.withdraw_from(sampler.uploaded);
                }
                self.leave_out(error);
                Ok(())
            }
            other => other,
        }
    }

    /// Removes a VM that has exited or has run `exec`. If its process is a VM again, as after Ruby's `bundle exec`, it
    /// is attached to anew: here if the user named it, and otherwise by discovery.
    fn release(&mut self, index: usize) -> Result<()> {
        let AttachedVm { mut target, os_process, .. } = self.remove(index);
        tracing::debug!(pid = target.pid, "a VM has exited or run exec");
        let successor = match &mut self.discovery {
            Some(discovery) => {
                discovery.recheck_after_exec(&target);
                // The kernel no longer has the config by which it sampled this VM's forks.
                discovery.stop_deferring_forks();
                None
            }
            None => self.registry.attach(&mut target).ok(),
        };
        if let Some(vm) = successor.filter(|vm| self.sampler.ebpf().is_none_or(|it| it.walks.contains(&vm.info().walk)))
        {
            return self.add(FoundVm { target, vm });
        }
        self.messages.push(
            if target.is_gone() && !target.has_exited() && self.discovery.is_some() && target.program().is_some() {
                format!("The VM has run exec ({})", os_process.details())
            } else if target.is_gone() {
                format!("The VM exited ({})", os_process.details())
            } else {
                format!("The VM has become {} by exec ({})", target.name(), os_process.details())
            },
        );
        Ok(())
    }

    /// Whether the sampler records a VM's forks from their start, by that VM's config. It cannot do so for uprobes and
    /// breakpoints, which have to be set in each process.
    fn follows_forks(&self) -> bool {
        let needs_no_own_probes = self.tracer.as_ref().is_none_or(|it| matches!(it.request.probe, Probe::Syscalls(_)));
        self.discovery.is_some() && needs_no_own_probes
    }

    /// Stops recording a VM, and adds what is left of it to the profile.
    fn remove(&mut self, index: usize) -> AttachedVm {
        self.sampler.remove(self.vms[index].serial);
        for _ in 0..MAX_DRAINS_BEFORE_REMOVAL {
            if !self.drain() {
                break;
            }
        }
        self.close_windows();
        self.add_open_blocks(index..index + 1, Duration::ZERO);
        let mut vm = self.vms.remove(index);
        if let Some(wall) = &mut self.wall {
            wall.remove(&mut vm, &mut self.profile.frames);
        }
        self.blocks.forget(&vm);
        vm.assign_packages(&mut self.profile);
        if let Some((tracer, sampler)) = self.tracer.as_mut().zip(self.sampler.ebpf_mut()) {
            tracer.disarm(vm.serial, sampler);
        }
        vm
    }

    /// Starts a sampler that has just been loaded, and tells it about each VM by calling `enter` with the VM's index.
    pub(super) fn start_sampler(&mut self, enter: fn(&mut Self, usize, Admission) -> Result<()>) -> Result<()> {
        self.stop_ns = None;
        match self.budget.as_ref().zip(self.sampler.ebpf_mut()) {
            Some((budget, sampler)) => sampler.start_within(budget)?,
            None => self.sampler.start().map_err(refusal_of_ebpf)?,
        }
        if let Some((discovery, sampler)) = self.discovery.as_mut().zip(self.sampler.ebpf_mut()) {
            // Even where forks cannot be recorded this way, the kernel counts them for the note in `stop_sampler`.
            sampler.follow_forks()?;
            // A new sampler knows none of the forks that are running already.
            discovery.stop_deferring_forks();
        }
        // From the last, since a VM that cannot be sampled may be removed.
        (0..self.vms.len()).rev().try_for_each(|index| enter(self, index, Admission::New))
    }

    /// Ends the recording. Calling it again changes nothing.
    pub fn stop_sampler(&mut self) {
        self.halt_sampler(true);
        let forks = std::mem::take(&mut self.late_forks);
        if forks > 0 {
            self.messages.push(format!(
                "note: {forks} forks got their probes only some 20 ms after their start, or exited before that"
            ));
        }
    }

    /// Stops the sampler, and takes in all that it still has. Unless the halt `is_final`, another sampler follows.
    fn halt_sampler(&mut self, is_final: bool) {
        if is_final && self.stop_ns.is_none() {
            self.tick(true, None);
        }
        self.sampler.stop();
        if self.stop_ns.is_none() && !self.follows_forks() {
            self.late_forks += self.sampler.ebpf().map_or(0, Sampler::forks);
        }
        let stop_ns = *self.stop_ns.get_or_insert_with(now_ns);
        while self.drain() {}
        self.finish_chains(u64::MAX);
        self.close_windows();
        if let Some((tracer, sampler)) = self.tracer.as_mut().zip(self.sampler.ebpf_mut()) {
            for event in tracer.end_open_calls(&mut self.profile.frames, self.start_ns, is_final.then_some(stop_ns)) {
                event.add_to(&mut self.profile, None);
            }
            tracer.disarm_all(sampler);
        }
        self.update_losses();
    }

    /// Gives the kernel a VM's config, and any unwind tables that it lacks. The sampler must have room for them.
    fn send_config(&mut self, index: usize, admission: Admission) -> Result<()> {
        let vm = &self.vms[index];
        let (pid, info) = (vm.target.pid, vm.symbolizer.vm.info());
        let follows_forks = self.follows_forks() && info.forks_workers;
        match &mut self.sampler {
            SampleSource::Ebpf(sampler) => {
                sampler.upload(self.libraries.chunks_from(sampler.uploaded))?;
                sampler.support.check(pid, info).map_err(refusal_of_ebpf)?;
                sampler.set_config(&vm.target, &vm.walk_config())?;
            }
            SampleSource::Ptrace(sampler) => sampler.set_config(vm, follows_forks)?,
        }
        tracing::debug!(
            pid,
            serial = vm.serial,
            table_chunks = self.libraries.chunks_used(),
            "gave the sampler a VM's config"
        );
        self.admit_to_wall(index, admission)?;
        if admission == Admission::New {
            if let Some(discovery) = self.discovery.as_mut().filter(|_| follows_forks) {
                discovery.note_forks_followed(pid);
            }
            self.inherit_blocks(index);
        }
        Ok(())
    }

    /// Loads a sampler with twice the room that is needed, of whatever has run out. The old one samples meanwhile.
    fn load_larger_sampler(&self, full: &Sampler) -> Result<Sampler> {
        let Capacity { targets, table_chunks } = full.capacity;
        let room = |had: usize, needed: usize| if needed > had { 2 * needed } else { had };
        let capacity = Capacity {
            targets: room(targets, self.vms.len()),
            table_chunks: room(table_chunks, self.libraries.chunks_mapped()),
        };
        tracing::debug!(capacity = ?full.capacity, "the sampler is full");
        Sampler::load(full.trigger, capacity, full.walks.clone(), full.transport)
    }

    fn replace_sampler(&mut self, larger: Sampler) -> Result<()> {
        self.halt_sampler(false);
        self.note_gap();
        self.libraries.compact();
        self.lost_by_earlier_samplers = self.profile.lost;
        self.sampler = SampleSource::Ebpf(larger.into());
        self.start_sampler(Self::send_config)?;
        self.align_timers();
        self.arm_where_possible()?;
        self.open_window()
    }
}

/// Gives a VM its serial number, and adds what attaching found out to `messages`.
pub(super) fn prepare(FoundVm { target, mut vm }: FoundVm, serial: u64, messages: &mut Vec<String>) -> AttachedVm {
    messages.extend(vm.take_notices().into_iter().map(|notice| format!("note: {notice}")));
    AttachedVm::new(target, vm, serial)
}

/// The line that tells the user of a VM that they did not name.
pub(super) fn announcement(vm: &AttachedVm) -> String {
    format!("Attached to {} ({})", vm.os_process.runtime, vm.os_process.details())
}
