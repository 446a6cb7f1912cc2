//! The probes of one trace, in all of its VMs: setting them, and moving them as code changes.

use super::calls::{Calls, SiteKey, Turn, turns};
use super::open_calls::OpenCalls;
use super::receivers::Receivers;
use super::sweep_schedule::SweepSchedule;
use super::totals::CallerCount;
use super::{Event, Request, Totals};
use crate::attached::AttachedVm;
use crate::sampler::{CallsFromSite, Sampler};
use beamsight_process::clock::now_ns;
use beamsight_process::{Error, Result};
use beamsight_profile::Kind;
use beamsight_runtime::{Callee, Probe, ProbeTarget, Uprobe};
use beamsight_unwinder::probe::{MAX_FUNCTIONS, Point, action};
use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

/// How soon a VM is tried again if it lacks the C code that is to be traced, which it may still load.
const RETRY_AFTER_MISSING: Duration = Duration::from_millis(100);
/// How soon a VM is tried again if the kernel has refused a probe in it.
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(1);

/// How long a group of functions keeps the breakpoints, if there are too many functions to have them all at once. A
/// turn is shorter in a short trace, so that each group gets one.
const TURN: Duration = Duration::from_secs(1);
/// With a high threshold a turn is longer, so that slow calls fit in it: this many times the threshold.
const THRESHOLDS_PER_TURN: u64 = 10;

/// The state of one trace. The recorder calls [`Self::arm`] for each VM at each poll, and passes it the probes'
/// records.
pub struct Tracer {
    pub request: Request,
    /// The kind of frame that a traced function has.
    pub(super) callee_kind: Kind,
    /// The VMs whose probes are set, by serial number. The value stays empty unless the trace uses breakpoints.
    pub(super) armed_vms: HashMap<u64, Calls>,
    /// When to try again each VM that could not take its probes, by serial number.
    retry_at: HashMap<u64, Instant>,
    /// The last failure that the user was told of for each VM, by serial number.
    last_messages: BTreeMap<u64, String>,
    /// Whether any VM has ever had its probes.
    pub has_probed: bool,
    /// One entry for each traced function. A function's *number*, which its points and records carry, is its index
    /// here.
    pub(super) totals: Vec<Totals>,
    pub(super) open_calls: OpenCalls,
    pub(super) receivers: Receivers,
    pub(super) sweep_schedule: SweepSchedule,
    /// The events that the recorder has not yet handed over.
    pub events: Vec<Event>,
}

impl Tracer {
    pub fn new(request: Request) -> Self {
        Self {
            request,
            callee_kind: Kind::Native,
            armed_vms: HashMap::new(),
            retry_at: HashMap::new(),
            last_messages: BTreeMap::new(),
            has_probed: false,
            totals: Vec::new(),
            open_calls: OpenCalls::default(),
            receivers: Receivers::default(),
            sweep_schedule: SweepSchedule::default(),
            events: Vec::new(),
        }
    }

    /// The number of the function `name`, which gets one if it is new. `None` if there is no room for another function.
    fn number(&mut self, name: &str) -> Option<u64> {
        let index = self.totals.iter().position(|totals| *totals.function == *name).unwrap_or(self.totals.len());
        if index == self.totals.len() && index < MAX_FUNCTIONS as usize {
            self.totals.push(Totals::new(name.into()));
        }
        (index < self.totals.len()).then_some(index as u64)
    }

    /// Whether `text` differs from what the user was last told about this VM. It is remembered as the last message.
    pub fn is_new_message(&mut self, vm: &AttachedVm, text: &str) -> bool {
        self.last_messages.insert(vm.serial, text.into()).is_none_or(|last| last != text)
    }

    /// Why the newest VM could not be traced, if no VM has ever had its probes.
    pub fn failure(&self) -> Option<&str> {
        self.last_messages.values().next_back().filter(|_| !self.has_probed).map(String::as_str)
    }

    /// Sets the VM's probes if it has none yet, and moves those whose code has been replaced or whose turn is over.
    pub fn arm(&mut self, vm: &mut AttachedVm, sampler: &mut Sampler) -> Result<()> {
        match self.request.probe.clone() {
            _ if self.retry_at.get(&vm.serial).is_some_and(|&time| Instant::now() < time) => Ok(()),
            Probe::Calls(names) => self.arm_calls(&names, vm, sampler),
            _ if self.armed_vms.contains_key(&vm.serial) => Ok(()),
            probe => self.arm_in_c(&probe, vm, sampler).inspect_err(|_| {
                self.disarm(vm.serial, sampler);
                self.retry_at.insert(vm.serial, Instant::now() + RETRY_AFTER_MISSING);
            }),
        }
    }

