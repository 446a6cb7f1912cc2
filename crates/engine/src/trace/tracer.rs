//! The probes of one trace, in all of its VMs: setting them, and moving them as code changes.

use super::calls::{Site, Turn, turns};
use super::open_calls::OpenCalls;
use super::records::SweepSchedule;
use super::totals::CallerCount;
use super::{Event, Request, Totals};
use crate::attached::AttachedVm;
use crate::sampler::Sampler;
use beamsight_process::clock::now_ns;
use beamsight_process::{Error, Result};
use beamsight_profile::Kind;
use beamsight_runtime::{Callee, Probe, ProbeTarget, Uprobe};
use beamsight_unwinder::probe::{MAX_FUNCTIONS, Point, action};
use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

/// How soon a VM is tried again if it lacks what is to be uprobe, and if the kernel has refused a probe in it.
const RETRY: Duration = Duration::from_millis(100);
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(1);

/// How long functions have the breakpoints, if there are too many to have them at once. A turn is longer for a high
/// threshold, so that slow calls fit in it, and shorter in a short trace, so that each function gets one.
const TURN: Duration = Duration::from_secs(1);
const THRESHOLDS_PER_TURN: u64 = 10;

/// The Erlang functions that are traced in one VM.
#[derive(Default)]
pub(super) struct Calls {
    loaded: Vec<Callee>,
    turns: Vec<Vec<Callee>>,
    /// How many turns have ended.
    round: usize,
    pub turn: Option<Turn>,
    /// Those since code was last loaded or purged. A turn starts with them, so that it measures its first calls too.
    sites: Vec<Site>,
}

impl Calls {
    pub fn learn(&mut self, site: Site) {
        self.turn.iter_mut().for_each(|turn| turn.learn(site));
        if !self.sites.contains(&site) {
            self.sites.push(site);
        }
    }

    /// Gives a function that is crowded out of the present turn the next one to itself. Says whether there is one.
    fn split_turn(&mut self) -> bool {
        let Some(callee) = self.turn.as_ref().and_then(Turn::crowded_out) else { return false };
        self.round %= self.turns.len();
        self.turns[self.round].retain(|other| other != callee);
        self.turns.insert(self.round, vec![callee.clone()]);
        true
    }
}

pub struct Tracer {
    pub request: Request,
    /// The kind of frame that a traced function has.
    pub(super) callee_kind: Kind,
    /// The VMs that have their probes, by serial number.
    pub(super) armed: HashMap<u64, Calls>,
    /// When each VM that could not take its probes is next tried.
    retry_at: HashMap<u64, Instant>,
    /// What the user was last told to be missing in each.
    told: BTreeMap<u64, String>,
    /// Whether any VM has ever had its probes.
    pub has_probed: bool,
    /// A point's function is its index here.
    pub(super) totals: Vec<Totals>,
    pub(super) open_calls: OpenCalls,
    pub(super) schedule: SweepSchedule,
    pub events: Vec<Event>,
}

impl Tracer {
    pub fn new(request: Request) -> Self {
        let (armed, retry_at, told, totals, open_calls, events) = Default::default();
        Self {
            request,
            callee_kind: Kind::Native,
            armed,
            retry_at,
            told,
            has_probed: false,
            totals,
            open_calls,
            schedule: SweepSchedule::default(),
            events,
        }
    }

    /// `None` if there is no room for another function.
    fn number(&mut self, name: &str) -> Option<u64> {
        let index = self.totals.iter().position(|totals| *totals.function == *name).unwrap_or(self.totals.len());
        if index == self.totals.len() && index < MAX_FUNCTIONS as usize {
            self.totals.push(Totals::new(name.into()));
        }
        (index < self.totals.len()).then_some(index as u64)
    }

    /// Whether the user has yet to be told this about the VM.
    pub fn is_new_message(&mut self, vm: &AttachedVm, text: &str) -> bool {
        self.told.insert(vm.serial, text.into()).is_none_or(|last| last != text)
    }

    /// What was missing in the last VM, if none has ever had its probes.
    pub fn failure(&self) -> Option<&str> {
        self.told.values().next_back().filter(|_| !self.has_probed).map(String::as_str)
    }

