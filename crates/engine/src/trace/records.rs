//! Makes [`Event`]s: from the records that probes send, and from the calls that no probe saw end.

use super::calls::Site;
use super::open_calls::{CallProbes, SweepContext, UnfinishedCall};
use super::{Event, Message, Tracer, Unfinished};
use crate::attached::AttachedVm;
use crate::sampler::Sampler;
use beamsight_process::clock::own_cpu_ns;
use beamsight_profile::{FrameId, Frames, Kind, Measure, Origin, Process, TRUNCATED};
use beamsight_runtime::{Caller, Probe, RawSample};
use beamsight_unwinder::probe::{Pending, action};
use std::time::{Duration, Instant};

/// A call counts as open at the end of a trace if it was seen open within this time, plus the time between two sweeps.
const RECENT: Duration = Duration::from_millis(200);

impl Tracer {
    /// Turns the record of a probe into an event, whose leaf is the function that was called. `stack` and `origin` are
    /// what the record resolved to, and `start_ns` is the start of the trace.
    ///
    /// Returns `None` for a record that only announces the first call from a new call site, and for a message to
    /// another receiver than was asked for.
    pub fn event(
        &mut self,
        raw: &RawSample,
        vm: &mut AttachedVm,
        mut stack: Vec<FrameId>,
        mut origin: Origin,
        frames: &mut Frames,
        start_ns: u64,
    ) -> Option<&Event> {
        let hit = raw.header.event;
        let totals = self.totals.get_mut(hit.function as usize)?;
        let function = totals.function.clone();
        // Leaf first.
        let functions = || stack.iter().rev().copied().filter(|&frame| frames.get(frame).kind.is_function());
        match hit.action {
            action::CALL | action::CALL_BIF => {
                let caller = match hit.action {
                    action::CALL_BIF => Some(Caller::Shared),
                    _ => vm.symbolizer.vm.caller(hit.other, &function, &vm.target),
                };
                let site = Site { function: hit.function, address: hit.other, caller, frame: functions().nth(1) };
                self.armed_vms.get_mut(&vm.serial)?.learn(site);
                return None;
            }
            // At a return address the function has left the stack, and is put back, unless the stack still shows it.
            action::RETURN_BIF | action::LEAVE_BIF
                if functions().next().is_some_and(|leaf| frames.get(leaf).name == function) => {}
            action::RETURN | action::RETURN_BIF | action::LEAVE_BIF => {
                stack.push(frames.named(self.callee_kind, &function))
            }
            // The exit may be in another function, which the traced one has tail-called. The traced one is shown.
            action::LEAVE if stack.last().is_some_and(|&leaf| frames.get(leaf).kind == Kind::Native) => {
                let inlined = raw.native.first().map_or(0, |&exit| vm.symbolizer.native.inlined_frames(exit).len());
                stack.truncate(stack.len().saturating_sub(1 + inlined));
                stack.push(frames.named(Kind::Native, &function));
            }
            _ => {}
        }
        let unfinished = (hit.action == action::LEAVE_BIF).then_some(Unfinished::Unseen);
        totals.unfinished += u64::from(unfinished.is_some());

        let probe = &self.request.probe;
        let duration_ns = if probe.measure() == Measure::Duration { hit.value } else { 0 };
        let began_ns = raw.header.time_ns.saturating_sub(duration_ns);
        self.open_calls.returned(began_ns, hit.function);
        let text = |term| vm.symbolizer.vm.receiver(term, &vm.target);
        let mut message = (*probe == Probe::Sends).then(|| Message::new(&hit, &mut origin, text));
        if let Some(message) = &mut message {
            let names = self.receivers.names(hit.other, vm, frames);
            message.to_name = names.as_ref().map(|names| names.title().into());
            let receiver = || Process {
                pid: message.to.as_deref().map(Into::into),
                ..names.as_deref().cloned().unwrap_or_default()
            };
            if self.request.receiver.as_ref().is_some_and(|typed| !receiver().is_named(typed)) {
                return None;
            }
        }
        let names_function = !matches!(probe, Probe::Sends | Probe::Copies | Probe::Collections | Probe::Schedules);
        self.events.push(Event {
            time_ns: began_ns.saturating_sub(start_ns),
            origin,
            stack,
            function: names_function.then_some(function),
            function_kind: self.callee_kind,
            value: message.as_ref().map_or(hit.value, Message::total_bytes),
            message,
            unfinished,
        });
        self.events.last()
    }

