//! Setting the probes of a trace. Each is held by a descriptor, so none outlives the process.
//!
//! The overhead budget has them removed and set again many times, so this keeps what is needed to set each.

use super::budget::Link;
use super::budget::calibration::{self, Execution};
use super::object::{Object, Plain};
use super::{Sampler, UPDATE};
use crate::sampler::error::SamplerError;
use aya::maps::{HashMap, MapData, PerCpuArray, PerCpuHashMap, PerCpuValues};
use aya::programs::perf_event::{BreakpointConfig, PerfEventConfig, PerfEventLink, PerfEventScope, SamplePolicy};
use aya::util::KernelVersion;
use beamsight_process::Privilege;
use beamsight_process::{Failed, Result};
use beamsight_process::{LiveProcess, Memory, Region, Target};
use beamsight_unwinder::ADDRESS_BITS;
use beamsight_unwinder::probe::{MAX_FUNCTIONS, Pending, Point, Tally, key};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, PoisonError};

const IS_AARCH64: bool = cfg!(target_arch = "aarch64");
const AT_ADDRESS: &str = if IS_AARCH64 { "probe_aarch64" } else { "probe_x86_64" };
const AT_SYSCALL: &str = if IS_AARCH64 { "syscall_aarch64" } else { "syscall_x86_64" };

const SET_BREAKPOINT: &str = "set a hardware breakpoint (a debugger or another trace may have them all)";

/// How a trace's programs are run. A walk's steps must be of the same type as its first program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Uprobe,
    Breakpoint,
    Syscall,
}

impl Hook {
    pub fn of(probe: &beamsight_runtime::Probe) -> Self {
        match probe {
            beamsight_runtime::Probe::Calls(_) => Self::Breakpoint,
            beamsight_runtime::Probe::Syscalls(_) => Self::Syscall,
            _ => Self::Uprobe,
        }
    }
}

/// How many calls of one function the kernel has counted from one call site.
pub(crate) struct CallsFromSite {
    pub return_address: u64,
    pub function: u64,
    pub count: u64,
}

#[derive(Clone)]
enum Place {
    File {
        file: Arc<File>,
        offset: u64,
    },
    /// A breakpoint on each thread.
    Address(u64),
    /// One tracepoint serves all of these.
    Syscall,
}

#[derive(Clone)]
struct Probe {
    serial: u64,
    /// That of its [`Point`].
    key: u64,
    place: Place,
}

/// Shared with the governor, which removes the probes that are hit most first.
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
    pending: HashMap<MapData, [u64; 2], Plain<Pending>>,
    tallies: PerCpuArray<MapData, Plain<Tally>>,
    /// What `tallies` held when it was last read, by function.
    taken: Vec<Tally>,
    callers: PerCpuHashMap<MapData, [u64; 2], u64>,
    all: Vec<Probe>,
    /// What one hit costs, in nanoseconds.
    uprobe_costs: foldhash::HashMap<Execution, u64>,
    breakpoint_cost: u64,
}

