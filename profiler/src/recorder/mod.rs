//! One recording: attach, drain and resolve until told to stop, and hand over the profile.

mod bell;
mod blocks;
mod forks;
mod members;
mod polls;
mod strangers;
mod vm;
mod watch;

pub(crate) use bell::Bell;
pub(crate) use vm::Vm;
pub(crate) use watch::Pace;

use crate::error::{Cause, Error, Result};
use crate::native::{KernelSymbols, Libraries};
use crate::privileges::{Privilege, why_denied};
use crate::profile::{Heading, Measure, Origin, Profile, Sample, printable};
use crate::resolve::Stack;
use crate::runtime::{self, Tables};
use crate::sample::{Capacity, Raw, Sampler, Trigger, now_ns};
use crate::target::Target;
use crate::trace::{Event, Request, Totals, Tracer};
use blocks::{Blocks, LONGEST_PART, Part};
use polls::Polls;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use watch::Watch;

/// With no VM, a caller still gets its turn.
const IDLE_WAIT: Duration = Duration::from_secs(1);

/// Room for the unwind tables of libraries that are loaded later, 1 MiB, and for VMs that start later.
const SPARE_TABLE_CHUNKS: usize = 64;
const WATCHING: Capacity = Capacity { targets: 4, table_chunks: 192 };

/// How to record.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Samples for each second of CPU time.
    pub frequency: u32,
    /// An offset table to use in place of the built-in ones.
    pub offsets: Option<PathBuf>,
    /// Record where threads block, and for how long, in place of where they use a CPU.
    pub off_cpu: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { frequency: 99, offsets: None, off_cpu: false }
    }
}

/// Which VMs to record.
pub(crate) enum Scope {
    Pids(Vec<u32>),
    /// These processes and their descendants, present and future.
    Below(Vec<u32>),
    All,
}

/// What to record.
pub(crate) enum Mode {
    /// With this many samples for each second of CPU time.
    Cpu(u32),
    OffCpu(u32),
    Trace(Request),
}

/// A recording in progress. It only reads the VM, and leaves nothing behind when dropped.
pub struct Recorder {
    pub(crate) vms: Vec<Vm>,
    pub(crate) sampler: Sampler,
    pub(crate) profile: Profile,
    tables: Tables,
    watch: Option<Watch>,
    libraries: Libraries,
    kernel: KernelSymbols,
    blocks: Blocks,
    polls: Polls,
    tracer: Option<Tracer>,
    bell: Option<Bell>,
    /// How many VMs have been sampled, and how many were found that could not be.
    pub(crate) attached: u64,
    pub(crate) left_out: u64,
    start_ns: u64,
    /// By samplers that have been replaced.
    lost_before: u64,
    /// What the user should know, in lines.
    news: Vec<String>,
    /// Where records go as well, when the harness asks for them.
    pub(crate) kept: Option<Vec<Raw>>,
}

impl Recorder {
    /// Attaches to the VM with this process id, and starts sampling it.
    pub fn attach(pid: u32, options: &Options) -> Result<Self, Error> {
        let mode = if options.off_cpu { Mode::OffCpu } else { Mode::Cpu };
        Self::start(&Scope::Pids(vec![pid]), mode(options.frequency), options.offsets.as_deref())
    }

