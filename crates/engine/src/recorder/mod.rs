//! One recording: attach, drain and resolve until told to stop, and hand over the profile.

mod blocks;
mod contention;
mod members;
mod polls;
mod waker;
mod windows;

pub use waker::Waker;

use crate::attached::AttachedVm;
use crate::discovery::{Discovery, ScanPolicy};
use crate::registry::Registry;
use crate::sampler::{Budget, Capacity, Hook, Sampler, Transport, Trigger};
use crate::trace::{Event, Request, Totals, Tracer};
use beamsight_native::{KernelSymbols, Libraries};
use beamsight_process::LiveProcess;
use beamsight_process::clock::now_ns;
use beamsight_process::{Error, ErrorKind, Result, Target};
use beamsight_process::{Privilege, why_denied};
use beamsight_profile::{Heading, Measure, Origin, Profile, Sample, overlap, printable};
use beamsight_runtime::Stack;
use blocks::{Blocks, LONGEST_PART, Part};
use polls::Polls;
use std::ops::Range;
use std::time::{Duration, SystemTime};
use windows::Windows;

/// With no VM, a caller still gets its turn.
const IDLE_WAIT: Duration = Duration::from_secs(1);

/// Within a budget, how soon the end of a window or of a pause is noticed.
const WINDOW_WAIT: Duration = Duration::from_millis(20);

/// Room for the unwind tables of libraries that are loaded later, 1 MiB, and for VMs that start later.
const SPARE_TABLE_CHUNKS: usize = 64;
const WATCHING: Capacity = Capacity { targets: 4, table_chunks: 192 };

/// Samples for each second of CPU time, unless the user says otherwise.
pub const DEFAULT_FREQUENCY: u32 = 99;

/// Which VMs to record.
pub enum Scope {
    Pids(Vec<u32>),
    /// These processes and their descendants, present and future.
    Below(Vec<u32>),
    All,
}

/// What to record.
pub enum Mode {
    /// With this many samples for each second of CPU time.
    Cpu(u32),
    OffCpu(u32, Budget),
    Trace(Request, Budget),
}

impl Mode {
    pub fn sampling(frequency: u32, off_cpu: bool, max_overhead: Option<f64>) -> Self {
        if off_cpu { Self::OffCpu(frequency, Budget::new(max_overhead)) } else { Self::Cpu(frequency) }
    }

    /// A timer needs none, since its frequency bounds its cost.
    pub fn budget(&self) -> Option<&Budget> {
        match self {
            Self::Cpu(_) => None,
            Self::OffCpu(_, budget) | Self::Trace(_, budget) => Some(budget),
        }
    }
}

/// A recording in progress. It only reads the VM, and leaves nothing behind when dropped.
pub struct Recorder {
    pub vms: Vec<AttachedVm>,
    pub sampler: Sampler,
    pub profile: Profile,
    registry: Registry,
    discovery: Option<Discovery>,
    libraries: Libraries,
    kernel: KernelSymbols,
    blocks: Blocks,
    polls: Polls,
    tracer: Option<Tracer>,
    budget: Option<Budget>,
    windows: Windows,
    waker: Option<Waker>,
    /// How many VMs have been sampled, and how many were found that could not be.
    pub attached: u64,
    pub left_out: u64,
    start_ns: u64,
    /// When sampling stopped, while it is stopped.
    stop_ns: Option<u64>,
    /// By samplers that have been replaced.
    lost_before: u64,
    /// How many forks have been seen and not yet mentioned, if forks get their probes late.
    late_forks: u64,
    /// What the user should know, in lines.
    messages: Vec<String>,
}

