//! Tells user space of CPUs that come online or go offline, so that it can open their perf events again.
//!
//! Both programs are for `cpuhp_exit`, which fires after each step of such a change. The step that starts or ends
//! a CPU's perf events is one of those that the CPU takes itself.

use crate::maps;
use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_RB_FORCE_WAKEUP;
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use beamsight_unwinder::interface::Counter;

/// For kernels with perf buffers. User space never sleeps for long there, so counting is enough.
#[raw_tracepoint]
fn hotplug_perf_buffer(context: RawTracePointContext) {
    count_own_step(&context);
}

/// Linux 5.8 and later. It wakes user space with a record that is too short to be taken for a sample.
#[raw_tracepoint]
fn hotplug_ring_buffer(context: RawTracePointContext) {
    if count_own_step(&context) {
        let mut record = 0u64;
        let (record, flags) = ((&raw mut record).cast(), u64::from(BPF_RB_FORCE_WAKEUP));
        // SAFETY: user space loads this program only after making the map a ring buffer, and the size is the record's.
        unsafe { helpers::bpf_ringbuf_output(maps::samples(), record, size_of::<u64>() as u64, flags) };
    }
}

/// Counts the hotplug step if it ran on the very CPU that is coming or going, and says whether it did.
#[inline(always)]
fn count_own_step(context: &RawTracePointContext) -> bool {
    // SAFETY: this tracepoint's first argument is the CPU that changes, and the helper has no preconditions.
    let is_own = unsafe { context.as_ptr().cast::<u64>().read() as u32 == helpers::bpf_get_smp_processor_id() };
    if is_own {
        maps::count(Counter::HotplugSteps);
    }
    is_own
}
