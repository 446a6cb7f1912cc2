//! The perf events, one on each CPU, that run the program which begins a walk.
//!
//! They count CPU time for an ordinary recording, and context switches for `--off-cpu`.

use super::hotplug::{online_cpus, unless_offline};
use aya::programs::ProgramFd;
use beamsight_process::clock::now_ns;
use beamsight_process::{Failed, Privilege, Result};
use perf_event_open_sys::bindings::{
    PERF_COUNT_SW_CPU_CLOCK, PERF_FLAG_FD_CLOEXEC, PERF_TYPE_SOFTWARE, perf_event_attr, perf_sw_ids,
};
use perf_event_open_sys::{ioctls, perf_event_open};
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

/// Arguments of `perf_event_open`.
const ANY_PROCESS: libc::pid_t = -1;
const NO_GROUP: libc::c_int = -1;

/// Timers are restarted for this long after a beat. Those that are left wait for the next.
const ALIGNING_NS: u64 = 40_000;
/// A restart that took longer was held up, and is made again, at most this often.
const SLOWEST_RESTART_NS: u64 = 150_000;
const RESTARTS: usize = 4;
/// The last part of the wait for a beat is spent spinning, since a sleep is not that exact.
const SPINNING_NS: u64 = 300_000;

/// The moments at which the timers of all CPUs fire, once they have been aligned. Times are by the clock of [`now_ns`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Beat {
    /// One of those moments.
    pub origin_ns: u64,
    pub period_ns: u64,
    /// The last CPU's timer fires at most this long after the first's.
    pub spread_ns: u64,
}

impl Beat {
    /// How long after a beat `time_ns` is.
    pub fn phase(self, time_ns: u64) -> u64 {
        time_ns.saturating_sub(self.origin_ns) % self.period_ns
    }

    pub fn next_after(self, time_ns: u64) -> u64 {
        time_ns - self.phase(time_ns) + self.period_ns
    }
}

/// Runs a program at every `period` of a software `event`, unless the CPU is idle, until it is dropped.
pub struct Timers {
    program: ProgramFd,
    event: perf_sw_ids,
    period: u64,
    by_cpu: BTreeMap<u32, OwnedFd>,
}

/// A sampler's events, if it has any at present. They are shared because with `--off-cpu` the governor closes them from
/// another thread.
#[derive(Clone, Default)]
pub(super) struct SharedTimers(Arc<Mutex<Option<Timers>>>);

impl SharedTimers {
    /// Closes the present events, and keeps `timers` in their place.
    pub fn replace(&self, timers: Option<Timers>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = timers;
    }

    /// See [`Timers::align`].
    pub fn align(&self) -> Option<Beat> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).as_ref().map(Timers::align)
    }

    /// See [`Timers::open_on`].
    pub fn open_on(&self, cpu: u32) -> Result<()> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).as_mut().map_or(Ok(()), |timers| timers.open_on(cpu))
    }
}

impl Timers {
    /// Runs `program` `frequency` times for each second of CPU time. This clock needs no performance counters, which
    /// many virtual machines lack.
    pub fn on_cpu_clock(program: &ProgramFd, frequency: u32) -> Result<Self> {
        Self::open(program, PERF_COUNT_SW_CPU_CLOCK, 1_000_000_000 / u64::from(frequency))
    }

    /// Opens an event on each CPU that is online.
    pub(super) fn open(program: &ProgramFd, event: perf_sw_ids, period: u64) -> Result<Self> {
        let program = program.try_clone().or_cannot("open a perf event")?;
        let mut timers = Self { program, event, period, by_cpu: BTreeMap::new() };
        online_cpus()?.into_iter().try_for_each(|cpu| timers.open_on(cpu))?;
        Ok(timers)
    }

    /// Makes the timers fire together. Setting a timer's period restarts it, and from then on it keeps its phase, whether
    /// or not its CPU is idle.
    fn align(&self) -> Beat {
        let mut beat = Beat { origin_ns: now_ns(), period_ns: self.period, spread_ns: 0 };
        for event in self.by_cpu.values() {
            let mut delay_ns = 0;
            for _ in 0..RESTARTS {
                if beat.phase(now_ns()) > ALIGNING_NS {
                    let next_ns = beat.next_after(now_ns());
                    std::thread::sleep(Duration::from_nanos(next_ns.saturating_sub(now_ns() + SPINNING_NS)));
                    while now_ns() < next_ns {
                        std::hint::spin_loop();
                    }
                }
                // SAFETY: the descriptor is open, and the call only reads the period. The crate declares the argument as
                // the period itself, but the kernel takes its address.
                unsafe { ioctls::PERIOD(event.as_raw_fd(), (&raw const self.period).addr() as u64) };
                delay_ns = beat.phase(now_ns());
                if delay_ns < SLOWEST_RESTART_NS {
                    break;
                }
            }
            beat.spread_ns = beat.spread_ns.max(delay_ns.min(SLOWEST_RESTART_NS));
        }
        beat
    }

    /// Replaces the event of one CPU. A CPU that is offline gets none.
    pub fn open_on(&mut self, cpu: u32) -> Result<()> {
        // The old event is closed first, so that nothing is sampled twice.
        self.by_cpu.remove(&cpu);
        let opened = unless_offline(open(&self.program, self.event, self.period, cpu));
        if let Some(event) = opened.or_denied("open a perf event", Privilege::PerfEvents)? {
            self.by_cpu.insert(cpu, event);
        }
        Ok(())
    }
}

fn open(program: &ProgramFd, event: perf_sw_ids, period: u64, cpu: u32) -> io::Result<OwnedFd> {
    let checked = |result| if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) };
    let size = size_of::<perf_event_attr>() as u32;
    let mut attributes =
        perf_event_attr { type_: PERF_TYPE_SOFTWARE, size, config: event.into(), ..Default::default() };
    attributes.__bindgen_anon_1.sample_period = period;
    attributes.set_exclude_idle(1);
    // SAFETY: the attributes have the size that they state.
    let descriptor = checked(unsafe {
        perf_event_open(&mut attributes, ANY_PROCESS, cpu as i32, NO_GROUP, PERF_FLAG_FD_CLOEXEC.into())
    })?;
    // SAFETY: the descriptor is new, so it has no other owner.
    let event = unsafe { OwnedFd::from_raw_fd(descriptor) };
    // SAFETY: both descriptors are open, and the call takes no pointer.
    checked(unsafe { ioctls::SET_BPF(event.as_raw_fd(), program.as_fd().as_raw_fd() as u32) })?;
    Ok(event)
}