impl Recorder {
    /// Attaches to the VMs that are running, and starts sampling them.
    pub fn start(scope: &Scope, mode: Mode, registry: Registry, transport: Transport) -> Result<Self> {
        let (mut libraries, mut messages) = (Libraries::default(), Vec::new());
        let open = |pids: &[u32]| pids.iter().copied().map(LiveProcess::open).collect::<Result<Vec<_>>>();
        let (targets, mut discovery) = match scope {
            Scope::Pids(pids) => (open(pids)?, None),
            Scope::Below(pids) => (Vec::new(), Some(Discovery::new(registry.clone(), Some(open(pids)?)))),
            Scope::All => (Vec::new(), Some(Discovery::new(registry.clone(), None))),
        };
        let mut vms = Vec::<AttachedVm>::new();
        for mut target in targets {
            if vms.iter().all(|vm| vm.target.pid != target.pid) {
                let attached = registry.attach(&mut target)?;
                vms.push(members::prepare(target, attached, vms.len() as u64, &mut messages));
            }
        }
        // VMs that are running already are attached now, so that the time this takes is no part of the recording.
        let mut refusals = Vec::new();
        for found in discovery.iter_mut().flat_map(|discovery| discovery.find_running(&mut libraries)) {
            match found {
                Ok((target, attached)) => vms.push(members::prepare(target, attached, vms.len() as u64, &mut messages)),
                Err(error) => refusals.push(error),
            }
        }
        messages.extend(vms.iter().filter(|_| discovery.is_some()).map(members::announcement));

        // A probe has no kernel frames.
        let kernel = (!matches!(mode, Mode::Trace(..))).then(|| std::thread::spawn(KernelSymbols::load));
        vms.iter_mut().for_each(|vm| _ = vm.read_mappings(&mut libraries));
        let needed = Capacity { targets: vms.len(), table_chunks: libraries.chunks_used() + SPARE_TABLE_CHUNKS };
        let budget = mode.budget().cloned();
        let (trigger, measure, frequency, tracer) = match mode {
            Mode::Cpu(frequency) => (Trigger::Timer(frequency), Measure::Cpu, frequency, None),
            Mode::OffCpu(frequency, _) => (Trigger::LeavingCpu, Measure::Blocked, frequency, None),
            Mode::Trace(it, _) => {
                (Trigger::Probe(Hook::of(&it.probe), it.least), it.probe.measure(), 1000, Some(Tracer::new(it)))
            }
        };
        let mut walks = Vec::from_iter(registry.infos().map(|info| info.walk));
        walks.retain(|&walk| discovery.is_some() || vms.iter().any(|vm| vm.symbolizer.vm.info().walk == walk));
        let least = if discovery.is_some() { WATCHING } else { needed };
        let capacity = Capacity {
            targets: needed.targets.max(least.targets),
            table_chunks: needed.table_chunks.max(least.table_chunks),
        };
        let mut sampler = Sampler::load(trigger, capacity, walks, transport)?;
        sampler.upload(libraries.chunks_from(0))?;
        let kernel = kernel.and_then(|thread| thread.join().ok()).unwrap_or_default();
        if kernel.is_empty() && tracer.is_none() {
            let why = why_denied(Privilege::KernelAddresses);
            messages
                .push(format!("note: kernel frames have no names, since /proc/kallsyms hides its addresses: {why}"));
        }
        if let Err(why) = sampler.support.saved_registers {
            messages.push(format!("note: samples in the kernel have no user stack, since {why}"));
        }

        let heading = Heading {
            measure,
            period_ns: 1_000_000_000 / u64::from(frequency.max(1)),
            start_unix_ns: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
            host: printable(&rustix::system::uname().nodename().to_string_lossy()),
        };
        let (profile, attached, start_ns) = (Profile::new(heading, true), vms.len() as u64, now_ns());
        let (blocks, lost_before) = (Blocks::default(), 0);
        let mut recorder = Self {
            vms,
            sampler,
            polls: Polls::new(profile.heading.period_ns),
            profile,
            registry,
            discovery,
            libraries,
            kernel,
            blocks,
            tracer,
            budget,
            windows: Windows::default(),
            waker: None,
            attached,
            left_out: 0,
            start_ns,
            stop_ns: None,
            lost_before,
            late_forks: 0,
            messages,
        };
        recorder.follow_contention();
        recorder.start_sampler(Self::admit)?;
        refusals.into_iter().for_each(|why| recorder.leave_out(why));
        recorder.arm(recorder.discovery.is_none())?;
        // Setting probes takes a while, which is no part of the recording.
        if recorder.budget.is_some() {
            recorder.restart_clock();
        }
        recorder.open_window()?;
        Ok(recorder)
    }

    /// Whether a VM has been found that is not ready to be sampled yet. That lasts for a few seconds at most.
    pub fn is_attaching(&self) -> bool {
        self.discovery.as_ref().is_some_and(Discovery::has_starting_vms)
    }

    /// See [`Tracer::failure`].
    pub fn trace_failure(&self) -> Option<&str> {
        self.tracer.as_ref()?.failure()
    }

    /// Makes the recording start now. For one that has no sample yet.
    pub fn restart_clock(&mut self) {
        let now = now_ns();
        self.profile.heading.start_unix_ns += now - self.start_ns;
        (self.start_ns, self.profile.duration) = (now, Duration::ZERO);
    }

