//! The eBPF programs: entry points, and the tail calls that chain a walk's steps.
//!
//! One object serves every kernel and both architectures. Where they differ there is a program
//! for each, and user space loads only those that fit.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod blocks;
mod budget;
mod forks;
mod hotplug;
mod learn;
mod maps;
mod memory;
mod messages;
mod probes;
mod targets;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::{BPF_F_CURRENT_CPU, BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::generated as helpers;
use aya_ebpf::macros::perf_event;
use aya_ebpf::programs::PerfEventContext;
use beamsight_unwinder::interface::{Counter, WAKE_AT_BYTES};
use beamsight_unwinder::record::{Header, LEAVING_CPU, MAX_KERNEL_FRAMES, MAX_WORDS, Record, URGENT};
use beamsight_unwinder::registers::{AARCH64_GENERAL, AARCH64_WORDS, Registers, X86_64_GENERAL, X86_64_WORDS};
use beamsight_unwinder::{Memory, Step, Walk, WalkConfig};
use memory::Current;

#[perf_event]
fn sample_x86_64(context: PerfEventContext) {
    begin::<X86_64_WORDS, X86_64_GENERAL>(&context, Words::x86_64);
}

#[perf_event]
fn sample_aarch64(context: PerfEventContext) {
    begin::<AARCH64_WORDS, AARCH64_GENERAL>(&context, Words::aarch64);
}

/// A `struct pt_regs`: the start of a program's context, or a copy.
#[derive(Clone, Copy)]
struct Words(*const u64);

impl Words {
    #[inline(always)]
    fn get(self, index: usize) -> u64 {
        // SAFETY: indices are constants within this architecture's `pt_regs`. The read is volatile
        // because the verifier allows only whole, separate loads from a context.
        unsafe { self.0.add(index).read_volatile() }
    }

    /// See [`Walk::general_registers`].
    #[inline(always)]
    fn copy_general<const GENERAL: usize>(self, walk: &mut Walk) {
        for index in 0..GENERAL {
            walk.general_registers[index] = self.get(index);
        }
    }

    #[inline(always)]
    fn x86_64(self) -> Registers {
        Registers::from_x86_64(
            #[inline(always)]
            |index| self.get(index),
        )
    }

    #[inline(always)]
    fn aarch64(self) -> Registers {
        Registers::from_aarch64(
            #[inline(always)]
            |index| self.get(index),
        )
    }
}

/// Notes whose walk it is.
#[inline(always)]
fn introduce(walk: &mut Walk, slot: u32, config: &WalkConfig) {
    walk.config = u64::from(slot);
    walk.record.header.serial = config.serial;
    let name = &mut walk.record.header.thread_name;
    // SAFETY: the helper writes at most the array.
    unsafe { helpers::bpf_get_current_comm(name.as_mut_ptr().cast(), name.len() as u32) };
}

#[inline(always)]
fn begin<const WORDS: usize, const GENERAL: usize>(
    context: &PerfEventContext,
    registers: impl Fn(Words) -> Registers,
) -> Option<()> {
    let id = aya_ebpf::helpers::bpf_get_current_pid_tgid();
    let (slot, config, lineage) = forks::config((id >> 32) as u32)?;
    // SAFETY: the helper has no preconditions.
    let now = unsafe { helpers::bpf_ktime_get_ns() };
    if maps::SETTINGS.get(0)?.off_cpu != 0 {
        budget::charge_tracepoint(now);
        budget::open_since()?;
    }
    let walk = maps::walk(0)?;
    introduce(walk, slot, config);
    forks::introduce(walk, (id >> 32) as u32, config, lineage);
    walk.registers = registers(Words(context.as_ptr().cast()));
    Words(context.as_ptr().cast()).copy_general::<GENERAL>(walk);

    let mut kernel_frames = 0;
    if walk.registers.in_kernel() {
        let frames = walk.record.words.as_mut_ptr();
        // SAFETY: the record has room for `MAX_KERNEL_FRAMES` words, and is this CPU's alone.
        let bytes = unsafe { helpers::bpf_get_stack(context.as_ptr(), frames.cast(), MAX_KERNEL_FRAMES as u32 * 8, 0) };
        kernel_frames = bytes.max(0) as u32 / 8;
        let copy = maps::chunk(0)?.first_chunk_mut::<WORDS>()?;
        if memory::read_user_registers(copy).is_ok() {
            walk.registers = registers(Words(copy.as_ptr()));
            Words(copy.as_ptr()).copy_general::<GENERAL>(walk);
        }
    }
    let first = walk.begin::<Current>(config, now, id as u32, kernel_frames);
    if maps::SETTINGS.get(0)?.off_cpu != 0 {
        blocks::begin(walk, now, id as u32)?;
        walk.record.header.flags = LEAVING_CPU;
    }
    maps::count(Counter::Taken);
    maps::go_to(context, first);
    None
}

macro_rules! steps {
    ($($program:ident => $step:ident,)*) => {$(
        #[perf_event]
        fn $program(context: PerfEventContext) {
            if let Some(mut workspace) = maps::workspace() {
                maps::go_to(&context, workspace.run(Step::$step, &Current));
            }
        }
    )*};
}

steps! {
    native => Native,
    locate => Locate,
    suspended => Suspended,
    identify => Identify,
    scan => Scan,
    place => Place,
    label => Label,
    enter => Enter,
    gather => Gather,
    stamp => Stamp,
}

/// The record's address and size.
#[inline(always)]
fn bytes(walk: &mut Walk) -> (*mut Record, u64) {
    let words = Current::opaque(walk.record.header.words()).min(MAX_WORDS as u64);
    (&raw mut walk.record, size_of::<Header>() as u64 + 8 * words)
}

/// Linux 5.8 and later. User space drains on a timer, and is woken only when it cannot wait.
#[perf_event]
fn emit_ring_buffer(_context: PerfEventContext) {
    let Some(walk) = maps::walk(maps::own_walk()) else { return };
    // SAFETY: user space loads this program only after making the map a ring buffer.
    let waiting = unsafe { helpers::bpf_ringbuf_query(maps::samples(), u64::from(BPF_RB_AVAIL_DATA)) };
    let wake = walk.record.header.has(URGENT) || waiting > WAKE_AT_BYTES;
    let flags = if wake { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    let (record, size) = bytes(walk);
    // SAFETY: as above, and `size` is within the record.
    if unsafe { helpers::bpf_ringbuf_output(maps::samples(), record.cast(), size, u64::from(flags)) } == 0 {
        maps::count(Counter::Sent);
    }
    budget::charge_walk(walk.record.header.time_ns);
    walk.owner = 0;
}

#[perf_event]
fn emit_perf_buffer(context: PerfEventContext) {
    let Some(walk) = maps::walk(maps::own_walk()) else { return };
    let (record, size) = bytes(walk);
    // SAFETY: the map is a perf event array unless user space changed it, and `size` is within the record.
    if unsafe {
        helpers::bpf_perf_event_output(context.as_ptr(), maps::samples(), BPF_F_CURRENT_CPU, record.cast(), size)
    } == 0
    {
        maps::count(Counter::Sent);
    }
    budget::charge_walk(walk.record.header.time_ns);
    walk.owner = 0;
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can come here.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
