//! Sampling: loads the eBPF programs, opens the events, and hands over raw records.

mod budget;
mod buffers;
mod configs;
mod error;
mod hotplug;
mod object;
mod probes;
mod task_layout;
mod timers;
mod uprobe_links;

pub use budget::{Budget, Control, DEFAULT_MAX_OVERHEAD};
pub use buffers::Transport;
pub use configs::sees_global_ids;
pub use error::{UnknownLayout, verifier_log};
pub use object::skip_kernel_btf;
pub(crate) use probes::CallsFromSite;
pub use probes::Hook;
pub use timers::Timers;

use crate::sampler::error::SamplerError;
use aya::maps::{Array, HashMap, MapData, PerCpuArray};
use beamsight_process::LiveProcess;
use beamsight_process::{Failed, Result};
use beamsight_runtime::{RawSample, RuntimeInfo};
use beamsight_unwinder::budget::MAX_ACCOUNTS;
use beamsight_unwinder::interface::{Counter, SPARE_CONFIGS, Settings};
use beamsight_unwinder::native::TableChunk;
use beamsight_unwinder::probe::{MAX_FUNCTIONS, MAX_PENDING, MAX_POINTS, WALKS_PER_CPU};
use beamsight_unwinder::record::Block;
use beamsight_unwinder::{WalkConfig, WalkKind};
use budget::Governor;
use buffers::Buffers;
use configs::Configs;
use hotplug::Cpus;
use object::{Object, Plain};
use probes::Probes;
use std::os::fd::BorrowedFd;
use std::time::Duration;
use timers::SharedTimers;

const UPDATE: &str = "update an eBPF map";

/// Of all targets together.
const MAX_BLOCKED_THREADS: u32 = 16_384;

/// When a sample is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    /// This often for each second of CPU time.
    Timer(u32),
    LeavingCpu,
    /// At events of at least this value.
    Probe(Hook, u64),
}

/// What a sampler has room for. Maps cannot grow, so more takes a new sampler.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub targets: usize,
    pub table_chunks: usize,
}

/// What the kernel offers.
#[derive(Clone, Copy, Debug)]
pub struct Support {
    pub ring_buffer: bool,
    /// Whether samples that land in the kernel get their user stacks.
    pub saved_registers: Result<(), UnknownLayout>,
    /// Whether eBPF can find a thread's local storage, through which a Ruby's stack is found.
    pub thread_pointer: Result<(), UnknownLayout>,
}

impl Support {
    /// Fails if the stacks of the process `pid`, a VM of this runtime, cannot be read on this kernel.
    pub fn check(&self, pid: u32, runtime: &RuntimeInfo) -> Result<()> {
        match self.thread_pointer {
            Err(source) if runtime.walk.needs_thread_pointer() => {
                Err(SamplerError::NoThreadPointer { pid, runtime: runtime.name, source }.into())
            }
            _ => Ok(()),
        }
    }
}

pub struct Sampler {
    object: Object,
    buffers: Buffers,
    configs: Configs,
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
    /// Those whose programs are loaded.
    pub walks: Vec<WalkKind>,
    pub transport: Transport,
    pub support: Support,
}

impl Sampler {
    /// Loads the programs that these walks need. No sample is taken yet.
    pub fn load(trigger: Trigger, capacity: Capacity, walks: Vec<WalkKind>, transport: Transport) -> Result<Self> {
        let limit = std::fs::read_to_string("/proc/sys/kernel/perf_event_max_sample_rate");
        let limit = limit.or_cannot("use perf events (CONFIG_PERF_EVENTS)")?.trim().parse().unwrap_or(u32::MAX);
        if let Trigger::Timer(frequency) = trigger
            && !(1..=limit).contains(&frequency)
        {
            return Err(SamplerError::Frequency { frequency, limit }.into());
        }
        tracing::info!(?trigger, ?capacity, ?walks, "loading the eBPF programs");
        let cpus = Cpus::new()?;
        let (off_cpu, bytes_per_cpu) = (trigger == Trigger::LeavingCpu, buffers::bytes_per_cpu(trigger));
        let (targets, cpu_ids) = (capacity.targets.max(1) as u32, cpus.possible());
        let (hook, least) = if let Trigger::Probe(hook, least) = trigger { (Some(hook), least) } else { (None, 0) };
        let tracing = |size| if hook.is_some() { size } else { 1 };
        let sizes = [
            ("TARGETS", targets),
            ("CURRENT", targets),
            ("CONFIGS", targets + SPARE_CONFIGS),
            ("CODE_CACHES", targets.min(cpu_ids)),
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
        let mut object =
            Object::open(&sizes, hook, transport, buffers::ring_bytes(bytes_per_cpu, hotplug::online_cpus()?.len()))?;

        let task = task_layout::learn(&mut object)?;
        let support = Support {
            ring_buffer: object.has_ring_buffer,
            saved_registers: task.map(drop),
            thread_pointer: task_layout::has_thread_pointer(task),
        };
        tracing::info!(?support, "probed the kernel");
        // A thread is always in the kernel when it leaves its CPU.
        if off_cpu {
            support.saved_registers.map_err(SamplerError::NoOffCpu)?;
        }
        let settings = Settings { task: task.unwrap_or_default(), off_cpu: off_cpu.into(), least };
        Array::try_from(object.map("SETTINGS")).and_then(|mut map| map.set(0, Plain(settings), 0)).or_cannot(UPDATE)?;
        let steps = Vec::from_iter(walks.iter().flat_map(|walk| walk.steps(hook == Some(Hook::Uprobe))).copied());
        object.load_steps(&steps)?;
        match hook {
            Some(hook) => Probes::load(&mut object, hook)?,
            None => _ = object.load(object::ENTRY)?,
        }
        hotplug::watch(&mut object)?;
        Ok(Self {
            buffers: Buffers::open(&mut object, bytes_per_cpu)?,
            configs: Configs::new(&mut object, targets, targets > cpu_ids)?,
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
            walks,
            transport,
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
    pub fn describe(&mut self, target: &LiveProcess, config: &WalkConfig) -> Result<()> {
        self.governor.iter().for_each(|governor| governor.add_target(config.serial, target.pid));
        self.configs.describe(&mut self.object, target, config)
    }

    pub fn remove(&mut self, serial: u64) {
        self.governor.iter().for_each(|governor| governor.remove_target(serial));
        self.configs.remove(&mut self.object, serial);
    }

    /// For a [`Trigger::Timer`]. The others [start within a budget](Self::start_within).
    pub fn start(&mut self) -> Result<()> {
        let Trigger::Timer(frequency) = self.trigger else { return Ok(()) };
        let timers = Timers::on_cpu_clock(self.object.load(object::ENTRY)?, frequency)?;
        tracing::info!(frequency, "started the timers");
        self.timers.replace(Some(timers));
        Ok(())
    }

    /// Waits until records are urgent, one of `others` is readable, a signal comes or `timeout` has passed.
    pub fn wait(&mut self, others: Vec<BorrowedFd>, timeout: Duration) {
        self.configs.end_registrations(&mut self.object);
        self.buffers.wait(others, timeout);
        self.follow_cpus();
    }

    /// Hands over records that are waiting, and says whether there may be more.
    pub fn drain(&mut self, mut take: impl FnMut(RawSample)) -> bool {
        self.buffers.drain(|bytes| RawSample::parse(bytes).into_iter().for_each(&mut take))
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
