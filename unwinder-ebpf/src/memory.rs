//! Reads the memory of the current task, and of the kernel.

use crate::maps;
use aya_ebpf::helpers::generated as helpers;
use beamsight_unwinder::native::TableChunk;
use beamsight_unwinder::{Fault, Memory};
use core::arch::asm;
use core::mem::MaybeUninit;

/// The [`Memory`] of the task that was interrupted, or that hit a probe.
pub struct CurrentTask;

impl Memory for CurrentTask {
    #[inline(always)]
    fn read_words(&self, address: u64, into: &mut [u64]) -> Result<(), Fault> {
        // SAFETY: the helper writes at most the slice, and checks `address` itself.
        status(unsafe {
            helpers::bpf_probe_read_user(into.as_mut_ptr().cast(), size_of_val(into) as u32, address as _)
        })
    }

    #[inline(always)]
    fn table_chunk(&self, index: u32) -> Option<&TableChunk> {
        maps::TABLES.get(index)
    }

    #[inline(always)]
    fn thread_pointer(&self) -> Result<u64, Fault> {
        let offset = maps::SETTINGS.get(0).map(|settings| settings.task.thread_pointer).filter(|&offset| offset != 0);
        let mut pointer = [0];
        read_kernel(current_task() + offset.ok_or(Fault)?, &mut pointer).map(|()| pointer[0])
    }

    #[inline(always)]
    fn opaque(mut value: u64) -> u64 {
        // LLVM must assume that the assembly has put any value in the register.
        // SAFETY: the assembly is only a comment, so it does nothing.
        unsafe { asm!("/* {0} */", inout(reg) value, options(nostack, preserves_flags)) };
        value
    }

    #[inline(always)]
    fn forget<T>(value: &mut T) {
        // The assembly gets the pointer and is not marked `nomem`, so LLVM must assume that it has written there.
        // SAFETY: the assembly is only a comment, so it does nothing.
        unsafe { asm!("/* {0} */", in(reg) core::ptr::from_mut(value), options(nostack, preserves_flags)) };
    }
}

#[inline(always)]
fn status(code: i64) -> Result<(), Fault> {
    if code == 0 { Ok(()) } else { Err(Fault) }
}

/// Fills `into` from the kernel's memory at `address`.
#[inline(always)]
pub fn read_kernel(address: u64, into: &mut [u64]) -> Result<(), Fault> {
    // SAFETY: the helper writes at most the slice, and checks `address` itself.
    status(unsafe { helpers::bpf_probe_read_kernel(into.as_mut_ptr().cast(), size_of_val(into) as u32, address as _) })
}

/// Like [`read_kernel`], for an uninitialised buffer on the stack. Zeroing the buffer first would become a call to
/// `memset`. The error is a negative errno.
#[inline(always)]
pub fn copy_from_kernel<const N: usize>(address: u64, into: &mut MaybeUninit<[u64; N]>) -> Result<&[u64; N], i64> {
    // SAFETY: the helper checks `address` itself, and when it succeeds it has written exactly the array.
    unsafe {
        match helpers::bpf_probe_read_kernel(into.as_mut_ptr().cast(), size_of_val(into) as u32, address as _) {
            0 => Ok(into.assume_init_ref()),
            error => Err(error),
        }
    }
}

/// The address of the current thread's `task_struct`.
#[inline(always)]
pub fn current_task() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helpers::bpf_get_current_task() }
}

/// Copies the registers that the task had when it entered the kernel.
#[inline(always)]
pub fn read_user_registers(into: &mut [u64]) -> Result<(), Fault> {
    let layout = &maps::SETTINGS.get(0).filter(|settings| settings.task.registers != 0).ok_or(Fault)?.task;
    let mut stack = [0];
    read_kernel(current_task() + layout.stack, &mut stack)?;
    read_kernel(stack[0] + layout.registers, into)
}
