//! What the rest of the profiler needs from a runtime. [`crate::beam`] and [`crate::ruby`] each provide it.

mod attach;
mod glance;
mod tables;

pub(crate) use attach::{Patience, attach, patiently, try_attach};
pub(crate) use glance::{Looks, glance, glance_at_process, has_vm_name};
pub(crate) use tables::Tables;

use crate::error::Result;
use crate::native::NativeCode;
use crate::profile::{FrameId, Frames, Process};
use crate::sample::Raw;
use crate::target::{Mappings, RestingThread, Source, Target};
use crate::trace::{CallState, Callee, Caller, Code, Probe, Probed};
use beamsight_unwinder::probe::Pending;
use beamsight_unwinder::{Stop, Subject};
use std::sync::Arc;
use std::time::Duration;

/// One VM whose layout has been proved.
pub(crate) trait Runtime: std::any::Any {
    fn kind(&self) -> beamsight_unwinder::Runtime;

    /// Such as `OTP 27` or `Ruby 3.4`.
    fn title(&self) -> String;

    /// The name by which its peers know it.
    fn node(&self, _target: &Target) -> Option<String> {
        None
    }

    fn details(&self, target: &Target) -> Details;

    /// What attaching found that the user should know.
    fn take_notices(&mut self) -> Vec<String>;

    /// How long it has been a VM, as far as can be told.
    fn age(&self, target: &Target) -> Duration;

    /// How long a record that has no new code may wait, when the VM has this age.
    fn longest_wait(&self, age: Duration) -> Duration;

    /// Fills in its part. The mappings are there already.
    fn describe(&self, subject: &mut Subject, native: &NativeCode);

    /// Looks for what it lacked when it was younger. Says whether its description has changed.
    fn catch_up(&mut self, _memory: &dyn Source) -> bool {
        false
    }

    /// A number that changes when it may have unloaded a native library.
    fn unloads(&self, _memory: &dyn Source) -> Option<u64> {
        None
    }

    /// Drops what it need not keep.
    fn tidy(&mut self, memory: &dyn Source);

    /// Drops every [`FrameId`], and the names that have been out of use since the last call.
    fn forget_frames(&mut self);

    /// Whether the code at `address`, which is in no file and ended a native walk, is its JIT's.
    fn has_compiled(&self, _address: u64, _mappings: &Mappings) -> bool {
        false
    }

    /// For a record of one of its forks: reads the code that is new, and returns the record to resolve.
    /// `open` gives the fork, unless that has exited.
    fn read_fork(&mut self, raw: &Raw, _parent: &dyn Source, _open: &dyn Fn() -> Option<Target>) -> Raw {
        raw.clone()
    }

    fn resolve(&mut self, raw: &Raw, context: &mut Context) -> Thread;

    /// The Erlang process or Ruby thread of a record.
    fn process(&mut self, raw: &Raw, memory: &dyn Source) -> Process;

    /// Works out what `/proc` does not show of these threads.
    fn complete(&self, threads: &mut [RestingThread], mappings: &Mappings, memory: &dyn Source);

    fn census(&self, memory: &dyn Source) -> Result<Box<dyn Census>>;

    /// Whether its threads can wait in ways that no context switch shows. See [`Census::hidden_wait`].
    fn has_hidden_waits(&self) -> bool {
        false
    }

    /// The stack of a process that was walked from its saved state, root first. Empty if that state does not hold.
    fn parked(&mut self, raw: &Raw, is_on_a_thread: bool, context: &mut Context) -> Vec<FrameId>;

    /// Its own part of a probe in C code.
    fn probes(&self, probe: &Probe, code: Code) -> Result<Vec<Probed>>;

    /// The function of its own language that has this name.
    fn callees(&mut self, name: &str, code: Code) -> Result<Vec<Callee>>;

    /// How the function `callee` is reached from the call that returns to `address`, if that can be told.
    fn caller(&mut self, _address: u64, _callee: &str, _memory: &dyn Source) -> Option<Caller> {
        None
    }

    /// Whether a process is still in a call that has this key in the kernel.
    fn call_state(&self, _key: [u64; 2], _call: &Pending, _memory: &dyn Source) -> CallState {
        CallState::Unknown
    }

    /// Whether it has loaded or dropped such functions since the last call.
    fn has_new_code(&mut self, _memory: &dyn Source) -> bool {
        false
    }

    /// The process that a probe found a message to be for.
    fn receiver(&self, _term: u64, _memory: &dyn Source) -> Option<String> {
        None
    }
}

/// What `beamsight info` says of a VM.
pub(crate) struct Details {
    pub json: serde_json::Value,
    pub rows: Vec<(&'static str, String)>,
}

/// What a record is resolved against.
pub(crate) struct Context<'a> {
    pub memory: &'a dyn Source,
    pub mappings: &'a Mappings,
    pub native: &'a NativeCode,
    pub frames: &'a mut Frames,
}

/// What the VM was doing in one sample.
#[derive(Clone)]
pub(crate) struct Thread {
    /// Leaf first. They go at the root of the stack, under the native frames.
    pub frames: Vec<FrameId>,
    /// How many of the native frames, from the leaf, go on top of them. The rest only start the thread.
    pub native_frames: usize,
    pub stop: Option<Stop>,
    /// Whether it is the work of an Erlang process or a Ruby thread.
    pub in_process: bool,
    /// The addresses behind the frames of Erlang functions, leaf first.
    pub addresses: Vec<u64>,
}

/// Lists a VM's processes or threads, for `dump`.
pub(crate) trait Census {
    /// What they are called, and their order.
    fn heading(&self) -> &'static str;

    fn addresses(&self, memory: &dyn Source) -> Option<Vec<u64>>;

    fn facts(&self, memory: &dyn Source, address: u64) -> Option<Facts>;

    /// See [`Facts::stamp`].
    fn stamp(&self, memory: &dyn Source, address: u64) -> Option<[u64; 3]>;

    /// Whether each page may be read once for all processes, which a VM with very many of them needs.
    fn may_cache_pages(&self) -> bool {
        true
    }

    /// `None` unless it is a Ruby thread that holds its GVL or waits for it.
    fn gvl(&self, _memory: &dyn Source, _address: u64) -> Option<GvlUse> {
        None
    }

    /// `None` unless it is waiting in a way that the kernel may not have seen begin.
    fn hidden_wait(&self, _memory: &dyn Source, _address: u64) -> Option<HiddenWait> {
        None
    }
}

pub(crate) enum HiddenWait {
    /// An M:N thread that has no native thread.
    Parked { waits_for_gvl: bool },
    /// The thread with this pid has a native thread, and is in the queue for the GVL.
    Woken(Arc<str>),
}

pub(crate) enum GvlUse {
    Holds,
    /// With the pid of the thread that holds it, if one does.
    Waits(Option<Arc<str>>),
}

pub(crate) struct Facts {
    pub state: &'static str,
    /// Whether a thread may be running it, so that its stack is in that thread's registers.
    pub is_on_a_thread: bool,
    /// These two are `None` if the runtime has none, or their fields could not be proved.
    pub message_queue_len: Option<u64>,
    pub memory: Option<u64>,
    /// Whether only a part of its messages could be sized.
    pub memory_is_estimate: bool,
    /// It differs once the process has run.
    pub stamp: [u64; 3],
}
