//! Finds the threads of one target that are running, with few reads of `/proc`.
//!
//! Most threads of a VM sleep. So each tick looks only at those that have lately used a CPU, and all are looked at only
//! when the whole process has used more CPU time than those explain.

use super::weights::Weights;
use beamsight_process::clock::{now_ns, own_cpu_ns};
use beamsight_process::{LiveProcess, SchedulerTimes, ThreadWatch};
use foldhash::HashMap;
use std::time::Duration;

/// A thread is looked at for this long after it has used another [`ACTIVITY`] of CPU time.
const ACTIVE_NS: u64 = 2_000_000_000;
const ACTIVITY: Duration = Duration::from_millis(1);
/// All threads are looked at this often while the process uses any CPU time, and sooner if this much is unexplained.
const SCAN_INTERVAL_NS: u64 = 250_000_000;
const UNEXPLAINED_NS: u64 = 5_000_000;
/// Looking at all threads takes at most one part in this many of a core.
const SCAN_CPU_DIVISOR: u64 = 50;

struct Thread {
    watch: ThreadWatch,
    weights: Weights,
    /// Its times at its last sample, and when that was.
    last_sample: Option<(SchedulerTimes, u64)>,
    /// The first beat at which it may be stopped again.
    due_ns: u64,
    active_until_ns: u64,
    /// Its CPU time when `active_until_ns` was set.
    marked_at: Duration,
}

impl Thread {
    /// Its CPU time since its last sample, if it has been competing for a CPU ever since. A stop then costs it its turn, so
    /// ticks find it on a CPU more often than its time there would explain.
    fn contended_ns(&self, times: SchedulerTimes, held_ns: u64) -> Option<u64> {
        let (last, at_ns) = self.last_sample?;
        let (ran, waited) = (times.ran.saturating_sub(last.ran), times.waited.saturating_sub(last.waited));
        // It competes if it was runnable for three quarters of the time, and waited for over a fifth of that.
        let has_slept = 4 * (ran + waited) < 3 * Duration::from_nanos((now_ns() - at_ns).saturating_sub(held_ns));
        (!has_slept && 4 * waited > ran).then_some(ran.as_nanos() as u64)
    }

    /// Keeps it among the threads that each tick looks at, if it has used another [`ACTIVITY`] of CPU time.
    fn note_activity(&mut self, times: SchedulerTimes, now_ns: u64) {
        if times.ran >= self.marked_at + ACTIVITY {
            (self.marked_at, self.active_until_ns) = (times.ran, now_ns + ACTIVE_NS);
        }
    }
}

/// One round of the tracer.
#[derive(Clone, Copy)]
pub(super) struct Tick {
    pub beat_ns: u64,
    pub start_ns: u64,
    /// How many beats before its own have had no tick.
    pub missed: u64,
    /// The CPU that the tracer woke up on, and so took from any thread that was there.
    pub cpu: usize,
    /// Whether it had to wait for that CPU.
    pub is_late: bool,
}

/// A thread that has been found runnable.
pub(super) struct Sighting {
    pub id: u32,
    pub name: [u8; 16],
    /// The CPU that it runs on, or waits for.
    pub cpu: usize,
    pub times: SchedulerTimes,
}

pub(super) struct Threads {
    by_id: HashMap<u32, Thread>,
    period_ns: u64,
    /// When the last scan of all threads was, and the earliest time for the next.
    scanned_ns: u64,
    may_scan_ns: u64,
    /// The process's CPU time at that scan, and at the first.
    cpu_at_scan: Duration,
    cpu_at_start: Duration,
    /// The time that the samples since the last scan stand for.
    explained_ns: u64,
}

impl Threads {
    /// CPU time counts from now.
    pub fn new(process: &LiveProcess, period_ns: u64) -> Self {
        let cpu = process.cpu_time().unwrap_or_default();
        let mut threads = Self {
            by_id: HashMap::default(),
            period_ns,
            scanned_ns: 0,
            may_scan_ns: 0,
            cpu_at_scan: cpu,
            cpu_at_start: cpu,
            explained_ns: 0,
        };
        threads.scan(process, true);
        threads
    }

