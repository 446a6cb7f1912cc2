//! Sets the probes of a trace, and reads what the kernel has counted for them.
//!
//! Each probe is held by a descriptor, so none outlives beamsight. The overhead budget has probes removed and set again
//! many times, so this module keeps what it takes to set each, and the governor holds the descriptors.

use super::budget::Link;
use super::budget::calibration::{self, Execution};
use super::error::SamplerError;
use super::object::{BpfObject, Plain};
use super::{Sampler, UPDATE};
use aya::maps::{HashMap, MapData, PerCpuArray, PerCpuHashMap, PerCpuValues};
use aya::programs::perf_event::{BreakpointConfig, PerfEventConfig, PerfEventLink, PerfEventScope, SamplePolicy};
use aya::util::KernelVersion;
use beamsight_process::clock::now_ns;
use beamsight_process::{Failed, LiveProcess, Memory, Privilege, Region, Result, Target};
use beamsight_unwinder::ADDRESS_BITS;
use beamsight_unwinder::probe::{MAX_FUNCTIONS, Pending, Point, Tally, key};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, PoisonError};

const IS_AARCH64: bool = cfg!(target_arch = "aarch64");
/// The program that a uprobe or a breakpoint runs.
const AT_ADDRESS: &str = if IS_AARCH64 { "probe_aarch64" } else { "probe_x86_64" };
/// The program that the tracepoint for system calls runs.
const AT_SYSCALL: &str = if IS_AARCH64 { "syscall_aarch64" } else { "syscall_x86_64" };

const SET_BREAKPOINT: &str = "set a hardware breakpoint (a debugger or another trace may have them all)";

/// The kernel's mechanism by which a trace's programs are run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    /// For code in a file.
    Uprobe,
    /// Hardware breakpoints, for JIT code, which is in no file.
    Breakpoint,
    /// The `sys_enter` tracepoint.
    Syscall,
}

impl Hook {
    /// The hook that `probe` takes.
    pub fn of(probe: &beamsight_runtime::Probe) -> Self {
        match probe {
            beamsight_runtime::Probe::Calls(_) => Self::Breakpoint,
            beamsight_runtime::Probe::Syscalls(_) => Self::Syscall,
            _ => Self::Uprobe,
        }
    }

    /// The section name that gives the steps of a walk this hook's program type. `None` if they have that type already.
    pub(super) fn section(self) -> Option<&'static [u8]> {
        match self {
            Self::Uprobe => Some(b"uprobe\0"),
            Self::Syscall => Some(b"raw_tp\0"),
            Self::Breakpoint => None,
        }
    }
}

/// How many calls of one function the kernel has counted from one call site.
pub(crate) struct CallsFromSite {
    pub return_address: u64,
    pub function: u64,
    pub count: u64,
}

/// Where a probe goes.
#[derive(Clone)]
enum Place {
    /// A uprobe. The file is kept open, so that the probe can be set again even if the file is deleted.
    File { file: Arc<File>, offset: u64 },
    /// A breakpoint at this address, on each thread.
    Address(u64),
    /// One tracepoint serves all system calls, so such a probe is nothing but its point.
    Syscall,
}

/// What it takes to set one probe again.
#[derive(Clone)]
struct Probe {
    serial: u64,
    /// The key of its [`Point`] in [`Points`].
    key: u64,
    place: Place,
}

/// The kernel's map that says what to do at each probed address. The governor reads it too, to remove first the probes
/// that are hit most.
#[derive(Clone)]
struct Points(Arc<Mutex<HashMap<MapData, u64, Plain<Point>>>>);

