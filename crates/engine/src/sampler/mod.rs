//! The kernel's side of a recording: loads the eBPF programs, opens the events that run them, and hands over raw
//! records.
//!
//! Nothing here names a frame or knows a particular VM. A [`Sampler`] is made of these parts:
//!
//! - `object` creates the maps and loads the programs, after `patches` has fitted them to this kernel and this trigger.
//! - `task_layout` learns where this kernel saves a thread's registers.
//! - `configs` tells the kernel which processes to sample, and how to walk their stacks.
//! - `timers` and `probes` are the events that begin a walk, and `budget` limits what probes may cost.
//! - `buffers` carries the records to user space.
//! - `kernel_names` asks the kernel for the names of its own functions.
//! - `hotplug` opens timers and buffers on the CPUs that come online later.

mod budget;
mod buffers;
mod configs;
mod error;
mod hotplug;
mod kernel_names;
mod object;
mod patches;
mod probes;
mod syscall;
mod task_layout;
mod timers;
mod uprobe_links;

pub use budget::{Budget, DEFAULT_MAX_OVERHEAD, ProbeControl};
pub use buffers::Transport;
pub(crate) use configs::sees_global_ids;
pub(crate) use error::refusal_of_ebpf;
pub use error::{UnknownLayout, verifier_log};
pub(crate) use kernel_names::KernelNames;
pub use object::skip_kernel_btf;
pub(crate) use probes::CallsFromSite;
pub use probes::Hook;
pub(crate) use timers::Beat;
pub use timers::Timers;

use aya::maps::{Array, HashMap, MapData, PerCpuArray};
use beamsight_process::{Failed, LiveProcess, Result};
use beamsight_runtime::{RawSample, RuntimeInfo};
use beamsight_unwinder::budget::MAX_ACCOUNTS;
use beamsight_unwinder::interface::{Counter, SPARE_CONFIGS, Settings};
use beamsight_unwinder::messages::MAX_THREADS;
use beamsight_unwinder::native::TableChunk;
use beamsight_unwinder::probe::{MAX_FUNCTIONS, MAX_PENDING, MAX_POINTS, WALKS_PER_CPU};
use beamsight_unwinder::record::Block;
use beamsight_unwinder::{WalkConfig, WalkKind};
use budget::Governor;
use buffers::Buffers;
use configs::Configs;
use error::SamplerError;
use hotplug::Cpus;
use object::{BpfObject, Plain};
use probes::Probes;
use std::os::fd::BorrowedFd;
use std::time::Duration;
use timers::SharedTimers;

/// The action in the error for a failed write to a map.
const UPDATE: &str = "update an eBPF map";

/// How many threads an off-CPU recording can follow, of all targets together.
const MAX_BLOCKED_THREADS: u32 = 16_384;

/// Room for the unwind tables of most VMs, with their NIFs or extensions: 2 MiB.
pub(crate) const USUAL_TABLE_CHUNKS: usize = 128;

/// When a sample is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trigger {
    /// This many times for each second of CPU time.
    Timer(u32),
    /// Each time that a thread leaves its CPU.
    LeavingCpu,
    /// At each event of a probe whose value, in bytes or nanoseconds, is at least this threshold.
    Probe(Hook, u64),
}

impl Trigger {
    fn hook(self) -> Option<Hook> {
        if let Self::Probe(hook, _) = self { Some(hook) } else { None }
    }
}

/// What a sampler has room for. Maps cannot grow, so more takes a new sampler.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// How many VMs it can sample at once.
    pub targets: usize,
    /// How many [`TableChunk`]s of unwind tables it can hold, for all VMs together.
    pub table_chunks: usize,
}

