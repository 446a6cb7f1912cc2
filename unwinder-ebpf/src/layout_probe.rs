//! A program that runs briefly at attach. It collects the data from which the loader works out the layout of
//! `task_struct`, which would otherwise need kernel BTF or a helper that old kernels lack. It also shows whether this
//! kernel lets eBPF read user and kernel memory at all.

use crate::maps;
use crate::memory::{self, CurrentTask};
use aya_ebpf::EbpfContext;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use beamsight_unwinder::Memory;
use beamsight_unwinder::interface::{COOKIE_REGISTERS, SAVED_REGISTERS};

/// On `sys_enter`: gives the loader a copy of its own `task_struct`, and the address of its saved user registers.
///
/// Any process may make the same system call meanwhile. The loader is recognised by its cookie, since its pid differs
/// inside a PID namespace.
#[raw_tracepoint]
fn probe_task(context: RawTracePointContext) {
    // SAFETY: this tracepoint's two arguments are the registers' address and the call's number.
    let [registers_address, number] = unsafe { context.as_ptr().cast::<[u64; 2]>().read() };
    let Some(probe) = maps::TASK_PROBE.get_ptr_mut(0) else { return };
    // SAFETY: the value holds only integers. Other callers write at most `kernel_error`, with the same result.
    let probe = unsafe { &mut *probe };
    // The cookie is 0 until the loader has said what to look for.
    if probe.cookie == 0 || number != probe.syscall {
        return;
    }
    if CurrentTask.read_word(probe.cookie_address).is_ok_and(|word| word == probe.cookie) {
        probe.read_user_memory = 1;
    }
    let mut registers = core::mem::MaybeUninit::<[u64; SAVED_REGISTERS]>::uninit();
    let registers = match memory::copy_from_kernel(registers_address, &mut registers) {
        Ok(registers) => registers,
        Err(error) => {
            probe.kernel_error = error;
            return;
        }
    };
    let [on_x86_64, on_aarch64] = COOKIE_REGISTERS;
    if registers[on_x86_64] != probe.cookie && registers[on_aarch64] != probe.cookie {
        return;
    }
    probe.registers_address = registers_address;
    let mut address = memory::current_task();
    for piece in &mut probe.task {
        let _ = memory::read_kernel(address, piece);
        address += size_of_val(piece) as u64;
    }
}
