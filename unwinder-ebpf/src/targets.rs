//! Programs that keep the map of targets true to the processes that are running.

use crate::{forks, maps};
use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use beamsight_unwinder::interface::REGISTERING_PERIOD;
use beamsight_unwinder::registers::{AARCH64_WORDS, X86_64_WORDS};

// They have a section of their own, and so stay perf programs when a trace makes the others uprobes.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event/timer")]
fn register_x86_64(context: *const u64) -> u32 {
    register(context, X86_64_WORDS)
}

/// Its registers end with one more, `pstate`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "perf_event/timer")]
fn register_aarch64(context: *const u64) -> u32 {
    register(context, AARCH64_WORDS + 1)
}

/// On a target's own threads: enters it under the id by which the kernel knows it, which a profiler
/// inside a PID namespace cannot see.
#[inline(always)]
fn register(context: *const u64, register_words: usize) -> u32 {
    // SAFETY: in `bpf_perf_event_data`, `sample_period` follows the registers.
    let period = unsafe { context.add(register_words).read_volatile() };
    let pid = (helpers::bpf_get_current_pid_tgid() >> 32) as u32;
    let _ = maps::TARGETS.insert(pid, period.wrapping_sub(REGISTERING_PERIOD) as u32, u64::from(BPF_NOEXIST));
    0
}

/// On `sched_process_exit` and `sched_process_exec`: what has this id next is not the target.
#[raw_tracepoint]
fn forget(_context: RawTracePointContext) {
    forks::forget_current();
    let id = helpers::bpf_get_current_pid_tgid();
    if id >> 32 == id & u64::from(u32::MAX) {
        let _ = maps::TARGETS.remove(id as u32);
    }
}