impl Probes {
    pub fn new(object: &mut Object) -> Result<Self> {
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

    /// Loads the first program.
    pub fn load(object: &mut Object, hook: Hook) -> Result<()> {
        match hook {
            // Before that, a thread never gets past a breakpoint that has a program.
            Hook::Breakpoint
                if IS_AARCH64 && KernelVersion::current().is_ok_and(|own| own < KernelVersion::new(6, 6, 0)) =>
            {
                Err(SamplerError::BreakpointsHang.into())
            }
            Hook::Breakpoint | Hook::Uprobe => object.load_for_hook(AT_ADDRESS).map(drop),
            Hook::Syscall => object.load_for_hook(AT_SYSCALL).map(drop),
        }
    }

    /// What a target's thread pays each time that it passes the tracepoint of this hook.
    pub fn tracepoint_cost(&mut self, object: &mut Object, hook: Hook) -> Result<u64> {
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

fn breakpoint(object: &mut Object, address: u64, scope: PerfEventScope) -> Result<PerfEventLink> {
    let program = object.perf_program(AT_ADDRESS)?;
    let event = PerfEventConfig::Breakpoint(BreakpointConfig::Instruction { address });
    let link = program.attach(event, scope, SamplePolicy::Period(1), false);
    program.take_link(link.or_denied(SET_BREAKPOINT, Privilege::PerfEvents)?).or_cannot(SET_BREAKPOINT)
}

impl Sampler {
    pub fn probe_syscall(&mut self, target: &LiveProcess, serial: u64, number: u64, point: Point) -> Result<()> {
        self.add_probe(target, Probe { serial, key: key(serial, number), place: Place::Syscall }, point)
    }

    /// `code` has the instruction at `address`, as its file does.
    pub fn probe_file(
        &mut self,
        target: &LiveProcess,
        serial: u64,
        region: &Region,
        code: &dyn Memory,
        address: u64,
        point: Point,
    ) -> Result<()> {
        let unopened = || SamplerError::UprobeFileUnreadable;
        let file = Arc::new(target.open_mapped(region).ok_or_else(unopened)?);
        let place = Place::File { file, offset: region.offset + (address - region.start) };
        let cost_ns = self.uprobe_cost(Execution::of(code, address))?;
        self.add_probe(target, Probe { serial, key: key(serial, address), place }, Point { cost_ns, ..point })
    }

    /// On each thread. A point with no time counts from when it is set.
    pub fn probe_breakpoint(&mut self, target: &LiveProcess, serial: u64, address: u64, point: Point) -> Result<()> {
        let probe = Probe { serial, key: key(serial, address), place: Place::Address(address) };
        let point = Point { cost_ns: self.probes.breakpoint_cost, ..point };
        self.add_probe(target, probe, Point { since_ns: u64::MAX, ..point })?;
        let since_ns = if point.since_ns == 0 { beamsight_process::clock::now_ns() } else { point.since_ns };
        self.set_point(key(serial, address), Point { since_ns, ..point })
    }

    fn set_point(&self, key: u64, point: Point) -> Result<()> {
        self.probes.points.with(|points| points.insert(key, Plain(point), 0)).or_cannot(UPDATE)
    }

    /// The point comes first, so that every hit is charged.
    fn add_probe(&mut self, target: &LiveProcess, probe: Probe, point: Point) -> Result<()> {
        self.set_point(probe.key, point)?;
        self.probes.all.push(probe.clone());
        self.set_probe(target, &probe)
    }

    /// Between windows it does nothing.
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
                        Err(_) if !target.threads().contains(&pid) => {}
                        link => links.push(link?),
                    }
                }
                Ok(owned(Link::new(links)))
            }),
        }
    }

    /// Sets all probes of a VM again. The busiest come last, so that they cost nothing while the others are set.
    pub fn restore_probes(&mut self, target: &LiveProcess, serial: u64) -> Result<()> {
        let mut own = Vec::from_iter(self.probes.all.iter().filter(|probe| probe.serial == serial).cloned());
        own.sort_by_cached_key(|probe| self.probes.points.hits(probe.key));
        own.iter().try_for_each(|probe| self.set_probe(target, probe))
    }

    fn uprobe_cost(&mut self, execution: Execution) -> Result<u64> {
        let Some(governor) = self.governor.as_ref().filter(|governor| governor.has_limit()) else { return Ok(0) };
        if let Some(&cost_ns) = self.probes.uprobe_costs.get(&execution) {
            return Ok(cost_ns);
        }
        let offset = calibration::offset_in_program(execution.example())?;
        let link = self.object.uprobe(AT_ADDRESS, "/proc/self/exe", offset, std::process::id())?;
        let cost_ns = calibration::measure(execution.example());
        governor.discard(link);
        Ok(*self.probes.uprobe_costs.entry(execution).or_insert(cost_ns))
    }

    pub fn remove_probes(&mut self, serial: u64) {
        let own = Vec::from_iter(self.probes.all.extract_if(.., |probe| probe.serial == serial));
        // Other breakpoints may be about to take their places.
        let wait = own.iter().any(|probe| matches!(probe.place, Place::Address(_)));
        self.governor.iter().for_each(|governor| governor.remove(serial, wait));
        self.probes.points.with(|points| own.iter().for_each(|probe| drop(points.remove(&probe.key))));
    }

    /// The calls that have begun, and that no probe has seen end.
    pub fn pending_calls(&self) -> impl Iterator<Item = ([u64; 2], Pending)> {
        // A listing starts over when the entry that it has come to is deleted.
        let most = 2 * beamsight_unwinder::probe::MAX_PENDING as usize;
        self.probes.pending.iter().take(most).flatten().map(|(key, Plain(pending))| (key, pending))
    }

    pub fn pending_call(&self, key: [u64; 2]) -> Option<Pending> {
        self.probes.pending.get(&key, 0).ok().map(|Plain(pending)| pending)
    }

    pub fn forget_pending_call(&mut self, key: [u64; 2]) {
        // It may have given way to newer ones.
        let _ = self.probes.pending.remove(&key);
    }

    /// Each function's counts since the last call. The kernel's counts are never cleared, since the probes of other
    /// VMs may be adding to them.
    pub fn take_tallies(&mut self) -> Vec<Tally> {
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
