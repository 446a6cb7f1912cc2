//! From what the probes saw, and from the calls that they did not see end, to events.

use super::calls::Site;
use super::open_calls::{Cover, Report, Sweep};
use super::{Event, Message, Tracer, Unfinished};
use crate::attached::AttachedVm;
use crate::sampler::Sampler;
use beamsight_native::Libraries;
use beamsight_process::clock::own_cpu_ns;
use beamsight_profile::{FrameId, Frames, Kind, Measure, Origin, TRUNCATED};
use beamsight_runtime::RawSample;
use beamsight_runtime::{Caller, Probe};
use beamsight_unwinder::probe::{Pending, action};
use std::time::{Duration, Instant};

/// The time between two looks at the open calls, which is by how much a lower bound may fall short. It is a share
/// of the threshold within these limits.
const SWEEP_INTERVALS: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(25)];
const SWEEPS_PER_THRESHOLD: u32 = 20;

/// A call counts as open at the end if it was seen open within this time, plus the time between two looks.
const RECENT: Duration = Duration::from_millis(200);

/// When the next look at the open calls is due.
pub(super) struct SweepSchedule {
    next: Instant,
    /// The time from the last one to the next.
    interval: Duration,
    /// The CPU time that the last one took.
    cost: Duration,
}

impl Default for SweepSchedule {
    fn default() -> Self {
        Self { next: Instant::now(), interval: Duration::ZERO, cost: Duration::ZERO }
    }
}

impl SweepSchedule {
    /// Many open calls make the looks rarer, so that they take 5% of a core. But a call that begins and ends between
    /// two looks is missed, and an incident is just when many are open. To avoid that they may take 25%.
    fn plan(&mut self, began: Instant, cost: Duration, threshold: Duration) {
        let [shortest, longest] = SWEEP_INTERVALS;
        // One costly look says little about the next: the stack of a call that waits is walked only once.
        let usual = cost.min(std::mem::replace(&mut self.cost, cost));
        let thrifty = (20 * usual).min((threshold / 2).max(2 * longest));
        self.interval = (threshold / SWEEPS_PER_THRESHOLD).clamp(shortest, longest).max(thrifty).max(4 * usual);
        self.next = began + self.interval;
    }
}

impl Tracer {
    /// `None` for a record that only announces a caller. The stack gets the function that was called as its leaf.
    pub fn event(
        &mut self,
        raw: &RawSample,
        vm: &mut AttachedVm,
        mut stack: Vec<FrameId>,
        mut origin: Origin,
        frames: &mut Frames,
        start_ns: u64,
    ) -> Option<&Event> {
        let own = raw.header.event;
        let totals = self.totals.get_mut(own.function as usize)?;
        let function = totals.function.clone();
        let functions = || stack.iter().rev().copied().filter(|&frame| frames.get(frame).kind.is_function());
        match own.action {
            action::CALL | action::CALL_BIF => {
                let caller = match own.action {
                    action::CALL_BIF => Some(Caller::Shared),
                    _ => vm.symbolizer.vm.caller(own.other, &function, &vm.target),
                };
                let site = Site { function: own.function, address: own.other, caller, frame: functions().nth(1) };
                self.armed.get_mut(&vm.serial)?.learn(site);
                return None;
            }
            action::RETURN_BIF | action::LEAVE_BIF
                if functions().next().is_some_and(|leaf| frames.get(leaf).name == function) => {}
            action::RETURN | action::RETURN_BIF | action::LEAVE_BIF => {
                stack.push(frames.named(self.callee_kind, &function))
            }
            // The exit may be that of a function that it tail-called.
            action::LEAVE if stack.pop_if(|leaf| frames.get(*leaf).kind == Kind::Native).is_some() => {
                stack.push(frames.named(Kind::Native, &function));
            }
            _ => {}
        }
        let unfinished = (own.action == action::LEAVE_BIF).then_some(Unfinished::Unseen);
        totals.unfinished += u64::from(unfinished.is_some());

        let probe = &self.request.probe;
        let began_ns =
            raw.header.time_ns.saturating_sub(if probe.measure() == Measure::Duration { own.value } else { 0 });
        self.open_calls.returned(began_ns, own.function);
        let text = |term| vm.symbolizer.vm.receiver(term, &vm.target);
        let message = (*probe == Probe::Sends).then(|| Message::new(&own, &mut origin, text));
        self.events.push(Event {
            time_ns: began_ns.saturating_sub(start_ns),
            origin,
            stack,
            function: (!matches!(probe, Probe::Sends | Probe::Copies | Probe::Collections | Probe::Schedules))
                .then_some(function),
            function_kind: self.callee_kind,
            value: message.as_ref().map_or(own.value, Message::total_bytes),
            message,
            unfinished,
        });
        self.events.last()
    }

