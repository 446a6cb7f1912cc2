//! What a VM says about itself: to the user, and to the walk.

use crate::RuntimeInfo;
use beamsight_native::NativeCode;
use beamsight_process::{Mappings, Memory, Target};
use beamsight_unwinder::WalkConfig;

/// A VM's identity, and the configuration by which eBPF walks its stacks.
pub trait Describe {
    fn info(&self) -> &'static RuntimeInfo;

    /// The VM's runtime and release, such as `OTP 27` or `Ruby 3.4`.
    fn title(&self) -> String;

    /// The name by which the VM's peers know it, such as an Erlang node name. The engine asks again every few seconds,
    /// since a VM can get its name late.
    fn node(&self, _target: &dyn Target) -> Option<String> {
        None
    }

    /// The same with its host, even where the command line gave none.
    fn full_node(&self, target: &dyn Target) -> Option<String> {
        self.node(target)
    }

    /// What `beamsight info --pid` prints.
    fn details(&self, target: &dyn Target) -> VmDetails;

    /// What attaching found that the user should know. Each notice is returned once.
    fn take_notices(&mut self) -> Vec<String> {
        Vec::new()
    }

    /// Tells the walk where the VM's structures are. The shared parts of `config` have been filled in.
    fn configure(&self, _config: &mut WalkConfig, _native: &NativeCode, _mappings: &Mappings) {}

    /// Looks for the structures that the VM had not yet made when it was attached to. The engine calls this at each
    /// poll. Returns true if it found any, so that the walk must be [configured](Self::configure) again.
    fn catch_up(&mut self, _memory: &dyn Memory) -> bool {
        false
    }

    /// A number that changes whenever the VM may have unloaded a native library. The engine then reads the mappings
    /// again, even if the size of the code is the same. `None` if the VM has no such number.
    fn unloads(&self, _memory: &dyn Memory) -> Option<u64> {
        None
    }
}

/// What `beamsight info` says of a VM.
pub struct VmDetails {
    /// An object, for `--json`.
    pub json: serde_json::Value,
    /// The same facts as text: each line's heading and value.
    pub rows: Vec<(&'static str, String)>,
}
