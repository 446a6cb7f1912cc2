//! The processes that the tracer samples: each VM, and its young forks, which are walked by its config as in eBPF.

use super::newcomers::{Newcomer, Newcomers};
use super::threads::Threads;
use beamsight_native::UnwindTables;
use beamsight_process::LiveProcess;
use beamsight_process::clock::now_ns;
use beamsight_unwinder::WalkConfig;
use beamsight_unwinder::record::Fork;
use std::collections::BTreeMap;

/// The user is told if more than one in this many of a VM's periods on a CPU has no sample, and at least this many.
const MISSED_DIVISOR: u64 = 5;
const LEAST_MISSED: u64 = 100;

/// What the walk needs of a VM.
pub(super) struct Vm {
    pub config: Box<WalkConfig>,
    pub tables: UnwindTables,
    /// Whether the user has chosen its forks too.
    pub follows_forks: bool,
}

pub(super) struct Target {
    pub process: LiveProcess,
    /// That of the VM that it is, or is a fork of.
    pub serial: u64,
    /// For a fork: when it was found.
    forked_ns: Option<u64>,
    pub is_our_child: bool,
    pub threads: Threads,
    pub samples: u64,
    /// How often in a row it could not be stopped.
    pub refusals: u32,
}

impl Target {
    fn new(process: LiveProcess, serial: u64, forked_ns: Option<u64>, period_ns: u64) -> Self {
        let (threads, is_our_child) = (Threads::new(&process, period_ns), process.parent() == Some(std::process::id()));
        Self { process, serial, forked_ns, is_our_child, threads, samples: 0, refusals: 0 }
    }

    /// What a record of one of its threads says of it.
    pub fn fork(&self, thread: u32) -> Fork {
        let fork = |forked_ns| Fork { forked_ns, pid: self.process.pid.into(), own_thread: thread.into() };
        self.forked_ns.map(fork).unwrap_or_default()
    }

    /// False for a fork that has exited, or has run `exec`.
    pub fn fits_its_vm(&self) -> bool {
        self.forked_ns.is_none() || self.process.is_fork()
    }

    /// A note, if much of its CPU time is in no sample.
    pub fn gaps(&self) -> Option<String> {
        let (pid, used) = (self.process.pid, self.threads.periods_used());
        let missed = used.saturating_sub(self.samples);
        let percent = (missed >= LEAST_MISSED && missed > used / MISSED_DIVISOR).then(|| 100 * missed / used)?;
        Some(format!(
            "{percent}% of the CPU time of process {pid} is in no sample: it went to threads that ended at once, or to moments when beamsight could not look"
        ))
    }
}

#[derive(Default)]
pub(super) struct Targets {
    /// By serial number.
    pub vms: BTreeMap<u64, Vm>,
    pub by_pid: BTreeMap<u32, Target>,
    newcomers: Newcomers,
}

impl Targets {
    /// Adds a VM, which may have been a fork so far, or replaces the config of the one that has this serial number.
    pub fn set(&mut self, process: LiveProcess, vm: Vm, period_ns: u64) {
        let serial = vm.config.serial;
        if self.vms.insert(serial, vm).is_none() {
            self.by_pid.insert(process.pid, Target::new(process, serial, None, period_ns));
        }
    }

    /// Removes a VM and its forks.
    pub fn remove(&mut self, serial: u64) -> Vec<Target> {
        self.vms.remove(&serial);
        self.by_pid.extract_if(.., |_, target| target.serial == serial).map(|(_, target)| target).collect()
    }

    /// Takes up the new forks and threads of the VMs that fork workers. The threads of other VMs last, and a scan finds those.
    pub fn follow_newcomers(&mut self, period_ns: u64) {
        self.by_pid.retain(|_, target| target.fits_its_vm());
        if !self.vms.values().any(|vm| vm.config.follows_forks != 0) {
            return;
        }
        for Newcomer { id, process, parent } in self.newcomers.take() {
            if let Some(target) = self.by_pid.get_mut(&process) {
                target.threads.add(&target.process, id);
            } else if let Some(serial) = self.by_pid.get(&parent).map(|parent| parent.serial)
                && self.vms.get(&serial).is_some_and(|vm| vm.follows_forks)
                && let Some(fork) =
                    LiveProcess::open(process).ok().filter(|it| it.is_fork() && it.parent() == Some(parent))
            {
                self.by_pid.insert(process, Target::new(fork, serial, Some(now_ns()), period_ns));
            }
        }
    }
}
