//! What is recorded of one VM beside its samples. A capture of format 2 stores it as JSON, so a field keeps its name and its
//! meaning, and a new one needs a default. Sizes are in bytes, and times in seconds from [`Facts::start_unix_ns`].
//!
//! Nothing here has users' data: a label is only a shape.

use beamsight_profile::OsProcess;
use serde::{Deserialize, Serialize};

/// Times with values, oldest first. A core gives a single one.
pub type Series = Vec<(f64, i64)>;

/// The last value, or 0.
pub fn latest(series: &Series) -> u64 {
    series.last().map_or(0, |&(_, value)| value.max(0) as u64)
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    pub vm: OsProcess,
    pub host: String,
    pub source: Source,
    pub start_unix_ns: u64,
    pub seconds: f64,
    /// Whether its processes take turns under one lock, as Ruby's threads do.
    pub has_global_lock: bool,
    /// By a signal or a debugger.
    pub is_stopped: bool,
    pub cpu: Option<Cpu>,
    pub resident: Series,
    pub memory_limit: Option<MemoryLimit>,
    pub counters: Vec<Counter>,
    pub memory: Option<Memory>,
    /// One for each sweep, oldest first.
    pub calls: Vec<Calls>,
    pub schedulers: Option<Schedulers>,
    pub ending: Option<Ending>,
    /// What could not be recorded and why, as sentences.
    pub missing: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// `beamsight diagnose` watched it.
    #[default]
    Watched,
    FlightRecorder,
    Core,
    /// There are only samples.
    Profile,
}

/// One process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Who {
    pub pid: Option<String>,
    /// Its registered name, else its label's shape, else its initial call. A profile names it so too.
    pub name: String,
    /// If that says nothing, the oldest function on its stack.
    pub function: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Cpu {
    /// How many cores it used, on average.
    pub cores: f64,
    /// How many of its threads were waiting for a core, on average.
    pub waiting: Option<f64>,
    pub quota: Option<Quota>,
}

/// What its cgroup may use.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Quota {
    pub cores: f64,
    /// The share of the periods in which that ran out.
    pub throttled_periods: f64,
    /// The time for which it was then held back, in each second, summed over the CPUs.
    pub throttled: f64,
}

/// The limit that it is nearest to.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryLimit {
    pub limit: u64,
    /// By all processes under the limit, without the page cache.
    pub used: u64,
    /// If not, it is the machine's memory.
    pub is_of_cgroup: bool,
}

/// How many there are of `atoms`, `processes`, `ports` or `open files`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counter {
    pub name: String,
    pub count: Series,
    pub limit: u64,
}

/// Its largest and its fastest growing holders.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub processes: Vec<Holder>,
    pub tables: Vec<Table>,
    /// The parts of the resident size, by their names in `memory --json`, and `persistent_term`.
    pub parts: Vec<(String, Series)>,
    /// The allocator that holds the most unused memory, and how much that is.
    pub most_unused: Option<(String, u64)>,
    /// What most of the newest atoms look like.
    pub atom_pattern: Option<String>,
}

/// One process, or all that have one name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    pub who: Who,
    /// How many there are. Empty for one process.
    pub members: Series,
    /// With its share of binaries.
    pub bytes: Series,
    pub binaries: Series,
    /// What has survived a collection, with its share of binaries.
    pub surviving: Series,
    /// The same with all its terms, live or not.
    pub filled: Series,
    /// The same with only what it can reach. That is measured a few times at the end, and only if it grows.
    pub live: Series,
    pub queue: Series,
    /// The share of its bytes that are in messages. `None` if those could not be read.
    pub queued_share: Option<f64>,
    /// Its commonest messages, with their counts.
    pub shapes: Vec<(String, u64)>,
    /// Of its binaries, those that it has dropped, and those of which it keeps only small pieces.
    pub garbage: u64,
    pub pinned: u64,
}

/// One table, or all that have one name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Table {
    pub name: String,
    /// `None` for several tables.
    pub owner: Option<Who>,
    /// With its share of binaries.
    pub bytes: Series,
    /// Of rows, or of tables if there are several.
    pub count: Series,
}

/// Who ran and who waited on whom, at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Calls {
    pub time: f64,
    pub processes: u64,
    /// How many waited for a scheduler or for the global lock, and what most of those are called.
    pub runnable: u64,
    pub runnable_name: Option<String>,
    /// The processes with the most callers or the longest queues, those that they wait on, and the lock's holder.
    pub seen: Vec<Seen>,
    /// How many processes of one name were in a call to those of another.
    pub edges: Vec<(String, String, f64)>,
    pub deadlocks: Vec<Deadlock>,
}

