//! Programs that add processes to the map of targets, and remove them when they exit or run `exec`.

use crate::{forks, maps};
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use beamsight_unwinder::interface::REGISTERING_PERIOD;
use beamsight_unwinder::registers::{AARCH64_WORDS, X86_64_WORDS};

// These two have a section of their own, so that they stay perf event programs when the loader turns the others into
// uprobe programs for a trace.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event/timer")]
fn register_x86_64(context: *const u64) -> u32 {
    register(context, X86_64_WORDS)
}

/// On aarch64 the context's registers end with one more word, `pstate`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event/timer")]
fn register_aarch64(context: *const u64) -> u32 {
    register(context, AARCH64_WORDS + 1)
}

/// Runs from a timer on a target's own threads, and enters the target in the map under its id in the initial PID
/// namespace. A profiler inside another namespace cannot see that id. The timer's period carries the target's index:
/// see [`REGISTERING_PERIOD`].
#[inline(always)]
fn register(context: *const u64, register_words: usize) -> u32 {
    // SAFETY: in `bpf_perf_event_data`, `sample_period` follows the registers.
    let period = unsafe { context.add(register_words).read_volatile() };
    let pid = (helpers::bpf_get_current_pid_tgid() >> 32) as u32;
    let _ = maps::TARGETS.insert(pid, period.wrapping_sub(REGISTERING_PERIOD) as u32, u64::from(BPF_NOEXIST));
    0
}

/// On `sched_process_exit` and `sched_process_exec`: removes the target, since whatever runs under its pid next is
/// another program.
#[raw_tracepoint]
fn forget(_context: RawTracePointContext) {
    forks::forget_current();
    let id = helpers::bpf_get_current_pid_tgid();
    // Only the main thread, whose id is the process's, ends the target.
    if id >> 32 == id & u64::from(u32::MAX) {
        let _ = maps::TARGETS.remove(id as u32);
    }
}
