//! What is read of one process: its [`Vitals`], which are cheap, or a whole [`Reading`].

use beamsight_profile::{FrameId, Process};
use std::rc::Rc;
use std::sync::Arc;

/// What a process is doing, in the terms that all runtimes share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activity {
    /// It has a scheduler, and may lose that within microseconds. Only the timer can tell its stack, and so in a
    /// wall-clock profile the timer also counts its time.
    Running,
    /// It has a thread for as long as it needs one, on a CPU or blocked: a dirty scheduler, or a Ruby thread's own.
    OnThread,
    /// It could run, and waits for a scheduler or a lock.
    Runnable,
    /// It waits for something to happen.
    Waiting,
}

/// The little that tells whether a process must be read whole. While its vitals stay equal, so does its [`Reading`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Vitals {
    /// Tells it from every other process of the VM.
    pub id: u64,
    /// Words of the runtime's choice that change whenever the process runs.
    pub stamp: [u64; 2],
    pub activity: Activity,
    /// The place in the code at which it waits, or 0. If one process is [at rest](Idleness::AtRest) there, all are.
    pub site: u64,
    /// If this is true, a waiting process is [idle unless it runs](Idleness::UnlessItRuns), or is at rest.
    pub is_surely_in_no_call: bool,
    /// A digest that is mostly equal among processes of one kind, such as a server's idle connections.
    pub kind: u64,
}

/// Whether a process that waits has nothing to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Idleness {
    /// It is in its own loop, waiting for work, as a `gen_server` or a pool's thread is.
    AtRest,
    /// It is taken to be idle for as long as it is not seen to run.
    UnlessItRuns,
    /// It is at work, or is held up in its work.
    Busy,
}

/// One process at one moment.
#[derive(Clone)]
pub struct Reading {
    pub vitals: Vitals,
    /// The VM's own word, such as `waiting`.
    pub state: &'static str,
    /// What a wall-clock profile puts on top of the stack, unless the process is in a call.
    pub marker: Option<&'static str>,
    /// Its names, without its pid. Processes that have the same names may share this.
    pub names: Rc<Process>,
    /// Root first. `None` if its saved state is stale, or if it ran while it was read.
    pub stack: Option<Rc<[FrameId]>>,
    pub idleness: Idleness,
    /// The call in which it is proved to wait.
    pub call: Option<Call>,
    /// `None` if it neither holds a global lock, such as Ruby's GVL, nor waits for one.
    pub gvl: Option<GvlUse>,
    pub sizes: Sizes,
}

/// How much a process holds. A figure is `None` if it was not asked for, if the runtime has no such thing, or if its
/// offsets could not be validated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    pub message_queue_len: Option<u64>,
    /// In bytes.
    pub memory: Option<u64>,
    /// Whether `memory` is an estimate, because only some of the process's messages could be sized.
    pub memory_is_estimate: bool,
    /// See [`HeldBinaries::bytes`](crate::accounting::HeldBinaries::bytes).
    pub binary_bytes: Option<u64>,
}

/// A request that has not been answered yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    /// Tells it from every other call. A process that has the same one at two moments was in that call in between.
    pub reference: [u64; 2],
    pub callee: Peer,
}

/// The other end of a call, a link or a monitor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Peer {
    /// A process of the same VM.
    Process { id: u64, slot: u64 },
    /// A port, as it is printed.
    Port(Option<Arc<str>>),
    /// A process on another node, with its pid or its name if that is known.
    Remote { node: Arc<str>, pid: Option<Arc<str>>, name: Option<Arc<str>> },
}

impl Peer {
    /// Its [`Vitals::id`], if it is a process of the same VM.
    pub fn id(&self) -> Option<u64> {
        if let Self::Process { id, .. } = self { Some(*id) } else { None }
    }
}

/// A process's ties to others.
#[derive(Debug, Default, PartialEq)]
pub struct Relations {
    pub links: Vec<Peer>,
    pub monitors: Vec<Peer>,
    pub monitored_by: Vec<Peer>,
}

/// See [`Reading::gvl`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GvlUse {
    Holds,
    /// The process is in the queue for the lock. The value is the id of the process that holds it, if one does.
    Waits(Option<u64>),
}
