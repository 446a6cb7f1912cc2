//! The probes of one trace, in all of its VMs.

use super::breakpoints::{BREAKPOINTS, Breakpoints};
use super::{Callee, Caller, Code, Event, Message, Probe, Probed, Request};
use crate::error::{Cause, Result};
use crate::profile::{FrameId, Frames, Interned, Kind, Origin};
use crate::recorder::Vm;
use crate::sample::{Raw, Sampler, now_ns};
use beamsight_unwinder::probe::{MAX_FUNCTIONS, Point, action, key};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How often a VM is looked at for code that has been loaded or replaced.
const RETRY: Duration = Duration::from_millis(100);

/// What the kernel counted for one function.
#[derive(Clone)]
pub(crate) struct Totals {
    pub function: Arc<str>,
    pub began: u64,
    /// See [`beamsight_unwinder::probe::Tally::buckets`].
    pub buckets: [u64; 64],
    /// Each place that it was called from, with a count and whether those calls could be measured.
    pub callers: Vec<(Option<FrameId>, u64, bool)>,
}

impl Totals {
    pub fn measured(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// Ranges of nanoseconds with their counts, from the first that has any to the last.
    pub fn histogram(&self) -> impl Iterator<Item = (Range<u64>, u64)> {
        let end = self.buckets.iter().rposition(|&count| count > 0).map_or(0, |last| last + 1);
        (0..end)
            .skip_while(|&bits| self.buckets[bits] == 0)
            .map(|bits| ((1 << bits) / 2..1 << bits, self.buckets[bits]))
    }
}

#[derive(Default)]
struct Armed {
    callees: Vec<Callee>,
    breakpoints: Breakpoints,
    since_ns: u64,
}

pub(crate) struct Tracer {
    pub request: Request,
    /// By the VM's serial number.
    armed: HashMap<u64, Armed>,
    looked: HashMap<u64, Instant>,
    /// What the user was last told to be missing in each.
    told: HashMap<u64, String>,
    /// A point's function is its index here.
    functions: Interned<Arc<str>>,
    /// By a return address's key and its function: the calling frame, and whether it has a breakpoint.
    callers: HashMap<[u64; 2], (Option<FrameId>, bool)>,
    /// Return addresses that are to get a breakpoint, each after its VM's serial number. Without a time,
    /// a point counts from when it is set.
    wanted: Vec<(u64, u64, Point)>,
    totals: Vec<Totals>,
    pub events: Vec<Event>,
}

impl Tracer {
    pub fn new(request: Request) -> Self {
        let (armed, looked, told, functions, callers, wanted, totals, events) = Default::default();
        Self { request, armed, looked, told, functions, callers, wanted, totals, events }
    }

    fn number(&mut self, name: &str) -> u64 {
        (self.functions.insert_full(name.into()).0 as u64).min(u64::from(MAX_FUNCTIONS) - 1)
    }

    /// Whether the user has yet to be told this about the VM.
    pub fn is_news(&mut self, vm: &Vm, text: &str) -> bool {
        self.told.insert(vm.serial, text.into()).is_none_or(|last| last != text)
    }

    /// Sets the VM's probes if it has none yet, and moves those whose code has been replaced.
    pub fn arm(&mut self, vm: &mut Vm, sampler: &mut Sampler) -> Result<()> {
        for (_, address, point) in Vec::from_iter(self.wanted.extract_if(.., |(serial, ..)| *serial == vm.serial)) {
            sampler.probe_breakpoint(&vm.target, vm.serial, address, point)?;
        }
        let may_change = matches!(self.request.probe, Probe::Calls(_)) || !self.armed.contains_key(&vm.serial);
        if !may_change || self.looked.get(&vm.serial).is_some_and(|looked| looked.elapsed() < RETRY) {
            return Ok(());
        }
        self.looked.insert(vm.serial, Instant::now());
        let (runtime, code) = (
            &mut vm.resolver.runtime,
            Code { target: &vm.target, native: &vm.resolver.native, mappings: &vm.resolver.mappings },
        );
        let probed = match &self.request.probe.clone() {
            Probe::Calls(_) if !runtime.has_new_code(&vm.target) && self.armed.contains_key(&vm.serial) => {
                return Ok(());
            }
            Probe::Calls(names) => {
                let callees = names.iter().map(|name| runtime.callees(name, code)).collect::<Result<Vec<_>>>();
                return self.arm_calls(vm, sampler, callees.map(|all| all.concat()));
            }
            Probe::Syscalls(calls) => {
                for (name, number) in calls {
                    sampler.probe_syscall(vm.serial, *number, Point::new(action::EVENT, self.number(name)))?;
                }
                Vec::new()
            }
            Probe::NativeCalls(patterns) => code.calls(patterns)?,
            probe @ Probe::Allocations => runtime.probes(probe, code)?.into_iter().chain(code.allocators()).collect(),
            probe => runtime.probes(probe, code)?,
        };
        self.armed.insert(vm.serial, Armed::default());
        // What ends something is set first, so that whatever is seen to begin is seen to end.
        let (starts, ends): (Vec<_>, Vec<_>) = probed
            .into_iter()
            .partition(|it| matches!(it.point.action, action::ENTER | action::MESSAGE_START | action::RUN));
        for Probed { address, name, point } in ends.into_iter().chain(starts) {
            let point = Point { function: self.number(&name), ..point };
            let region = vm
                .resolver
                .mappings
                .find(address)
                .ok_or_else(|| code.missing(format!("{name} is no longer mapped")))?;
            sampler.probe_file(&vm.target, vm.serial, region, address, point)?;
        }
        Ok(())
    }

