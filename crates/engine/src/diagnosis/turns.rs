//! Finds long turns on the schedulers with no probe: a process that is seen in the same turn twice held its scheduler in
//! between, whether it computed or was blocked.
//!
//! A thread that the kernel does not run holds its scheduler too, through no fault of the process. So the longest time that
//! any thread waited for a core meanwhile is taken off.

use super::calls;
use crate::attached::AttachedVm;
use crate::sweep::ProcessReader;
use beamsight_diagnosis::facts::{Holds, Schedulers, Who};
use beamsight_native::Libraries;
use beamsight_process::LiveProcess;
use beamsight_profile::{Frames, Kind};
use beamsight_runtime::Turn;
use foldhash::HashMap;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(5);
/// A turn is long if it is seen for this long, beyond the first interval.
const LONG: Duration = Duration::from_millis(10);
/// No more than this is counted between two polls, in case the whole machine has stood still.
const LONGEST_GAP: Duration = Duration::from_millis(50);
const MAX_NAMES: usize = 32;
const MAX_SPANS: usize = 100;
/// How often the threads' stacks are read for one name, and how many of the newest frames are kept.
const STACK_ATTEMPTS: u64 = 3;
const FUNCTIONS: usize = 2;

/// A turn that has been seen at least twice.
struct Held {
    since: Instant,
    seen_for: Duration,
    /// Each thread's time waiting for a core, at `since`.
    waited: HashMap<u32, Duration>,
    /// Once it is long: an index into [`Turns::holds`].
    holds: Option<usize>,
}

pub(super) struct Turns {
    start: Instant,
    polled: Instant,
    polls: u64,
    /// For each scheduler: its last turn, and in how many polls it had one.
    schedulers: Vec<(Option<Turn>, Option<Held>, u64)>,
    holds: Vec<Holds>,
    libraries: Libraries,
}

fn waited(target: &LiveProcess) -> HashMap<u32, Duration> {
    target.threads().into_iter().filter_map(|id| Some((id, target.scheduler_times(id)?.waited))).collect()
}

impl Turns {
    pub fn new(start: Instant) -> Self {
        Self {
            start,
            polled: start,
            polls: 0,
            schedulers: Vec::new(),
            holds: Vec::new(),
            libraries: Libraries::default(),
        }
    }

    pub fn time_until_due(&self) -> Duration {
        INTERVAL.saturating_sub(self.polled.elapsed())
    }

    pub fn poll(&mut self, vm: &mut AttachedVm, reader: &mut ProcessReader, frames: &mut Frames) {
        let (turns, now) = (vm.symbolizer.vm.turns(&vm.target), Instant::now());
        let gap = (now - std::mem::replace(&mut self.polled, now)).min(LONGEST_GAP);
        self.polls += 1;
        let mut schedulers = std::mem::take(&mut self.schedulers);
        schedulers.resize_with(turns.len(), Default::default);
        // Reading these takes a while, so all schedulers share one reading.
        let times = std::cell::OnceCell::new();
        for ((last, held, busy), turn) in schedulers.iter_mut().zip(turns) {
            *busy += u64::from(turn.is_some());
            let is_same = std::mem::replace(last, turn) == turn;
            match (turn.filter(|_| is_same), &mut *held) {
                (None, _) => {
                    let long = held.take().filter(|held| held.holds.is_some());
                    long.into_iter().for_each(|long| self.end(long, times.get_or_init(|| waited(&vm.target))));
                }
                (Some(_), None) => {
                    let waited = times.get_or_init(|| waited(&vm.target)).clone();
                    *held = Some(Held { since: now, seen_for: Duration::ZERO, waited, holds: None });
                }
                (Some(turn), Some(held)) => {
                    held.seen_for += gap;
                    if held.seen_for >= LONG && held.holds.is_none() {
                        held.holds = self.identify(turn, vm, reader, frames);
                    }
                }
            }
        }
        self.schedulers = schedulers;
    }

    /// Returns an index into [`Self::holds`].
    fn identify(
        &mut self,
        turn: Turn,
        vm: &mut AttachedVm,
        reader: &mut ProcessReader,
        frames: &mut Frames,
    ) -> Option<usize> {
        let reading = reader.read(vm, &[turn.address], None, frames).pop()?.filter(|it| it.vitals.id == turn.id)?;
        let process = reader.process(&reading);
        let who: Who = calls::who(&process, None);
        let index = self.holds.iter().position(|holds| holds.who.name == who.name).unwrap_or(self.holds.len());
        if index == self.holds.len() && index < MAX_NAMES {
            self.holds.push(Holds { who, ..Holds::default() });
        }
        let holds = self.holds.get_mut(index)?;
        if holds.blocked_in.is_empty() && holds.spans.len() < STACK_ATTEMPTS as usize {
            vm.read_mappings(&mut self.libraries);
            let stacks = vm.blocked_stacks(frames);
            let own = stacks.iter().find(|it| it.origin.process.as_ref().is_some_and(|it| it.pid == process.pid));
            let newest_first = own.iter().flat_map(|it| it.stack.frames.iter().rev()).map(|&id| frames.get(id));
            let native = newest_first.clone().take(1).filter(|frame| frame.kind == Kind::Native);
            let functions = newest_first.filter(|frame| frame.kind.is_function()).take(FUNCTIONS);
            holds.blocked_in = native.chain(functions).map(|frame| frame.name.to_string()).collect();
        }
        Some(index)
    }

    fn end(&mut self, held: Held, waited: &HashMap<u32, Duration>) {
        let Some(holds) = held.holds.map(|index| &mut self.holds[index]) else { return };
        let waits = held.waited.iter().filter_map(|(thread, before)| waited.get(thread)?.checked_sub(*before));
        let own = held.seen_for.saturating_sub(waits.max().unwrap_or_default());
        let since = (held.since - self.start).as_secs_f64();
        holds.spans.extend((holds.spans.len() < MAX_SPANS).then_some((since, since + held.seen_for.as_secs_f64())));
        if own >= LONG {
            // It began before it was first seen, and ended after it was last seen.
            let seconds = (own + 2 * INTERVAL).as_secs_f64();
            (holds.count, holds.longest, holds.total) =
                (holds.count + 1, holds.longest.max(seconds), holds.total + seconds);
        }
    }

    /// `None` if the VM has no schedulers.
    pub fn finish(mut self, target: &LiveProcess) -> Option<Schedulers> {
        let (schedulers, times) = (std::mem::take(&mut self.schedulers), waited(target));
        let busy = Vec::from_iter(schedulers.iter().map(|&(.., busy)| busy));
        schedulers.into_iter().filter_map(|(_, held, _)| held).for_each(|held| self.end(held, &times));
        self.holds.retain(|holds| holds.count > 0);
        (!busy.is_empty()).then(|| Schedulers {
            used: busy.iter().filter(|&&polls| polls > 0).count() as u64,
            busy: busy.iter().sum::<u64>() as f64 / self.polls as f64,
            holds: self.holds,
        })
    }
}
