//! Takes the probes out, or lets go of the target's threads, before this process is stopped.
//!
//! Probes slow the target down, and one of our threads keeps that cost within `--max-overhead`. If this process is
//! stopped, so is that thread, and the probes would stay in with no limit. A watchdog thread handles three cases:
//!
//! - **Ctrl-Z** sends SIGTSTP, which can be caught. The watchdog takes the probes out, and then stops the process.
//! - **SIGSTOP** cannot be caught. So the watchdog keeps pushing back a timer that sends SIGCONT. Once the process is
//!   stopped, the timer fires and wakes it. The watchdog then takes the probes out, and stops the process again.
//! - **A frozen cgroup or a debugger** does not yield to SIGCONT. A second timer then sends SIGKILL, which closes the
//!   probes: the target's health matters more than the trace.
//!
//! The same goes for the ptrace sampler, where a thread of the target would stay stopped for as long as we are.

use crate::console::say;
use beamsight_engine::ptrace::StopControl;
use beamsight_engine::sampler::ProbeControl;
use rustix::event::{Timespec, epoll};
use signal_hook::consts::{SIGCONT, SIGKILL, SIGSTOP, SIGTSTP};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// How often the watchdog pushes back its timers.
const TICK: Duration = Duration::from_millis(10);
/// How long after the last tick the timer sends SIGCONT.
const WAKE_AFTER: Duration = Duration::from_millis(30);
/// If a tick takes longer than this, the timer was not what woke the process: it was frozen, or held by a debugger.
const WOKEN_WITHIN: Duration = Duration::from_millis(80);
/// How long after the last tick the process is killed, if it has probes set.
const KILL_AFTER: Duration = Duration::from_secs(5);
/// The highest priority, so that a busy machine does not make the watchdog miss its own timers.
const WATCHDOG_NICENESS: i32 = -20;

/// What must not outlast a stop.
enum Control {
    Probes(Arc<ProbeControl>),
    StoppedThreads(Arc<StopControl>),
}

pub(crate) fn watch_probes(control: Arc<ProbeControl>) -> io::Result<()> {
    start_watchdog(Control::Probes(control))
}

/// A thread is stopped for far less than a tick, so the tracer itself sets the timer for SIGKILL. A freeze between two
/// samples then harms nobody, and costs no recording.
pub(crate) fn watch_stopped_threads(control: Arc<StopControl>) -> io::Result<()> {
    let kill_timer = SignalTimer::new(SIGKILL)?;
    control.observe(move |is_busy| kill_timer.arm(if is_busy { KILL_AFTER } else { Duration::ZERO }));
    start_watchdog(Control::StoppedThreads(control))
}

/// Starts the watchdog thread, which runs for the rest of the process's life.
fn start_watchdog(control: Control) -> io::Result<()> {
    let got_sigtstp = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGTSTP, got_sigtstp.clone())?;
    let sigcont_count = Arc::new(AtomicUsize::new(0));
    let counter = sigcont_count.clone();
    // SAFETY: the handler only adds to an atomic, which is safe in a signal handler.
    unsafe { signal_hook::low_level::register(SIGCONT, move || _ = counter.fetch_add(1, SeqCst)) }?;
    let watchdog = Watchdog {
        control,
        got_sigtstp,
        sigcont_count,
        wake_timer: SignalTimer::new(SIGCONT)?,
        kill_timer: SignalTimer::new(SIGKILL)?,
        empty_epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
    };
    std::thread::Builder::new().name("job control".into()).spawn(move || watchdog.run())?;
    Ok(())
}

struct Watchdog {
    control: Control,
    got_sigtstp: Arc<AtomicBool>,
    /// How often SIGCONT has arrived, from `wake_timer` or from anyone else.
    sigcont_count: Arc<AtomicUsize>,
    wake_timer: SignalTimer,
    kill_timer: SignalTimer,
    /// Has no descriptors in it. See [`Self::sleep_one_tick`].
    empty_epoll: OwnedFd,
}

