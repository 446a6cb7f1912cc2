//! What user space tells the walk about one sampled process.

use crate::Span;
use crate::native::Mappings;
use crate::runtimes::{VmConfig, WalkKind};

/// In [`WalkConfig::code_cache`]: each CPU has a cache, for whichever VM it last ran.
pub const CACHE_PER_CPU: u64 = u64::MAX;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct WalkConfig {
    /// Names this process in its records. No two get the same, whatever their pids.
    pub serial: u64,
    /// The index of its [`crate::CodeCache`].
    pub code_cache: u64,
    pub kind: WalkKind,
    /// Code of the VM's in which there is no C frame to unwind, such as a JIT's or an interpreter's loop.
    pub vm_code: Span,
    /// 1 if its forks are sampled by this configuration until they have their own.
    pub follows_forks: u64,
    /// From the thread pointer to where the libc keeps the thread's id, which tells a fork. 0 if it is not known.
    pub thread_id_slot: u64,
    pub vm: VmConfig,
    pub mappings: Mappings,
}

impl Default for WalkConfig {
    fn default() -> Self {
        Self {
            serial: 0,
            code_cache: 0,
            kind: WalkKind::default(),
            vm_code: Span::default(),
            follows_forks: 0,
            thread_id_slot: 0,
            vm: VmConfig::default(),
            mappings: Mappings { address_mask: u64::MAX, count: 0, items: [Default::default(); _] },
        }
    }
}
