//! The sweeps of one VM, and the facts that they give.

use super::calls;
use crate::attached::AttachedVm;
use crate::dump::Waiting;
use crate::memory::{Depth, Reader, Watch};
use crate::sweep::{Meanwhile, ProcessReader};
use beamsight_diagnosis::Facts;
use beamsight_diagnosis::facts::{Calls, Holder, Memory};
use beamsight_process::{Result, Target};
use beamsight_profile::{Frames, Origin, Process, printable};
use beamsight_runtime::Vm;
use beamsight_runtime::accounting::Accounting;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

/// A VM this young may not have made its tables yet, so they are looked for again.
const STARTING: Duration = Duration::from_secs(60);

/// Turns an origin into what may be kept of it.
pub type Shown = Rc<dyn Fn(&Origin) -> Origin>;

pub(super) struct Observer<T> {
    pub vm: AttachedVm<T>,
    pub frames: Frames,
    /// The zero of the facts' times.
    pub start: Instant,
    start_unix_ns: u64,
    processes: ProcessReader,
    /// `None` if the runtime cannot tell who holds its memory.
    accounting: Option<Result<Box<dyn Accounting>>>,
    watch: Watch,
    calls: Vec<Calls>,
    /// As it was last looked into. What is inside a holder cannot be read once the VM has exited.
    described: Memory,
    /// If there is one, the names of the VM and of its processes go through it.
    pub shown: Option<Shown>,
}

impl<T: Target> Observer<T> {
    pub fn new(target: T, attached: Box<dyn Vm>) -> Result<Self> {
        let mut vm = AttachedVm::new(target, attached, 0);
        let (processes, accounting) = (ProcessReader::new(&vm)?, vm.symbolizer.vm.accounting(&vm.target));
        let (frames, watch, calls, described) = Default::default();
        let mut observer = Self {
            vm,
            frames,
            start: Instant::now(),
            start_unix_ns: 0,
            processes,
            accounting,
            watch,
            calls,
            described,
            shown: None,
        };
        observer.restart_clock();
        Ok(observer)
    }

    /// There must not have been any sweep yet.
    pub fn restart_clock(&mut self) {
        (self.start, self.start_unix_ns) =
            (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64);
    }

    pub fn has_accounting(&self) -> bool {
        matches!(self.accounting, Some(Ok(_)))
    }

    /// Whether more sweeps are not needed to tell what grows.
    pub fn has_trend(&self) -> bool {
        !self.has_accounting() || self.watch.history.is_long_enough()
    }

    /// Calls `meanwhile` outside any sweep.
    pub fn lend(&mut self, meanwhile: Meanwhile<T>) {
        meanwhile(&mut self.vm, &mut self.processes, &mut self.frames);
    }

    fn with_reader<R>(
        &mut self,
        meanwhile: Meanwhile<T>,
        read: impl FnOnce(&mut Watch, &mut Reader<T>) -> Option<R>,
    ) -> Option<R> {
        let Self { vm, processes, frames, watch, accounting: Some(Ok(accounting)), .. } = self else { return None };
        read(
            watch,
            &mut Reader {
                vm,
                processes,
                accounting: &mut **accounting,
                frames,
                meanwhile: &mut |vm, reader, frames| meanwhile(vm, reader, frames),
            },
        )
    }

    /// A sweep fails only if the VM has exited, which the caller sees for itself.
    pub fn sweep_memory(&mut self, depth: Depth, meanwhile: Meanwhile<T>) {
        if !self.watch.has_totals() && self.vm.target.lifetime() < STARTING {
            self.accounting =
                self.vm.symbolizer.vm.accounting(&self.vm.target).filter(Result::is_ok).or(self.accounting.take());
        }
        let time = self.start.elapsed();
        self.with_reader(meanwhile, |watch, reader| watch.sweep(reader, time, depth).ok());
    }

    /// See [`Watch::trace_growing`].
    pub fn trace_growing(&mut self) {
        let time = self.start.elapsed();
        self.with_reader(&mut |_, _, _| {}, |watch, reader| {
            watch.trace_growing(reader, time);
            Some(())
        });
    }

    pub fn sweep_calls(&mut self, meanwhile: Meanwhile<T>) {
        let (time, wanted) = (self.start.elapsed(), self.watch.longest_queues());
        self.vm.symbolizer.vm.catch_up(&self.vm.target);
        let waiting = Waiting::read(&mut self.vm, &mut self.processes, &mut self.frames, &wanted, meanwhile);
        if let Some(mut waiting) = waiting.ok().filter(|_| !self.vm.target.is_gone()) {
            waiting.rows.rename(|names| self.show(Some(names.clone())).process.unwrap_or_default());
            let names = calls::Names {
                table: &*self.processes.table,
                frames: &self.frames,
                info: self.vm.symbolizer.vm.info(),
            };
            self.calls.push(Calls { time: time.as_secs_f64(), ..calls::summarise(&waiting, &wanted, names) });
        }
    }

    fn show(&self, process: Option<Process>) -> Origin {
        let origin = Origin { os_process: self.vm.os_process.clone(), process, ..Origin::default() };
        self.shown.as_ref().map(|shown| shown(&origin)).unwrap_or(origin)
    }

    /// Keeps only recent sweeps, and at most so many of each kind. Drops what is cached of the VM's code, too.
    pub fn forget(&mut self, since: Duration, memory_sweeps: usize, call_sweeps: usize) {
        self.watch.history.thin_out(since, memory_sweeps);
        self.calls.drain(..self.calls.len().saturating_sub(call_sweeps));
        if self.frames.0.len() > 10_000 {
            self.vm.forget_frames();
            self.vm.symbolizer.vm.tidy(&self.vm.target);
            self.frames = Frames::default();
        }
    }

    /// Those that need no sweep.
    pub fn blank_facts(&self) -> Facts {
        Facts {
            vm: (*self.show(None).os_process).clone(),
            host: printable(&rustix::system::uname().nodename().to_string_lossy()),
            start_unix_ns: self.start_unix_ns,
            has_global_lock: self.vm.symbolizer.vm.info().has_global_lock,
            ..Facts::default()
        }
    }

    /// Looks into the largest holders, and returns all that the sweeps have given.
    pub fn facts(&mut self) -> Facts {
        let mut facts = Facts { calls: self.calls.clone(), ..self.blank_facts() };
        if let Some(Err(error)) = &self.accounting {
            facts.missing.push(format!("Who holds the memory: {error}."));
        }
        if let Some((mut memory, counters, missing)) =
            self.with_reader(&mut |_, _, _| {}, |watch, reader| watch.facts(reader))
        {
            if self.vm.target.is_gone() {
                self.restore_last_contents(&mut memory);
            }
            self.described = memory.clone();
            (facts.memory, facts.counters) = (Some(memory), counters);
            facts.missing.extend(missing);
        }
        facts
    }

    /// Gives `memory` what was last read from inside its holders.
    fn restore_last_contents(&self, memory: &mut Memory) {
        memory.atom_pattern.clone_from(&self.described.atom_pattern);
        for holder in &mut memory.processes {
            let is_same =
                |it: &&Holder| it.who.pid == holder.who.pid && (it.who.pid.is_some() || it.who.name == holder.who.name);
            if let Some(Holder { who, shapes, queued_share, .. }) = self.described.processes.iter().find(is_same) {
                (holder.who, holder.shapes, holder.queued_share) = (who.clone(), shapes.clone(), *queued_share);
            }
        }
    }
}
