//! Tells a thread that was on a CPU at a tick from one that only waited for one, which `/proc` shows alike.

use super::threads::{Sighting, Tick};
use super::tracee::Stopped;
use beamsight_process::clock::now_ns;
use beamsight_process::{Memory, SchedulerTimes};

/// The system calls that do next to nothing but wait.
const WAITS: &[libc::c_long] = &[
    libc::SYS_futex,
    libc::SYS_ppoll,
    libc::SYS_pselect6,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_nanosleep,
    libc::SYS_clock_nanosleep,
    libc::SYS_rt_sigtimedwait,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_select,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
];

/// A thread that is being stopped, and how it was found.
pub(super) struct Candidate {
    pub pid: u32,
    pub serial: u64,
    pub sighting: Sighting,
    pub tick: Tick,
    /// When it was asked to stop.
    pub since_ns: u64,
}

impl Candidate {
    /// For how long the tracer has kept it from running, by its `times` now that it has stopped. That leaves out any wait for
    /// others' turns on its CPU.
    pub fn held_ns(&self, times: SchedulerTimes) -> u64 {
        let displaced_ns = if self.sighting.cpu == self.tick.cpu { self.since_ns - self.tick.start_ns } else { 0 };
        let for_others_ns = self.waited_ns(times).saturating_sub(displaced_ns);
        (displaced_ns + now_ns() - self.since_ns).saturating_sub(for_others_ns)
    }

    fn waited_ns(&self, times: SchedulerTimes) -> u64 {
        times.waited.saturating_sub(self.sighting.times.waited).as_nanos() as u64
    }

    /// Whether the thread was on a CPU at the tick, by its `times` now that it has stopped.
    ///
    /// A thread in a run queue must give no sample, since it has mostly been preempted where it woke another thread. It has to
    /// be scheduled in before it can stop, which adds to its count of turns.
    ///
    /// So does a thread that the tracer itself has preempted. That one is on the tracer's CPU, and its wait began after the beat.
    /// If it is in a system call, it may instead have given up the CPU by itself: when the call is a wait, or the tracer was late.
    pub fn was_on_cpu(&self, times: SchedulerTimes, stopped: &Stopped, memory: &dyn Memory) -> bool {
        let Self { sighting, tick, .. } = self;
        let was_preempted_by_tracer = || {
            let may_have_yielded = |call| tick.is_late || WAITS.contains(&call);
            sighting.cpu == tick.cpu
                && self.waited_ns(times) <= now_ns() - tick.beat_ns
                && !stopped.call(memory).is_some_and(may_have_yielded)
        };
        times.turns == sighting.times.turns || was_preempted_by_tracer()
    }
}
