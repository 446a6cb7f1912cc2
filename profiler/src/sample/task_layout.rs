//! Learns where the kernel saves a task's user registers and thread pointer, with no need for its BTF.
//!
//! They are at a fixed offset from `task->stack`. A `sys_enter` program sees their address for a
//! system call of ours, and the one page-aligned word of our task just below it is `stack`.
//! The thread pointer is the first word of our task that equals our own.

use super::object::{Object, Plain};
use aya::maps::{Array, MapData};
use aya::programs::RawTracePoint;
use beamsight_unwinder::interface::{PROBE_SYSCALL, TaskLayout, TaskProbe};

/// The largest kernel stack: aarch64 with 64 KiB pages.
const MAX_STACK_BYTES: u64 = 64 << 10;

/// Without it, samples in the kernel have no user stack.
pub(super) fn learn(object: &mut Object) -> Option<TaskLayout> {
    let probes: Array<MapData, Plain<TaskProbe>> = object.take_map("TASK_PROBE").ok()?;
    let program: &mut RawTracePoint = object.program("probe_task").try_into().ok()?;
    program.load().ok()?;
    let link = program.attach("sys_enter").ok()?;
    let attempt = |attempt: u64| {
        let cookie = u64::from(std::process::id()) << 32 | 0xbea3_0000 | attempt;
        // SAFETY: no kernel has this call, so it fails and touches nothing.
        unsafe { libc::syscall(PROBE_SYSCALL as libc::c_long, cookie, cookie) };
        let Plain(probe) = probes.get(&0, 0).ok()?;
        probe.registers.contains(&cookie).then(|| derive(&probe, own_thread_pointer()))?
    };
    // On aarch64 only a thread that `clone` made is sure to have its pointer saved.
    let layout = std::thread::scope(|scope| scope.spawn(|| (0..3).find_map(attempt)).join()).ok().flatten();
    // While it is attached, every system call on the machine takes a slower path.
    program.detach(link).ok()?;
    layout
}

fn own_thread_pointer() -> u64 {
    let pointer;
    // SAFETY: the ABI has the first word of a thread's control block point to itself, and this only reads it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags))
    };
    // SAFETY: it only reads a register.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, preserves_flags))
    };
    pointer
}

fn derive(probe: &TaskProbe, own_pointer: u64) -> Option<TaskLayout> {
    let words = (0..).step_by(8).zip(probe.task.as_flattened().iter().copied());
    let thread_pointer = words.clone().find(|&(_, word)| word == own_pointer).map_or(0, |(offset, _)| offset);
    // `stack` is among the first fields, and another task may follow.
    let mut candidates = words.take(512).filter_map(|(stack, word)| {
        let registers = probe.registers_address.checked_sub(word)?;
        // They are at the very top of a stack of two or more pages, whose size is a power of two.
        let at_top = registers.checked_next_power_of_two()? - registers < 1024;
        (word % 4096 == 0 && (4096..MAX_STACK_BYTES).contains(&registers) && at_top).then_some(TaskLayout {
            stack,
            registers,
            thread_pointer,
        })
    });
    let first = candidates.next()?;
    candidates.next().is_none().then_some(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unambiguous_stack_is_taken() {
        let stack = 0xffff_c900_0001_0000;
        let mut probe = TaskProbe { registers_address: stack + 0x3f58, registers: [0; _], task: [[0; _]; _] };
        assert_eq!(derive(&probe, 77), None);
        (probe.task[0][4], probe.task[0][9], probe.task[0][11]) = (stack, stack + 0x3c00, stack - 0x8000);
        (probe.task[10][1], probe.task[30][1]) = (77, 77);
        assert_eq!(derive(&probe, 77), Some(TaskLayout { stack: 32, registers: 0x3f58, thread_pointer: 5128 }));
        probe.task[0][20] = stack;
        assert_eq!(derive(&probe, 77), None);
    }
}
