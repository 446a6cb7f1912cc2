//! A program that runs briefly at attach, to learn what would otherwise need kernel BTF or a new helper.

use crate::{maps, memory};
use aya_ebpf::EbpfContext;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use beamsight_unwinder::interface::PROBE_SYSCALL;

/// On `sys_enter`: shows user space its own `task_struct` and where its user registers are saved.
#[raw_tracepoint]
fn probe_task(context: RawTracePointContext) {
    // SAFETY: this tracepoint's two arguments are the registers' address and the call's number.
    let [registers, number] = unsafe { context.as_ptr().cast::<[u64; 2]>().read() };
    if number != PROBE_SYSCALL {
        return;
    }
    if let Some(probe) = maps::TASK_PROBE.get_ptr_mut(0) {
        // SAFETY: only a caller of `PROBE_SYSCALL` gets here. Should two race, user space finds that
        // the copy does not hold its own cookie or its own stack, and tries again.
        let probe = unsafe { &mut *probe };
        probe.registers_address = registers;
        let _ = memory::read_kernel(registers, &mut probe.registers);
        let mut address = memory::current_task();
        for piece in &mut probe.task {
            let _ = memory::read_kernel(address, piece);
            address += size_of_val(piece) as u64;
        }
    }
}
