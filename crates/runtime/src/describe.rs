//! What a VM says about itself: to the user, and to the walk.

use crate::RuntimeInfo;
use beamsight_native::NativeCode;
use beamsight_process::{Mappings, Memory, Target};
use beamsight_unwinder::WalkConfig;

pub trait Describe {
    fn info(&self) -> &'static RuntimeInfo;

    /// Its runtime and release, such as `OTP 27` or `Ruby 3.4`.
    fn title(&self) -> String;

    /// The name by which its peers know it.
    fn node(&self, _target: &dyn Target) -> Option<String> {
        None
    }

    fn details(&self, target: &dyn Target) -> VmDetails;

    /// What attaching found that the user should know. Each notice is returned once.
    fn take_notices(&mut self) -> Vec<String> {
        Vec::new()
    }

    /// Tells the walk where the VM's structures are. The shared parts of `config` have been filled in.
    fn configure(&self, _config: &mut WalkConfig, _native: &NativeCode, _mappings: &Mappings) {}

    /// Looks for what the VM did not have yet when it was attached to. Says whether to [configure](Self::configure) again.
    fn catch_up(&mut self, _memory: &dyn Memory) -> bool {
        false
    }

    /// A number that changes whenever it may have unloaded a native library.
    fn unloads(&self, _memory: &dyn Memory) -> Option<u64> {
        None
    }
}

/// What `beamsight info` says of a VM.
pub struct VmDetails {
    /// An object, for `--json`.
    pub json: serde_json::Value,
    /// The same for people: each line's heading and value.
    pub rows: Vec<(&'static str, String)>,
}
