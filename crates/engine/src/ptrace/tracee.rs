//! One thread of a target, from the request that it stop until it runs again.
//!
//! A thread is traced only for that time. So between samples its signals take their usual way, and a debugger can attach.
//! If beamsight dies meanwhile, the kernel lets the thread go. Nothing is lost even then:
//!
//! - `PTRACE_SEIZE` and `PTRACE_INTERRUPT` send no signal, and so leave none behind.
//! - A stop is only ever looked at, with `WNOWAIT`. Collecting it would clear the signal that the thread was about to
//!   take, which the kernel otherwise delivers when it lets go.

use beamsight_process::Memory;
use beamsight_runtime::StoppedThread;
use beamsight_unwinder::record::Fork;
use beamsight_unwinder::registers::{AARCH64_GENERAL, AARCH64_WORDS, Registers, X86_64_GENERAL, X86_64_WORDS};
use std::io;

/// Room for `struct user_regs_struct` of either architecture.
type Words = [u64; AARCH64_WORDS + 1];

/// The indices in it of `rax`, which has a system call's result, of `orig_rax`, which has its number or else is negative,
/// and of `fs_base`.
const X86_64_RESULT: usize = 10;
const X86_64_CALL: usize = 15;
const X86_64_THREAD_POINTER: usize = X86_64_WORDS;
/// `x8` has the number for `svc #0`.
const AARCH64_CALL: usize = 8;
const AARCH64_SVC: u32 = 0xd400_0001;
/// The set of registers that has `tpidr_el0` (linux/elf.h).
const NT_ARM_TLS: libc::c_int = 0x401;

/// The kernel's own result for a system call that is to start again, unless a signal's handler runs (linux/errno.h).
const ERESTARTNOHAND: i64 = 514;

/// A thread that has been asked to stop. It must be given to [`Self::wait`] until that no longer hands it back.
pub(super) struct Tracee {
    id: libc::pid_t,
    process: libc::pid_t,
    /// Whether that process is our own child, whose exit status is for another of our threads to collect.
    is_our_child: bool,
}

#[allow(clippy::large_enum_variant, reason = "nothing is allocated while a thread is stopped")]
pub(super) enum Waited {
    Stopped(Stopped),
    /// It has yet to get a CPU, or to leave the kernel.
    NotYet(Tracee),
    Gone,
}

/// A thread that is stopped, until [`Self::release`].
pub(super) struct Stopped {
    tracee: Tracee,
    /// The signal that it was about to take, or 0.
    signal: libc::c_int,
    /// Whether it stopped with its whole process, as at SIGSTOP.
    is_group_stop: bool,
    words: Option<Words>,
}

