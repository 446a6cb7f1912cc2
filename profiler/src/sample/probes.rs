//! Setting the probes of a trace. Each is held by a descriptor, so none outlives the process.

use super::object::{Object, Plain, loaded};
use super::{Sampler, UPDATE};
use crate::error::{Cause, Failed, Result};
use crate::privileges::Privilege;
use crate::target::{Region, Target};
use aya::maps::{HashMap, MapData, PerCpuArray, PerCpuHashMap, PerCpuValues};
use aya::programs::UProbe;
use aya::programs::perf_event::{BreakpointConfig, PerfEventConfig, PerfEventScope, SamplePolicy};
use aya::programs::uprobe::{UProbeAttachLocation, UProbeScope};
use aya::util::KernelVersion;
use beamsight_unwinder::probe::{MAX_FUNCTIONS, Point, Tally, key};
use std::any::Any;
use std::num::NonZero;
use std::os::fd::AsRawFd;

const IS_AARCH64: bool = cfg!(target_arch = "aarch64");
const AT_ADDRESS: &str = if IS_AARCH64 { "probe_aarch64" } else { "probe_x86_64" };
const AT_SYSCALL: &str = if IS_AARCH64 { "syscall_aarch64" } else { "syscall_x86_64" };

/// How a trace's programs are run. A walk's steps must be of the same type as its first program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hook {
    Uprobe,
    Breakpoint,
    Syscall,
}

pub(super) struct Probes {
    points: HashMap<MapData, u64, Plain<Point>>,
    tallies: PerCpuArray<MapData, Plain<Tally>>,
    callers: PerCpuHashMap<MapData, [u64; 2], u64>,
    /// Each after its VM's serial number.
    keys: Vec<(u64, u64)>,
    links: Vec<(u64, Box<dyn Any + Send>)>,
}

impl Probes {
    pub fn new(object: &mut Object) -> Result<Self> {
        let (points, tallies, callers) =
            (object.take_map("POINTS")?, object.take_map("TALLIES")?, object.take_map("CALLERS")?);
        Ok(Self { points, tallies, callers, keys: Vec::new(), links: Vec::new() })
    }

    /// Loads the first program, and for system calls attaches it.
    pub fn start(object: &mut Object, hook: Hook) -> Result<()> {
        match hook {
            Hook::Syscall => object.trace(AT_SYSCALL, "sys_enter"),
            // Before that, a thread never gets past a breakpoint that has a program.
            Hook::Breakpoint
                if IS_AARCH64 && KernelVersion::current().is_ok_and(|own| own < KernelVersion::new(6, 6, 0)) =>
            {
                Err(Cause::BreakpointsHang.into())
            }
            Hook::Breakpoint | Hook::Uprobe => object.load(AT_ADDRESS).map(drop),
        }
    }

    fn add(&mut self, serial: u64, address: u64, point: Point) -> Result<()> {
        self.keys.push((serial, key(serial, address)));
        self.points.insert(key(serial, address), Plain(point), 0).or_cannot(UPDATE)
    }

    /// No probe acts after this, though removing them all takes longer.
    pub fn silence(&mut self, serial: Option<u64>) {
        for (_, key) in self.keys.extract_if(.., |&mut (own, _)| serial.is_none_or(|serial| own == serial)) {
            let _ = self.points.remove(&key);
        }
    }
}

impl Drop for Probes {
    /// The kernel waits for a grace period after each, and those can overlap.
    fn drop(&mut self) {
        const THREADS: usize = 32;
        let each = self.links.len().div_ceil(THREADS);
        std::thread::scope(|scope| {
            while !self.links.is_empty() {
                let part = self.links.split_off(self.links.len().saturating_sub(each));
                let _ = std::thread::Builder::new().spawn_scoped(scope, move || drop(part));
            }
        });
    }
}

impl Sampler {
    pub fn probe_syscall(&mut self, serial: u64, number: u64, point: Point) -> Result<()> {
        self.probes.add(serial, number, point)
    }

    pub fn probe_file(
        &mut self,
        target: &Target,
        serial: u64,
        region: &Region,
        address: u64,
        point: Point,
    ) -> Result<()> {
        const SET: &str = "set a uprobe (CONFIG_UPROBE_EVENTS)";
        let file = target
            .open_mapped(region)
            .ok_or(Cause::System { action: SET, reason: "its file cannot be opened".into() })?;
        self.probes.add(serial, address, point)?;
        let program: &mut UProbe = self.object.program(AT_ADDRESS).try_into().or_cannot(SET)?;
        loaded(AT_ADDRESS, program.load())?;
        let place = UProbeAttachLocation::AbsoluteOffset(region.offset + (address - region.start));
        let scope = UProbeScope::OneProcess(NonZero::new(target.pid).ok_or(Cause::NoSuchProcess(0))?);
        let link = program
            .attach(place, format!("/proc/self/fd/{}", file.as_raw_fd()), scope)
            .or_denied(SET, Privilege::Uprobes)?;
        self.probes.links.push((serial, Box::new(program.take_link(link).or_cannot(SET)?)));
        Ok(())
    }

    /// On each thread. A point with no time counts from when it is set.
    pub fn probe_breakpoint(&mut self, target: &Target, serial: u64, address: u64, point: Point) -> Result<()> {
        const SET: &str = "set a hardware breakpoint (a debugger or another trace may have them all)";
        let program = self.object.perf_program(AT_ADDRESS)?;
        let event = PerfEventConfig::Breakpoint(BreakpointConfig::Instruction { address });
        for pid in target.threads() {
            match program.attach(event, PerfEventScope::OneProcess { pid, cpu: None }, SamplePolicy::Period(1), false) {
                Ok(link) => self.probes.links.push((serial, Box::new(program.take_link(link).or_cannot(SET)?))),
                Err(_) if !target.threads().contains(&pid) => {}
                Err(error) => return Err(error).or_denied(SET, Privilege::PerfEvents),
            }
        }
        let since_ns = if point.since_ns == 0 { super::now_ns() } else { point.since_ns };
        self.probes.add(serial, address, Point { since_ns, ..point })
    }

    pub fn remove_probes(&mut self, serial: u64) {
        self.probes.silence(Some(serial));
        self.probes.links.retain(|&(own, _)| own != serial);
    }

    /// Each function's counts since the last call.
    pub fn take_tallies(&mut self) -> Vec<Tally> {
        let (tallies, empty) = (&mut self.probes.tallies, Tally { began: 0, buckets: [0; _] });
        let take = |function| {
            let own = tallies.get(&function, 0).ok()?;
            tallies.set(function, PerCpuValues::try_from(vec![Plain(empty); own.len()]).ok()?, 0).ok()?;
            let buckets = std::array::from_fn(|index| own.iter().map(|Plain(it)| it.buckets[index]).sum());
            Some(Tally { began: own.iter().map(|Plain(it)| it.began).sum(), buckets })
        };
        (0..MAX_FUNCTIONS).map_while(take).collect()
    }

    /// The key of each return address with its function, and how many calls came from there since the last call.
    pub fn take_callers(&mut self) -> Vec<([u64; 2], u64)> {
        let all = Vec::from_iter(self.probes.callers.iter().flatten().map(|(key, counts)| (key, counts.iter().sum())));
        all.iter().for_each(|(key, _)| drop(self.probes.callers.remove(key)));
        all
    }
}