    /// Removes all probes of a VM in which the kernel has refused one, since an incomplete set would give wrong events.
    pub fn retry_later(&mut self, serial: u64, sampler: &mut Sampler) {
        self.disarm(serial, sampler);
        self.retry_at.insert(serial, Instant::now() + RETRY_AFTER_REFUSAL);
    }

    /// Sets the probes of any trace that uses uprobes or the tracepoint for system calls.
    fn arm_in_c(&mut self, probe: &Probe, vm: &AttachedVm, sampler: &mut Sampler) -> Result<()> {
        let code = vm.probe_target();
        let uprobes = match probe {
            Probe::Syscalls(calls) => {
                for (name, number) in calls {
                    let point = Point::new(action::EVENT, self.number(name).ok_or_else(|| too_many(code))?);
                    sampler.probe_syscall(&vm.target, vm.serial, *number, point)?;
                }
                Vec::new()
            }
            Probe::NativeCalls(patterns) => code.calls(patterns)?,
            Probe::Allocations => vm.symbolizer.vm.uprobes(probe, code)?.into_iter().chain(code.allocators()).collect(),
            _ => vm.symbolizer.vm.uprobes(probe, code)?,
        };
        let uprobe_count = uprobes.len();
        // The probes that start a measurement are set last, so that whatever is seen to begin is also seen to end.
        let (starts, ends): (Vec<_>, Vec<_>) = uprobes
            .into_iter()
            .partition(|uprobe| matches!(uprobe.point.action, action::ENTER | action::MESSAGE_START | action::RUN));
        let mut located = Vec::new();
        for Uprobe { address, name, point } in ends.into_iter().chain(starts) {
            let point = Point { function: self.number(&name).ok_or_else(|| too_many(code))?, ..point };
            let region =
                code.mappings.find(address).ok_or_else(|| code.missing(format!("{name} is no longer mapped")))?;
            located.push((region, address, point));
        }
        for (region, address, point) in located {
            sampler.probe_file(&vm.target, vm.serial, region, &code, address, point)?;
        }
        tracing::debug!(pid = vm.target.pid, probe = probe.name(), uprobes = uprobe_count, "set the probes");
        self.armed_vms.insert(vm.serial, Calls::default());
        self.has_probed = true;
        Ok(())
    }

    /// Keeps the breakpoints of `trace calls` up to date in one VM.
    ///
    /// If a name matches no function, the others are still traced, and the error is returned at the end.
    fn arm_calls(&mut self, names: &[String], vm: &mut AttachedVm, sampler: &mut Sampler) -> Result<()> {
        let mut first_missing = None;
        if vm.symbolizer.vm.has_new_code(&vm.target) || !self.armed_vms.contains_key(&vm.serial) {
            first_missing = self.find_callees(names, vm, sampler)?;
        }
        if self.armed_vms.get_mut(&vm.serial).is_some_and(Calls::split_turn) {
            self.end_turn(vm.serial, sampler);
        } else if self.is_turn_over(vm.serial) {
            self.next_turn(vm.serial, sampler);
        }
        self.set_breakpoints(vm, sampler)?;
        first_missing.map_or(Ok(()), Err)
    }

    /// Asks the VM which functions match `names`. If they have changed, ends the present turn and makes new groups.
    /// Returns the error of the first name that the VM could not find, if there is one.
    fn find_callees(&mut self, names: &[String], vm: &mut AttachedVm, sampler: &mut Sampler) -> Result<Option<Error>> {
        let code = ProbeTarget::of(&vm.target, &vm.symbolizer.native, &vm.symbolizer.mappings);
        let mut loaded = Vec::<Callee>::new();
        let mut first_missing = None;
        for name in names {
            match vm.symbolizer.vm.callees(name, code) {
                Ok(mut found) => {
                    found.retain(|callee| !loaded.contains(callee));
                    loaded.extend(found);
                }
                Err(error) => first_missing = first_missing.or(Some(error)),
            }
        }
        if loaded.iter().any(|callee| self.number(&callee.name).is_none()) {
            return Err(too_many(code));
        }
        let calls = self.armed_vms.entry(vm.serial).or_default();
        calls.sites.clear();
        if calls.loaded != loaded {
            self.end_turn(vm.serial, sampler);
            let calls = self.armed_vms.entry(vm.serial).or_default();
            calls.turns = turns(&loaded, &calls.loaded);
            calls.loaded = loaded;
        }
        Ok(first_missing)
    }