impl Points {
    fn with<T>(&self, action: impl FnOnce(&mut HashMap<MapData, u64, Plain<Point>>) -> T) -> T {
        action(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn hits(&self, key: u64) -> u64 {
        self.with(|points| points.get(&key, 0)).map_or(0, |Plain(point)| point.hits)
    }
}

pub(super) struct Probes {
    points: Points,
    /// The calls that have begun, and that no probe has seen end.
    pending: HashMap<MapData, [u64; 2], Plain<Pending>>,
    /// The kernel's counts, by the function's number.
    tallies: PerCpuArray<MapData, Plain<Tally>>,
    /// What `tallies` held when it was last read.
    taken: Vec<Tally>,
    /// See [`Sampler::take_callers`].
    callers: PerCpuHashMap<MapData, [u64; 2], u64>,
    /// The probes of all VMs, whether or not they are set at present.
    all: Vec<Probe>,
    /// What one hit of a uprobe costs in nanoseconds, for each kind that has been measured.
    uprobe_costs: foldhash::HashMap<Execution, u64>,
    /// What one hit of a breakpoint costs in nanoseconds.
    breakpoint_cost: u64,
}

impl Probes {
    pub fn new(object: &mut BpfObject) -> Result<Self> {
        Ok(Self {
            points: Points(Arc::new(Mutex::new(object.take_map("POINTS")?))),
            pending: object.take_map("PENDING")?,
            tallies: object.take_map("TALLIES")?,
            taken: vec![Tally { began: 0, buckets: [0; _] }; MAX_FUNCTIONS as usize],
            callers: object.take_map("CALLERS")?,
            all: Vec::new(),
            uprobe_costs: Default::default(),
            breakpoint_cost: 0,
        })
    }

    /// Loads the program that a hit of `hook` runs, and that begins a walk.
    pub fn load(object: &mut BpfObject, hook: Hook) -> Result<()> {
        match hook {
            // On aarch64 before Linux 6.6, a thread never gets past a breakpoint that has a program.
            Hook::Breakpoint
                if IS_AARCH64 && KernelVersion::current().is_ok_and(|own| own < KernelVersion::new(6, 6, 0)) =>
            {
                Err(SamplerError::BreakpointsHang.into())
            }
            Hook::Breakpoint | Hook::Uprobe => object.load_for_hook(AT_ADDRESS).map(drop),
            Hook::Syscall => object.load_for_hook(AT_SYSCALL).map(drop),
        }
    }

    /// The nanoseconds that a target's thread pays each time that it passes the [tracepoint](Self::tracepoint) of
    /// `hook`. For breakpoints this also measures the cost of a hit.
    pub fn tracepoint_cost(&mut self, object: &mut BpfObject, hook: Hook) -> Result<u64> {
        if hook != Hook::Breakpoint {
            return Ok(calibration::PROGRAM_NS);
        }
        // Loading and clearing the debug registers at a context switch costs about as much as a hit does.
        let function = Execution::Stepped.example();
        let _link = breakpoint(object, function as usize as u64, PerfEventScope::CallingProcess { cpu: None })?;
        self.breakpoint_cost = calibration::measure(function);
        Ok(self.breakpoint_cost)
    }

    /// The program and the tracepoint that a hook needs in each window, beside its probes.
    pub fn tracepoint(hook: Hook) -> Option<(&'static str, &'static str)> {
        match hook {
            Hook::Uprobe => None,
            Hook::Breakpoint => Some(("switched", "sched_switch")),
            Hook::Syscall => Some((AT_SYSCALL, "sys_enter")),
        }
    }
}

/// Sets a hardware breakpoint on the thread that `scope` names.
fn breakpoint(object: &mut BpfObject, address: u64, scope: PerfEventScope) -> Result<PerfEventLink> {
    let program = object.perf_program(AT_ADDRESS)?;
    let event = PerfEventConfig::Breakpoint(BreakpointConfig::Instruction { address });
    let link = program.attach(event, scope, SamplePolicy::Period(1), false);
    program.take_link(link.or_denied(SET_BREAKPOINT, Privilege::PerfEvents)?).or_cannot(SET_BREAKPOINT)
}

impl Sampler {
    /// Traces the system call `number` in one VM.
    pub(crate) fn probe_syscall(&mut self, target: &LiveProcess, serial: u64, number: u64, point: Point) -> Result<()> {
        self.add_probe(target, Probe { serial, key: key(serial, number), place: Place::Syscall }, point)
    }

    /// Sets a uprobe at `address`, which is in `region`. `code` must read the instruction there as its file has it.
    pub(crate) fn probe_file(
        &mut self,
        target: &LiveProcess,
        serial: u64,
        region: &Region,
        code: &dyn Memory,
        address: u64,
        point: Point,
    ) -> Result<()> {
        let file = Arc::new(target.open_mapped(region).ok_or(SamplerError::UprobeFileUnreadable)?);
        let place = Place::File { file, offset: region.offset + (address - region.start) };
        let cost_ns = self.uprobe_cost(Execution::of(code, address))?;
        self.add_probe(target, Probe { serial, key: key(serial, address), place }, Point { cost_ns, ..point })
    }

    /// Sets a breakpoint at `address` on each thread. If the point's `since_ns` is 0, it becomes the time at which the
    /// last thread has got its breakpoint.
    pub(crate) fn probe_breakpoint(
        &mut self,
        target: &LiveProcess,
        serial: u64,
        address: u64,
        point: Point,
    ) -> Result<()> {
        let probe = Probe { serial, key: key(serial, address), place: Place::Address(address) };
        let point = Point { cost_ns: self.probes.breakpoint_cost, ..point };
        // Until every thread has the breakpoint, a hit must end no call.
        self.add_probe(target, probe, Point { since_ns: u64::MAX, ..point })?;
        let since_ns = if point.since_ns == 0 { now_ns() } else { point.since_ns };
        self.set_point(key(serial, address), Point { since_ns, ..point })
    }

    fn set_point(&self, key: u64, point: Point) -> Result<()> {
        self.probes.points.with(|points| points.insert(key, Plain(point), 0)).or_cannot(UPDATE)
    }

    /// Remembers a new probe, and sets it. Its point is written first, so that every hit is charged to the budget.
    fn add_probe(&mut self, target: &LiveProcess, probe: Probe, point: Point) -> Result<()> {
        self.set_point(probe.key, point)?;
        self.probes.all.push(probe.clone());
        self.set_probe(target, &probe)
    }

    /// Sets a probe in the kernel, and hands its descriptors to the governor. Between windows this does nothing.
    fn set_probe(&mut self, target: &LiveProcess, probe: &Probe) -> Result<()> {
        let Some(governor) = &self.governor else { return Ok(()) };
        let (points, key) = (self.probes.points.clone(), probe.key);
        let owned = |link| Link { serial: Some(probe.serial), hits: Box::new(move || points.hits(key)), ..link };
        match &probe.place {
            Place::Syscall => Ok(()),
            Place::File { file, offset } => governor.set(|| {
                let path = format!("/proc/self/fd/{}", file.as_raw_fd());
                self.object.uprobe(AT_ADDRESS, &path, *offset, target.pid).map(owned)
            }),
            Place::Address(address) => governor.set(|| {
                let mut links = Vec::new();
                for pid in target.threads() {
                    match breakpoint(&mut self.object, *address, PerfEventScope::OneProcess { pid, cpu: None }) {
                        // The thread has ended since it was listed.
                        Err(_) if !target.threads().contains(&pid) => {}
                        link => links.push(link?),
                    }
                }
                Ok(owned(Link::new(links)))
            }),
        }
    }

    /// Sets all probes of a VM again, after a pause. The busiest come last, so that they cost nothing while the others
    /// are set.
    pub(crate) fn restore_probes(&mut self, target: &LiveProcess, serial: u64) -> Result<()> {
        let mut own = Vec::from_iter(self.probes.all.iter().filter(|probe| probe.serial == serial).cloned());
        own.sort_by_cached_key(|probe| self.probes.points.hits(probe.key));
        own.iter().try_for_each(|probe| self.set_probe(target, probe))
    }

    /// What one hit of such a uprobe costs in nanoseconds, measured at the first call. 0 if there is no limit on the
    /// overhead.
    fn uprobe_cost(&mut self, execution: Execution) -> Result<u64> {
        let Some(governor) = self.governor.as_ref().filter(|governor| governor.has_limit()) else { return Ok(0) };
        if let Some(&cost_ns) = self.probes.uprobe_costs.get(&execution) {
            return Ok(cost_ns);
        }
        let offset = calibration::offset_in_program(execution.example())?;
        let link = self.object.uprobe(AT_ADDRESS, "/proc/self/exe", offset, std::process::id())?;
        let cost_ns = calibration::measure(execution.example());
        governor.discard(link);
        tracing::debug!(?execution, cost_ns, "measured the cost of a uprobe");
        Ok(*self.probes.uprobe_costs.entry(execution).or_insert(cost_ns))
    }

    /// Removes all probes of a VM, and forgets them.
    pub(crate) fn remove_probes(&mut self, serial: u64) {
        let own = Vec::from_iter(self.probes.all.extract_if(.., |probe| probe.serial == serial));
        // Breakpoints must be gone on return, since the next turn's may need their debug registers.
        let wait = own.iter().any(|probe| matches!(probe.place, Place::Address(_)));
        if let Some(governor) = &self.governor {
            governor.remove(serial, wait);
        }
        self.probes.points.with(|points| {
            for probe in &own {
                let _ = points.remove(&probe.key);
            }
        });
    }

    /// The calls that have begun, and that no probe has seen end.
    pub(crate) fn pending_calls(&self) -> impl Iterator<Item = ([u64; 2], Pending)> {
        // A listing of a map starts over when the entry that it has reached is deleted, so it needs a bound.
        let most = 2 * beamsight_unwinder::probe::MAX_PENDING as usize;
        self.probes.pending.iter().take(most).flatten().map(|(key, Plain(pending))| (key, pending))
    }

    pub(crate) fn pending_call(&self, key: [u64; 2]) -> Option<Pending> {
        self.probes.pending.get(&key, 0).ok().map(|Plain(pending)| pending)
    }

    pub(crate) fn forget_pending_call(&mut self, key: [u64; 2]) {
        // This fails if the map has dropped the entry already, to make room for newer calls.
        let _ = self.probes.pending.remove(&key);
    }

    /// Each function's counts since the last call, by the function's number. The kernel's counts are never cleared,
    /// since the probes of other VMs may be adding to them.
    pub(crate) fn take_tallies(&mut self) -> Vec<Tally> {
        let Probes { tallies, taken, .. } = &mut self.probes;
        let take = |(function, taken): (u32, &mut Tally)| {
            let own = tallies.get(&function, 0).ok()?;
            let buckets = std::array::from_fn(|index| own.iter().map(|Plain(it)| it.buckets[index]).sum());
            let now = Tally { began: own.iter().map(|Plain(it)| it.began).sum(), buckets };
            let before = std::mem::replace(taken, now);
            let buckets = std::array::from_fn(|index| now.buckets[index] - before.buckets[index]);
            Some(Tally { began: now.began - before.began, buckets })
        };
        (0..).zip(taken).map_while(take).collect()
    }

    /// Removes and returns the kernel's counts of one VM's callers. That VM's probes must have been removed.
    pub(crate) fn take_callers(&mut self, serial: u64) -> Vec<CallsFromSite> {
        // An entry's key is the return address, with the serial number in its high bits, and the function's number.
        let is_own = |([key, _], _): &([u64; 2], _)| key >> ADDRESS_BITS == serial;
        let own = Vec::from_iter(self.probes.callers.iter().flatten().filter(is_own));
        let take = |(entry @ [key, function], counts): ([u64; 2], PerCpuValues<u64>)| {
            let _ = self.probes.callers.remove(&entry);
            CallsFromSite { return_address: key % (1 << ADDRESS_BITS), function, count: counts.iter().sum() }
        };
        own.into_iter().map(take).collect()
    }
}