/// What the running kernel offers, as found while a sampler is loaded.
#[derive(Clone, Copy, Debug)]
pub struct Support {
    /// Whether records come through a ring buffer, as opposed to perf buffers.
    pub ring_buffer: bool,
    /// Whether the kernel names its own functions when it is asked, so that `/proc/kallsyms` is not needed.
    pub names_on_demand: bool,
    /// Whether eBPF can find a thread's saved user registers. Without them a sample in the kernel has no user stack.
    pub saved_registers: Result<(), UnknownLayout>,
    /// Whether eBPF can find a thread's local storage. Some runtimes, such as Ruby, keep the way to their stack there.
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

/// One set of loaded eBPF programs, which serves all targets. Dropping it removes all that it put in the kernel.
pub struct Sampler {
    object: BpfObject,
    buffers: Buffers,
    configs: Configs,
    /// The kernel's copy of the pool of unwind tables.
    tables: Array<MapData, TableChunk>,
    /// Indexed by [`Counter`].
    counters: PerCpuArray<MapData, u64>,
    /// See [`Self::last_blocks`].
    blocks: HashMap<MapData, u64, Plain<Block>>,
    probes: Probes,
    cpus: Cpus,
    timers: SharedTimers,
    /// Set by [`Self::start_within`], for probes and for `--off-cpu`.
    governor: Option<Governor>,
    /// What the user should know and has not been told yet.
    pub(crate) notices: Vec<String>,
    /// How many chunks of the pool of unwind tables the kernel has.
    pub(crate) uploaded: usize,
    pub(crate) trigger: Trigger,
    pub(crate) capacity: Capacity,
    /// The walks whose programs are loaded.
    pub(crate) walks: Vec<WalkKind>,
    pub(crate) transport: Transport,
    pub support: Support,
}

impl Sampler {
    /// Creates the maps, and loads the programs that `trigger` and `walks` need. No sample is taken until it is
    /// started.
    pub fn load(trigger: Trigger, capacity: Capacity, walks: Vec<WalkKind>, transport: Transport) -> Result<Self> {
        check_perf_events(trigger)?;
        tracing::info!(?trigger, ?capacity, ?walks, "loading the eBPF programs");
        let cpus = Cpus::new()?;
        let targets = capacity.targets.max(1) as u32;
        let cache_per_cpu = targets > cpus.possible();
        let bytes_per_cpu = buffers::bytes_per_cpu(trigger);
        let ring_bytes = buffers::ring_bytes(bytes_per_cpu, hotplug::online_cpus()?.len());
        let sizes = map_sizes(trigger, targets, capacity.table_chunks, cpus.possible());
        let mut object = BpfObject::open(&sizes, trigger.hook(), transport, ring_bytes)?;

        let support = adapt_to_kernel(&mut object, trigger)?;
        load_programs(&mut object, trigger, &walks)?;
        hotplug::start_counting(&mut object)?;
        Ok(Self {
            buffers: Buffers::open(&mut object, bytes_per_cpu)?,
            configs: Configs::new(&mut object, targets, cache_per_cpu)?,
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

    /// `None` if this kernel cannot be asked for names. It can be called only once.
    pub(crate) fn kernel_names(&mut self) -> Option<KernelNames> {
        let log = |error: &beamsight_process::Error| tracing::debug!(%error, "the kernel cannot be asked for names");
        KernelNames::load(&mut self.object).inspect_err(log).ok()
    }

    /// Appends to the kernel's pool of unwind tables. Each chunk comes with its index in the pool.
    pub fn upload<'a>(&mut self, chunks: impl Iterator<Item = (usize, &'a TableChunk)>) -> Result<()> {
        for (index, chunk) in chunks {
            self.tables.set(index as u32, chunk, 0).or_cannot(UPDATE)?;
            self.uploaded = index + 1;
        }
        Ok(())
    }

    /// Has the kernel sample `target` by `config`. This replaces any earlier config that has the same serial number.
    pub(crate) fn set_config(&mut self, target: &LiveProcess, config: &WalkConfig) -> Result<()> {
        if let Some(governor) = &self.governor {
            governor.add_target(config.serial, target.pid);
        }
        self.configs.set(&mut self.object, target, config)
    }

    /// Stops sampling the VM that has this serial number.
    pub(crate) fn remove(&mut self, serial: u64) {
        if let Some(governor) = &self.governor {
            governor.remove_target(serial);
        }
        self.configs.remove(&mut self.object, serial);
    }

    /// Starts the timers of a [`Trigger::Timer`]. For any other trigger this does nothing: those start within a budget.
    pub fn start(&mut self) -> Result<()> {
        let Trigger::Timer(frequency) = self.trigger else { return Ok(()) };
        let timers = Timers::on_cpu_clock(self.object.load(object::ENTRY)?, frequency)?;
        tracing::info!(frequency, "started the timers");
        self.timers.replace(Some(timers));
        Ok(())
    }

    /// Makes the timers of all CPUs fire together, and says when they do. `None` if none is running.
    pub(crate) fn align_timers(&self) -> Option<Beat> {
        self.timers.align()
    }

    /// Sleeps until eBPF asks for its records to be drained, one of `others` is readable, a signal comes or `timeout`
    /// has passed.
    pub fn wait(&mut self, others: Vec<BorrowedFd>, timeout: Duration) {
        self.configs.end_registrations(&mut self.object);
        self.buffers.wait(others, timeout);
        self.follow_cpus();
    }

    /// Calls `take` with each record that is waiting, up to a limit. Returns true if more may be waiting.
    pub fn drain(&mut self, mut take: impl FnMut(&RawSample)) -> bool {
        let mut room = RawSample::default();
        self.buffers.drain(|bytes| {
            if let Some(raw) = room.parse(bytes) {
                take(raw);
            }
        })
    }

    /// Closes the events. Records that were already sent can still be drained.
    pub fn stop(&mut self) {
        if let Some(governor) = &self.governor {
            governor.stop();
        }
        self.timers.replace(None);
    }

    /// How many samples were taken and not sent, as when the buffer was full.
    pub fn lost(&self) -> u64 {
        self.total(Counter::Taken).saturating_sub(self.total(Counter::Sent))
    }

    /// How many processes the VMs have forked since [`Self::follow_forks`]. Only runtimes that fork workers count.
    pub(crate) fn forks(&self) -> u64 {
        self.total(Counter::Forks)
    }

    fn total(&self, counter: Counter) -> u64 {
        self.counters.get(&(counter as u32), 0).map_or(0, |values| values.iter().sum())
    }

    /// In an off-CPU recording: each thread's latest block, whose end no record has reported yet.
    pub fn last_blocks(&self) -> impl Iterator<Item = Block> {
        self.blocks.iter().flatten().map(|(_, Plain(block))| block)
    }
}

/// Fails if the kernel has no perf events, or does not allow the frequency of a timer.
fn check_perf_events(trigger: Trigger) -> Result<()> {
    let limit = std::fs::read_to_string("/proc/sys/kernel/perf_event_max_sample_rate");
    let limit = limit.or_cannot("use perf events (CONFIG_PERF_EVENTS)")?.trim().parse().unwrap_or(u32::MAX);
    match trigger {
        Trigger::Timer(frequency) if !(1..=limit).contains(&frequency) => {
            Err(SamplerError::Frequency { frequency, limit }.into())
        }
        _ => Ok(()),
    }
}

/// The number of entries for each map whose size depends on the recording. A map that `trigger` does not use gets one.
fn map_sizes(trigger: Trigger, targets: u32, table_chunks: usize, possible_cpus: u32) -> Vec<(&'static str, u32)> {
    let if_tracing = |size| if trigger.hook().is_some() { size } else { 1 };
    vec![
        ("TARGETS", targets),
        ("CURRENT", targets),
        ("CONFIGS", targets + SPARE_CONFIGS),
        ("CODE_CACHES", targets.min(possible_cpus)),
        ("TABLES", table_chunks.max(1) as u32),
        ("BLOCKS", if trigger == Trigger::LeavingCpu { MAX_BLOCKED_THREADS } else { 1 }),
        ("ACCOUNTS", if matches!(trigger, Trigger::Timer(_)) { 1 } else { MAX_ACCOUNTS }),
        ("WALKS", if_tracing(WALKS_PER_CPU)),
        ("CHUNKS", if_tracing(WALKS_PER_CPU)),
        ("POINTS", if_tracing(MAX_POINTS)),
        ("CALLERS", if_tracing(MAX_POINTS)),
        ("PENDING", if_tracing(MAX_PENDING)),
        ("THREADS", if_tracing(MAX_THREADS)),
        ("TALLIES", if_tracing(MAX_FUNCTIONS)),
    ]
}

/// Finds out what this kernel offers, and writes the settings that the programs read.
fn adapt_to_kernel(object: &mut BpfObject, trigger: Trigger) -> Result<Support> {
    let task = task_layout::learn(object)?;
    let support = Support {
        ring_buffer: object.has_ring_buffer,
        names_on_demand: KernelNames::are_offered(),
        saved_registers: task.map(drop),
        thread_pointer: task_layout::has_thread_pointer(task),
    };
    tracing::info!(?support, "probed the kernel");
    // A thread is always in the kernel when it leaves its CPU, so its user stack is found only from its saved
    // registers.
    let off_cpu = trigger == Trigger::LeavingCpu;
    if off_cpu {
        support.saved_registers.map_err(SamplerError::NoOffCpu)?;
    }
    let least = if let Trigger::Probe(_, least) = trigger { least } else { 0 };
    let settings = Settings { task: task.unwrap_or_default(), off_cpu: off_cpu.into(), least };
    Array::try_from(object.map("SETTINGS")).and_then(|mut map| map.set(0, Plain(settings), 0)).or_cannot(UPDATE)?;
    Ok(support)
}

/// Loads the steps of `walks`, and then the program that begins a walk at `trigger`.
fn load_programs(object: &mut BpfObject, trigger: Trigger, walks: &[WalkKind]) -> Result<()> {
    let has_uprobes = trigger.hook() == Some(Hook::Uprobe);
    let steps = Vec::from_iter(walks.iter().flat_map(|walk| walk.steps(has_uprobes)).copied());
    object.load_steps(&steps)?;
    match trigger.hook() {
        Some(hook) => Probes::load(object, hook),
        None => object.load(object::ENTRY).map(drop),
    }
}
