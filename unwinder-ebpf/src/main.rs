//! The eBPF programs: entry points, and the tail calls that chain a walk's steps.
//!
//! The walks themselves are in `beamsight_unwinder`, whose crate documentation explains the style that the verifier
//! forces on both crates. A sample starts in `sample_x86_64` or `sample_aarch64`, runs through the programs of
//! `steps!`, and ends in one of the two `emit_` programs. The loader finds programs and maps by their names.
//!
//! One object serves every kernel and both architectures. Where they differ there is a program for each, and user space
//! loads only those that fit.
//!
//! Many functions return `Option<()>` only so that `?` can end them early. Their callers ignore the result.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod blocks;
mod budget;
mod forks;
mod hotplug;
mod kernel_names;
mod layout_probe;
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
use memory::CurrentTask;

/// Runs at each tick of a sampling timer, or with `--off-cpu` at each context switch.
#[perf_event]
fn sample_x86_64(context: PerfEventContext) {
    begin_sample::<X86_64_WORDS, X86_64_GENERAL>(&context, PtRegs::x86_64);
}

#[perf_event]
fn sample_aarch64(context: PerfEventContext) {
    begin_sample::<AARCH64_WORDS, AARCH64_GENERAL>(&context, PtRegs::aarch64);
}

/// Points to a `struct pt_regs`: the start of a program's context, or a copy.
#[derive(Clone, Copy)]
struct PtRegs(*const u64);

impl PtRegs {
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

/// Notes which target and thread a walk is for. `slot` is the index of `config` in its map.
#[inline(always)]
fn note_target(walk: &mut Walk, slot: u32, config: &WalkConfig) {
    walk.config = u64::from(slot);
    walk.record.header.serial = config.serial;
    let name = &mut walk.record.header.thread_name;
    // SAFETY: the helper writes at most the array.
    unsafe { helpers::bpf_get_current_comm(name.as_mut_ptr().cast(), name.len() as u32) };
}

/// Starts a walk if the current thread is a target's, and tail-calls its first step. `WORDS` and `GENERAL` are this
/// architecture's counts of all user registers and of the general-purpose ones.
#[inline(always)]
fn begin_sample<const WORDS: usize, const GENERAL: usize>(
    context: &PerfEventContext,
    registers: impl Fn(PtRegs) -> Registers,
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
    note_target(walk, slot, config);
    forks::note_fork(walk, (id >> 32) as u32, config, lineage);
    walk.registers = registers(PtRegs(context.as_ptr().cast()));
    PtRegs(context.as_ptr().cast()).copy_general::<GENERAL>(walk);

    // If the thread was in the kernel, the context has the kernel's registers. Take the kernel's stack, and then fetch
    // the user registers from where the kernel saved them.
    let mut kernel_frames = 0;
    if walk.registers.in_kernel() {
        let frames = walk.record.words.as_mut_ptr();
        // SAFETY: the record has room for `MAX_KERNEL_FRAMES` words, and is this CPU's alone.
        let bytes = unsafe { helpers::bpf_get_stack(context.as_ptr(), frames.cast(), MAX_KERNEL_FRAMES as u32 * 8, 0) };
        kernel_frames = bytes.max(0) as u32 / 8;
        let copy = maps::chunk(0)?.first_chunk_mut::<WORDS>()?;
        if memory::read_user_registers(copy).is_ok() {
            walk.registers = registers(PtRegs(copy.as_ptr()));
            PtRegs(copy.as_ptr()).copy_general::<GENERAL>(walk);
        }
    }
    let first = walk.begin::<CurrentTask>(config, now, id as u32, kernel_frames);
    if maps::SETTINGS.get(0)?.off_cpu != 0 {
        blocks::begin(walk, now, id as u32)?;
        walk.record.header.flags = LEAVING_CPU;
    }
    maps::count(Counter::Taken);
    maps::tail_call(context, first);
    None
}

/// Defines a program for each step, which runs that step and tail-calls the next. Each name must be the one that
/// [`Step::program`] gives.
macro_rules! steps {
    ($($program:ident => $step:ident,)*) => {$(
        #[perf_event]
        fn $program(context: PerfEventContext) {
            if let Some(mut workspace) = maps::workspace() {
                maps::tail_call(&context, workspace.run(Step::$step, &CurrentTask));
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
    fingerprint => Fingerprint,
}

/// The record's address, and how many of its bytes are in use. The size is clamped so that the verifier can see that it
/// stays within the record.
#[inline(always)]
fn record_bytes(walk: &mut Walk) -> (*mut Record, u64) {
    let words = CurrentTask::opaque(walk.record.header.words()).min(MAX_WORDS as u64);
    (&raw mut walk.record, size_of::<Header>() as u64 + 8 * words)
}

/// Sends the record, on Linux 5.8 and later. User space drains the buffer on a timer, and is woken only for an urgent
/// record or a buffer that is filling up.
#[perf_event]
fn emit_ring_buffer(_context: PerfEventContext) {
    let Some(walk) = maps::walk(maps::claimed_walk_index()) else { return };
    // SAFETY: user space loads this program only after making the map a ring buffer.
    let waiting = unsafe { helpers::bpf_ringbuf_query(maps::samples(), u64::from(BPF_RB_AVAIL_DATA)) };
    let wake = walk.record.header.has(URGENT) || waiting > WAKE_AT_BYTES;
    let flags = if wake { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP };
    let (record, size) = record_bytes(walk);
    // SAFETY: as above, and `size` is within the record.
    if unsafe { helpers::bpf_ringbuf_output(maps::samples(), record.cast(), size, u64::from(flags)) } == 0 {
        maps::count(Counter::Sent);
    }
    budget::charge_walk(walk.record.header.time_ns);
    walk.owner = 0;
}

/// Sends the record on older kernels, which have no ring buffers.
#[perf_event]
fn emit_perf_buffer(context: PerfEventContext) {
    let Some(walk) = maps::walk(maps::claimed_walk_index()) else { return };
    let (record, size) = record_bytes(walk);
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