    /// Begins a turn if none is under way, and sets the breakpoints of the call sites that have been learnt.
    fn set_breakpoints(&mut self, vm: &AttachedVm, sampler: &mut Sampler) -> Result<()> {
        let Some(calls) = self.armed_vms.get_mut(&vm.serial).filter(|calls| !calls.turns.is_empty()) else {
            return Ok(());
        };
        let turn = match &mut calls.turn {
            Some(turn) => turn,
            None => {
                let number = |callee: &Callee| self.totals.iter().position(|totals| *totals.function == callee.name);
                let group = calls.turns[calls.round % calls.turns.len()].iter();
                let callees = group.filter_map(|callee| Some((number(callee)? as u64, callee.clone()))).collect();
                let turn = calls.turn.insert(Turn::begin(callees, vm, sampler)?);
                for &site in &calls.sites {
                    turn.learn(site);
                }
                self.has_probed = true;
                self.callee_kind = vm.symbolizer.vm.info().function_kind;
                turn
            }
        };
        turn.watch_new_sites(vm, sampler)
    }

    fn is_turn_over(&self, serial: u64) -> bool {
        let Some(Calls { turns, turn: Some(turn), .. }) = self.armed_vms.get(&serial) else { return false };
        let usual = TURN.max(Duration::from_nanos(self.request.threshold.saturating_mul(THRESHOLDS_PER_TURN)));
        let length = self.request.duration.map_or(usual, |duration| usual.min(duration / turns.len() as u32));
        turns.len() > 1 && Duration::from_nanos(now_ns() - turn.since_ns) >= length
    }

    /// Ends a VM's turn, if another group is waiting for one. The next call of [`Self::arm`] begins that group's.
    fn next_turn(&mut self, serial: u64, sampler: &mut Sampler) {
        if self.armed_vms.get(&serial).is_some_and(|calls| calls.turns.len() > 1) {
            self.end_turn(serial, sampler);
            self.armed_vms.entry(serial).and_modify(|calls| calls.round += 1);
        }
    }

    /// Moves every VM on to its next turn. The recorder calls this after the overhead budget has paused the trace, so
    /// that the functions that used up the budget do not get the next window too.
    pub fn next_turns(&mut self, sampler: &mut Sampler) {
        for serial in self.armed_serials() {
            self.next_turn(serial, sampler);
        }
    }

    fn armed_serials(&self) -> Vec<u64> {
        self.armed_vms.keys().copied().collect()
    }

    /// Removes a VM's probes, and moves the kernel's counts into the totals.
    fn end_turn(&mut self, serial: u64, sampler: &mut Sampler) {
        let until_ns = now_ns();
        sampler.remove_probes(serial);
        self.collect_counts(serial, sampler);
        let Some(calls) = self.armed_vms.get_mut(&serial) else { return };
        let Some(turn) = calls.turn.take() else { return };
        let takes_turns = calls.turns.len() > 1;
        for (function, totals) in (0..).zip(&mut self.totals) {
            if turn.callees.iter().any(|&(number, _)| number == function) {
                totals.spans.push(turn.since_ns..until_ns);
            }
            totals.took_turns |= takes_turns;
        }
    }

    /// Removes a VM's probes, and forgets its functions. A later [`Self::arm`] starts afresh.
    pub fn disarm(&mut self, serial: u64, sampler: &mut Sampler) {
        self.receivers.forget(serial);
        self.end_turn(serial, sampler);
        self.armed_vms.remove(&serial);
    }

    /// Disarms every VM. This must be done before a sampler is dropped, since its maps hold counts.
    pub fn disarm_all(&mut self, sampler: &mut Sampler) {
        for serial in self.armed_serials() {
            self.disarm(serial, sampler);
        }
    }

    /// Adds the kernel's counts of durations, and those of one VM's callers, to the totals.
    fn collect_counts(&mut self, serial: u64, sampler: &mut Sampler) {
        for (totals, tally) in self.totals.iter_mut().zip(sampler.take_tallies()) {
            totals.began += tally.began;
            for (sum, count) in totals.buckets.iter_mut().zip(tally.buckets) {
                *sum += count;
            }
        }
        let turn = self.armed_vms.get(&serial).and_then(|calls| calls.turn.as_ref());
        for CallsFromSite { return_address, function, count } in sampler.take_callers(serial) {
            let site = turn.and_then(|turn| turn.sites.get(&SiteKey { return_address, function }));
            let (frame, is_covered) = site.map_or((None, false), |site| (site.frame, site.is_covered));
            if let Some(totals) = self.totals.get_mut(function as usize) {
                totals.add_caller(CallerCount { return_address, frame, count, is_covered });
            }
        }
    }

    /// The counts of the whole trace. They are complete only after [`Self::disarm_all`].
    pub fn take_totals(&mut self) -> Vec<Totals> {
        std::mem::take(&mut self.totals)
    }
}

fn too_many(code: ProbeTarget) -> Error {
    code.missing(format!("more than {MAX_FUNCTIONS} functions match, which is the limit"))
}
