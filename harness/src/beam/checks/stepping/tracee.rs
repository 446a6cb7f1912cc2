//! One thread of our own VM, stopped under ptrace.

use anyhow::{Result, ensure};
use std::time::{Duration, Instant};

/// A thread that is asleep or in a long collection does not come to a breakpoint.
const PATIENCE: Duration = Duration::from_millis(100);

pub(super) struct Tracee(libc::pid_t);

impl Tracee {
    pub fn stop(thread: u32) -> Result<Self> {
        let tracee = Self(thread as libc::pid_t);
        tracee.request(libc::PTRACE_SEIZE, 0, 0)?;
        tracee.request(libc::PTRACE_INTERRUPT, 0, 0)?;
        tracee.wait(0)?;
        Ok(tracee)
    }

    fn request(&self, request: libc::c_uint, address: usize, data: usize) -> Result<()> {
        // SAFETY: only GETREGS has the kernel write to our memory, and its caller passes room for that.
        let status = unsafe { libc::ptrace(request, self.0, address, data) };
        ensure!(status == 0, "ptrace: {}", std::io::Error::last_os_error());
        Ok(())
    }

    /// Says whether the thread has stopped.
    fn wait(&self, options: libc::c_int) -> Result<bool> {
        let mut status = 0;
        // SAFETY: `status` is valid for the call.
        let waited = unsafe { libc::waitpid(self.0, &mut status, libc::__WALL | options) };
        ensure!(waited == 0 || (waited == self.0 && libc::WIFSTOPPED(status)), "the thread is gone");
        Ok(waited != 0)
    }

    /// In the order of the kernel's `pt_regs`.
    pub fn registers(&self) -> Result<[u64; 27]> {
        let mut words = [0; size_of::<libc::user_regs_struct>() / 8];
        self.request(libc::PTRACE_GETREGS, 0, words.as_mut_ptr() as usize)?;
        Ok(words)
    }

    pub fn step(&self) -> Result<()> {
        self.request(libc::PTRACE_SINGLESTEP, 0, 0)?;
        self.wait(0).map(drop)
    }

    /// Runs to `address` by a hardware breakpoint, since JIT code cannot be written. Says whether it got there.
    pub fn run_to(&self, address: u64) -> Result<bool> {
        let debug_register = |number: usize| std::mem::offset_of!(libc::user, u_debugreg) + 8 * number;
        self.request(libc::PTRACE_POKEUSER, debug_register(0), address as usize)?;
        self.request(libc::PTRACE_POKEUSER, debug_register(7), 1)?;
        self.request(libc::PTRACE_CONT, 0, 0)?;
        let start = Instant::now();
        let mut arrived = self.wait(libc::WNOHANG)?;
        while !arrived && start.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_micros(50));
            arrived = self.wait(libc::WNOHANG)?;
        }
        if !arrived {
            self.request(libc::PTRACE_INTERRUPT, 0, 0)?;
            self.wait(0)?;
        }
        self.request(libc::PTRACE_POKEUSER, debug_register(7), 0)?;
        if !arrived {
            // The breakpoint may have been hit just as the thread was interrupted. Its signal must not reach the VM.
            self.request(libc::PTRACE_CONT, 0, 0)?;
            std::thread::sleep(Duration::from_millis(2));
            self.request(libc::PTRACE_INTERRUPT, 0, 0)?;
            self.wait(0)?;
        }
        Ok(arrived)
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        let _ = self.request(libc::PTRACE_DETACH, 0, 0);
    }
}
