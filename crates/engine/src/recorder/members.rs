//! VMs as they join and leave a recording, and a sampler that has room for them.

use super::Recorder;
use crate::attached::AttachedVm;
use crate::discovery::Discovery;
use crate::sampler::{Capacity, Sampler, Trigger};
use beamsight_process::clock::now_ns;
use beamsight_process::{Error, Result};
use beamsight_process::{LiveProcess, Target};
use beamsight_runtime::Probe;
use beamsight_runtime::Vm;
use std::time::Duration;

impl Recorder {
    pub(super) fn add(&mut self, target: LiveProcess, attached: Box<dyn Vm>) -> Result<()> {
        let mut vm = prepare(target, attached, self.attached, &mut self.messages);
        vm.read_mappings(&mut self.libraries);
        self.messages.push(announcement(&vm));
        self.attached += 1;
        self.end_blocks_of_fork(vm.target.pid);
        self.vms.push(vm);
        self.admit(self.vms.len() - 1, true)
    }

    pub(super) fn leave_out(&mut self, why: Error) {
        self.left_out += 1;
        self.messages.push(format!("note: a VM is left out: {why}"));
    }

    /// Has a VM sampled as it now is. Where VMs come and go, one for which there is no room costs only itself.
    pub(super) fn admit(&mut self, index: usize, is_new: bool) -> Result<()> {
        let Capacity { targets, table_chunks } = self.sampler.capacity;
        let outcome = if self.vms.len() <= targets && self.libraries.chunks_used() <= table_chunks {
            self.describe(index, is_new)
        } else {
            match self.larger_sampler() {
                Ok(larger) => return self.replace_sampler(larger),
                Err(error) => Err(error),
            }
        };
        match outcome {
            Err(error) if self.discovery.is_some() => {
                self.remove(index);
                self.libraries.withdraw_from(self.sampler.uploaded);
                self.leave_out(error);
                Ok(())
            }
            other => other,
        }
    }

    /// For a VM that is gone. One that has run `exec`, as `bundle exec` does, is taken up again if it is still a VM.
    pub(super) fn release(&mut self, index: usize) -> Result<()> {
        let AttachedVm { mut target, os_process, .. } = self.remove(index);
        if let Some(discovery) = &mut self.discovery {
            discovery.look_again(&target);
            discovery.hurry_all_forks();
        }
        let successor = self.discovery.is_none().then(|| self.registry.attach(&mut target));
        match successor {
            Some(Ok(attached)) if self.sampler.walks.contains(&attached.info().walk) => {
                return self.add(target, attached);
            }
            _ if target.is_gone() => self.messages.push(format!("The VM exited ({})", os_process.details())),
            _ => self.messages.push(format!("The VM has become {} by exec ({})", target.name(), os_process.details())),
        }
        Ok(())
    }

    /// Whether the kernel samples a Ruby's forks by that Ruby's description. A uprobe has to be set in each process.
    fn follows_forks(&self) -> bool {
        self.discovery.is_some() && self.tracer.as_ref().is_none_or(|it| matches!(it.request.probe, Probe::Syscalls(_)))
    }

    /// A new VM may have been sampled as a fork so far. Its blocked threads are about to be read from `/proc`, and
    /// would then count twice.
    fn end_blocks_of_fork(&mut self, pid: u32) {
        if self.sampler.trigger == Trigger::LeavingCpu {
            self.drain();
            self.enter_open_blocks(0..self.vms.len(), Duration::ZERO);
            self.blocks.forget_fork(pid);
        }
    }

    pub(super) fn hurry_outgrown_forks(&mut self) {
        for pid in self.vms.iter_mut().flat_map(|vm| vm.forks.outgrown.drain()) {
            self.discovery.iter_mut().for_each(|discovery| discovery.hurry_fork(pid));
        }
    }

