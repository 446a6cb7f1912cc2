//! The least that any sampler does: copy 1 KiB of a target's stack, and send it. Only benchmarks load this.

use crate::memory::Current;
use crate::{Words, maps};
use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated as helpers};
use aya_ebpf::macros::perf_event;
use aya_ebpf::programs::PerfEventContext;
use beamsight_unwinder::Memory;

#[perf_event]
fn floor_x86_64(context: PerfEventContext) {
    send(Words(context.as_ptr().cast()).x86_64().sp);
}

#[perf_event]
fn floor_aarch64(context: PerfEventContext) {
    send(Words(context.as_ptr().cast()).aarch64().sp);
}

#[inline(always)]
fn send(sp: u64) -> Option<()> {
    maps::TARGETS.get_ptr((bpf_get_current_pid_tgid() >> 32) as u32)?;
    let copy = maps::chunk(0)?.first_chunk_mut::<128>()?;
    let _ = Current.read_words(sp, copy);
    let (bytes, flags) = (size_of_val(copy) as u64, u64::from(BPF_RB_NO_WAKEUP));
    // SAFETY: the program loads only where the map is a ring buffer, and the helper reads only the copy.
    unsafe { helpers::bpf_ringbuf_output(maps::samples(), copy.as_mut_ptr().cast(), bytes, flags) };
    None
}
