//! Takes the probes out before this process is stopped, since the thread that keeps their budget stops with it.
//!
//! Ctrl-Z can be caught. SIGSTOP cannot, so a timer is kept a little ahead that sends SIGCONT. If the process is
//! stopped, the timer wakes it, and it removes its probes and stops itself again. A frozen cgroup or a debugger cannot
//! be woken from. There a second timer sends SIGKILL, which closes the probes: the node matters more than the trace.

use crate::console::say;
use beamsight_engine::sampler::Control;
use rustix::event::{Timespec, epoll};
use signal_hook::consts::{SIGCONT, SIGKILL, SIGSTOP, SIGTSTP};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(10);
const WAKE_AFTER: Duration = Duration::from_millis(30);
/// If it takes longer than this to run again, the timer was not what woke it: it was frozen, or held by a debugger.
const WOKEN_WITHIN: Duration = Duration::from_millis(80);
const KILL_AFTER: Duration = Duration::from_secs(5);

/// Watches for the rest of the process's life.
pub(crate) fn watch(control: Arc<Control>) -> io::Result<()> {
    let (asked_to_stop, continues) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    signal_hook::flag::register(SIGTSTP, asked_to_stop.clone())?;
    let counter = continues.clone();
    // SAFETY: the handler only adds to an atomic.
    unsafe { signal_hook::low_level::register(SIGCONT, move || _ = counter.fetch_add(1, SeqCst)) }?;
    let (wake, kill) = (Timer::new(SIGCONT)?, Timer::new(SIGKILL)?);
    let nothing = epoll::create(epoll::CreateFlags::CLOEXEC)?;

    let keep_watch = move || {
        block_signals();
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -20);
        loop {
            let (start, continued) = (Instant::now(), continues.load(SeqCst));
            wake.set(WAKE_AFTER);
            kill.set(if control.has_probes() { KILL_AFTER } else { Duration::ZERO });
            // With all signals blocked, this fails only if the process was stopped meanwhile: see signal(7).
            let mut events = [std::mem::MaybeUninit::<epoll::Event>::uninit()];
            let was_stopped = epoll::wait(&nothing, &mut events, Timespec::try_from(TICK).ok().as_ref()).is_err();
            let was_woken = was_stopped && (WAKE_AFTER..WOKEN_WITHIN).contains(&start.elapsed());
            if asked_to_stop.swap(false, SeqCst) || was_woken {
                wake.set(Duration::ZERO);
                kill.set(Duration::ZERO);
                control.without_probes(|| {
                    // A freeze that is as short as the timer looks just like a SIGSTOP.
                    if was_woken {
                        say(format!("Stopped, with no probe left. To go on: kill -CONT {}", std::process::id()));
                    }
                    // Any SIGCONT but the timer's is from someone who wants it to go on.
                    if continues.load(SeqCst) <= continued + usize::from(was_woken) {
                        let _ = signal_hook::low_level::raise(SIGSTOP);
                    }
                });
            }
        }
    };
    std::thread::Builder::new().name("job control".into()).spawn(keep_watch).map(drop)
}

fn block_signals() {
    let mut all = std::mem::MaybeUninit::uninit();
    // SAFETY: the first call fills the set, and the second only reads it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
    }
}

/// A POSIX timer that sends a signal to this process.
struct Timer(libc::timer_t);

// SAFETY: a timer belongs to the process, and its id is only a number.
unsafe impl Send for Timer {}

impl Timer {
    fn new(signal: i32) -> io::Result<Self> {
        // SAFETY: it holds only integers and pointers, for which zeros are valid.
        let mut event: libc::sigevent = unsafe { std::mem::zeroed() };
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, signal);
        let mut id = std::ptr::null_mut();
        // SAFETY: both pointers are to live values of the right types.
        let result = unsafe { libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut id) };
        if result == 0 { Ok(Self(id)) } else { Err(io::Error::last_os_error()) }
    }

    /// It fires once, after `time`. A time of zero switches it off.
    fn set(&self, time: Duration) {
        let it_value = libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() };
        let setting = libc::itimerspec { it_interval: libc::timespec { tv_sec: 0, tv_nsec: 0 }, it_value };
        // SAFETY: the timer is never deleted, and the call only reads the setting.
        unsafe { libc::timer_settime(self.0, 0, &setting, std::ptr::null_mut()) };
    }
}
