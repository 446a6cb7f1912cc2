//! Sampling: loads the eBPF programs, opens the events, and hands over raw records.

mod budget;
mod buffers;
mod hotplug;
mod object;
mod probes;
mod record;
mod subjects;
mod task_layout;
mod timers;
mod uprobe_links;
mod user_space;

pub(crate) use budget::{Budget, Control, DEFAULT_MAX_OVERHEAD};
#[cfg(feature = "proof")]
pub use object::FORCE_PERF_BUFFERS;
pub(crate) use object::skip_kernel_btf;
pub(crate) use probes::Hook;
pub(crate) use record::Raw;
pub(crate) use subjects::sees_global_ids;
pub(crate) use task_layout::UnknownLayout;
pub(crate) use user_space::{Outside, Walker};

use crate::error::{Cause, Failed, Result};
use crate::target::Target;
use aya::maps::{Array, HashMap, MapData, PerCpuArray};
use beamsight_unwinder::budget::MAX_ACCOUNTS;
use beamsight_unwinder::interface::{Counter, SPARE_SUBJECTS, Settings};
use beamsight_unwinder::native::TableChunk;
use beamsight_unwinder::probe::{MAX_FUNCTIONS, MAX_PENDING, MAX_POINTS, WALKS_PER_CPU};
use beamsight_unwinder::record::Block;
use beamsight_unwinder::{Runtime, Step, Subject};
use budget::Governor;
use buffers::Buffers;
use hotplug::Cpus;
use object::{Object, Plain};
use perf_event_open_sys::bindings::PERF_COUNT_SW_CPU_CLOCK;
use probes::Probes;
use std::os::fd::BorrowedFd;
use std::time::Duration;
use subjects::Subjects;
use timers::{SharedTimers, Timers};

const UPDATE: &str = "update an eBPF map";

/// Of all targets together.
const MAX_BLOCKED_THREADS: u32 = 16_384;

/// When a sample is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trigger {
    /// This often for each second of CPU time.
    Timer(u32),
    LeavingCpu,
    /// At events of at least this value.
    Probe(Hook, u64),
}

/// What a sampler has room for. Maps cannot grow, so more takes a new sampler.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub targets: usize,
    pub table_chunks: usize,
}

/// What the kernel offers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Support {
    pub ring_buffer: bool,
    /// Whether samples that land in the kernel get their user stacks.
    pub saved_registers: Result<(), UnknownLayout>,
    /// Whether eBPF can find a thread's local storage, through which a Ruby's stack is found.
    pub thread_pointer: Result<(), UnknownLayout>,
}

pub(crate) struct Sampler {
    object: Object,
    buffers: Buffers,
    subjects: Subjects,
    tables: Array<MapData, TableChunk>,
    counters: PerCpuArray<MapData, u64>,
    blocks: HashMap<MapData, u64, Plain<Block>>,
    probes: Probes,
    cpus: Cpus,
    timers: SharedTimers,
    /// For probes and for `--off-cpu`, once they have started.
    governor: Option<Governor>,
    /// What the user should know and has not been told yet.
    pub notices: Vec<String>,
    /// How far the kernel has the pool of unwind tables.
    pub uploaded: usize,
    pub trigger: Trigger,
    pub capacity: Capacity,
    pub runtimes: Vec<Runtime>,
    pub support: Support,
}

impl Sampler {
    /// Loads the programs that these runtimes need. No sample is taken yet.
    pub fn load(trigger: Trigger, capacity: Capacity, runtimes: Vec<Runtime>) -> Result<Self> {
        let limit = std::fs::read_to_string("/proc/sys/kernel/perf_event_max_sample_rate");
        let limit = limit.or_cannot("use perf events (CONFIG_PERF_EVENTS)")?.trim().parse().unwrap_or(u32::MAX);
        if let Trigger::Timer(frequency) = trigger
            && !(1..=limit).contains(&frequency)
        {
            return Err(Cause::Frequency { frequency, limit }.into());
        }
        let cpus = Cpus::new()?;
        let (off_cpu, bytes_per_cpu) = (trigger == Trigger::LeavingCpu, buffers::bytes_per_cpu(trigger));
        let (targets, cpu_ids) = (capacity.targets.max(1) as u32, cpus.possible());
        let (hook, least) = if let Trigger::Probe(hook, least) = trigger { (Some(hook), least) } else { (None, 0) };
        let tracing = |size| if hook.is_some() { size } else { 1 };
        let sizes = [
            ("TARGETS", targets),
            ("CURRENT", targets),
            ("SUBJECTS", targets + SPARE_SUBJECTS),
            ("RANGES", targets.min(cpu_ids)),
            ("TABLES", capacity.table_chunks.max(1) as u32),
            ("BLOCKS", if off_cpu { MAX_BLOCKED_THREADS } else { 1 }),
            ("ACCOUNTS", if matches!(trigger, Trigger::Timer(_)) { 1 } else { MAX_ACCOUNTS }),
            ("WALKS", tracing(WALKS_PER_CPU)),
            ("CHUNKS", tracing(WALKS_PER_CPU)),
            ("POINTS", tracing(MAX_POINTS)),
            ("CALLERS", tracing(MAX_POINTS)),
            ("PENDING", tracing(MAX_PENDING)),
            ("THREADS", tracing(beamsight_unwinder::messages::MAX_THREADS)),
            ("TALLIES", tracing(MAX_FUNCTIONS)),
        ];
        let mut object = Object::open(&sizes, hook, buffers::ring_bytes(bytes_per_cpu, hotplug::online_cpus()?.len()))?;

        let task = task_layout::learn(&mut object)?;
        let support = Support {
            ring_buffer: object.has_ring_buffer,
            saved_registers: task.map(drop),
            thread_pointer: task_layout::has_thread_pointer(task),
        };
        // A thread is always in the kernel when it leaves its CPU.
        if off_cpu {
            support.saved_registers.map_err(Cause::NoOffCpu)?;
        }
        let settings = Settings { task: task.unwrap_or_default(), off_cpu: off_cpu.into(), least };
        Array::try_from(object.map("SETTINGS")).and_then(|mut map| map.set(0, Plain(settings), 0)).or_cannot(UPDATE)?;
        let mut steps = Vec::from_iter(runtimes.iter().flat_map(|runtime| runtime.steps()).copied());
        steps.extend((hook == Some(Hook::Uprobe) && runtimes.contains(&Runtime::Beam)).then_some(Step::Suspended));
        object.load_steps(&steps)?;
        match hook {
            Some(hook) => Probes::load(&mut object, hook)?,
            None => _ = object.load(object::ENTRY)?,
        }
        hotplug::watch(&mut object)?;
        Ok(Self {
            buffers: Buffers::open(&mut object, bytes_per_cpu)?,
            subjects: Subjects::new(&mut object, targets, targets > cpu_ids)?,
            tables: object.take_map("TABLES")?,
            counters: object.take_map("COUNTERS")?,
            blocks: object.take_map("BLOCKS")?,
            probes: Probes::new(&mut object)?,
            support,
            object,
            cpus,
            timers: SharedTimers::default(),
            governor: None,
            notices: Vec::new(),
            uploaded: 0,
            trigger,
            capacity,
            runtimes,
        })
    }

