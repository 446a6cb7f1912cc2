//! Learns where the kernel saves a task's user registers and thread pointer, with no need for its BTF.
//!
//! They are at a fixed offset from `task->stack`. A `sys_enter` program sees their address for a
//! system call of ours, and the one page-aligned word of our task just below it is `stack`.
//! The thread pointer is the first word of our task that equals our own.
//!
//! That program is also the first to read memory, so it shows whether this kernel lets eBPF do so.

use super::UnknownLayout;
use super::object::{Object, Plain};
use crate::sampler::error::SamplerError;
use aya::maps::{Array, MapData};
use aya::programs::{ProgramType, RawTracePoint};
use aya::sys::{BpfHelper, is_helper_supported};
use beamsight_process::Result;
use beamsight_process::clock::now_ns;
use beamsight_unwinder::interface::{TaskLayout, TaskProbe};

/// The largest kernel stack: aarch64 with 64 KiB pages.
const MAX_STACK_BYTES: u64 = 64 << 10;

/// A seccomp filter runs before the tracepoint, and those of containers refuse any call that they do not know.
/// This one has no effect, ignores its arguments, cannot fail, and is allowed by Docker and by systemd.
const SYSCALL: libc::c_long = libc::SYS_getppid;

/// A page that is being moved cannot be read, so one failure proves nothing.
const ATTEMPTS: usize = 3;

/// What the program saw.
#[derive(Debug, PartialEq, Eq)]
enum Finding {
    Layout(Result<TaskLayout, UnknownLayout>),
    Lockdown,
    UserMemoryUnreadable,
}

/// Fails where no stack at all could be walked. With no layout, Erlang code is still sampled outside the kernel.
pub(super) fn learn(object: &mut Object) -> Result<Result<TaskLayout, UnknownLayout>> {
    learn_with(object, |cookie| std::ptr::from_ref(cookie).expose_provenance() as u64)
}

pub(super) fn has_thread_pointer(layout: Result<TaskLayout, UnknownLayout>) -> Result<(), UnknownLayout> {
    if layout?.thread_pointer == 0 { Err(UnknownLayout::Unrecognised) } else { Ok(()) }
}

/// `address_of` says where the program is to look for the cookie in user memory.
fn learn_with(object: &mut Object, address_of: fn(&u64) -> u64) -> Result<Result<TaskLayout, UnknownLayout>> {
    // The two helpers came together. Since Linux 5.13, and in later releases of 5.10, lockdown hides one from the
    // verifier. Asking securityfs would not do, since containers do not mount it.
    let has = |helper| is_helper_supported(ProgramType::TracePoint, helper).ok();
    if has(BpfHelper::BPF_FUNC_probe_read_kernel) == Some(false)
        && has(BpfHelper::BPF_FUNC_probe_read_user) == Some(true)
    {
        return Err(SamplerError::Lockdown.into());
    }
    match probe(object, address_of).unwrap_or(Finding::Layout(Err(UnknownLayout::NoTracepoint))) {
        Finding::Layout(layout) => Ok(layout),
        Finding::Lockdown => Err(SamplerError::Lockdown.into()),
        Finding::UserMemoryUnreadable => Err(SamplerError::UserMemoryUnreadable.into()),
    }
}

/// `None` if the program cannot be run.
fn probe(object: &mut Object, address_of: fn(&u64) -> u64) -> Option<Finding> {
    let mut map: Array<MapData, Plain<TaskProbe>> = object.take_map("TASK_PROBE").ok()?;
    let program: &mut RawTracePoint = object.program("probe_task").try_into().ok()?;
    let link = program.load().and_then(|()| program.attach("sys_enter"));
    let link = link
        .inspect_err(|error| tracing::info!(error = error as &dyn std::error::Error, "cannot use sys_enter"))
        .ok()?;
    let attempts = || {
        let mut finding = None;
        for _ in 0..ATTEMPTS {
            finding = attempt(&mut map, address_of);
            if matches!(finding, Some(Finding::Layout(Ok(_)))) {
                break;
            }
        }
        finding
    };
    // On aarch64 only a thread that `clone` made is sure to have its pointer saved.
    let finding = std::thread::scope(|scope| scope.spawn(attempts).join()).ok().flatten();
    // While it is attached, every system call on the machine takes a slower path.
    program.detach(link).ok()?;
    finding
}

fn attempt(map: &mut Array<MapData, Plain<TaskProbe>>, address_of: fn(&u64) -> u64) -> Option<Finding> {
    // The high bits keep it from being any address, and the time from being another beamsight's.
    let cookie = 0xbea3 << 48 ^ now_ns();
    let request =
        TaskProbe { syscall: SYSCALL as u64, cookie, cookie_address: address_of(&cookie), ..TaskProbe::EMPTY };
    map.set(0, Plain(request), 0).ok()?;
    // SAFETY: the call takes no arguments, so the kernel ignores these two.
    if unsafe { libc::syscall(SYSCALL, cookie, cookie) } < 0 {
        return Some(Finding::Layout(Err(UnknownLayout::SyscallRefused)));
    }
    let Plain(answer) = map.get(&0, 0).ok()?;
    Some(interpret(&answer, own_thread_pointer()))
}

fn interpret(probe: &TaskProbe, own_pointer: u64) -> Finding {
    // In older kernels the helper loads under lockdown, and then fails each time. A bad address would be EFAULT.
    if probe.kernel_error == i64::from(-libc::EPERM) {
        Finding::Lockdown
    } else if probe.registers_address != 0 && probe.read_user_memory == 0 {
        Finding::UserMemoryUnreadable
    } else {
        Finding::Layout(derive(probe, own_pointer).ok_or(UnknownLayout::Unrecognised))
    }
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
        let mut probe = TaskProbe { registers_address: stack + 0x3f58, ..TaskProbe::EMPTY };
        assert_eq!(derive(&probe, 77), None);
        (probe.task[0][4], probe.task[0][9], probe.task[0][11]) = (stack, stack + 0x3c00, stack - 0x8000);
        (probe.task[10][1], probe.task[30][1]) = (77, 77);
        assert_eq!(derive(&probe, 77), Some(TaskLayout { stack: 32, registers: 0x3f58, thread_pointer: 5128 }));
        probe.task[0][20] = stack;
        assert_eq!(derive(&probe, 77), None);
    }

    #[test]
    fn a_kernel_read_that_is_not_permitted_is_lockdown() {
        let failed = |errno: i32| interpret(&TaskProbe { kernel_error: (-errno).into(), ..TaskProbe::EMPTY }, 77);
        assert_eq!(failed(libc::EPERM), Finding::Lockdown);
        assert_eq!(failed(libc::EFAULT), Finding::Layout(Err(UnknownLayout::Unrecognised)));
    }

    /// For an address that is not mapped, any kernel does what a stock aarch64 5.4 does for all.
    #[test]
    #[ignore = "needs root"]
    fn a_kernel_that_cannot_read_user_memory_is_refused() {
        let object = || Object::open(&[], None, crate::sampler::Transport::Best, 1 << 20).unwrap();
        assert!(learn(&mut object()).unwrap().is_ok_and(|layout| layout.thread_pointer != 0));
        let error = learn_with(&mut object(), |_| 8).unwrap_err();
        assert!(matches!(error.downcast_ref(), Some(SamplerError::UserMemoryUnreadable)), "{error}");
    }
}
