//! What the kernel tells of a VM: its memory and its CPU time against their limits, and how it has ended.

use beamsight_diagnosis::Facts;
use beamsight_diagnosis::facts::{Counter, Cpu, Ending, MemoryLimit, Quota, Series};
use beamsight_process::{Cgroups, CpuQuota, LiveProcess, signal_name};
use procfs::Current;
use std::collections::VecDeque;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

/// How long the kernel may take to free the memory of a VM that has been killed.
const EXIT_TIME: Duration = Duration::from_secs(5);
/// Rates of CPU time are of at most this long, so that they tell of now.
const RECENT: Duration = Duration::from_secs(60);
const MAX_POINTS: usize = 400;

/// Running totals, at one time.
struct Totals {
    time: Duration,
    cpu: Duration,
    /// Of all threads, for a core.
    waited: Option<Duration>,
    quota: Option<CpuQuota>,
}

pub(super) struct Gauges {
    cgroups: Cgroups,
    resident: Series,
    open_files: Counter,
    pub limit: Option<MemoryLimit>,
    totals: VecDeque<Totals>,
    /// As last read: in its cgroup, and on the whole machine.
    oom_kills: [Option<u64>; 2],
}

impl Gauges {
    pub fn new(target: &LiveProcess) -> Self {
        let open_files = Counter { name: "open files".into(), ..Counter::default() };
        let (resident, limit, totals, oom_kills) = Default::default();
        Self { cgroups: Cgroups::of(target), resident, open_files, limit, totals, oom_kills }
    }

    /// Reads and returns its resident size, which is cheap.
    pub fn read_resident(&mut self, target: &LiveProcess, time: Duration) -> Option<u64> {
        let (bytes, _) = target.usage()?;
        self.resident.push((time.as_secs_f64(), bytes as i64));
        Some(bytes)
    }

    /// `with_threads` adds a read for each thread.
    pub fn read_all(&mut self, target: &LiveProcess, time: Duration, with_threads: bool) {
        let (cgroup, oom_kills, quota) = (self.cgroups.memory(), self.read_oom_kills(), self.cgroups.cpu());
        let (machine, files) = (procfs::Meminfo::current().ok(), target.open_files());
        let threads = with_threads.then(|| target.threads().into_iter().filter_map(|id| target.scheduler_times(id)));
        let waited = threads.map(|threads| threads.map(|times| times.waited).sum());
        // This comes last: what was read as the VM died would count its own kill, and none of its memory.
        let Some((bytes, cpu)) = target.usage().filter(|_| !target.is_being_killed()) else { return };
        self.resident.push((time.as_secs_f64(), bytes as i64));
        self.oom_kills = oom_kills;
        let of_cgroup = cgroup.map(|it| MemoryLimit {
            limit: it.limit,
            used: it.usage.saturating_sub(it.reclaimable),
            is_of_cgroup: true,
        });
        let of_machine = machine.and_then(|it| {
            Some(MemoryLimit {
                limit: it.mem_total,
                used: it.mem_total.saturating_sub(it.mem_available?),
                is_of_cgroup: false,
            })
        });
        self.limit = of_cgroup.into_iter().chain(of_machine).min_by_key(|it| it.limit.saturating_sub(it.used));
        if let Some((count, limit)) = files {
            self.open_files.count.push((time.as_secs_f64(), count as i64));
            self.open_files.limit = limit;
        }
        self.totals.push_back(Totals { time, cpu, waited, quota });
    }

    fn read_oom_kills(&self) -> [Option<u64>; 2] {
        [self.cgroups.oom_kills(), procfs::vmstat().ok().and_then(|counts| Some(*counts.get("oom_kill")? as u64))]
    }

    /// Drops what is from before `since`, and thins out the rest.
    pub fn forget(&mut self, since: Duration) {
        for series in [&mut self.resident, &mut self.open_files.count] {
            series.retain(|&(time, _)| time >= since.as_secs_f64());
            if let [(first, _), .., (last, _)] = series[..]
                && series.len() > MAX_POINTS
            {
                let step = 2.0 * (last - first) / MAX_POINTS as f64;
                series.dedup_by_key(|&mut (time, _)| if time == last { -1 } else { (time / step) as i64 });
            }
        }
        let now = self.totals.back().map_or(Duration::ZERO, |totals| totals.time);
        self.totals.retain(|totals| now - totals.time <= RECENT);
    }

    /// For a VM that is gone. `None` if it has only become another program.
    pub fn ending(&self, target: &LiveProcess) -> Option<Ending> {
        // A cgroup may be removed as soon as it is empty.
        let now = self.read_oom_kills();
        if target.usage().is_some() && !target.is_being_killed() {
            return None;
        }
        let oom_kill = self.oom_kills.into_iter().zip(now).find_map(|(before, now)| Some(now? > before?));
        let status = target.exit_status(EXIT_TIME);
        let (code, signal) = (status.and_then(|it| it.code()), status.and_then(|it| it.signal()).map(signal_name));
        Some(Ending { code, signal, oom_kill, ..Ending::default() })
    }

    pub fn add_to(&self, facts: &mut Facts) {
        (facts.resident, facts.memory_limit) = (self.resident.clone(), self.limit);
        facts.counters.push(self.open_files.clone());
        let ends = self.totals.front().zip(self.totals.back()).filter(|(first, last)| last.time > first.time);
        facts.cpu = ends.map(|(first, last)| {
            let rate = |before: Duration, after: Duration| {
                after.saturating_sub(before).div_duration_f64(last.time - first.time)
            };
            let quota = first.quota.zip(last.quota).map(|(before, after)| Quota {
                cores: after.cores,
                throttled_periods: after.throttled_periods.saturating_sub(before.throttled_periods) as f64
                    / after.periods.saturating_sub(before.periods).max(1) as f64,
                throttled: rate(before.throttled, after.throttled),
            });
            Cpu {
                cores: rate(first.cpu, last.cpu),
                waiting: first.waited.zip(last.waited).map(|(before, after)| rate(before, after)),
                quota,
            }
        });
    }
}
