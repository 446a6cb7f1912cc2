//! Turns each chain into one stack, with the timer's sample for a process that was running.

use super::WallOptions;
use super::chains::{Chain, End, Seen};
use super::population::Population;
use super::stand_ins::StandIns;
use super::visits::Visitor;
use crate::attached::AttachedVm;
use beamsight_process::clock::now_ns;
use beamsight_profile::{
    DEADLOCK, FrameId, Frames, Kind, OFF_CPU, Origin, Process, RUNNING, TRUNCATED, UNKNOWN, waiting_on,
};
use beamsight_runtime::{Activity, Peer, ProcessTable, Stack};
use foldhash::HashMap;
use std::sync::Arc;

/// What stands for the name of the thread of a process that was found by a tick.
const NO_THREAD: &str = "[no thread]";
/// A sample that is at most this far from a chain's time is of that tick's beat.
const SAME_BEAT_NS: u64 = 2_000_000;
/// Reading the stacks of a VM's blocked threads takes at most one part in this many of a core.
const BLOCKED_CPU_DIVISOR: u64 = 200;

/// Some elapsed time of one process.
#[derive(Clone)]
pub struct WallSample {
    pub stack: Stack,
    pub origin: Origin,
    /// By the clock of [`now_ns`].
    pub time_ns: u64,
    pub weight: u64,
}

/// Moves the chains of `population` that ended by `until_ns` to `finished`.
pub(super) fn finish(
    population: &mut Population,
    until_ns: u64,
    options: WallOptions,
    vm: &mut AttachedVm,
    frames: &mut Frames,
    finished: &mut Vec<WallSample>,
) {
    let Population { visitor: Visitor { chains, reader, .. }, samples, stand_ins, next_blocked_ns, .. } = population;
    let mut by_pid = HashMap::<_, Vec<_>>::default();
    if chains.iter().any(|chain| chain.until_ns <= until_ns) {
        for sample in samples.iter() {
            let pid = sample.origin.process.as_ref().and_then(|process| process.pid.clone());
            by_pid.entry(pid).or_default().push(sample);
        }
    }
    let mut builder = Builder { options, vm, table: &*reader.table, frames, by_pid, stand_ins, next_blocked_ns };
    finished
        .extend(chains.extract_if(.., |chain| chain.until_ns <= until_ns).filter_map(|chain| builder.sample(&chain)));
    let oldest_ns = chains.first().map_or(until_ns, |chain| chain.time_ns);
    samples.retain(|sample| sample.time_ns + SAME_BEAT_NS >= oldest_ns);
}

struct Builder<'a> {
    options: WallOptions,
    vm: &'a mut AttachedVm,
    table: &'a dyn ProcessTable,
    frames: &'a mut Frames,
    /// The timer's recent samples, by the pid of their process.
    by_pid: HashMap<Option<Arc<str>>, Vec<&'a WallSample>>,
    stand_ins: &'a mut StandIns,
    next_blocked_ns: &'a mut u64,
}

impl<'a> Builder<'a> {
    /// `None` for a running process that is in no call, since the timer's own samples count its time.
    fn sample(&mut self, chain: &Chain) -> Option<WallSample> {
        let (root, last) = (&chain.links[0], chain.last());
        let is_alone = chain.links.len() == 1;
        let nearby = self.nearby_sample(chain);
        let is_running = last.reading.vitals.activity == Activity::Running;
        let is_off_cpu = is_running && chain.stood_still && nearby.is_none();
        if is_alone && is_running && !is_off_cpu {
            return None;
        }
        let timed = nearby.filter(|sample| self.is_of_same_moment(sample, chain));

        let mut stack = Vec::new();
        for pair in chain.links.windows(2) {
            stack.extend(pair[0].reading.stack.iter().flat_map(|frames| frames.iter()));
            // A process that is running may have a label that its reading had to leave out.
            let process = nearby.filter(|_| std::ptr::eq(&pair[1], last)).and_then(|it| it.origin.process.as_ref());
            stack.push(match process.filter(|_| timed.is_some() || last.reading.names.initial_call.is_none()) {
                Some(process) => self.marker_of(process),
                None => *pair[1].marker.get_or_init(|| self.marker_of(&self.process(&pair[1]))),
            });
        }
        let callers = stack.len();
        match (chain.end, timed) {
            (End::Deadlock, _) => stack.push(self.marker(DEADLOCK)),
            (End::Changed, _) => stack.push(self.marker(UNKNOWN)),
            (End::TooLong, _) => stack.push(self.marker(TRUNCATED)),
            (End::Whole, Some(sample)) => stack.extend(&sample.stack.frames),
            (End::Whole, None) if is_off_cpu => self.push_off_cpu(last, &mut stack),
            (End::Whole, None) => self.push_saved(last, &mut stack),
        }

        let origin = match timed {
            Some(sample) if is_alone => sample.origin.clone(),
            _ => root.origin.get_or_init(|| self.origin(root)).clone(),
        };
        let stack = Stack { frames: stack, stop: timed.and_then(|sample| sample.stack.stop), in_process: true };
        let sample = WallSample { stack, origin, time_ns: chain.time_ns, weight: chain.weight_ns };
        if !chain.needs_beat() || is_off_cpu || last.reading.stack.is_some() {
            return Some(sample);
        }
        if timed.is_none() {
            return Some(self.stand_ins.replace(sample, callers));
        }
        self.stand_ins.add(&sample, callers);
        Some(sample)
    }

