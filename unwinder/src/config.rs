//! What user space tells the walk about one sampled process.

use crate::Span;
use crate::native::Mappings;
use crate::runtimes::{VmConfig, WalkKind};

/// A value of [`WalkConfig::code_cache`]: use the current CPU's cache, which serves whichever VM that CPU last sampled.
pub const CACHE_PER_CPU: u64 = u64::MAX;

/// All that a walk must know about one target. User space builds it when it attaches, and walks only read it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct WalkConfig {
    /// Identifies the target in its records. Unlike a pid, a serial number is never reused.
    pub serial: u64,
    /// The index of the target's [`crate::CodeCache`], or [`CACHE_PER_CPU`].
    pub code_cache: u64,
    /// Which runtime's steps follow the native walk.
    pub kind: WalkKind,
    /// Code of the VM in which there is no C frame to unwind, such as a JIT's output or an interpreter's loop. A sample
    /// that lands here skips the native walk.
    pub vm_code: Span,
    /// 1 if the target's forks are sampled with this configuration until they have their own.
    pub follows_forks: u64,
    /// The offset from the thread pointer at which libc keeps the thread's id, or 0 if it is not known. A fork's
    /// threads are identified by that id: see [`crate::record::Fork::own_thread`].
    pub thread_id_slot: u64,
    /// Where the VM's structures are.
    pub vm: VmConfig,
    /// The target's native code, and the way to its unwind tables.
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
