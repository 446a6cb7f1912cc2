//! The thread that stops the targets' threads, one at a time, and walks their stacks.

use super::alarm::Alarm;
use super::candidate::Candidate;
use super::targets::{Target, Targets, Vm};
use super::threads::{Threads, Tick};
use super::tracee::{Stopped, Tracee, Waited};
use super::{Outbox, StopControl};
use crate::realtime::RealTime;
use crate::sampler::Beat;
use beamsight_process::LiveProcess;
use beamsight_process::clock::now_ns;
use beamsight_runtime::WalkState;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

/// How long a thread is waited for, before the others get their turn.
const STOP_TIMEOUT: Duration = Duration::from_micros(300);
/// For this long a thread that is slow to stop is waited for between ticks too. After that, only each tick looks.
const CLOSE_WATCH_NS: u64 = 100_000_000;
/// A tick that begins this long after its beat has waited for a CPU.
const LATE_NS: u64 = 150_000;
/// A tick that is late stands for at most this many periods.
const MAX_PERIODS: u64 = 8;
/// After this many refusals in a row, the user is told that a VM cannot be sampled.
const REFUSALS_TO_MENTION: u32 = 50;

pub(super) enum Request {
    /// See [`Targets::set`].
    Set(LiveProcess, Vm),
    Remove(u64),
    Start,
    /// The sender is dropped once no more samples will come.
    Stop(Sender<()>),
}

/// A thread that has been asked to stop.
struct Pending {
    tracee: Tracee,
    candidate: Candidate,
}

pub(super) struct Tracer {
    beat: Beat,
    control: Arc<StopControl>,
    outbox: Arc<Outbox>,
    targets: Targets,
    pending: Vec<Pending>,
    walk: WalkState,
    is_sampling: bool,
    /// The last beat that has had its tick.
    last_beat_ns: u64,
    /// How many beats the last tick has run past. The next stands for those too.
    skipped: u64,
}

impl Tracer {
    pub fn new(beat: Beat, control: Arc<StopControl>, outbox: Arc<Outbox>) -> Self {
        let (targets, pending, walk) = Default::default();
        Self { beat, control, outbox, targets, pending, walk, is_sampling: false, last_beat_ns: 0, skipped: 0 }
    }

