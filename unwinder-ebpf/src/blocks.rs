//! Measures how long threads stay blocked, for `--off-cpu`.
//!
//! A record is sent as a thread leaves its CPU, and has the stack. The time at which the thread is woken is kept in a
//! map, and travels with that thread's next record.

use crate::maps;
use crate::memory::{CurrentTask, current_task};
use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use beamsight_unwinder::record::Block;
use beamsight_unwinder::{Memory, Walk};

/// Starts a block as a thread leaves its CPU, and puts the thread's previous block in the record. `None` if the thread
/// is exiting, and so has no memory left to read.
#[inline(always)]
pub fn begin(walk: &mut Walk, now: u64, thread: u32) -> Option<()> {
    CurrentTask.read_word(walk.registers.sp & !7).ok()?;
    let (task, block) =
        (current_task(), Block { thread: thread.into(), since_ns: now, until_ns: 0, sp: walk.registers.sp });
    let previous = &mut walk.record.header.previous;
    match last_block(task) {
        Some(last) => {
            previous.thread = CurrentTask::opaque(last.thread);
            previous.since_ns = CurrentTask::opaque(last.since_ns);
            previous.until_ns = last.until_ns;
            *last = block;
        }
        None => {
            previous.since_ns = 0;
            maps::BLOCKS.insert(task, block, 0).ok()?;
        }
    }
    Some(())
}

/// On `sched_wakeup`: ends the task's block.
#[raw_tracepoint]
fn woken(context: RawTracePointContext) {
    // SAFETY: this tracepoint's one argument is the task.
    let task = unsafe { context.as_ptr().cast::<u64>().read() };
    if let Some(block) = last_block(task).filter(|block| block.until_ns == 0) {
        // SAFETY: the helper has no preconditions.
        block.until_ns = unsafe { helpers::bpf_ktime_get_ns() };
    }
}

/// On `sched_switch`. A thread that runs again without being woken was only preempted.
#[raw_tracepoint]
fn resumed(context: RawTracePointContext) {
    // SAFETY: this tracepoint's third argument is the next task.
    let task = unsafe { context.as_ptr().cast::<u64>().add(2).read() };
    if let Some(block) = last_block(task).filter(|block| block.until_ns == 0) {
        block.until_ns = block.since_ns;
    }
}

/// The newest block of the task at this address.
#[inline(always)]
fn last_block(task: u64) -> Option<&'static mut Block> {
    // SAFETY: the map is preallocated, and the scheduler's locks order what happens to one task.
    maps::BLOCKS.get_ptr_mut(task).map(|block| unsafe { &mut *block })
}
