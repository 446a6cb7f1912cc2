//! The facts about a runtime that hold for all of its VMs.

use beamsight_process::Target;
use beamsight_profile::Kind;
use beamsight_unwinder::WalkKind;
use std::time::Duration;

pub struct RuntimeInfo {
    /// What messages call one of its VMs, such as `Erlang VM`.
    pub name: &'static str,
    /// `a` or `an`, to go before the name.
    pub article: &'static str,
    /// The kind of its functions' frames. See [`Kind::function`].
    pub function_kind: Kind,
    /// The walk that eBPF runs for it.
    pub walk: WalkKind,

    /// A program is probably one of its VMs if its dynamic symbols contain one of these...
    pub symbols: &'static [&'static [u8]],
    /// ...or, for a build that has none of them, if its name starts with this.
    pub program_prefix: &'static str,
    /// Whether the VM can be in a shared library, which a process that has just started may have yet to map.
    pub may_be_in_library: bool,
    /// Whether a VM has several threads from its first moments. A process that has its program and only one thread is
    /// then a child between `fork` and `exec`.
    pub is_multithreaded: bool,
    /// Whether a VM's forks go on as VMs, as the workers of a server do. They are then sampled from their start.
    pub forks_workers: bool,

    /// See [`beamsight_profile::OsProcess::names_are_constants`].
    pub names_are_constants: bool,
    /// Tells the entries that the VM writes to a perf map or a jitdump, if it writes any. They outlive the code that
    /// they name, so they are never used.
    pub is_own_perf_map_entry: Option<fn(&str) -> bool>,
}

impl RuntimeInfo {
    /// How long `target` has been a VM. Before that, the process may have been a script that then ran `exec`.
    pub fn age(&self, target: &dyn Target) -> Duration {
        if self.is_multithreaded { target.multithreaded_for() } else { target.lifetime() }
    }
}