    /// Returns when `requests` is closed. The kernel lets go of all that a thread traces when that thread ends.
    pub fn run(mut self, alarm: &Alarm, requests: &Receiver<Request>) {
        // A target's thread stays stopped for as long as this one waits for a CPU.
        let _priority = RealTime::enter();
        let _ = rustix::thread::set_current_timer_slack(Some(NonZeroU64::MIN));
        loop {
            // Even while nothing is sampled, ticks must go on for a thread that has yet to stop.
            let is_ticking = self.is_sampling || !self.pending.is_empty();
            let due_ns = if is_ticking { self.last_beat_ns + self.beat.period_ns } else { u64::MAX };
            self.watch_pending(alarm, due_ns);
            if self.pending.is_empty() {
                self.control.end();
            }
            match requests.recv_timeout(Duration::from_nanos(due_ns.saturating_sub(now_ns()))) {
                Ok(request) => self.handle(request, alarm),
                Err(RecvTimeoutError::Timeout) => self.tick(alarm),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        self.watch_pending(alarm, u64::MAX);
        self.control.end();
    }

    fn handle(&mut self, request: Request, alarm: &Alarm) {
        match request {
            Request::Set(process, vm) => self.targets.set(process, vm, self.beat.period_ns),
            Request::Remove(serial) => self.outbox.mention(self.targets.remove(serial).iter().filter_map(Target::gaps)),
            Request::Start => {
                for target in self.targets.by_pid.values_mut() {
                    (target.threads, target.samples) = (Threads::new(&target.process, self.beat.period_ns), 0);
                }
                (self.is_sampling, self.last_beat_ns) = (true, self.beat.next_after(now_ns()) - self.beat.period_ns);
            }
            Request::Stop(_done) => {
                self.watch_pending(alarm, u64::MAX);
                if std::mem::take(&mut self.is_sampling) {
                    self.outbox.mention(self.targets.by_pid.values().filter_map(Target::gaps));
                }
            }
        }
    }

    fn tick(&mut self, alarm: &Alarm) {
        let (start_ns, cpu) = (now_ns(), rustix::thread::sched_getcpu());
        let beat_ns = self.beat.next_after(start_ns) - self.beat.period_ns;
        let since_ns = beat_ns - std::mem::replace(&mut self.last_beat_ns, beat_ns);
        let periods = (since_ns / self.beat.period_ns + std::mem::take(&mut self.skipped)).min(MAX_PERIODS);
        let is_late = since_ns > self.beat.period_ns || start_ns - beat_ns > LATE_NS;
        let (tick, mut active) =
            (Tick { beat_ns, start_ns, missed: periods.saturating_sub(1), cpu, is_late }, Vec::new());
        if self.is_sampling {
            self.targets.follow_newcomers(self.beat.period_ns);
            for (&pid, target) in &mut self.targets.by_pid {
                active.extend(target.threads.active(&target.process).into_iter().map(|id| (pid, id)));
            }
        }
        if active.is_empty() && self.pending.is_empty() || !self.control.begin() {
            return self.poll_pending();
        }
        // A thread that is looked at just after another has been stopped may be waiting for that one.
        fastrand::shuffle(&mut active);
        alarm.ring_during(STOP_TIMEOUT, || {
            for (pid, id) in active {
                if let Some(pending) = self.interrupt(pid, id, tick) {
                    self.follow(pending, true);
                    self.poll_pending();
                }
            }
            self.poll_pending();
        });
        // A tick that overruns is not followed by the next at once, since the targets must get to run.
        let end_ns = now_ns();
        self.skipped = (end_ns - beat_ns) / self.beat.period_ns;
        self.last_beat_ns += self.skipped * self.beat.period_ns;
    }

    /// Asks a thread to stop, if it is runnable.
    fn interrupt(&mut self, pid: u32, id: u32, tick: Tick) -> Option<Pending> {
        let target = self.targets.by_pid.get_mut(&pid)?;
        if self.pending.iter().any(|pending| pending.candidate.sighting.id == id) {
            return None;
        }
        let (sighting, serial) = (target.threads.sight(id, tick)?, target.serial);
        let outcome = Tracee::interrupt(id, pid, target.is_our_child);
        target.refusals = if outcome.is_ok() { 0 } else { target.refusals.saturating_add(1) };
        if let Err(error) = &outcome
            && target.refusals == REFUSALS_TO_MENTION
        {
            let cause = format!("a debugger may be tracing it ({error})");
            self.outbox.mention([format!("process {pid} is not being sampled, since it cannot be stopped: {cause}")]);
        }
        Some(Pending {
            tracee: outcome.ok()?,
            candidate: Candidate { pid, serial, sighting, tick, since_ns: now_ns() },
        })
    }

    fn poll_pending(&mut self) {
        for pending in std::mem::take(&mut self.pending) {
            self.follow(pending, false);
        }
    }

    /// Waits until `until_ns` for the threads that have been slow to stop, so that none stays stopped until the next tick.
    fn watch_pending(&mut self, alarm: &Alarm, until_ns: u64) {
        let goes_on = |newest: &mut Pending| now_ns() < until_ns.min(newest.candidate.since_ns + CLOSE_WATCH_NS);
        while let Some(newest) = self.pending.pop_if(goes_on) {
            self.poll_pending();
            alarm.ring_during(STOP_TIMEOUT, || self.follow(newest, true));
        }
    }

    /// Samples a thread and lets it go, if it has stopped. Otherwise it stays pending.
    fn follow(&mut self, pending: Pending, blocks: bool) {
        let still_traced = match pending.tracee.wait(blocks) {
            Waited::Stopped(stopped) => self.sample(stopped, &pending.candidate),
            Waited::NotYet(tracee) => Some(tracee),
            Waited::Gone => None,
        };
        self.pending.extend(still_traced.map(|tracee| Pending { tracee, ..pending }));
    }

    /// Returns what [`Stopped::release`] does.
    fn sample(&mut self, stopped: Stopped, candidate: &Candidate) -> Option<Tracee> {
        let is_same = |target: &&mut Target| target.serial == candidate.serial && target.fits_its_vm();
        let target = self.targets.by_pid.get_mut(&candidate.pid).filter(is_same);
        let Some((target, vm)) = target.zip(self.targets.vms.get(&candidate.serial)) else { return stopped.release() };
        let times = target.threads.times(candidate.sighting.id);
        let was_on_cpu = times.is_some_and(|times| candidate.was_on_cpu(times, &stopped, &target.process));
        let registers = stopped.thread(target.fork(candidate.sighting.id)).filter(|_| was_on_cpu);
        let has_walked =
            registers.map(|it| self.walk.stopped_thread(&vm.config, &target.process, &vm.tables, &it)).is_some();
        let still_traced = stopped.release();
        if has_walked && still_traced.is_none() {
            let (mut raw, times) = (self.walk.record(), times.unwrap_or_default());
            let count = target.threads.weigh(candidate.sighting.id, times, candidate.tick, candidate.held_ns(times));
            raw.header.thread_name = candidate.sighting.name;
            target.samples += u64::from(count);
            self.outbox.send(raw, count);
        }
        still_traced
    }
}
