//! Samples the forks of a target, such as a Ruby server's workers, from their first instruction.
//!
//! A fork has its parent's addresses, so the parent's [`WalkConfig`] serves it until user space attaches to it. Many
//! forks exit before that.

use crate::maps;
use crate::memory::{CurrentTask, current_task};
use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated as helpers};
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::RawTracePointContext;
use beamsight_unwinder::interface::Counter;
use beamsight_unwinder::{Memory, Walk, WalkConfig};

const CLONE_VM: u64 = 0x100;
const CLONE_THREAD: u64 = 0x1_0000;

/// Which target a fork descends from. Each thread of the fork has a copy.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Lineage {
    /// That target's process id.
    ancestor: u64,
    /// That target's serial number.
    serial: u64,
    forked_ns: u64,
    /// The [`own_thread_id`] of the thread that called `fork`.
    parent_thread: u64,
}

/// The threads of all forks. The key is the address of the task, since a new task's ids cannot be read without the
/// kernel's BTF.
#[map]
static FORKS: HashMap<u64, Lineage> = HashMap::with_max_entries(4096, 0);

/// On `task_newtask`, which runs in the parent.
#[raw_tracepoint]
fn follow_fork(context: RawTracePointContext) {
    // SAFETY: this tracepoint's two arguments are the new task and the flags of `clone`.
    let [task, flags] = unsafe { context.as_ptr().cast::<[u64; 2]>().read() };
    if let Some(lineage) = new_lineage(flags) {
        let _ = FORKS.insert(task, lineage, 0);
    }
}

/// The lineage of a task that the current one creates with these `clone` flags, or `None` if it needs none. A new
/// thread inherits that of its process.
#[inline(always)]
fn new_lineage(flags: u64) -> Option<Lineage> {
    let pid = (bpf_get_current_pid_tgid() >> 32) as u32;
    let (_, config, own) = config(pid)?;
    if flags & CLONE_THREAD != 0 {
        return own.copied();
    }
    // A child that shares its parent's memory comes from `vfork`, and only runs `exec`.
    (flags & CLONE_VM == 0 && config.follows_forks != 0).then_some(())?;
    maps::count(Counter::Forks);
    Some(Lineage {
        ancestor: own.map_or(pid.into(), |own| own.ancestor),
        serial: config.serial,
        // SAFETY: the helper has no preconditions.
        forked_ns: unsafe { helpers::bpf_ktime_get_ns() },
        parent_thread: own_thread_id(config),
    })
}

/// Like [`maps::config`], but a fork gets its ancestor's configuration, together with its lineage.
#[inline(always)]
pub fn config(pid: u32) -> Option<(u32, &'static WalkConfig, Option<&'static Lineage>)> {
    if let Some((slot, config)) = maps::config(pid) {
        return Some((slot, config, None));
    }
    // SAFETY: the map is preallocated, and only this task removes its entry.
    let lineage = unsafe { FORKS.get(current_task()) }?;
    let (slot, config) = maps::config(lineage.ancestor as u32)?;
    // The ancestor may have exited, and its id have passed to another target.
    (config.serial == lineage.serial).then_some((slot, config, Some(lineage)))
}

/// Notes in the record which fork it comes from, if any.
#[inline(always)]
pub fn note_fork(walk: &mut Walk, pid: u32, config: &WalkConfig, lineage: Option<&Lineage>) {
    let fork = &mut walk.record.header.fork;
    (fork.forked_ns, fork.pid) = (CurrentTask::opaque(0), pid.into());
    if let Some(lineage) = lineage {
        // For a fork's first few instructions, libc still has the id of the parent's thread. Report that as not known.
        let own = own_thread_id(config);
        (fork.forked_ns, fork.own_thread) = (lineage.forked_ns, if own == lineage.parent_thread { 0 } else { own });
    }
}

/// The current thread's id in its own PID namespace, as its libc keeps it. 0 if that is not known.
#[inline(always)]
fn own_thread_id(config: &WalkConfig) -> u64 {
    let pointer = CurrentTask.thread_pointer().ok().filter(|_| config.thread_id_slot != 0);
    let word = pointer.and_then(|pointer| CurrentTask.read_word(pointer.wrapping_add(config.thread_id_slot)).ok());
    u64::from(word.unwrap_or(0) as u32)
}

/// Stops following the current task, which is exiting or has run `exec`.
#[inline(always)]
pub fn forget_current() {
    let _ = FORKS.remove(current_task());
}
