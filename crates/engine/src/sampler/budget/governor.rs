//! Owns the probes that are set, and has a thread that removes them when the budget says so.
//!
//! ```text
//!             open()           over budget, suspended or ended
//! Opening ------------> Open ---------------------------------> Paused
//!    ^                                                            |
//!    +----------------------- try_resume() -----------------------+
//! ```
//!
//! The recorder's thread calls [`Governor::open`] and [`Governor::try_resume`], and the governor's thread pauses. A
//! pause can also begin while a window is still being opened, and [`Governor::stop`] ends any phase for good.
//!
//! Nothing may be logged from the governor's thread, or while its lock is held. Standard error can block, and the
//! probes would then stay in.

use super::ledger::{Ledger, Reading};
use super::{Budget, ProbeControl};
use crate::sampler::UPDATE;
use crate::sampler::object::{BpfObject, Plain};
use aya::maps::{Array, MapData, PerCpuArray};
use beamsight_process::clock::now_ns;
use beamsight_process::{Failed, Result};
use beamsight_unwinder::budget::{Account, Gate, Meter};
use std::any::Any;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

/// How often the cost is read.
const TICK: Duration = Duration::from_millis(5);

/// The nice value of the governor's thread, which is the highest priority.
const NICE: i32 = -20;

/// The stack of a thread that only closes descriptors.
const REMOVAL_STACK_BYTES: usize = 128 << 10;

/// A probe that lingers is charged for only if it has had more than one in this many of the hits.
const BUSY_PROBE_DIVISOR: u64 = 100;

/// Keeps one probe set in the kernel until it is dropped. Dropping it can block for a long time.
pub(in crate::sampler) struct Link {
    /// The serial number of the probe's VM. `None` for a probe that serves all VMs.
    pub serial: Option<u64>,
    /// Reads how often the probe has been hit.
    pub hits: Box<dyn Fn() -> u64 + Send>,
    /// Whether the probe goes on trapping long after dropping has taken its program off, as the uprobe of a perf event
    /// does. eBPF cannot count that cost, so the ledger estimates it.
    pub lingers: bool,
    /// Whatever holds the probe's descriptors.
    pub _descriptors: Box<dyn Any + Send>,
}

impl Link {
    pub fn new(descriptors: impl Any + Send) -> Self {
        Self { serial: None, hits: Box::new(|| 0), lingers: false, _descriptors: Box::new(descriptors) }
    }
}

/// Makes [`ProbeControl::has_probes`] true for as long as it exists.
struct LinkCount(Arc<ProbeControl>);

impl LinkCount {
    fn new(control: &Arc<ProbeControl>) -> Self {
        control.link_count.fetch_add(1, SeqCst);
        Self(control.clone())
    }
}

impl Drop for LinkCount {
    fn drop(&mut self) {
        self.0.link_count.fetch_sub(1, SeqCst);
    }
}

/// Fields are dropped in order, so `link` must stay first: the probe then counts until the kernel has removed it.
struct CountedLink {
    link: Link,
    _count: LinkCount,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Probes are being set, and record nothing yet.
    Opening,
    /// A window is open.
    Open,
    /// The probes are out, or are being removed.
    Paused,
    /// The same, for good. The governor's thread ends.
    Stopped,
}

/// The CPU clock of one VM's process.
struct TargetClock {
    serial: u64,
    clock: libc::clockid_t,
}

impl TargetClock {
    /// 0 once the process has gone.
    fn cpu_ns(&self) -> u64 {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call writes only to `time`, and leaves that as it is if it fails.
        unsafe { libc::clock_gettime(self.clock, &mut time) };
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }
}

/// A thread that is dropping one link.
struct Removal {
    thread: JoinHandle<()>,
    /// Whether the probe goes on costing time that eBPF does not see. See [`Link::lingers`].
    is_unmetered: bool,
}

/// What the recorder's thread and the governor's share, under one lock.
struct State {
    control: Arc<ProbeControl>,
    /// Tells eBPF whether a window is open.
    gate_map: Array<MapData, Plain<Gate>>,
    /// What was last written to `gate_map`.
    gate: Gate,
    /// What eBPF has counted on each CPU.
    meters: PerCpuArray<MapData, Plain<Meter>>,
    /// `None` if there is no limit on the overhead.
    ledger: Option<Ledger>,
    clocks: Vec<TargetClock>,
    phase: Phase,
    /// Whether the probes have ever been removed before the end of the recording.
    has_paused: bool,
    /// When the first window was opened.
    began_ns: Option<u64>,
    /// The probes that are set.
    links: Vec<CountedLink>,
    removals: Vec<Removal>,
    /// The windows that have ended, until the recorder takes them.
    windows: Vec<Range<u64>>,
}