    /// How long it is until [`Self::sweep`] has work to do.
    pub fn time_to_sweep(&self) -> Duration {
        let has_calls = matches!(self.request.probe, Probe::Calls(_) | Probe::NativeCalls(_));
        if has_calls { self.sweep_schedule.time_until_due() } else { Duration::MAX }
    }

    /// Checks the calls that have not returned, if that is due. Returns the events of those that have ended unseen.
    pub fn sweep(
        &mut self,
        vms: &mut [AttachedVm],
        sampler: &mut Sampler,
        frames: &mut Frames,
        start_ns: u64,
    ) -> &[Event] {
        if !self.time_to_sweep().is_zero() {
            return &[];
        }
        let began = Instant::now();
        let window_since_ns = sampler.window_since_ns();
        let least_ns = self.request.threshold;
        let cpu_before_ns = own_cpu_ns();
        let probes_of = |call: &Pending| {
            let function = self.totals.get(call.function as usize)?.function.clone();
            let is_in_window = window_since_ns.is_some_and(|since_ns| since_ns <= call.began_ns);
            let turn = self.armed_vms.get(&call.serial)?.turn.as_ref();
            Some(match turn.and_then(|turn| turn.probes_of(call, function.clone(), is_in_window)) {
                Some(probes) => probes,
                // A call in C, or a call of a function whose turn is over.
                None => CallProbes::outside_turn(function, is_in_window && call.action == action::ENTER),
            })
        };
        let context = SweepContext { vms, sampler, frames, probes_of: &probes_of, least_ns };
        let reports = self.open_calls.sweep(context);
        let cost = Duration::from_nanos(own_cpu_ns() - cpu_before_ns);
        self.sweep_schedule.plan(began, cost, Duration::from_nanos(least_ns));
        self.report(reports, frames, start_ns)
    }

    /// Reports all calls that have not returned, and returns their events. The probes must have been removed, and their
    /// records drained.
    ///
    /// `end_ns` is the end of the trace. It is `None` if the trace goes on with another sampler, and then no call is
    /// reported as still open.
    pub fn end_open_calls(&mut self, frames: &mut Frames, start_ns: u64, end_ns: Option<u64>) -> &[Event] {
        let recent_ns = (RECENT + self.sweep_schedule.interval()).as_nanos() as u64;
        let open_since_ns = end_ns.map_or(u64::MAX, |end_ns| end_ns.saturating_sub(recent_ns));
        let reports = self.open_calls.finish(self.request.threshold, open_since_ns);
        self.report(reports, frames, start_ns)
    }

    /// Adds an event for each of `reports`, and returns the added events.
    fn report(&mut self, mut reports: Vec<UnfinishedCall>, frames: &mut Frames, start_ns: u64) -> &[Event] {
        let first = self.events.len();
        let kind = self.callee_kind;
        reports.sort_by_key(|report| report.began_ns);
        for UnfinishedCall { function, began_ns, at_least_ns, how, mut stack, origin } in reports {
            let totals = &mut self.totals[function as usize];
            totals.unfinished += 1;
            if stack.is_empty() {
                stack = vec![frames.named(Kind::Marker, TRUNCATED), frames.named(kind, &totals.function)];
            }
            self.events.push(Event {
                time_ns: began_ns.saturating_sub(start_ns),
                origin,
                stack,
                function: Some(totals.function.clone()),
                function_kind: kind,
                value: at_least_ns,
                message: None,
                unfinished: Some(how),
            });
        }
        &self.events[first..]
    }
}
