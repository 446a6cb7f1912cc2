//! The thread that owns the probes, and removes them.

use super::ledger::{Ledger, Reading};
use super::{Budget, Control};
use crate::sampler::UPDATE;
use crate::sampler::object::{Object, Plain};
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

/// Keeps one probe set until it is dropped.
pub(in crate::sampler) struct Link {
    /// That of its VM, if it is one VM's.
    pub serial: Option<u64>,
    /// Says how often it has been hit.
    pub hits: Box<dyn Fn() -> u64 + Send>,
    /// Whether dropping it takes its program off long before the probe itself, as with a uprobe of a perf event.
    pub lingers: bool,
    pub _descriptors: Box<dyn Any + Send>,
}

impl Link {
    pub fn new(descriptors: impl Any + Send) -> Self {
        Self { serial: None, hits: Box::new(|| 0), lingers: false, _descriptors: Box::new(descriptors) }
    }
}

/// Makes [`Control::has_probes`] true for as long as it exists.
struct Count(Arc<Control>);

impl Count {
    fn new(control: &Arc<Control>) -> Self {
        control.links.fetch_add(1, SeqCst);
        Self(control.clone())
    }
}

impl Drop for Count {
    fn drop(&mut self) {
        self.0.links.fetch_sub(1, SeqCst);
    }
}

/// Fields are dropped in order, so the probe counts until the kernel has removed it.
struct Counted {
    link: Link,
    _count: Count,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Probes are being set, and record nothing yet.
    Opening,
    Open,
    Paused,
    Stopped,
}

struct State {
    control: Arc<Control>,
    gate_map: Array<MapData, Plain<Gate>>,
    gate: Gate,
    meters: PerCpuArray<MapData, Plain<Meter>>,
    /// `None` if there is no limit.
    ledger: Option<Ledger>,
    /// The CPU clocks of the targets, each after its VM's serial number.
    clocks: Vec<(u64, libc::clockid_t)>,
    phase: Phase,
    /// Whether the probes have ever been removed before the end.
    has_paused: bool,
    /// When probes were first set.
    began_ns: Option<u64>,
    links: Vec<Counted>,
    /// The threads that are removing links, each with whether its probe goes on costing time that eBPF does not see.
    removals: Vec<(JoinHandle<()>, bool)>,
    /// Those that have ended, and have not been taken.
    windows: Vec<Range<u64>>,
}