/// # Safety
///
/// `data` must be valid for whatever `request` does with it.
unsafe fn ptrace(request: libc::c_long, id: libc::pid_t, address: usize, data: usize) -> io::Result<()> {
    // SAFETY: the caller promises that. No request here uses `address` as a pointer of ours.
    match unsafe { libc::syscall(libc::SYS_ptrace, request, id, address, data) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// For a request whose `data` is a number.
fn request(request: libc::c_long, id: libc::pid_t, address: usize, data: usize) -> io::Result<()> {
    // SAFETY: the callers pass only requests that take no pointer.
    unsafe { ptrace(request, id, address, data) }
}

/// Fails if we may not make this system call at all, as under a seccomp filter. It touches no process.
pub(super) fn check_allowed() -> io::Result<()> {
    match request(libc::PTRACE_SEIZE.into(), -1, 0, 0) {
        Err(error) if error.raw_os_error() != Some(libc::ESRCH) => Err(error),
        _ => Ok(()),
    }
}

impl Tracee {
    pub fn interrupt(id: u32, process: u32, is_our_child: bool) -> io::Result<Self> {
        let tracee = Self { id: id as _, process: process as _, is_our_child };
        request(libc::PTRACE_SEIZE.into(), tracee.id, 0, 0)?;
        // If this fails the thread is exiting, which `wait` will see.
        let _ = request(libc::PTRACE_INTERRUPT.into(), tracee.id, 0, 0);
        Ok(tracee)
    }

    /// If it `blocks`, this returns early only when a signal's handler runs.
    pub fn wait(self, blocks: bool) -> Waited {
        let event = match self.wait_with(libc::WNOWAIT | if blocks { 0 } else { libc::WNOHANG }) {
            Ok(Some(event)) => event,
            // A thread that runs `exec` takes over the id of its process.
            Err(error) if error.raw_os_error() == Some(libc::ECHILD) => {
                return if self.id == self.process {
                    Waited::Gone
                } else {
                    Self { id: self.process, ..self }.wait(false)
                };
            }
            Ok(None) | Err(_) => return Waited::NotYet(self),
        };
        if event.si_code != libc::CLD_TRAPPED {
            // Until its tracer has collected it, a thread that has exited stays a zombie.
            if self.id != self.process || !self.is_our_child {
                let _ = self.wait_with(libc::WNOHANG);
            }
            return Waited::Gone;
        }
        // SAFETY: the kernel has set this field, as it does for every child that `waitid` reports.
        let status = unsafe { event.si_status() };
        let (signal, is_event) = (status & 0xff, status >> 8 != 0);
        let is_group_stop = is_event && signal != libc::SIGTRAP;
        let mut stopped =
            Stopped { tracee: self, signal: if is_event { 0 } else { signal }, is_group_stop, words: None };
        stopped.words = stopped.registers(libc::NT_PRSTATUS);
        Waited::Stopped(stopped)
    }

    fn wait_with(&self, options: libc::c_int) -> io::Result<Option<libc::siginfo_t>> {
        let options = options | libc::WSTOPPED | libc::WEXITED | libc::__WALL | libc::__WNOTHREAD;
        // SAFETY: a `siginfo_t` holds only integers. The call writes only that, and leaves the pid 0 if nothing happened.
        unsafe {
            let mut event: libc::siginfo_t = std::mem::zeroed();
            match libc::waitid(libc::P_PID, self.id as _, &mut event, options) {
                0 => Ok((event.si_pid() != 0).then_some(event)),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }
}

impl Stopped {
    fn registers<const N: usize>(&self, set: libc::c_int) -> Option<[u64; N]> {
        let mut words = [0; N];
        let mut room = libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len: size_of_val(&words) };
        let room = (&raw mut room).expose_provenance();
        // SAFETY: the kernel writes only within the `iovec`, and the `iovec` itself.
        unsafe { ptrace(libc::PTRACE_GETREGSET.into(), self.tracee.id, set as usize, room) }.ok().map(|()| words)
    }

    /// `None` if it has been killed since it stopped.
    pub fn thread(&self, fork: Fork) -> Option<StoppedThread> {
        let words = self.words?;
        let (registers, count, thread_pointer) = if cfg!(target_arch = "aarch64") {
            (Registers::from_aarch64(|index| words[index]), AARCH64_GENERAL, self.registers::<1>(NT_ARM_TLS)?[0])
        } else {
            (Registers::from_x86_64(|index| words[index]), X86_64_GENERAL, words[X86_64_THREAD_POINTER])
        };
        let general_registers = std::array::from_fn(|index| if index < count { words[index] } else { 0 });
        Some(StoppedThread { id: self.tracee.id as u32, registers, general_registers, thread_pointer, fork })
    }

    /// The number of the system call on whose way out it has stopped, if any.
    pub fn call(&self, memory: &dyn Memory) -> Option<libc::c_long> {
        let words = self.words?;
        if cfg!(target_arch = "x86_64") {
            return Some(words[X86_64_CALL] as _).filter(|&call| call >= 0);
        }
        // The program counter is after the instruction, or at it if the call is to start again.
        let pc = Registers::from_aarch64(|index| words[index]).pc;
        let is_call = |address| memory.number(address, 0, 4) == Some(AARCH64_SVC.into());
        (is_call(pc.wrapping_sub(4)) || is_call(pc)).then_some(words[AARCH64_CALL] as _)
    }

    /// The thread may have entered a system call just as it was asked to stop. Most calls then start again by themselves,
    /// but a few fail with `EINTR`, such as `epoll_wait`: signal(7) lists them. This has those start again too. If a real
    /// signal is waiting, the call still fails as it would have.
    ///
    /// On aarch64 the result has overwritten the call's first argument, so the call cannot be made again.
    fn restart_interrupted_call(&self) {
        let Some(words) = self.words.filter(|_| cfg!(target_arch = "x86_64") && !self.is_group_stop) else { return };
        let (call, result) = (words[X86_64_CALL] as libc::c_long, words[X86_64_RESULT] as i64);
        // `close` has freed its descriptor even when it fails.
        if call >= 0 && call != libc::SYS_close && result == -i64::from(libc::EINTR) {
            let _ = request(libc::PTRACE_POKEUSER.into(), self.tracee.id, 8 * X86_64_RESULT, -ERESTARTNOHAND as usize);
        }
    }

    /// Lets it run. If it has been killed meanwhile it is still traced, and is handed back to be waited for.
    pub fn release(self) -> Option<Tracee> {
        self.restart_interrupted_call();
        let detached = request(libc::PTRACE_DETACH.into(), self.tracee.id, 0, self.signal as usize);
        detached.is_err().then_some(self.tracee)
    }
}