    /// How many samples the process's CPU time is worth, up to the last scan.
    pub fn periods_used(&self) -> u64 {
        self.cpu_at_scan.saturating_sub(self.cpu_at_start).as_nanos() as u64 / self.period_ns
    }

    /// The threads that this tick may find running.
    pub fn active(&mut self, process: &LiveProcess) -> Vec<u32> {
        let (now_ns, cpu) = (now_ns(), process.cpu_time().unwrap_or_default());
        let used = cpu.saturating_sub(self.cpu_at_scan);
        let is_due = used >= ACTIVITY && now_ns >= self.scanned_ns + SCAN_INTERVAL_NS;
        if (is_due || used.as_nanos() as u64 > self.explained_ns + UNEXPLAINED_NS) && now_ns >= self.may_scan_ns {
            (self.cpu_at_scan, self.explained_ns) = (cpu, 0);
            self.scan(process, false);
        }
        self.by_id.iter().filter(|(_, thread)| now_ns < thread.active_until_ns).map(|(&id, _)| id).collect()
    }

    /// Looks at one thread. `None` if it is asleep, or is not due.
    pub fn sight(&mut self, id: u32, tick: Tick) -> Option<Sighting> {
        let thread = self.by_id.get_mut(&id).filter(|thread| thread.due_ns <= tick.beat_ns)?;
        let (name, cpu) = thread.watch.runnable()?;
        let times = thread.watch.times()?;
        thread.note_activity(times, now_ns());
        Some(Sighting { id, name, cpu, times })
    }

    pub fn times(&self, id: u32) -> Option<SchedulerTimes> {
        self.by_id.get(&id)?.watch.times()
    }

    /// How many samples the stack of a thread counts for, which has just been let go after `held_ns`.
    ///
    /// It is not stopped again for at least as long. So even with a deep stack or a high frequency, it keeps about half its time.
    pub fn weigh(&mut self, id: u32, times: SchedulerTimes, tick: Tick, held_ns: u64) -> u32 {
        let (Some(thread), period_ns) = (self.by_id.get_mut(&id), self.period_ns) else { return 0 };
        let missed_ns = (tick.missed * period_ns).min(tick.beat_ns.saturating_sub(thread.due_ns));
        let until_due_ns = (2 * held_ns).max(1).next_multiple_of(period_ns);
        thread.due_ns = tick.beat_ns + until_due_ns;
        let span_ns = thread.contended_ns(times, held_ns).unwrap_or(missed_ns + until_due_ns - held_ns);
        thread.last_sample = Some((times, now_ns()));
        let count = thread.weights.weigh(times.ran, span_ns);
        self.explained_ns += u64::from(count) * period_ns;
        count
    }

    /// Takes up a thread that has just begun.
    pub fn add(&mut self, process: &LiveProcess, id: u32) {
        let thread = self.by_id.remove(&id).or_else(|| self.watch(process, id, false));
        self.by_id.extend(thread.map(|thread| (id, thread)));
    }

    /// A thread that is new after the `first` scan has used all its CPU time during the recording.
    fn watch(&self, process: &LiveProcess, id: u32, is_first: bool) -> Option<Thread> {
        let watch = process.watch_thread(id)?;
        let start = if is_first { watch.times()?.ran } else { Duration::ZERO };
        let weights = Weights::new(self.period_ns, start, fastrand::f64());
        Some(Thread {
            watch,
            weights,
            last_sample: None,
            due_ns: 0,
            active_until_ns: now_ns() + SCAN_INTERVAL_NS,
            marked_at: start,
        })
    }

    fn scan(&mut self, process: &LiveProcess, is_first: bool) {
        let (start_ns, cpu_before_ns, mut before) = (now_ns(), own_cpu_ns(), std::mem::take(&mut self.by_id));
        let mut thread = |id| {
            let mut thread = before.remove(&id).or_else(|| self.watch(process, id, is_first))?;
            thread.note_activity(thread.watch.times()?, start_ns);
            Some((id, thread))
        };
        self.by_id = process.threads().into_iter().filter_map(&mut thread).collect();
        self.scanned_ns = start_ns;
        self.may_scan_ns = start_ns + (SCAN_CPU_DIVISOR * (own_cpu_ns() - cpu_before_ns)).min(SCAN_INTERVAL_NS);
    }
}
