//! Gives a blocking system call of the calling thread a time limit.
//!
//! `waitid` has none, and a thread can take any time to stop: it may be waiting for a CPU, or for a disk. Polling would keep
//! a thread that has stopped waiting for the next poll.

use std::io;
use std::time::Duration;

/// By default it is ignored, so a stray one does no harm.
const SIGNAL: libc::c_int = libc::SIGURG;

/// A timer whose signal makes a call of the thread that made it fail with `EINTR`.
pub(super) struct Alarm(libc::timer_t);

extern "C" fn do_nothing(_: libc::c_int) {}

impl Alarm {
    pub fn for_this_thread() -> io::Result<Self> {
        let checked = |result| if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
        // SAFETY: both structures hold only integers and pointers, for which zeros are valid. Each pointer is to a live
        // value of the right type, and the handler does nothing.
        unsafe {
            // Without `SA_RESTART`, which is what libraries for signals set.
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = do_nothing as *const () as usize;
            checked(libc::sigaction(SIGNAL, &action, std::ptr::null_mut()))?;
            let mut event: libc::sigevent = std::mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, SIGNAL);
            event.sigev_notify_thread_id = rustix::thread::gettid().as_raw_nonzero().get();
            let mut id = std::ptr::null_mut();
            checked(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut id)).map(|()| Self(id))
        }
    }

    /// Runs `work`, and interrupts it at each `interval`. It repeats, since a signal may come just before the call.
    pub fn ring_during<T>(&self, interval: Duration, work: impl FnOnce() -> T) -> T {
        self.set(interval);
        let result = work();
        self.set(Duration::ZERO);
        result
    }

    fn set(&self, interval: Duration) {
        let time = libc::timespec { tv_sec: interval.as_secs() as _, tv_nsec: interval.subsec_nanos().into() };
        let setting = libc::itimerspec { it_interval: time, it_value: time };
        // SAFETY: the timer lives as long as `self`, and the call only reads the setting.
        unsafe { libc::timer_settime(self.0, 0, &setting, std::ptr::null_mut()) };
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // SAFETY: the timer is ours, and is not used again.
        unsafe { libc::timer_delete(self.0) };
    }
}
