//! The signals that end a recording, and telling a key at the terminal from a signal that was sent to us.
//!
//! The terminal sends Ctrl-C to a launched command too, and a shell such as `iex` or `irb` goes on after it.

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

#[derive(Default)]
pub(crate) struct Interrupts {
    signal: AtomicBool,
    /// Ctrl-C or Ctrl-\.
    key: AtomicBool,
}

impl Interrupts {
    pub fn catch() -> io::Result<Arc<Self>> {
        let interrupts = Arc::new(Self::default());
        // Under `nohup`, a hangup is not meant to end anything.
        for signal in [SIGINT, SIGQUIT, SIGTERM].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP)) {
            let (own, has_a_key) = (interrupts.clone(), matches!(signal, SIGINT | SIGQUIT));
            let note = move |info: &libc::siginfo_t| {
                let flag = if has_a_key && info.si_code == libc::SI_KERNEL { &own.key } else { &own.signal };
                flag.store(true, Ordering::Relaxed);
            };
            // SAFETY: the handler only stores to an atomic, which is safe in a signal handler.
            unsafe { signal_hook_registry::register_sigaction(signal, note) }?;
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

    /// Whether there is a signal to be taken, or `with_keys` a key.
    pub fn is_pending(&self, with_keys: bool) -> bool {
        self.signal.load(Ordering::Relaxed) || with_keys && self.key.load(Ordering::Relaxed)
    }

    pub fn take_any(&self) -> bool {
        self.take_key() | self.take_signal()
    }
}

fn is_ignored(signal: i32) -> bool {
    let status = procfs::process::Process::myself().and_then(|process| process.status());
    status.is_ok_and(|status| status.sigign >> (signal - 1) & 1 == 1)
}