/// The recorder's handle on the governor. Dropping it removes all probes, and waits until they are gone.
pub(in crate::sampler) struct Governor {
    state: Arc<Mutex<State>>,
    thread: Option<JoinHandle<()>>,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Governor {
    /// Starts the thread, in the phase [`Phase::Opening`]: probes may be set, and record after [`Self::open`].
    pub fn start(object: &mut BpfObject, budget: &Budget, tracepoint_cost_ns: u64) -> Result<Self> {
        let ledger = budget.max_overhead.map(|share| Ledger::new(share, now_ns()));
        let mut state = State {
            control: budget.control.clone(),
            gate_map: object.take_map("GATE")?,
            gate: Gate {
                open_since_ns: 0,
                repayment: ledger.as_ref().map_or(0, Ledger::repayment),
                tracepoint_cost_ns,
            },
            meters: object.take_map("METERS")?,
            ledger,
            clocks: Vec::new(),
            phase: Phase::Opening,
            has_paused: false,
            began_ns: None,
            links: Vec::new(),
            removals: Vec::new(),
            windows: Vec::new(),
        };
        state.set_gate(0)?;
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        let run = move || {
            // This thread must get a CPU even on a full machine. Without CAP_SYS_NICE this fails, and it only reacts
            // later.
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICE);
            while lock(&shared).tick() {
                std::thread::park_timeout(TICK);
            }
        };
        let thread = std::thread::Builder::new().name("governor".into()).spawn(run).or_cannot("start a thread")?;
        Ok(Self { state, thread: Some(thread) })
    }

    /// Counts the CPU time of a VM among that of the targets.
    pub fn add_target(&self, serial: u64, pid: u32) {
        let mut state = lock(&self.state);
        let mut clock = 0;
        // SAFETY: the call writes only to `clock`.
        if unsafe { libc::clock_getcpuclockid(pid as libc::pid_t, &mut clock) } == 0 {
            state.clocks.retain(|known| known.serial != serial);
            state.clocks.push(TargetClock { serial, clock });
        }
    }

    pub fn remove_target(&self, serial: u64) {
        lock(&self.state).clocks.retain(|known| known.serial != serial);
    }

    /// See [`Ledger::cpu_share`].
    pub fn set_cpu_share(&self, share: f64) {
        if let Some(ledger) = &mut lock(&self.state).ledger {
            ledger.cpu_share = share;
        }
    }

    pub fn has_limit(&self) -> bool {
        lock(&self.state).ledger.is_some()
    }

    pub fn has_paused(&self) -> bool {
        lock(&self.state).has_paused
    }

    /// Whether a probe that is set now would be kept.
    pub fn takes_links(&self) -> bool {
        lock(&self.state).takes_links()
    }

    /// Calls `attach` to set a probe, and takes its link. If no probe may be set now, it does neither.
    ///
    /// The probe is counted before the kernel has it. Otherwise [`ProbeControl::without_probes`] could find none, and stop
    /// the process just as one goes in. `attach` runs without the lock, since it is slow. It must not log once its
    /// probe is set, since the governor cannot remove that probe until `attach` returns.
    pub fn set(&self, attach: impl FnOnce() -> Result<Link>) -> Result<()> {
        let mut state = lock(&self.state);
        let count = LinkCount::new(&state.control);
        if state.control.forbids_probes(now_ns()) {
            state.pause_early();
        }
        if state.takes_links() {
            drop(state);
            let link = CountedLink { link: attach()?, _count: count };
            lock(&self.state).links.push(link);
        }
        Ok(())
    }

    /// Removes a probe that was not set through [`Self::set`], without waiting for the kernel.
    pub fn discard(&self, link: Link) {
        let mut state = lock(&self.state);
        let link = CountedLink { link, _count: LinkCount::new(&state.control) };
        state.remove(vec![link]);
    }

    /// Removes the probes of one VM. With `wait` they are gone when it returns.
    pub fn remove(&self, serial: u64, wait: bool) {
        let mut state = lock(&self.state);
        let own = Vec::from_iter(state.links.extract_if(.., |it| it.link.serial == Some(serial)));
        if wait {
            drop(state);
            drop(own);
        } else {
            state.remove(own);
        }
    }

    /// Ends the pause if it may end, and returns true if so. The caller must then set the probes again and call
    /// [`Self::open`].
    pub fn try_resume(&self) -> bool {
        let mut state = lock(&self.state);
        let is_repaid = state.ledger.as_ref().is_none_or(|ledger| ledger.is_repaid(state.trace_length_ns()));
        let is_clear = state.links.is_empty() && state.removals.is_empty() && state.windows.is_empty();
        let is_over = state.phase == Phase::Paused && is_clear && is_repaid && !state.control.forbids_probes(now_ns());
        if is_over {
            state.phase = Phase::Opening;
        }
        is_over
    }

    /// Begins a window, unless setting the probes has used up the budget.
    pub fn open(&self) -> Result<()> {
        let mut state = lock(&self.state);
        let now_ns = now_ns();
        state.began_ns.get_or_insert(now_ns);
        if state.phase == Phase::Opening {
            state.set_gate(now_ns)?;
            state.phase = Phase::Open;
            if let Some(ledger) = &mut state.ledger {
                ledger.begin_window();
            }
        }
        Ok(())
    }

    /// When the present window began, if one is open.
    pub fn open_since_ns(&self) -> Option<u64> {
        Some(lock(&self.state).gate.open_since_ns).filter(|&since| since != 0)
    }