    /// Sets the VM's probes if it has none yet, and moves those whose code has been replaced or whose turn is over.
    pub fn arm(&mut self, vm: &mut AttachedVm, sampler: &mut Sampler) -> Result<()> {
        match self.request.probe.clone() {
            _ if self.retry_at.get(&vm.serial).is_some_and(|&time| Instant::now() < time) => Ok(()),
            Probe::Calls(names) => self.arm_calls(&names, vm, sampler),
            _ if self.armed.contains_key(&vm.serial) => Ok(()),
            probe => self.arm_in_c(&probe, vm, sampler).inspect_err(|_| {
                self.disarm(vm.serial, sampler);
                self.retry_at.insert(vm.serial, Instant::now() + RETRY);
            }),
        }
    }

    /// Takes out all probes of a VM in which the kernel has refused one, since a part of them would give wrong events.
    pub fn retry_later(&mut self, serial: u64, sampler: &mut Sampler) {
        self.disarm(serial, sampler);
        self.retry_at.insert(serial, Instant::now() + RETRY_AFTER_REFUSAL);
    }

    fn arm_in_c(&mut self, probe: &Probe, vm: &AttachedVm, sampler: &mut Sampler) -> Result<()> {
        let (runtime, code) =
            (&vm.symbolizer.vm, ProbeTarget::of(&vm.target, &vm.symbolizer.native, &vm.symbolizer.mappings));
        let uprobe = match probe {
            Probe::Syscalls(calls) => {
                for (name, number) in calls {
                    let point = Point::new(action::EVENT, self.number(name).ok_or_else(|| too_many(code))?);
                    sampler.probe_syscall(&vm.target, vm.serial, *number, point)?;
                }
                Vec::new()
            }
            Probe::NativeCalls(patterns) => code.calls(patterns)?,
            Probe::Allocations => runtime.uprobes(probe, code)?.into_iter().chain(code.allocators()).collect(),
            _ => runtime.uprobes(probe, code)?,
        };
        // What ends something is set first, so that whatever is seen to begin is seen to end.
        let (starts, ends): (Vec<_>, Vec<_>) = uprobe
            .into_iter()
            .partition(|it| matches!(it.point.action, action::ENTER | action::MESSAGE_START | action::RUN));
        let mut located = Vec::new();
        for Uprobe { address, name, point } in ends.into_iter().chain(starts) {
            let point = Point { function: self.number(&name).ok_or_else(|| too_many(code))?, ..point };
            let region =
                code.mappings.find(address).ok_or_else(|| code.missing(format!("{name} is no longer mapped")))?;
            located.push((region, address, point));
        }
        for (region, address, point) in located {
            sampler.probe_file((&vm.target, vm.serial), (region, &code), address, point)?;
        }
        self.armed.insert(vm.serial, Calls::default());
        self.has_probed = true;
        Ok(())
    }

    /// A function that is missing is an error, which does not keep the others from being traced.
    fn arm_calls(&mut self, names: &[String], vm: &mut AttachedVm, sampler: &mut Sampler) -> Result<()> {
        let mut missing = Ok(());
        if vm.symbolizer.vm.has_new_code(&vm.target) || !self.armed.contains_key(&vm.serial) {
            let code = ProbeTarget::of(&vm.target, &vm.symbolizer.native, &vm.symbolizer.mappings);
            let mut loaded = Vec::<Callee>::new();
            for name in names {
                match vm.symbolizer.vm.callees(name, code) {
                    Ok(found) => loaded.extend(Vec::from_iter(found.into_iter().filter(|it| !loaded.contains(it)))),
                    Err(error) => missing = missing.and(Err(error)),
                }
            }
            if loaded.iter().any(|callee| self.number(&callee.name).is_none()) {
                return Err(too_many(code));
            }
            let calls = self.armed.entry(vm.serial).or_default();
            calls.sites.clear();
            if calls.loaded != loaded {
                self.end_turn(vm.serial, sampler);
                let calls = self.armed.entry(vm.serial).or_default();
                (calls.turns, calls.loaded) = (turns(&loaded, &calls.loaded), loaded);
            }
        }

        if self.armed.get_mut(&vm.serial).is_some_and(Calls::split_turn) {
            self.end_turn(vm.serial, sampler);
        } else if self.is_turn_over(vm.serial) {
            self.next_turn(vm.serial, sampler);
        }
        let Some(calls) = self.armed.get_mut(&vm.serial).filter(|calls| !calls.turns.is_empty()) else {
            return missing;
        };
        if calls.turn.is_none() {
            let number = |callee: &Callee| self.totals.iter().position(|it| *it.function == callee.name);
            let callees = calls.turns[calls.round % calls.turns.len()].iter();
            let callees = callees.filter_map(|callee| Some((number(callee)? as u64, callee.clone()))).collect();
            let turn = calls.turn.insert(Turn::begin(callees, vm, sampler)?);
            calls.sites.iter().for_each(|&site| turn.learn(site));
            self.has_probed = true;
            self.callee_kind = vm.symbolizer.vm.info().function_kind;
        }
        calls.turn.iter_mut().try_for_each(|turn| turn.watch_new_sites(vm, sampler))?;
        missing
    }