    pub(crate) fn start(scope: &Scope, mode: Mode, offsets: Option<&Path>) -> Result<Self> {
        let (tables, mut libraries, mut news) = (Tables::from_file(offsets)?, Libraries::default(), vec![]);
        let open = |pids: &[u32]| pids.iter().copied().map(Target::open).collect::<Result<Vec<_>>>();
        let (targets, watch) = match scope {
            Scope::Pids(pids) => (open(pids)?, None),
            Scope::Below(pids) => (Vec::new(), Some(Watch::new(Some(open(pids)?)))),
            Scope::All => (Vec::new(), Some(Watch::new(None))),
        };
        let mut vms = Vec::<Vm>::new();
        for target in targets {
            if vms.iter().all(|vm| vm.target.pid != target.pid) {
                let attached = runtime::attach(&target, &tables)?;
                vms.push(members::prepare(target, attached, vms.len() as u64, &mut news));
            }
        }

        // A probe has no kernel frames.
        let kernel = (!matches!(mode, Mode::Trace(_))).then(|| std::thread::spawn(KernelSymbols::load));
        vms.iter_mut().for_each(|vm| _ = vm.read_mappings(&mut libraries));
        let needed = Capacity { targets: vms.len(), table_chunks: libraries.chunks_used() + SPARE_TABLE_CHUNKS };
        let (trigger, measure, frequency, tracer) = match mode {
            Mode::Cpu(frequency) => (Trigger::Timer(frequency), Measure::Cpu, frequency, None),
            Mode::OffCpu(frequency) => (Trigger::LeavingCpu, Measure::Blocked, frequency, None),
            Mode::Trace(it) => {
                (Trigger::Probe(it.probe.hook(), it.least), it.probe.measure(), 1000, Some(Tracer::new(it)))
            }
        };
        let mut runtimes = Vec::from(beamsight_unwinder::Runtime::ALL);
        runtimes.retain(|&kind| watch.is_some() || vms.iter().any(|vm| vm.resolver.runtime.kind() == kind));
        let sampler = Sampler::load(trigger, if watch.is_some() { WATCHING } else { needed }, runtimes)?;
        let kernel = kernel.and_then(|thread| thread.join().ok()).unwrap_or_default();
        if kernel.is_empty() && tracer.is_none() {
            let why = why_denied(Privilege::KernelAddresses);
            news.push(format!("note: kernel frames have no names, since /proc/kallsyms hides its addresses: {why}"));
        }
        if let Err(why) = sampler.support.saved_registers {
            news.push(format!("note: samples in the kernel have no user stack, since {why}"));
        }

        let heading = Heading {
            measure,
            period_ns: 1_000_000_000 / u64::from(frequency.max(1)),
            start_unix_ns: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
            host: printable(&rustix::system::uname().nodename().to_string_lossy()),
        };
        let (profile, attached, start_ns) = (Profile::new(heading, true), vms.len() as u64, now_ns());
        let (blocks, lost_before, kept) = (Blocks::default(), 0, None);
        let mut recorder = Self {
            vms,
            sampler,
            polls: Polls::new(profile.heading.period_ns),
            profile,
            tables,
            watch,
            libraries,
            kernel,
            blocks,
            tracer,
            bell: None,
            attached,
            left_out: 0,
            start_ns,
            lost_before,
            news,
            kept,
        };
        recorder.start_sampler()?;
        recorder.arm(true)?;
        Ok(recorder)
    }

