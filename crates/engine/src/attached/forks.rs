//! Tells which process a record is of, while the kernel samples a VM's forks by that VM's config.
//!
//! Such records carry the ancestor's serial number, and say in [`Header::fork`] which fork they are from.

use crate::sampler::sees_global_ids;
use beamsight_process::clock::now_ns;
use beamsight_process::{LiveProcess, Target};
use beamsight_profile::OsProcess;
use beamsight_unwinder::record::{Fork, Header};
use foldhash::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

/// The pid that is shown for a fork whose id in our PID namespace cannot be told.
const UNKNOWN_PID: u32 = 0;

/// The forks of one VM.
pub(crate) struct Forks {
    /// See [`sees_global_ids`].
    sees_global_ids: bool,
    /// Whether the VM is in our PID namespace.
    shares_namespace: bool,
    /// The forks that have been identified, by [`Fork::id`].
    known: HashMap<u64, Arc<OsProcess>>,
    /// The pids of the forks that run native code that their ancestor lacks, and so need a config of their own. The
    /// recorder takes these, and has discovery attach to them.
    pub with_own_code: HashSet<u32>,
}

impl Forks {
    pub fn new(ancestor: &dyn Target) -> Self {
        Self {
            sees_global_ids: sees_global_ids(),
            shares_namespace: ancestor.namespace_pid() == ancestor.pid(),
            known: HashMap::default(),
            with_own_code: HashSet::default(),
        }
    }

    /// The fork that a record is of. `None` if the record is the ancestor's own.
    pub fn identify(&mut self, header: &Header, ancestor: &OsProcess) -> Option<Arc<OsProcess>> {
        let fork = Some(header.fork).filter(|fork| fork.forked_ns != 0)?;
        if let Some(known) = self.known.get(&fork.id()) {
            return Some(known.clone());
        }
        let pid =
            if self.sees_global_ids { Some(fork.pid as u32) } else { self.pid_in_namespace(&fork, header.thread) };
        let process = Arc::new(OsProcess { pid: pid.unwrap_or(UNKNOWN_PID), ..ancestor.clone() });
        // A later record may show the pid that this one did not.
        if pid.is_some() {
            self.known.insert(fork.id(), process.clone());
        }
        Some(process)
    }

    /// A fork's pid in our PID namespace, from the id that the sampled thread has there. A main thread's id is the pid.
    /// Any other thread's id leads to the pid through `/proc`, for as long as that thread lives.
    fn pid_in_namespace(&self, fork: &Fork, global_thread: u32) -> Option<u32> {
        let thread = Some(fork.own_thread as u32).filter(|&thread| thread != 0 && self.shares_namespace)?;
        if u64::from(global_thread) == fork.pid { Some(thread) } else { Some(open(fork, thread)?.pid) }
    }

    /// Forgets all forks, so that those that have exited do not pile up.
    pub fn tidy(&mut self) {
        self.known.clear();
    }
}

/// Opens `fork` by the id of one of its threads. `None` if the fork has exited, even if a later process has that id.
pub(super) fn open(fork: &Fork, id: u32) -> Option<LiveProcess> {
    // `/proc` rounds a start time down to a clock tick, so the fork seems at least this old. A successor seems younger.
    let age = Duration::from_nanos(now_ns().saturating_sub(fork.forked_ns));
    LiveProcess::open(id).ok().filter(|target| target.lifetime() >= age)
}