    /// Appends to the kernel's pool of unwind tables.
    pub fn upload<'a>(&mut self, chunks: impl Iterator<Item = (usize, &'a TableChunk)>) -> Result<()> {
        for (index, chunk) in chunks {
            self.tables.set(index as u32, chunk, 0).or_cannot(UPDATE)?;
            self.uploaded = index + 1;
        }
        Ok(())
    }

    /// Adds a target, or replaces what the walk knows of one.
    pub fn describe(&mut self, target: &Target, subject: &Subject) -> Result<()> {
        if subject.runtime == Runtime::Ruby {
            self.support.thread_pointer.map_err(|why| Cause::NoRubyStacks { pid: target.pid, why })?;
        }
        self.governor.iter().for_each(|governor| governor.add_target(subject.serial, target.pid));
        self.subjects.describe(&mut self.object, target, subject)
    }

    pub fn remove(&mut self, serial: u64) {
        self.governor.iter().for_each(|governor| governor.remove_target(serial));
        self.subjects.remove(&mut self.object, serial);
    }

    /// For a [`Trigger::Timer`]. The others [start within a budget](Self::start_within).
    pub fn start(&mut self) -> Result<()> {
        self.start_with(object::ENTRY)
    }

    /// Has the timers run this program, in place of any other.
    pub fn start_with(&mut self, program: &'static str) -> Result<()> {
        let Trigger::Timer(frequency) = self.trigger else { return Ok(()) };
        // It needs no performance counters, which many virtual machines lack.
        let timers =
            Timers::open(self.object.load(program)?, PERF_COUNT_SW_CPU_CLOCK, 1_000_000_000 / u64::from(frequency))?;
        self.timers.replace(Some(timers));
        Ok(())
    }

    /// Waits until records are urgent, one of `others` is readable, a signal comes or `timeout` has passed.
    pub fn wait(&mut self, others: Vec<BorrowedFd>, timeout: Duration) {
        self.subjects.end_registrations(&mut self.object);
        self.buffers.wait(others, timeout);
        self.follow_cpus();
    }

    /// Hands over records that are waiting, and says whether there may be more.
    pub fn drain(&mut self, mut take: impl FnMut(Raw)) -> bool {
        self.buffers.drain(|bytes| Raw::parse(bytes).into_iter().for_each(&mut take))
    }

    #[cfg(feature = "proof")]
    pub fn discard(&mut self) {
        while self.buffers.drain(|_| ()) {}
    }

    /// Closes the events. Records that were already sent can still be drained.
    pub fn stop(&mut self) {
        self.governor.iter().for_each(Governor::stop);
        self.timers.replace(None);
    }

    /// How many samples were taken and not sent, as when the buffer was full.
    pub fn lost(&self) -> u64 {
        self.total(Counter::Taken).saturating_sub(self.total(Counter::Sent))
    }

    /// How many processes Rubies have forked since [`Self::follow_forks`].
    pub fn forks(&self) -> u64 {
        self.total(Counter::Forks)
    }

    fn total(&self, counter: Counter) -> u64 {
        self.counters.get(&(counter as u32), 0).map_or(0, |values| values.iter().sum())
    }

    /// Each thread's last time off its CPU, which no record has reported yet.
    pub fn last_blocks(&self) -> impl Iterator<Item = Block> {
        self.blocks.iter().flatten().map(|(_, Plain(block))| block)
    }
}

/// The clock of [`beamsight_unwinder::record::Header::time_ns`].
pub(crate) fn now_ns() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// The CPU time of this thread.
pub(crate) fn own_cpu_ns() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    Duration::try_from(time).unwrap_or_default().as_nanos() as u64
}