    /// The windows that have ended since the last call. No new window begins until they have been taken.
    pub fn take_windows(&self) -> Vec<Range<u64>> {
        std::mem::take(&mut lock(&self.state).windows)
    }

    /// What the probes have cost the thread that was hit hardest.
    pub fn spent_ns(&self) -> u64 {
        lock(&self.state).ledger.as_ref().map_or(0, Ledger::spent_ns)
    }

    /// Ends the recording. Nothing is recorded after this, though removing the probes takes longer.
    pub fn stop(&self) {
        let mut state = lock(&self.state);
        state.pause();
        state.phase = Phase::Stopped;
    }
}

impl Drop for Governor {
    fn drop(&mut self) {
        self.stop();
        if let Some(thread) = &self.thread {
            thread.thread().unpark();
        }
        // The lock is released before any thread is joined, since the governor's thread needs it in order to end.
        let removals = std::mem::take(&mut lock(&self.state).removals);
        for thread in removals.into_iter().map(|removal| removal.thread).chain(self.thread.take()) {
            let _ = thread.join();
        }
    }
}

impl State {
    /// One round of the governor's thread: reads the cost, and pauses if it must. Returns false once that thread is to
    /// end.
    fn tick(&mut self) -> bool {
        let reading = self.read();
        self.removals.retain(|removal| !removal.thread.is_finished());
        if let (Some(ledger), Some(reading)) = (&mut self.ledger, reading) {
            ledger.update(reading);
        }
        let is_overdrawn = self.ledger.as_ref().is_some_and(|ledger| ledger.is_overdrawn(self.trace_length_ns()));
        // Pausing is repeated during a pause, since `Governor::set` may have added a link just after the pause began.
        if is_overdrawn || self.control.forbids_probes(now_ns()) || self.phase == Phase::Paused {
            self.pause_early();
        }
        self.phase != Phase::Stopped
    }

    fn takes_links(&self) -> bool {
        matches!(self.phase, Phase::Opening | Phase::Open)
    }

    /// Pauses, and notes that some of the time goes untraced unless the trace is over.
    fn pause_early(&mut self) {
        self.has_paused |= self.takes_links() && !self.control.has_ended(now_ns());
        self.pause();
    }

    /// `None` if there is no limit on the overhead, or the map cannot be read.
    fn read(&self) -> Option<Reading> {
        let meters = self.ledger.as_ref().and_then(|_| self.meters.get(&0, 0).ok())?;
        Some(Reading {
            now_ns: now_ns(),
            spent_ns: meters.iter().map(|Plain(meter)| meter.spent_ns).sum(),
            worst_thread: meters.iter().map(|Plain(meter)| meter.worst).fold(Account::default(), Account::worse),
            cpu_ns: self.clocks.iter().map(TargetClock::cpu_ns).sum(),
            is_unmetered: self.removals.iter().any(|removal| removal.is_unmetered),
        })
    }

    /// The length of the whole trace, if it has a deadline.
    fn trace_length_ns(&self) -> Option<u64> {
        Some(self.control.deadline_ns()?.saturating_sub(self.began_ns?))
    }

    /// Tells eBPF when the present window began, or with 0 that none is open.
    fn set_gate(&mut self, open_since_ns: u64) -> Result<()> {
        self.gate.open_since_ns = open_since_ns;
        self.gate_map.set(0, Plain(self.gate), 0).or_cannot(UPDATE)
    }

    /// Ends the window if one is open, and starts to remove all probes.
    fn pause(&mut self) {
        if self.phase == Phase::Open {
            let since_ns = self.gate.open_since_ns;
            // If this fails, the probes go on recording, but only until they have been removed.
            let _ = self.set_gate(0);
            self.windows.push(since_ns..now_ns());
            if let Some(ledger) = &mut self.ledger {
                ledger.end_window();
            }
        }
        if self.phase != Phase::Stopped {
            self.phase = Phase::Paused;
        }
        let links = std::mem::take(&mut self.links);
        self.remove(links);
    }

    /// Drops `links` without waiting. The kernel waits for a grace period after each probe, so each link gets a thread
    /// of its own. Before Linux 6.10 uprobes also wait for each other, in the order in which they were closed, so the
    /// busiest go first.
    fn remove(&mut self, links: Vec<CountedLink>) {
        let mut links = Vec::from_iter(links.into_iter().map(|it| ((it.link.hits)(), it)));
        links.sort_by_key(|&(hits, _)| std::cmp::Reverse(hits));
        let all_hits: u64 = links.iter().map(|(hits, _)| hits).sum();
        for (hits, link) in links {
            let is_unmetered = link.link.lingers && BUSY_PROBE_DIVISOR * hits > all_hits;
            // If no thread can be started, the link is dropped here.
            let thread = std::thread::Builder::new().stack_size(REMOVAL_STACK_BYTES).spawn(move || drop(link));
            if let Ok(thread) = thread {
                self.removals.push(Removal { thread, is_unmetered });
            }
        }
    }
}