    /// Sets a trace's probes. Unless it is `strict`, a VM that cannot take them yet gets a note, and is tried again.
    fn arm(&mut self, strict: bool) -> Result<()> {
        let Some(tracer) = &mut self.tracer else { return Ok(()) };
        for vm in &mut self.vms {
            match tracer.arm(vm, &mut self.sampler) {
                Err(error) if strict || !matches!(error.cause(), Cause::Untraceable { .. }) && !vm.target.is_gone() => {
                    return Err(error);
                }
                Err(error) if !vm.target.is_gone() && tracer.is_news(vm, &error.to_string()) => {
                    self.news.push(format!("note: {error}; trying again as it runs"))
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Takes in samples for at most `limit`. Returns false once the VM has exited.
    ///
    /// Call it again without delay: code that is purged before its samples are taken in has no name.
    pub fn poll(&mut self, limit: Duration) -> Result<bool, Error> {
        let interval = self.vms.iter().map(Vm::longest_wait).min().unwrap_or(IDLE_WAIT);
        let timeout = limit.min(interval).min(self.watch.as_ref().map_or(interval, Watch::patience));
        let timeout = self.polls.patience().map_or(timeout, |patience| timeout.min(patience));
        let signals = self.vms.iter().map(|vm| vm.target.exit_signal()).chain(self.bell.iter().map(Bell::signal));
        self.sampler.wait(signals.collect(), timeout);
        self.bell.iter().for_each(Bell::silence);
        self.poll_hidden_waits();
        let before = self.profile.duration;
        self.drain();
        if before.as_nanos() / LONGEST_PART.as_nanos() < self.profile.duration.as_nanos() / LONGEST_PART.as_nanos() {
            self.enter_open_blocks(0..self.vms.len(), LONGEST_PART);
        }
        for index in (0..self.vms.len()).rev() {
            if self.vms[index].target.is_gone() {
                self.release(index);
            } else if self.vms[index].refresh(&mut self.libraries) {
                self.admit(index, false)?;
            }
        }
        self.hurry_outgrown_forks();
        let found = self.watch.as_mut().map(|watch| watch.look(&self.tables, &mut self.libraries));
        for found in found.unwrap_or_default() {
            match found {
                Ok((target, attached)) => self.add(target, attached)?,
                Err(error) => self.leave_out(error),
            }
        }
        self.arm(false)?;
        Ok(!self.vms.is_empty() || self.watch.as_ref().is_some_and(Watch::is_open))
    }

    /// Says whether more records may be waiting.
    fn drain(&mut self) -> bool {
        let (off_cpu, period_ns) = (self.sampler.trigger == Trigger::LeavingCpu, self.profile.heading.period_ns);
        let more = self.sampler.drain(|raw| {
            let Some(vm) = self.vms.iter_mut().find(|vm| vm.serial == raw.header.serial) else { return };
            let (mut stack, origin) = vm.resolve(&raw, &mut self.kernel, &mut self.profile.frames);
            if let Some(tracer) = &mut self.tracer {
                if let Some(event) =
                    tracer.event(&raw, vm, &mut stack.frames, &origin, &mut self.profile.frames, self.start_ns)
                {
                    add(&mut self.profile, stack, origin, event.time_ns, 1, event.value);
                }
            } else if off_cpu {
                self.blocks.begin(vm, &raw.header, stack, origin);
            } else {
                add(&mut self.profile, stack, origin, raw.header.time_ns.saturating_sub(self.start_ns), 1, period_ns);
            }
            if let Some(kept) = &mut self.kept {
                kept.push(raw);
            }
        });
        self.add_blocks();
        self.profile.duration = Duration::from_nanos(now_ns() - self.start_ns);
        more
    }

    /// Enters the blocks of these VMs that are still open, and have been for at least `shortest`.
    fn enter_open_blocks(&mut self, vms: Range<usize>, shortest: Duration) {
        if self.sampler.trigger == Trigger::LeavingCpu {
            let (now_ns, last) = (now_ns(), Vec::from_iter(self.sampler.last_blocks()));
            self.vms[vms].iter().for_each(|vm| self.blocks.catch_up(vm, &last, now_ns, shortest));
            self.add_blocks();
        }
    }

    fn add_blocks(&mut self) {
        let Profile { frames, estimates, .. } = &mut self.profile;
        let parts = self.polls.split_off_gvl_waits(std::mem::take(&mut self.blocks.parts), frames, estimates);
        self.add_parts(parts);
    }

    fn add_parts(&mut self, parts: Vec<Part>) {
        for Part { stack, origin, since_ns, length_ns, count } in parts {
            add(&mut self.profile, stack, origin, since_ns.saturating_sub(self.start_ns), count, length_ns);
        }
    }

    /// What ends a [`Self::poll`] at once.
    pub(crate) fn bell(&mut self) -> std::io::Result<Bell> {
        Ok(self.bell.insert(Bell::new()?).clone())
    }

    pub(crate) fn set_pace(&mut self, pace: Pace) {
        self.watch.iter_mut().for_each(|watch| watch.pace = pace);
    }

    /// Drops all samples and frames. Frames are numbered anew.
    pub(crate) fn forget_frames(&mut self) {
        self.vms.iter_mut().for_each(Vm::forget_frames);
        self.kernel.forget_frames();
        self.polls.forget_frames();
        self.profile.forget_samples();
        self.profile.frames = Default::default();
    }

    /// Brings the profile's count of lost samples up to date.
    pub(crate) fn count_lost(&mut self) {
        self.profile.lost = self.lost_before + self.sampler.lost();
    }

    /// What the user should know and has not been told yet.
    pub(crate) fn take_news(&mut self) -> Vec<String> {
        let notices = self.libraries.notices.drain(..).chain(self.sampler.notices.drain(..));
        self.news.drain(..).chain(notices.map(|notice| format!("note: {notice}"))).collect()
    }

    pub(crate) fn take_events(&mut self) -> Vec<Event> {
        self.tracer.as_mut().map(|tracer| std::mem::take(&mut tracer.events)).unwrap_or_default()
    }

    /// Stops a trace, and returns what the kernel counted.
    pub(crate) fn take_totals(&mut self) -> Vec<Totals> {
        self.stop_sampler();
        self.tracer.as_mut().map(Tracer::take_totals).unwrap_or_default()
    }

    /// Stops sampling, and returns all that was recorded.
    pub fn finish(self) -> Profile {
        self.into_parts().0
    }

    /// With the VMs that are still running.
    pub(crate) fn into_parts(mut self) -> (Profile, Vec<Target>) {
        self.stop_sampler();
        (self.profile, self.vms.into_iter().map(|vm| vm.target).collect())
    }
}

fn add(profile: &mut Profile, stack: Stack, origin: Origin, time_ns: u64, count: u64, weight: u64) {
    let (place, stop) = profile.place(&stack.frames, origin);
    profile.add(Sample { place, time_ns, count, weight }, stop.or(stack.stop));
}