impl Watchdog {
    fn run(self) {
        block_signals();
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), WATCHDOG_NICENESS);
        loop {
            let tick_start = Instant::now();
            let sigconts_before = self.sigcont_count.load(SeqCst);
            self.wake_timer.arm(WAKE_AFTER);
            if matches!(&self.control, Control::Probes(control) if control.has_probes()) {
                self.kill_timer.arm(KILL_AFTER);
            } else {
                self.kill_timer.disarm();
            }
            let was_stopped = self.sleep_one_tick();
            let was_woken_by_timer = was_stopped && (WAKE_AFTER..WOKEN_WITHIN).contains(&tick_start.elapsed());
            if self.got_sigtstp.swap(false, SeqCst) || was_woken_by_timer {
                self.stop_safely(was_woken_by_timer, sigconts_before);
            }
        }
    }

    /// Returns whether the process was stopped during the sleep.
    ///
    /// `epoll_wait` is one of the few calls that fail with EINTR after a stop and a SIGCONT: see signal(7). This thread
    /// blocks all signals, so nothing else makes it fail.
    fn sleep_one_tick(&self) -> bool {
        let mut events = [MaybeUninit::<epoll::Event>::uninit()];
        epoll::wait(&self.empty_epoll, &mut events, Timespec::try_from(TICK).ok().as_ref()).is_err()
    }

    /// Frees the target, and stops the process. Returns once the process has been continued.
    fn stop_safely(&self, was_woken_by_timer: bool, sigconts_before: usize) {
        self.wake_timer.disarm();
        self.kill_timer.disarm();
        let stop = |state: &str| {
            // A freeze that lasts about as long as the timer looks just like a SIGSTOP. The user then expects no stop,
            // and needs to be told how to go on.
            if was_woken_by_timer {
                say(format!("Stopped, with {state}. To go on: kill -CONT {}", std::process::id()));
            }
            // Any SIGCONT but the timer's is from someone who already wants the process to go on.
            if self.sigcont_count.load(SeqCst) <= sigconts_before + usize::from(was_woken_by_timer) {
                let _ = signal_hook::low_level::raise(SIGSTOP);
            }
        };
        match &self.control {
            Control::Probes(control) => control.without_probes(|| stop("no probe left")),
            Control::StoppedThreads(control) => control.while_none_is_stopped(|| stop("no thread of a VM held")),
        }
    }
}

/// Blocks every signal for the calling thread.
fn block_signals() {
    let mut all = MaybeUninit::uninit();
    // SAFETY: the first call fills the set, and the second only reads it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
    }
}

/// A POSIX timer that sends a signal to this process.
struct SignalTimer(libc::timer_t);

// SAFETY: a timer belongs to the process, and its id is only a number.
unsafe impl Send for SignalTimer {}
// SAFETY: as above, and the kernel serialises the calls on one timer.
unsafe impl Sync for SignalTimer {}

impl SignalTimer {
    fn new(signal: i32) -> io::Result<Self> {
        // SAFETY: a `sigevent` holds only integers and pointers, for which zeros are valid.
        let mut event: libc::sigevent = unsafe { std::mem::zeroed() };
        event.sigev_notify = libc::SIGEV_SIGNAL;
        event.sigev_signo = signal;
        let mut id = std::ptr::null_mut();
        // SAFETY: both pointers are to live values of the right types.
        let result = unsafe { libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut id) };
        if result == 0 { Ok(Self(id)) } else { Err(io::Error::last_os_error()) }
    }

    fn disarm(&self) {
        self.arm(Duration::ZERO);
    }

    /// Makes the timer fire once, after `time`, in place of any earlier setting. A time of zero disarms it.
    fn arm(&self, time: Duration) {
        let it_value = libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() };
        let setting = libc::itimerspec { it_interval: libc::timespec { tv_sec: 0, tv_nsec: 0 }, it_value };
        // SAFETY: the timer is never deleted, and the call only reads the setting.
        unsafe { libc::timer_settime(self.0, 0, &setting, std::ptr::null_mut()) };
    }
}