    /// How long the next look at the open calls can wait.
    pub fn time_to_sweep(&self) -> Duration {
        let has_calls = matches!(self.request.probe, Probe::Calls(_) | Probe::NativeCalls(_));
        if has_calls { self.schedule.next.saturating_duration_since(Instant::now()) } else { Duration::MAX }
    }

    /// Looks at the calls that have not returned, if that is due. Returns the new events.
    pub fn sweep(
        &mut self,
        vms: &mut [AttachedVm],
        sampler: &mut Sampler,
        libraries: &Libraries,
        frames: &mut Frames,
        start_ns: u64,
    ) -> &[Event] {
        if !self.time_to_sweep().is_zero() {
            return &[];
        }
        let (began, window_since_ns, least_ns) = (Instant::now(), sampler.window_since_ns(), self.request.least);
        let cpu_before_ns = own_cpu_ns();
        let cover = |call: &Pending| {
            let function = self.totals.get(call.function as usize)?.function.clone();
            let is_traced = window_since_ns.is_some_and(|since_ns| since_ns <= call.began_ns);
            let turn = self.armed.get(&call.serial)?.turn.as_ref();
            Some(match turn.and_then(|turn| turn.cover(call, function.clone(), is_traced)) {
                Some(cover) => cover,
                // A call in C, or one whose turn is over.
                None => Cover::unproved(function, is_traced && call.action == action::ENTER),
            })
        };
        let reports = self.open_calls.sweep(Sweep { vms, sampler, libraries, frames, cover: &cover, least_ns });
        self.schedule.plan(began, Duration::from_nanos(own_cpu_ns() - cpu_before_ns), Duration::from_nanos(least_ns));
        self.report(reports, frames, start_ns)
    }

    /// Once the probes are out, and their records have been taken in. Returns the new events.
    ///
    /// `end_ns` is the end of the trace. If the trace goes on, no call is reported as open at its end.
    pub fn end_open_calls(&mut self, frames: &mut Frames, start_ns: u64, end_ns: Option<u64>) -> &[Event] {
        let recent_ns = (RECENT + self.schedule.interval).as_nanos() as u64;
        let open_since_ns = end_ns.map_or(u64::MAX, |end_ns| end_ns.saturating_sub(recent_ns));
        let reports = self.open_calls.finish(self.request.least, open_since_ns);
        self.report(reports, frames, start_ns)
    }

    fn report(&mut self, mut reports: Vec<Report>, frames: &mut Frames, start_ns: u64) -> &[Event] {
        let (first, kind) = (self.events.len(), self.callee_kind);
        reports.sort_by_key(|report| report.began_ns);
        for Report { function, began_ns, at_least_ns, how, mut stack, origin } in reports {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_does_not_put_off_the_next_look_and_a_lasting_crowd_only_a_little() {
        let (mut schedule, began, threshold) = (SweepSchedule::default(), Instant::now(), Duration::from_millis(200));
        let pauses = [0, 60, 10, 10, 50, 50].map(|cost| {
            schedule.plan(began, Duration::from_millis(cost), threshold);
            (schedule.next - began).as_millis()
        });
        assert_eq!(pauses, [10, 10, 100, 100, 100, 200]);
    }
}