pub(in crate::sampler) struct Governor {
    state: Arc<Mutex<State>>,
    thread: Option<JoinHandle<()>>,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Governor {
    /// Probes may be added, and record once it is [opened](Self::open).
    pub fn start(object: &mut Object, budget: &Budget, tracepoint_cost_ns: u64) -> Result<Self> {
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
        let watch = move || {
            // It must get a CPU on a machine that is full. That takes CAP_SYS_NICE, without which it only reacts later.
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), -20);
            while lock(&shared).tick() {
                std::thread::park_timeout(TICK);
            }
        };
        let thread = std::thread::Builder::new().name("governor".into()).spawn(watch).or_cannot("start a thread")?;
        Ok(Self { state, thread: Some(thread) })
    }

    /// Counts the CPU time of a VM among that of the targets.
    pub fn add_target(&self, serial: u64, pid: u32) {
        let (mut state, mut clock) = (lock(&self.state), 0);
        // SAFETY: it writes only the clock's id.
        if unsafe { libc::clock_getcpuclockid(pid as libc::pid_t, &mut clock) } == 0 {
            state.clocks.retain(|&(own, _)| own != serial);
            state.clocks.push((serial, clock));
        }
    }

    pub fn remove_target(&self, serial: u64) {
        lock(&self.state).clocks.retain(|&(own, _)| own != serial);
    }

    pub fn set_cpu_share(&self, share: f64) {
        lock(&self.state).ledger.iter_mut().for_each(|ledger| ledger.cpu_share = share);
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

    /// Has `attach` set a probe, unless none may be set now.
    ///
    /// The probe is counted before the kernel has it. Otherwise [`Control::without_probes`] could find none, and stop
    /// the process just as one goes in.
    pub fn set(&self, attach: impl FnOnce() -> Result<Link>) -> Result<()> {
        let mut state = lock(&self.state);
        let count = Count::new(&state.control);
        if state.control.forbids_probes(now_ns()) {
            state.pause_early();
        }
        if state.takes_links() {
            drop(state);
            let link = Counted { link: attach()?, _count: count };
            lock(&self.state).links.push(link);
        }
        Ok(())
    }

    /// Removes a probe without waiting for the kernel.
    pub fn discard(&self, link: Link) {
        let mut state = lock(&self.state);
        let link = Counted { link, _count: Count::new(&state.control) };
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

    /// If a pause is over, the caller is to set the probes again and then call [`Self::open`].
    pub fn try_resume(&self) -> bool {
        let mut state = lock(&self.state);
        let is_repaid = state.ledger.as_ref().is_none_or(|ledger| ledger.is_repaid(state.whole_ns()));
        let is_clear = state.links.is_empty() && state.removals.is_empty() && state.windows.is_empty();
        let is_over = state.phase == Phase::Paused && is_clear && is_repaid && !state.control.forbids_probes(now_ns());
        if is_over {
            state.phase = Phase::Opening;
        }
        is_over
    }

    /// Begins a window, unless setting the probes has used up the budget.
    pub fn open(&self) -> Result<()> {
        let (mut state, now_ns) = (lock(&self.state), now_ns());
        state.began_ns.get_or_insert(now_ns);
        if state.phase == Phase::Opening {
            state.set_gate(now_ns)?;
            state.phase = Phase::Open;
            state.ledger.iter_mut().for_each(Ledger::begin_window);
        }
        Ok(())
    }

    /// When the present window began, if one is open.
    pub fn open_since_ns(&self) -> Option<u64> {
        Some(lock(&self.state).gate.open_since_ns).filter(|&since| since != 0)
    }

    /// The windows that have ended since the last call. No other begins before they have been taken.
    pub fn take_windows(&self) -> Vec<Range<u64>> {
        std::mem::take(&mut lock(&self.state).windows)
    }

    /// What the probes have cost the thread that was hit hardest.
    pub fn spent_ns(&self) -> u64 {
        lock(&self.state).ledger.as_ref().map_or(0, Ledger::spent_ns)
    }

    /// Nothing is recorded after this, though removing the probes takes longer.
    pub fn stop(&self) {
        let mut state = lock(&self.state);
        state.pause();
        state.phase = Phase::Stopped;
    }
}

impl Drop for Governor {
    fn drop(&mut self) {
        self.stop();
        self.thread.iter().for_each(|thread| thread.thread().unpark());
        let removals = std::mem::take(&mut lock(&self.state).removals).into_iter().map(|(thread, _)| thread);
        removals.chain(self.thread.take()).for_each(|thread| drop(thread.join()));
    }
}

impl State {
    /// Says whether there is more to watch.
    fn tick(&mut self) -> bool {
        let reading = self.read();
        self.removals.retain(|(thread, _)| !thread.is_finished());
        self.ledger.iter_mut().zip(reading).for_each(|(ledger, reading)| ledger.update(reading));
        let is_overdrawn = self.ledger.as_ref().is_some_and(|ledger| ledger.is_overdrawn(self.whole_ns()));
        // A link may have been added just as the last pause began.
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

    fn read(&self) -> Option<Reading> {
        let meters = self.ledger.as_ref().and_then(|_| self.meters.get(&0, 0).ok())?;
        let cpu_ns = |&(_, clock): &(u64, libc::clockid_t)| {
            let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            // SAFETY: it writes only the time. It fails, and leaves that 0, once the process has gone.
            unsafe { libc::clock_gettime(clock, &mut time) };
            time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
        };
        Some(Reading {
            now_ns: now_ns(),
            spent_ns: meters.iter().map(|Plain(meter)| meter.spent_ns).sum(),
            worst_thread: meters.iter().map(|Plain(meter)| meter.worst).fold(Account::default(), Account::worse),
            cpu_ns: self.clocks.iter().map(cpu_ns).sum(),
            is_unmetered: self.removals.iter().any(|&(_, is_unmetered)| is_unmetered),
        })
    }

    /// The length of the whole trace, if it has a deadline.
    fn whole_ns(&self) -> Option<u64> {
        Some(self.control.deadline_ns()?.saturating_sub(self.began_ns?))
    }

    fn set_gate(&mut self, open_since_ns: u64) -> Result<()> {
        self.gate.open_since_ns = open_since_ns;
        self.gate_map.set(0, Plain(self.gate), 0).or_cannot(UPDATE)
    }

    fn pause(&mut self) {
        if self.phase == Phase::Open {
            let since_ns = self.gate.open_since_ns;
            // If that fails, the probes only record until they are gone.
            let _ = self.set_gate(0);
            self.windows.push(since_ns..now_ns());
            self.ledger.iter_mut().for_each(Ledger::end_window);
        }
        if self.phase != Phase::Stopped {
            self.phase = Phase::Paused;
        }
        let links = std::mem::take(&mut self.links);
        self.remove(links);
    }

    /// The kernel waits for a grace period after each probe, so each gets a thread. Before Linux 6.10 uprobes also
    /// wait for each other, in the order in which they came, so the busiest go first.
    fn remove(&mut self, links: Vec<Counted>) {
        let mut links = Vec::from_iter(links.into_iter().map(|it| ((it.link.hits)(), it)));
        links.sort_by_key(|&(hits, _)| std::cmp::Reverse(hits));
        let all_hits: u64 = links.iter().map(|(hits, _)| hits).sum();
        for (hits, link) in links {
            let is_unmetered = link.link.lingers && 100 * hits > all_hits;
            // If no thread can be started, the link is dropped here.
            let thread = std::thread::Builder::new().stack_size(128 << 10).spawn(move || drop(link));
            self.removals.extend(thread.map(|thread| (thread, is_unmetered)));
        }
    }
}
