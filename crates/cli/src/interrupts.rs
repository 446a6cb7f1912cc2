//! Catches the signals that end a recording, and tells a key at the terminal from a signal that a process sent.
//!
//! The two differ when there is a launched command. The terminal sends Ctrl-C to that command too, and a shell such as
//! `iex` or `irb` goes on after it, so its recording must go on as well.

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Flags that the signal handlers set, and the `take_` methods clear.
#[derive(Default)]
pub(crate) struct Interrupts {
    /// Another process has signalled us, or the terminal has hung up.
    signal: AtomicBool,
    /// Ctrl-C or Ctrl-\ was pressed.
    key: AtomicBool,
}

impl Interrupts {
    /// Installs the handlers, for the rest of the process's life.
    pub fn catch() -> io::Result<Arc<Self>> {
        let interrupts = Arc::new(Self::default());
        let mut signals = vec![SIGINT, SIGQUIT, SIGTERM];
        // Under `nohup`, a hangup is not meant to end anything.
        if !is_ignored(SIGHUP) {
            signals.push(SIGHUP);
        }
        for signal in signals {
            let flags = interrupts.clone();
            let handler = move |info: &libc::siginfo_t| {
                // The signal for a key comes from the kernel's terminal driver, and not from a process.
                let is_key = matches!(signal, SIGINT | SIGQUIT) && info.si_code == libc::SI_KERNEL;
                let flag = if is_key { &flags.key } else { &flags.signal };
                flag.store(true, Ordering::Relaxed);
            };
            // SAFETY: the handler only stores to an atomic, which is safe in a signal handler.
            unsafe { signal_hook_registry::register_sigaction(signal, handler) }?;
        }
        Ok(interrupts)
    }

    /// Whether a key has been pressed since the last call.
    pub fn take_key(&self) -> bool {
        self.key.swap(false, Ordering::Relaxed)
    }

    /// Whether another process has signalled us, or the terminal has hung up, since the last call.
    pub fn take_signal(&self) -> bool {
        self.signal.swap(false, Ordering::Relaxed)
    }

    /// Whether a signal has come, without clearing its flag. A key counts only if `with_keys` is set.
    pub fn is_pending(&self, with_keys: bool) -> bool {
        self.signal.load(Ordering::Relaxed) || with_keys && self.key.load(Ordering::Relaxed)
    }

    /// Whether a key or a signal has come since the last call. Clears both flags.
    pub fn take_any(&self) -> bool {
        self.take_key() | self.take_signal()
    }
}

/// Whether this process ignores `signal`. Bit 0 of the mask in `/proc` stands for signal 1.
fn is_ignored(signal: i32) -> bool {
    let status = procfs::process::Process::myself().and_then(|process| process.status());
    status.is_ok_and(|status| status.sigign >> (signal - 1) & 1 == 1)
}