/// One process, port or remote node in a sweep.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Seen {
    pub who: Who,
    /// How many are in a call to it, and how many wait on it with those that wait on them.
    pub callers: u64,
    pub waiters: u64,
    /// Whom it is in a call to.
    pub callee: Option<Who>,
    /// The newest functions on its stack, newest first.
    pub functions: Vec<String>,
    /// It rests in its own loop, so it has put off its answers.
    pub is_at_rest: bool,
    pub is_runnable: bool,
    pub holds_global_lock: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Deadlock {
    /// Its first members. Each waits on the next.
    pub members: Vec<Seen>,
    pub size: u64,
    /// How many others wait on them.
    pub behind: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Schedulers {
    /// How many were seen at work at all, and how many on average.
    pub used: u64,
    pub busy: f64,
    pub holds: Vec<Holds>,
}

/// The long turns of the processes that have one name. Time that a thread waited for a core is not counted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Holds {
    pub who: Who,
    pub count: u64,
    pub longest: f64,
    pub total: f64,
    /// When the first few began and ended.
    pub spans: Vec<(f64, f64)>,
    /// If the thread was found blocked, its stack, newest first.
    pub blocked_in: Vec<String>,
}

/// How the VM ended. What is not known is `None`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ending {
    pub code: Option<i32>,
    /// Such as `SIGKILL`.
    pub signal: Option<String>,
    /// Whether the kernel's count of kills for lack of memory went up as it ended.
    pub oom_kill: Option<bool>,
    /// From a core: the process that the thread which crashed was running, that thread's stack, newest first, the newest
    /// function of the language in that, and the address of the fault.
    pub process: Option<Who>,
    pub stack: Vec<String>,
    pub function: Option<String>,
    pub address: Option<u64>,
}

impl Ending {
    pub fn is_oom_kill(&self) -> bool {
        self.oom_kill == Some(true) && self.code.is_none() && self.signal.as_deref().is_none_or(|it| it == "SIGKILL")
    }
}

impl MemoryLimit {
    /// From this share on it is near.
    pub const NEAR: f64 = 0.9;

    pub fn share(self) -> f64 {
        self.used as f64 / self.limit.max(1) as f64
    }

    /// Whether a VM of this resident size has to answer for it. A machine's memory may be short because of other programs.
    pub fn concerns(self, resident: u64) -> bool {
        self.is_of_cgroup || resident > self.limit / 4
    }
}

impl Facts {
    /// No figure of a real VM is this large, and sums and differences of smaller ones do not overflow.
    const ABSURD: u64 = 1 << 52;
    const MAX_LIST: usize = 500;

    fn series_mut(&mut self) -> impl Iterator<Item = &mut Series> {
        let of_memory = self.memory.iter_mut().flat_map(|Memory { processes, tables, parts, .. }| {
            let of_holders = processes.iter_mut().flat_map(|it| {
                [
                    &mut it.members,
                    &mut it.bytes,
                    &mut it.binaries,
                    &mut it.surviving,
                    &mut it.filled,
                    &mut it.live,
                    &mut it.queue,
                ]
            });
            let of_tables = tables.iter_mut().flat_map(|it| [&mut it.bytes, &mut it.count]);
            of_holders.chain(of_tables).chain(parts.iter_mut().map(|(_, series)| series))
        });
        of_memory.chain(self.counters.iter_mut().map(|it| &mut it.count)).chain([&mut self.resident])
    }

    /// Moves the start to the oldest value that has been kept.
    pub fn count_from_first_reading(&mut self) {
        let first = self.series_mut().filter_map(|series| Some(series.first()?.0)).reduce(f64::min).unwrap_or(0.0);
        self.series_mut().flatten().for_each(|(time, _)| *time -= first);
        self.calls.iter_mut().for_each(|calls| calls.time -= first);
        (self.start_unix_ns, self.seconds) = (self.start_unix_ns + (first * 1e9) as u64, self.seconds - first);
    }

    /// `None` if facts from a file are beyond what the rules can work with.
    pub fn checked(mut self) -> Option<Self> {
        let lists = self.memory.iter().flat_map(|it| [it.processes.len(), it.tables.len(), it.parts.len()]);
        let lists = lists.chain(self.calls.iter().flat_map(|it| [it.seen.len(), it.deadlocks.len()]));
        let lists = lists.chain(self.schedulers.iter().flat_map(|it| &it.holds).map(|holds| holds.spans.len()));
        let are_short = lists.chain([self.calls.len(), self.counters.len()]).all(|length| length <= Self::MAX_LIST);
        (are_short && self.series_mut().flatten().all(|(_, value)| value.unsigned_abs() < Self::ABSURD)).then_some(self)
    }
}