    /// Sets a trace's probes. Unless it is `strict`, a VM that cannot take them yet gets a note, and is tried again.
    fn arm(&mut self, strict: bool) -> Result<()> {
        if !strict && !self.sampler.takes_probes() {
            return Ok(());
        }
        for index in 0..self.vms.len() {
            let Some(tracer) = &mut self.tracer else { break };
            match tracer.arm(&mut self.vms[index], &mut self.sampler) {
                Err(error) if !strict => self.go_on_without_probes(index, error)?,
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// A probe could not be set in a VM. Where VMs come and go and others have taken theirs, that costs only this one.
    fn go_on_without_probes(&mut self, index: usize, error: Error) -> Result<()> {
        let vm = &self.vms[index];
        let Some(tracer) = self.tracer.as_mut().filter(|_| !vm.target.is_gone()) else { return Ok(()) };
        if error.kind() != ErrorKind::Untraceable {
            if self.discovery.is_none() || !tracer.has_probed {
                return Err(error);
            }
            tracer.retry_later(vm.serial, &mut self.sampler);
        }
        if tracer.is_new_message(vm, &error.to_string()) {
            self.messages.push(format!("note: {error}; trying again as it runs"));
        }
        Ok(())
    }

    /// Takes in samples for at most `limit`. Returns false once the VM has exited.
    ///
    /// Call it again without delay: code that is purged before its samples are taken in has no name.
    pub fn poll(&mut self, limit: Duration) -> Result<bool, Error> {
        let interval = self.vms.iter().map(AttachedVm::longest_wait).min().unwrap_or(IDLE_WAIT);
        let timeout = limit.min(interval).min(self.discovery.as_ref().map_or(interval, Discovery::time_until_due));
        let timeout = self.polls.time_until_due().map_or(timeout, |patience| timeout.min(patience));
        let timeout = if self.budget.is_some() { timeout.min(WINDOW_WAIT) } else { timeout };
        let timeout = timeout.min(self.tracer.as_ref().map_or(timeout, Tracer::time_to_sweep));
        let signals = self.vms.iter().map(|vm| vm.target.exit_signal()).chain(self.waker.iter().map(Waker::signal));
        self.sampler.wait(signals.collect(), timeout);
        self.waker.iter().for_each(Waker::reset);
        self.poll_hidden_waits();
        let before = self.profile.duration;
        if !self.drain() {
            self.sweep_open_calls();
        }
        self.follow_windows()?;
        if before.as_nanos() / LONGEST_PART.as_nanos() < self.profile.duration.as_nanos() / LONGEST_PART.as_nanos() {
            self.enter_open_blocks(0..self.vms.len(), LONGEST_PART);
        }
        for index in (0..self.vms.len()).rev() {
            if self.vms[index].target.is_gone() {
                self.release(index)?;
            } else if self.vms[index].refresh(&mut self.libraries) {
                self.admit(index, false)?;
            }
        }
        self.hurry_outgrown_forks();
        let found = self.discovery.as_mut().map(|discovery| discovery.look(&mut self.libraries));
        for found in found.unwrap_or_default() {
            match found {
                Ok((target, attached)) => self.add(target, attached)?,
                Err(error) => self.leave_out(error),
            }
        }
        self.arm(false)?;
        Ok(!self.vms.is_empty() || self.discovery.as_ref().is_some_and(Discovery::is_open))
    }

    /// Says whether more records may be waiting.
    fn drain(&mut self) -> bool {
        let (off_cpu, period_ns) = (self.sampler.trigger == Trigger::LeavingCpu, self.profile.heading.period_ns);
        let more = self.sampler.drain(|raw| {
            let Some(vm) = self.vms.iter_mut().find(|vm| vm.serial == raw.header.serial) else { return };
            let (stack, origin) = vm.resolve(&raw, &mut self.kernel, &mut self.profile.frames);
            if let Some(tracer) = &mut self.tracer {
                let event = tracer.event(&raw, vm, stack.frames, origin, &mut self.profile.frames, self.start_ns);
                event.into_iter().for_each(|event| event.add_to(&mut self.profile, stack.stop));
            } else if off_cpu {
                self.blocks.begin(vm, &raw.header, stack, origin);
            } else {
                add(&mut self.profile, stack, origin, raw.header.time_ns.saturating_sub(self.start_ns), 1, period_ns);
            }
        });
        self.add_blocks();
        // The probes are out from the deadline on, however long it takes until that is noticed here.
        let deadline_ns = self.budget.as_ref().and_then(|budget| budget.control.deadline_ns()).unwrap_or(u64::MAX);
        self.profile.duration =
            Duration::from_nanos(self.stop_ns.unwrap_or_else(now_ns).min(deadline_ns).saturating_sub(self.start_ns));
        more
    }

    /// All records that were waiting must have been taken in.
    fn sweep_open_calls(&mut self) {
        // After the end, the calls that were open then are reported as such.
        let goes_on = self.budget.as_ref().is_some_and(|budget| !budget.control.has_ended(now_ns()));
        if let Some(tracer) = self.tracer.as_mut().filter(|_| goes_on) {
            let Self { vms, sampler, libraries, profile, start_ns, .. } = self;
            let events = tracer.sweep(vms, sampler, libraries, &mut profile.frames, *start_ns);
            events.iter().for_each(|event| event.add_to(profile, None));
        }
    }

    /// Enters the blocks of these VMs that are still open, and have been for at least `shortest`.
    fn enter_open_blocks(&mut self, vms: Range<usize>, shortest: Duration) {
        // The clock is read first, so that the time is within the window.
        let until_ns = now_ns();
        if self.sampler.window_since_ns().is_some() {
            self.enter_blocks_until(vms, shortest, until_ns);
        }
    }

    fn enter_blocks_until(&mut self, vms: Range<usize>, shortest: Duration, until_ns: u64) {
        if self.sampler.trigger == Trigger::LeavingCpu {
            let last = self.blocks.read_last(&self.vms[vms.clone()], &self.sampler);
            self.vms[vms].iter().for_each(|vm| self.blocks.catch_up(vm, &last, until_ns, shortest));
            self.add_blocks();
        }
    }

    /// No event will report the threads that are blocked when a VM comes to be recorded, or when a window opens.
    fn inherit_blocks(&mut self, index: usize) {
        if self.sampler.trigger == Trigger::LeavingCpu && self.sampler.window_since_ns().is_some() {
            let (vm, since_ns) = (&mut self.vms[index], now_ns());
            let threads = vm.blocked_stacks(&self.libraries, &mut self.profile.frames);
            self.blocks.inherit(vm, threads, since_ns);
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
    pub fn waker(&mut self) -> std::io::Result<Waker> {
        Ok(self.waker.insert(Waker::new()?).clone())
    }

    pub fn set_scan_policy(&mut self, policy: ScanPolicy) {
        self.discovery.iter_mut().for_each(|discovery| discovery.policy = policy);
    }

    /// Drops all samples and frames. Frames are numbered anew.
    pub fn forget_frames(&mut self) {
        self.vms.iter_mut().for_each(AttachedVm::forget_frames);
        self.kernel.forget_frames();
        self.polls.forget_frames();
        self.profile.forget_samples();
        self.profile.frames = Default::default();
    }

    /// Brings up to date what the profile says is missing from it: lost samples, and time that was not traced.
    pub fn count_lost(&mut self) {
        self.profile.lost = self.lost_before + self.sampler.lost();
        self.profile.coverage = self.coverage();
    }

    /// What the user should know and has not been told yet.
    pub fn take_messages(&mut self) -> Vec<String> {
        let notices = self.libraries.notices.drain(..).chain(self.sampler.notices.drain(..));
        self.messages.drain(..).chain(notices.map(|notice| format!("note: {notice}"))).collect()
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        self.tracer.as_mut().map(|tracer| std::mem::take(&mut tracer.events)).unwrap_or_default()
    }

    /// Stops a trace, and returns what the kernel counted.
    pub fn take_totals(&mut self) -> Vec<Totals> {
        self.stop_sampler();
        let (mut all, windows) = (self.tracer.as_mut().map(Tracer::take_totals).unwrap_or_default(), self.windows());
        for totals in &mut all {
            let from_start =
                |span: &Range<u64>| span.start.saturating_sub(self.start_ns)..span.end.saturating_sub(self.start_ns);
            totals.spans = overlap(&Vec::from_iter(totals.spans.iter().map(from_start)), &windows);
        }
        all
    }

    /// Stops sampling. Returns all that was recorded, and the VMs that are still running.
    pub fn into_parts(mut self) -> (Profile, Vec<LiveProcess>) {
        self.stop_sampler();
        (self.profile, self.vms.into_iter().map(|vm| vm.target).collect())
    }
}

fn add(profile: &mut Profile, stack: Stack, origin: Origin, time_ns: u64, count: u64, weight: u64) {
    let (place, stop) = profile.place(&stack.frames, origin);
    profile.add(Sample { place, time_ns, count, weight }, stop.or(stack.stop));
}