    fn arm_calls(&mut self, vm: &Vm, sampler: &mut Sampler, callees: Result<Vec<Callee>>) -> Result<()> {
        if callees.as_ref().is_ok_and(|now| self.armed.get(&vm.serial).is_some_and(|armed| armed.callees == *now)) {
            return Ok(());
        }
        let before = self.armed.get(&vm.serial).map(|armed| armed.callees.clone()).unwrap_or_default();
        self.disarm(vm.serial, sampler);
        let callees = callees?;
        // Old code gives way when each function could not have two breakpoints.
        let is_replaced =
            |old: &Callee| before.contains(old) && callees.iter().any(|it| it.name == old.name && !before.contains(it));
        let chosen =
            Vec::from_iter(callees.iter().filter(|callee| 2 * callees.len() <= BREAKPOINTS || !is_replaced(callee)));
        if chosen.len() > BREAKPOINTS {
            let why = format!(
                "{} functions, old code included, need more than a thread's {BREAKPOINTS} breakpoints",
                chosen.len()
            );
            return Err(Cause::Untraceable { pid: vm.target.pid, why }.into());
        }
        let numbered = Vec::from_iter(chosen.into_iter().map(|callee| (self.number(&callee.name), callee)));
        let ((breakpoints, points), since_ns) = (Breakpoints::share(&numbered), now_ns());
        self.told.remove(&vm.serial);
        self.armed.insert(vm.serial, Armed { callees, breakpoints, since_ns });
        let set =
            |(address, point)| sampler.probe_breakpoint(&vm.target, vm.serial, address, Point { since_ns, ..point });
        points.into_iter().rev().try_for_each(set)
    }

    pub fn disarm(&mut self, serial: u64, sampler: &mut Sampler) {
        self.collect(sampler);
        self.armed.remove(&serial);
        self.wanted.retain(|&(own, ..)| own != serial);
        sampler.remove_probes(serial);
    }

    /// Before the sampler goes. Its successor gets the probes again.
    pub fn leave(&mut self, sampler: &mut Sampler) {
        self.collect(sampler);
        (self.armed, self.looked, self.wanted) = Default::default();
    }

    /// Moves the kernel's counts into the totals.
    fn collect(&mut self, sampler: &mut Sampler) {
        let new = self.functions.iter().skip(self.totals.len());
        self.totals.extend(new.map(|name| Totals {
            function: name.clone(),
            began: 0,
            buckets: [0; _],
            callers: Vec::new(),
        }));
        for (totals, tally) in self.totals.iter_mut().zip(sampler.take_tallies()) {
            totals.began += tally.began;
            totals.buckets.iter_mut().zip(tally.buckets).for_each(|(sum, count)| *sum += count);
        }
        for (key @ [_, function], count) in sampler.take_callers() {
            let (frame, is_covered) = self.callers.get(&key).copied().unwrap_or_default();
            self.totals
                .get_mut(function as usize)
                .into_iter()
                .for_each(|totals| totals.callers.push((frame, count, is_covered)));
        }
    }

    /// Complete once the sampler has been left.
    pub fn take_totals(&mut self) -> Vec<Totals> {
        std::mem::take(&mut self.totals)
    }

    /// `None` for a record that only announces a caller. The stack gets the function that was called as its leaf.
    pub fn event(
        &mut self,
        raw: &Raw,
        vm: &mut Vm,
        stack: &mut Vec<FrameId>,
        origin: &Origin,
        frames: &mut Frames,
        start_ns: u64,
    ) -> Option<&Event> {
        let own = raw.header.event;
        let function = self.functions.get_index(own.function as usize)?.clone();
        let functions = || stack.iter().rev().copied().filter(|&frame| frames.get(frame).kind.is_function());
        match own.action {
            action::CALL | action::CALL_BIF => {
                let Armed { breakpoints, since_ns, .. } = self.armed.get_mut(&vm.serial)?;
                let how = if own.action == action::CALL_BIF {
                    Some(Caller::Shared)
                } else {
                    vm.resolver.runtime.caller(own.other, &function, &vm.target)
                };
                let since_ns = if how == Some(Caller::Direct) { *since_ns } else { 0 };
                let points = how.map(|how| breakpoints.add_caller(own.function, own.other, how)).unwrap_or_default();
                self.wanted.extend(
                    points.into_iter().map(|(address, point)| (vm.serial, address, Point { since_ns, ..point })),
                );
                let caller = (functions().nth(1), breakpoints.covers(own.function, own.other));
                self.callers.insert([key(vm.serial, own.other), own.function], caller);
                return None;
            }
            action::RETURN_BIF if functions().next().is_some_and(|leaf| frames.get(leaf).name == function) => {}
            action::RETURN | action::RETURN_BIF => stack.push(frames.named(Kind::Erlang, &function)),
            // The exit may be that of a function that it tail-called.
            action::LEAVE if stack.pop_if(|leaf| frames.get(*leaf).kind == Kind::Native).is_some() => {
                stack.push(frames.named(Kind::Native, &function));
            }
            _ => {}
        }
        let probe = &self.request.probe;
        let took = if probe.measure() == crate::profile::Measure::Duration { own.value } else { 0 };
        let mut origin = origin.clone();
        let text = |term| vm.resolver.runtime.receiver(term, &vm.target);
        let message = (*probe == Probe::Sends).then(|| Message::new(&own, &mut origin, text));
        self.events.push(Event {
            time_ns: raw.header.time_ns.saturating_sub(start_ns).saturating_sub(took),
            origin,
            stack: stack.clone(),
            function: (!matches!(probe, Probe::Sends | Probe::Copies | Probe::Collections | Probe::Schedules))
                .then_some(function),
            value: message.as_ref().map_or(own.value, Message::total_bytes),
            message,
        });
        self.events.last()
    }
}