    /// The timer's sample of the chain's last process, at the beat of the chain's tick.
    fn nearby_sample(&self, chain: &Chain) -> Option<&'a WallSample> {
        let last = chain.last();
        // A thread that has given up the GVL counts as waiting, and may yet be on a CPU.
        let may_be_on_cpu = chain.needs_beat() || chain.end == End::Whole && last.reading.marker.is_none();
        let pid = (may_be_on_cpu && !self.by_pid.is_empty()).then(|| self.table.pid(last.reading.vitals.id))??;
        let samples = self.by_pid.get(&Some(pid))?.iter().copied();
        let distance =
            |sample: &&WallSample| sample.time_ns.abs_diff(sample.time_ns.clamp(chain.time_ns, chain.until_ns));
        samples.filter(|sample| distance(sample) < SAME_BEAT_NS).min_by_key(distance)
    }

    /// Whether `sample`, which is of the chain's last process, may stand for that process in the chain.
    fn is_of_same_moment(&self, sample: &WallSample, chain: &Chain) -> bool {
        let reading = &chain.last().reading;
        if !chain.needs_beat() {
            let in_vm = sample.stack.frames.iter().filter(|&&id| self.frames.get(id).kind.is_vm());
            return reading.stack.as_ref().is_some_and(|saved| in_vm.eq(saved.iter()));
        }
        chain.links.len() == 1 || (chain.since_ns..=chain.until_ns).contains(&sample.time_ns)
    }

    fn push_saved(&mut self, seen: &Seen, stack: &mut Vec<FrameId>) {
        let reading = &seen.reading;
        let is_on_thread = matches!(reading.vitals.activity, Activity::Running | Activity::OnThread);
        // A Ruby thread has no frame until it has first had the GVL.
        let Some(saved) = reading.stack.as_ref().filter(|saved| !saved.is_empty() || reading.marker.is_some()) else {
            return stack.push(self.marker(if is_on_thread { RUNNING } else { UNKNOWN }));
        };
        stack.extend(saved.iter());
        let callee = match reading.call.as_ref().map(|call| &call.callee) {
            Some(Peer::Remote { node, .. }) => node,
            Some(Peer::Port(port)) => port.as_deref().filter(|_| !self.options.private).unwrap_or("#Port"),
            _ => return stack.extend(reading.marker.map(|marker| self.marker(marker))),
        };
        stack.push(self.marker(&waiting_on(callee)));
    }

    /// A process that stays off its CPU may be blocked in C, and then `/proc` has its thread's registers.
    fn push_off_cpu(&mut self, seen: &Seen, stack: &mut Vec<FrameId>) {
        let started_ns = now_ns();
        let ticks = seen.ticks_off_cpu.replace(seen.ticks_off_cpu.get() + 1);
        if ticks > 0 && started_ns >= *self.next_blocked_ns && seen.blocked_stack.get().is_none() {
            let pid = self.table.pid(seen.reading.vitals.id);
            let mut threads = self.vm.blocked_stacks(self.frames).into_iter();
            let own = threads.find(|it| it.origin.process.as_ref().is_some_and(|process| process.pid == pid));
            let is_unmoved = self.table.vitals(&self.vm.target, &[seen.address])[0] == Some(seen.reading.vitals);
            seen.blocked_stack.get_or_init(|| own.filter(|_| is_unmoved).map(|thread| thread.stack.frames));
            *self.next_blocked_ns = started_ns + (now_ns() - started_ns) * BLOCKED_CPU_DIVISOR;
        }
        stack.extend(seen.blocked_stack.get().into_iter().flatten().flatten());
        stack.push(self.marker(OFF_CPU));
    }

    fn marker(&mut self, name: &str) -> FrameId {
        self.frames.named(Kind::Marker, name)
    }

    fn marker_of(&mut self, callee: &Process) -> FrameId {
        self.marker(&waiting_on(if self.options.private { callee.title_without_data() } else { callee.title() }))
    }

    fn process(&self, seen: &Seen) -> Process {
        Process { pid: self.table.pid(seen.reading.vitals.id), ..(*seen.reading.names).clone() }
    }

    fn origin(&self, seen: &Seen) -> Origin {
        let os_process = Arc::clone(&self.vm.os_process);
        Origin { os_process, thread: 0, thread_name: NO_THREAD.into(), process: Some(self.process(seen)) }
    }
}