    fn is_turn_over(&self, serial: u64) -> bool {
        let Some(Calls { turns, turn: Some(turn), .. }) = self.armed.get(&serial) else { return false };
        let usual = TURN.max(Duration::from_nanos(self.request.least.saturating_mul(THRESHOLDS_PER_TURN)));
        let length = self.request.duration.map_or(usual, |duration| usual.min(duration / turns.len() as u32));
        turns.len() > 1 && Duration::from_nanos(now_ns() - turn.since_ns) >= length
    }

    fn next_turn(&mut self, serial: u64, sampler: &mut Sampler) {
        if self.armed.get(&serial).is_some_and(|calls| calls.turns.len() > 1) {
            self.end_turn(serial, sampler);
            self.armed.entry(serial).and_modify(|calls| calls.round += 1);
        }
    }

    /// After a pause. The functions that used up the budget do not get the next window too.
    pub fn next_turns(&mut self, sampler: &mut Sampler) {
        Vec::from_iter(self.armed.keys().copied()).into_iter().for_each(|serial| self.next_turn(serial, sampler));
    }

    /// Removes a VM's probes, and moves the kernel's counts into the totals.
    fn end_turn(&mut self, serial: u64, sampler: &mut Sampler) {
        let until_ns = now_ns();
        sampler.remove_probes(serial);
        self.collect(serial, sampler);
        let Some(calls) = self.armed.get_mut(&serial) else { return };
        let Some(turn) = calls.turn.take() else { return };
        let takes_turns = calls.turns.len() > 1;
        for (function, totals) in (0..).zip(&mut self.totals) {
            let had_it = turn.callees.iter().any(|&(own, _)| own == function);
            totals.spans.extend(had_it.then_some(turn.since_ns..until_ns));
            totals.took_turns |= takes_turns;
        }
    }

    pub fn disarm(&mut self, serial: u64, sampler: &mut Sampler) {
        self.end_turn(serial, sampler);
        self.armed.remove(&serial);
    }

    /// Before the sampler goes. Its successor gets the probes again.
    pub fn leave(&mut self, sampler: &mut Sampler) {
        Vec::from_iter(self.armed.keys().copied()).into_iter().for_each(|serial| self.disarm(serial, sampler));
    }

    fn collect(&mut self, serial: u64, sampler: &mut Sampler) {
        for (totals, tally) in self.totals.iter_mut().zip(sampler.take_tallies()) {
            totals.began += tally.began;
            totals.buckets.iter_mut().zip(tally.buckets).for_each(|(sum, count)| *sum += count);
        }
        let turn = self.armed.get(&serial).and_then(|calls| calls.turn.as_ref());
        for ([return_address, function], count) in sampler.take_callers(serial) {
            let site = turn.and_then(|turn| turn.sites.get(&[return_address, function]));
            let (frame, is_covered) = site.map_or((None, false), |site| (site.frame, site.is_covered));
            if let Some(totals) = self.totals.get_mut(function as usize) {
                totals.add_caller(CallerCount { return_address, frame, count, is_covered });
            }
        }
    }

    /// Complete once the sampler has been left.
    pub fn take_totals(&mut self) -> Vec<Totals> {
        std::mem::take(&mut self.totals)
    }
}

fn too_many(code: ProbeTarget) -> Error {
    code.missing(format!("more than {MAX_FUNCTIONS} functions match, which is the limit"))
}
