//! The least that any sampler does: copy 1 KiB of a target's stack, and send it.
//!
//! `cargo xtask bench sample` compares beamsight's programs with this one. It is an object of its own, which the
//! profiler does not embed.

#![no_std]
#![no_main]

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, generated as helpers};
use aya_ebpf::macros::{map, perf_event};
use aya_ebpf::maps::{HashMap, PerCpuArray, RingBuf};
use aya_ebpf::programs::PerfEventContext;
use beamsight_unwinder::registers::Registers;

#[map]
static TARGETS: HashMap<u32, u32> = HashMap::with_max_entries(1, 0);
#[map]
static COPY: PerCpuArray<[u64; 128]> = PerCpuArray::with_max_entries(1, 0);
#[map]
static SAMPLES: RingBuf = RingBuf::with_byte_size(4 << 20, 0);

#[perf_event]
fn floor_x86_64(context: PerfEventContext) {
    let registers = Registers::from_x86_64(
        #[inline(always)]
        |index| register(&context, index),
    );
    send(registers.sp);
}

#[perf_event]
fn floor_aarch64(context: PerfEventContext) {
    let registers = Registers::from_aarch64(
        #[inline(always)]
        |index| register(&context, index),
    );
    send(registers.sp);
}

#[inline(always)]
fn register(context: &PerfEventContext, index: usize) -> u64 {
    // SAFETY: the context starts with a `struct pt_regs`, and each index is a constant within it.
    unsafe { context.as_ptr().cast::<u64>().add(index).read_volatile() }
}

#[inline(always)]
fn send(sp: u64) -> Option<()> {
    TARGETS.get_ptr((bpf_get_current_pid_tgid() >> 32) as u32)?;
    let copy = COPY.get_ptr_mut(0)?;
    let bytes = size_of::<[u64; 128]>();
    // SAFETY: the copy is this CPU's, and each helper touches only its bytes.
    unsafe {
        helpers::bpf_probe_read_user(copy.cast(), bytes as u32, sp as _);
        let samples = (&raw const SAMPLES).cast_mut().cast();
        helpers::bpf_ringbuf_output(samples, copy.cast(), bytes as u64, BPF_RB_NO_WAKEUP.into());
    }
    None
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can come here.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
