//! The facts about a runtime that hold for all of its VMs.

use beamsight_process::Target;
use beamsight_profile::{Frame, Kind, Package};
use beamsight_unwinder::WalkKind;
use std::time::Duration;

/// What the engine needs to know of a runtime before it has attached to any VM. Each runtime has one, in a `static`.
pub struct RuntimeInfo {
    /// What messages call one of its VMs, such as `Erlang VM`.
    pub name: &'static str,
    /// `a` or `an`, to go before the name.
    pub article: &'static str,
    /// The kind of frame that a function of its language has. See [`Kind::function`].
    pub function_kind: Kind,
    /// The walk that eBPF runs for its VMs, after the walk through C.
    pub walk: WalkKind,

    /// A program is probably one of its VMs if the names of the program's dynamic symbols contain one of these.
    pub symbols: &'static [&'static [u8]],
    /// A program that has no runtime's symbols is still taken for one of its VMs if its file name starts with this.
    pub program_prefix: &'static str,
    /// Whether the VM can be in a shared library, which a process that has just started may have yet to map.
    pub may_be_in_library: bool,
    /// Whether a VM has several threads from its first moments. A process that has the VM's program and only one thread
    /// is then a VM's child between `fork` and `exec`, and is not attached to.
    pub is_multithreaded: bool,
    /// Whether a VM's forks go on as VMs, as the workers of a server do. They are then sampled from their start.
    pub forks_workers: bool,

    /// See [`beamsight_profile::OsProcess::names_are_constants`].
    pub names_are_constants: bool,
    /// The initial call that says nothing of a process, as when that was started with a closure.
    pub anonymous_call: Option<&'static str>,
    /// Whether its processes take turns under one lock, which a collection holds too.
    pub has_global_lock: bool,
    /// Whose code a function is, as far as its name and its file tell. See [`crate::Symbolize::package`].
    pub guess_package: fn(&Frame) -> Option<Package>,
    /// Recognises, by name, the entries that the VM itself writes to a perf map or a jitdump. Such entries outlive the
    /// code that they name, so they are never used. `None` if the VM writes none.
    pub is_own_perf_map_entry: Option<fn(&str) -> bool>,
}

impl RuntimeInfo {
    /// How long `target` has been a VM. The process may be older, if it began as a script that then ran `exec`.
    pub fn age(&self, target: &dyn Target) -> Duration {
        if self.is_multithreaded { target.multithreaded_for() } else { target.lifetime() }
    }
}
