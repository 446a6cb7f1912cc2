//! Learns where the kernel saves a task's user registers and thread pointer, with no need for the kernel's BTF.
//!
//! The registers are at a fixed offset from `task->stack`. To find both offsets we make a system call of our own, with
//! a unique *cookie* as its argument. A program on the `sys_enter` tracepoint recognises the call by that cookie, and
//! sends back the address of our saved registers and a copy of our `task_struct`. In that copy:
//!
//! - `stack` is the one page-aligned word that points just below the registers.
//! - The thread pointer is the first word that equals our own thread pointer.
//!
//! That program is also the first to read memory, so it shows whether this kernel lets eBPF do so.

use super::UnknownLayout;
use super::error::SamplerError;
use super::object::{BpfObject, Plain};
use aya::maps::{Array, MapData};
use aya::programs::{ProgramType, RawTracePoint};
use aya::sys::{BpfHelper, is_helper_supported};
use beamsight_process::Result;
use beamsight_process::clock::now_ns;
use beamsight_unwinder::interface::{TaskLayout, TaskProbe};

/// The largest kernel stack: aarch64 with 64 KiB pages.
const MAX_STACK_BYTES: u64 = 64 << 10;

/// The smallest page. A kernel stack is aligned to it, and has at least two.
const PAGE_BYTES: u64 = 4096;

/// The saved registers begin less than this far from the top of the kernel stack.
const MAX_REGISTERS_DEPTH: u64 = 1024;

/// `stack` is among this many first words of a `task_struct`. Later words of the copy may be another task's.
const STACK_FIELD_WORDS: usize = 512;

/// The system call that we make. A seccomp filter runs before the tracepoint, and the filters of containers refuse any
/// call that they do not know. This call has no effect, ignores its arguments, cannot fail, and is allowed by Docker
/// and by systemd.
const SYSCALL: libc::c_long = libc::SYS_getppid;

/// How often the call is made at most. eBPF cannot read a page that is being moved, so one failure means little.
const ATTEMPTS: usize = 3;

/// What one run of the program has shown.
#[derive(Debug, PartialEq, Eq)]
enum Finding {
    Layout(Result<TaskLayout, UnknownLayout>),
    Lockdown,
    UserMemoryUnreadable,
}

/// The outer error is for a kernel on which no stack at all can be walked. The inner error says why the layout is
/// unknown. A runtime that needs no thread pointer can then still be sampled while it is outside the kernel.
pub(super) fn learn(object: &mut BpfObject) -> Result<Result<TaskLayout, UnknownLayout>> {
    learn_with(object, |cookie| std::ptr::from_ref(cookie).expose_provenance() as u64)
}

/// Whether `layout` says where a task has its thread pointer.
pub(super) fn has_thread_pointer(layout: Result<TaskLayout, UnknownLayout>) -> Result<(), UnknownLayout> {
    if layout?.thread_pointer == 0 { Err(UnknownLayout::Unrecognised) } else { Ok(()) }
}

/// `address_of` says where the program is to look for the cookie in user memory. A test passes a bad address.
fn learn_with(object: &mut BpfObject, address_of: fn(&u64) -> u64) -> Result<Result<TaskLayout, UnknownLayout>> {
    // These two helpers came in the same release, so a kernel that has only one is hiding the other. Lockdown does that
    // since Linux 5.13, and in later releases of 5.10. Asking securityfs would not do, since containers do not mount
    // it.
    let has = |helper| or_log(is_helper_supported(ProgramType::TracePoint, helper), "test for an eBPF helper");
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

/// Logs the cause of a failure that leaves the layout unknown, or a question about the kernel unanswered.
fn or_log<T>(result: Result<T, impl std::error::Error + 'static>, step: &str) -> Option<T> {
    result
        .inspect_err(|error| {
            tracing::debug!(step, error = error as &dyn std::error::Error, "a step of probing the kernel failed")
        })
        .ok()
}

/// Attaches the program, makes the system call, and detaches the program. `None` if it cannot be run.
fn probe(object: &mut BpfObject, address_of: fn(&u64) -> u64) -> Option<Finding> {
    let mut map: Array<MapData, Plain<TaskProbe>> = or_log(object.take_map("TASK_PROBE"), "open the map")?;
    let program: &mut RawTracePoint = or_log(object.program("probe_task").try_into(), "find the program")?;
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
    // On aarch64 only a thread that `clone` made is sure to have its thread pointer in its task, so a new one calls.
    let finding = std::thread::scope(|scope| scope.spawn(attempts).join()).ok().flatten();
    // While the program is attached, every system call on the machine takes a slower path.
    or_log(program.detach(link), "detach the program")?;
    finding
}

fn attempt(map: &mut Array<MapData, Plain<TaskProbe>>, address_of: fn(&u64) -> u64) -> Option<Finding> {
    // The high bits keep the cookie from being an address, and the time keeps it from being another beamsight's.
    let cookie = 0xbea3 << 48 ^ now_ns();
    let request =
        TaskProbe { syscall: SYSCALL as u64, cookie, cookie_address: address_of(&cookie), ..TaskProbe::EMPTY };
    or_log(map.set(0, Plain(request), 0), "write the request")?;
    // SAFETY: the call takes no arguments, so the kernel ignores these two.
    if unsafe { libc::syscall(SYSCALL, cookie, cookie) } < 0 {
        let error = std::io::Error::last_os_error();
        tracing::debug!(%error, "getppid was refused");
        return Some(Finding::Layout(Err(UnknownLayout::SyscallRefused)));
    }
    let Plain(answer) = or_log(map.get(&0, 0), "read the answer")?;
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
    // SAFETY: the instruction only reads a register.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, preserves_flags))
    };
    pointer
}

/// Finds the two fields in the copy of our task. `None` unless exactly one word can be `stack`.
fn derive(probe: &TaskProbe, own_pointer: u64) -> Option<TaskLayout> {
    let words = (0..).step_by(8).zip(probe.task.as_flattened().iter().copied());
    let thread_pointer = words.clone().find(|&(_, word)| word == own_pointer).map_or(0, |(offset, _)| offset);
    let mut candidates = words.take(STACK_FIELD_WORDS).filter_map(|(offset, word)| {
        let registers = probe.registers_address.checked_sub(word)?;
        // The registers are at the very top of the stack, whose size is a power of two.
        let is_at_top = registers.checked_next_power_of_two()? - registers < MAX_REGISTERS_DEPTH;
        let is_stack = word % PAGE_BYTES == 0 && (PAGE_BYTES..MAX_STACK_BYTES).contains(&registers) && is_at_top;
        is_stack.then_some(TaskLayout { stack: offset, registers, thread_pointer })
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
        let object = || BpfObject::open(&[], None, crate::sampler::Transport::Best, 1 << 20).unwrap();
        assert!(learn(&mut object()).unwrap().is_ok_and(|layout| layout.thread_pointer != 0));
        let error = learn_with(&mut object(), |_| 8).unwrap_err();
        assert!(matches!(error.downcast_ref(), Some(SamplerError::UserMemoryUnreadable)), "{error}");
    }
}
