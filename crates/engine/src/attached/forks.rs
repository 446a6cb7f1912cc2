//! Which process a fork's record is of, while the kernel samples that fork by its ancestor's description.

use crate::sampler::sees_global_ids;
use beamsight_process::clock::now_ns;
use beamsight_process::{LiveProcess, Target};
use beamsight_profile::OsProcess;
use beamsight_unwinder::record::Fork;
use beamsight_unwinder::record::Header;
use foldhash::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

/// For a fork whose id in our PID namespace cannot be told.
const UNKNOWN_PID: u32 = 0;

/// The forks of one VM.
pub(crate) struct Forks {
    /// Whether the kernel's process ids are ours, and whether the VM's own are.
    sees_global_ids: bool,
    shares_namespace: bool,
    /// By [`Fork::id`].
    known: HashMap<u64, Arc<OsProcess>>,
    /// The pids of those that run native code that their ancestor lacks, and so need a description of their own.
    pub outgrown: HashSet<u32>,
}

impl Forks {
    pub fn new(ancestor: &dyn Target) -> Self {
        Self {
            sees_global_ids: sees_global_ids(),
            shares_namespace: ancestor.namespace_pid() == ancestor.pid(),
            known: HashMap::default(),
            outgrown: HashSet::default(),
        }
    }

    /// `None` if the record is the ancestor's own.
    pub fn identify(&mut self, header: &Header, ancestor: &OsProcess) -> Option<Arc<OsProcess>> {
        let fork = Some(header.fork).filter(|fork| fork.forked_ns != 0)?;
        if let Some(known) = self.known.get(&fork.id()) {
            return Some(known.clone());
        }
        let pid =
            if self.sees_global_ids { Some(fork.pid as u32) } else { self.pid_in_namespace(&fork, header.thread) };
        let process = Arc::new(OsProcess { pid: pid.unwrap_or(UNKNOWN_PID), ..ancestor.clone() });
        self.known.extend(pid.map(|_| (fork.id(), process.clone())));
        Some(process)
    }

    /// A main thread's id is its process's. That of another thread leads there for as long as the thread lives.
    fn pid_in_namespace(&self, fork: &Fork, global_thread: u32) -> Option<u32> {
        let thread = Some(fork.own_thread as u32).filter(|&thread| thread != 0 && self.shares_namespace)?;
        if u64::from(global_thread) == fork.pid { Some(thread) } else { Some(open(fork, thread)?.pid) }
    }

    pub fn tidy(&mut self) {
        self.known.clear();
    }
}

/// `None` if the fork has exited, even if a later process has its id.
pub(super) fn open(fork: &Fork, id: u32) -> Option<LiveProcess> {
    // A process's start is rounded down to a clock tick, so the fork itself seems at least this old.
    let age = Duration::from_nanos(now_ns().saturating_sub(fork.forked_ns));
    LiveProcess::open(id).ok().filter(|target| target.lifetime() >= age)
}