    fn remove(&mut self, index: usize) -> AttachedVm {
        self.sampler.remove(self.vms[index].serial);
        // Its last records may be behind those of others. The bound is for when those never end.
        (0..16).all(|_| self.drain());
        self.close_windows();
        self.enter_open_blocks(index..index + 1, Duration::ZERO);
        let vm = self.vms.remove(index);
        self.blocks.forget(&vm);
        self.tracer.iter_mut().for_each(|tracer| tracer.disarm(vm.serial, &mut self.sampler));
        vm
    }

    /// `enter` tells the kernel about one VM.
    pub(super) fn start_sampler(&mut self, enter: fn(&mut Self, usize, bool) -> Result<()>) -> Result<()> {
        self.stop_ns = None;
        match &self.budget {
            Some(budget) => self.sampler.start_within(budget)?,
            None => self.sampler.start()?,
        }
        // Those that cannot be followed are still counted.
        if self.discovery.is_some() {
            self.sampler.follow_forks()?;
            // A new sampler knows none of those that are running.
            self.discovery.iter_mut().for_each(Discovery::hurry_all_forks);
        }
        // From the last, since one that cannot be sampled may be taken out.
        (0..self.vms.len()).rev().try_for_each(|index| enter(self, index, true))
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

    /// Unless it `is_final`, another sampler follows.
    fn halt_sampler(&mut self, is_final: bool) {
        self.sampler.stop();
        if self.stop_ns.is_none() && !self.follows_forks() {
            self.late_forks += self.sampler.forks();
        }
        let stop_ns = *self.stop_ns.get_or_insert_with(now_ns);
        while self.drain() {}
        self.close_windows();
        if let Some(tracer) = &mut self.tracer {
            let events = tracer.end_open_calls(&mut self.profile.frames, self.start_ns, is_final.then_some(stop_ns));
            events.iter().for_each(|event| event.add_to(&mut self.profile, None));
            tracer.disarm_all(&mut self.sampler);
        }
        self.count_lost();
    }

    /// Tells the kernel about a VM.
    fn describe(&mut self, index: usize, is_new: bool) -> Result<()> {
        let follows_forks = self.follows_forks();
        let vm = &mut self.vms[index];
        self.sampler.upload(self.libraries.chunks_from(self.sampler.uploaded))?;
        self.sampler.support.check(vm.target.pid, vm.symbolizer.vm.info())?;
        self.sampler.describe(&vm.target, &vm.walk_config())?;
        if is_new && follows_forks && vm.symbolizer.vm.info().forks_workers {
            self.discovery.iter_mut().for_each(|discovery| discovery.note_forks_followed(vm.target.pid));
        }
        if is_new {
            self.inherit_blocks(index);
        }
        Ok(())
    }

    /// The old one goes on sampling while it loads.
    fn larger_sampler(&self) -> Result<Sampler> {
        let Capacity { targets, table_chunks } = self.sampler.capacity;
        let room = |had: usize, needed: usize| if needed > had { 2 * needed } else { had };
        let capacity = Capacity {
            targets: room(targets, self.vms.len()),
            table_chunks: room(table_chunks, self.libraries.chunks_mapped()),
        };
        Sampler::load(self.sampler.trigger, capacity, self.sampler.walks.clone(), self.sampler.transport)
    }

    fn replace_sampler(&mut self, larger: Sampler) -> Result<()> {
        self.halt_sampler(false);
        self.note_gap();
        self.libraries.compact();
        (self.sampler, self.lost_before) = (larger, self.profile.lost);
        self.start_sampler(Self::describe)?;
        self.arm(false)?;
        self.open_window()
    }
}

pub(super) fn prepare(
    target: LiveProcess,
    mut attached: Box<dyn Vm>,
    serial: u64,
    messages: &mut Vec<String>,
) -> AttachedVm {
    messages.extend(attached.take_notices().into_iter().map(|notice| format!("note: {notice}")));
    AttachedVm::new(target, attached, serial)
}

pub(super) fn announcement(vm: &AttachedVm) -> String {
    format!("Attached to {} ({})", vm.os_process.runtime, vm.os_process.details())
}
