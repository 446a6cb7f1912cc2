//! The start of a recording, from a list of pids to a sampler that is running.

use super::blocks::Blocks;
use super::hidden_waits::HiddenWaits;
use super::members::{announcement, prepare};
use super::windows::Windows;
use super::{Method, Mode, Recorder, SampleSource, Scope};
use crate::attached::AttachedVm;
use crate::discovery::{Discovery, FoundVm};
use crate::ptrace::PtraceSampler;
use crate::registry::Registry;
use crate::sampler::{Capacity, KernelNames, Sampler, Transport, USUAL_TABLE_CHUNKS, refusal_of_ebpf};
use crate::trace::Tracer;
use beamsight_native::{Kallsyms, KernelSymbols, Libraries};
use beamsight_process::clock::now_ns;
use beamsight_process::{Error, ErrorKind, LiveProcess, Privilege, Result, why_denied};
use beamsight_profile::{Heading, Profile, printable};
use beamsight_unwinder::WalkKind;
use std::panic::resume_unwind;
use std::time::SystemTime;

/// Room for the unwind tables of libraries that are loaded later: 1 MiB.
const SPARE_TABLE_CHUNKS: usize = 64;

/// The least capacity of a sampler when more VMs may be discovered, so that the first few need no larger one.
const LEAST_CAPACITY_WITH_DISCOVERY: Capacity = Capacity { targets: 4, table_chunks: 192 };

impl Recorder {
    /// Attaches to the VMs that are running, and starts recording them.
    pub fn start(scope: &Scope, mode: Mode, registry: Registry, method: Method) -> Result<Self> {
        let libraries =
            if matches!(mode, Mode::LeanCpu(_)) { Libraries::with_only_small_dwarf() } else { Libraries::default() };
        let mut initial = InitialVms { libraries, ..InitialVms::default() };
        let (sampler, kernel) = match method {
            Method::Ebpf(transport) => initial.attach_with_ebpf(scope, &mode, &registry, transport)?,
            Method::Ptrace(_) if mode.budget().is_some() => {
                return Err(Error::new(ErrorKind::Other, "only eBPF can trace, or see threads block"));
            }
            Method::Ptrace(control) => {
                initial.attach(scope, &registry)?;
                initial.read_native_code();
                (SampleSource::Ptrace(PtraceSampler::new(mode.period_ns(), control)?), KernelSymbols::default())
            }
        };

        let refusals = std::mem::take(&mut initial.refusals);
        let mut recorder = Self::new(initial, &mode, registry, sampler, kernel);
        recorder.mention_kernel_limits();
        recorder.update_cpu_share();
        recorder.start_sampler(Self::admit)?;
        for why in refusals {
            recorder.leave_out(why);
        }
        if recorder.discovery.is_none() {
            recorder.arm_or_fail()?;
        } else {
            recorder.arm_where_possible()?;
        }
        if let Mode::Wall(_, options) = mode {
            recorder.start_wall(options)?;
            while recorder.sampler.drain(|_| ()) {}
        }
        // Setting probes takes a while, as does a first look at every process. That is no part of the recording.
        if recorder.budget.is_some() || recorder.wall.is_some() {
            recorder.restart_clock();
        }
        recorder.open_window()?;
        tracing::debug!(vms = recorder.vms.len(), "the recording has begun");
        Ok(recorder)
    }

    fn new(initial: InitialVms, mode: &Mode, registry: Registry, sampler: SampleSource, kernel: KernelSymbols) -> Self {
        let heading = Heading {
            measure: mode.measure(),
            period_ns: mode.period_ns(),
            start_unix_ns: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
            host: printable(&rustix::system::uname().nodename().to_string_lossy()),
        };
        Self {
            attached: initial.vms.len() as u64,
            vms: initial.vms,
            sampler,
            profile: Profile::new(heading, true),
            registry,
            discovery: initial.discovery,
            libraries: initial.libraries,
            kernel,
            blocks: Blocks::default(),
            hidden_waits: HiddenWaits::new(mode.period_ns()),
            wall: None,
            tracer: mode.trace_request().cloned().map(Tracer::new),
            budget: mode.budget().cloned(),
            windows: Windows::default(),
            waker: None,
            left_out: 0,
            start_ns: now_ns(),
            stop_ns: None,
            lost_by_earlier_samplers: 0,
            late_forks: 0,
            messages: initial.messages,
        }
    }

    /// Tells the user what the profile will lack on this kernel, or with our privileges.
    fn mention_kernel_limits(&mut self) {
        let Some(sampler) = self.sampler.ebpf() else { return };
        if self.kernel.is_empty() && self.tracer.is_none() {
            let why = why_denied(Privilege::KernelAddresses);
            self.messages
                .push(format!("note: kernel frames have no names, since /proc/kallsyms hides its addresses: {why}"));
        }
        if let Err(why) = sampler.support.saved_registers {
            self.messages.push(format!("note: samples in the kernel have no user stack, since {why}"));
        }
    }
}

/// What a sampler for `scope` will probably need, as far as that shows before attaching. `None` if it does not show.
fn likely_needs(scope: &Scope, registry: &Registry) -> Option<(Capacity, Vec<WalkKind>)> {
    let Scope::Pids(pids) = scope else { return None };
    let [pid] = pids[..] else { return None };
    let walk = registry.detect_process(pid)?.info().walk;
    Some((Capacity { targets: 1, table_chunks: USUAL_TABLE_CHUNKS }, vec![walk]))
}

/// The VMs that are running when a recording starts. They are attached to before the sampler is started, so that it can
/// be made large enough for them, and so that the time this takes is no part of the recording.
#[derive(Default)]
struct InitialVms {
    vms: Vec<AttachedVm>,
    discovery: Option<Discovery>,
    libraries: Libraries,
    /// Why each other VM that discovery found cannot be recorded.
    refusals: Vec<Error>,
    messages: Vec<String>,
}

impl InitialVms {
    fn attach_with_ebpf(
        &mut self,
        scope: &Scope,
        mode: &Mode,
        registry: &Registry,
        transport: Transport,
    ) -> Result<(SampleSource, KernelSymbols)> {
        // The programs load while the VMs are attached to, and their unwind tables are made. Each takes tens of ms.
        let trigger = mode.trigger();
        let early_load = likely_needs(scope, registry)
            .map(|(capacity, walks)| std::thread::spawn(move || Sampler::load(trigger, capacity, walks, transport)));
        let attached = self.attach(scope, registry);
        // A probe's records have no kernel frames.
        let has_kernel_frames = attached.is_ok() && mode.trace_request().is_none();
        let listing = (has_kernel_frames && !KernelNames::are_offered()).then(|| std::thread::spawn(Kallsyms::load));
        self.read_native_code();
        let early = early_load.map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
        attached?;

        let (capacity, walks) = (self.capacity(), self.walks(registry));
        let fits = |early: &Sampler| {
            early.capacity.table_chunks >= self.libraries.chunks_used()
                && early.capacity.targets >= capacity.targets
                && walks.iter().all(|walk| early.walks.contains(walk))
        };
        let mut sampler = match early.transpose().map_err(refusal_of_ebpf)?.filter(fits) {
            Some(early) => early,
            None => Sampler::load(trigger, capacity, walks, transport).map_err(refusal_of_ebpf)?,
        };
        sampler.upload(self.libraries.chunks_from(0))?;
        let kernel = match listing {
            Some(thread) => KernelSymbols::Listed(thread.join().unwrap_or_default().into()),
            None if !has_kernel_frames => KernelSymbols::default(),
            None => match sampler.kernel_names() {
                Some(mut names) => KernelSymbols::on_demand(Box::new(move |address| names.name(address))),
                None => KernelSymbols::Listed(Kallsyms::load().into()),
            },
        };
        Ok((SampleSource::Ebpf(sampler.into()), kernel))
    }

    fn attach(&mut self, scope: &Scope, registry: &Registry) -> Result<()> {
        let open = |pids: &[u32]| pids.iter().copied().map(LiveProcess::open).collect::<Result<Vec<_>>>();
        match scope {
            Scope::Pids(pids) => self.attach_to_each(open(pids)?, registry)?,
            Scope::Below(pids) => self.discover(Discovery::new(registry.clone(), Some(open(pids)?))),
            Scope::All => self.discover(Discovery::new(registry.clone(), None)),
        }
        Ok(())
    }

    /// The user has named these processes, so failing to attach to any of them is an error.
    fn attach_to_each(&mut self, targets: Vec<LiveProcess>, registry: &Registry) -> Result<()> {
        for mut target in targets {
            let is_repeated = self.vms.iter().any(|vm| vm.target.pid == target.pid);
            if !is_repeated {
                let vm = registry.attach(&mut target)?;
                self.add(FoundVm { target, vm });
            }
        }
        Ok(())
    }

    fn discover(&mut self, mut discovery: Discovery) {
        for found in discovery.find_running(&mut self.libraries) {
            match found {
                Ok(found) => self.add(found),
                Err(error) => self.refusals.push(error),
            }
        }
        self.messages.extend(self.vms.iter().map(announcement));
        self.discovery = Some(discovery);
    }

    fn add(&mut self, found: FoundVm) {
        let serial = self.vms.len() as u64;
        self.vms.push(prepare(found, serial, &mut self.messages));
    }

    /// Reads each VM's mappings, makes the unwind tables of the files in them, and reads their DWARF.
    fn read_native_code(&mut self) {
        for vm in &mut self.vms {
            vm.read_mappings(&mut self.libraries);
            vm.symbolizer.native.read_debug_info_ahead();
        }
    }

    fn capacity(&self) -> Capacity {
        let mut capacity =
            Capacity { targets: self.vms.len(), table_chunks: self.libraries.chunks_used() + SPARE_TABLE_CHUNKS };
        if self.discovery.is_some() {
            capacity.targets = capacity.targets.max(LEAST_CAPACITY_WITH_DISCOVERY.targets);
            capacity.table_chunks = capacity.table_chunks.max(LEAST_CAPACITY_WITH_DISCOVERY.table_chunks);
        }
        capacity
    }

    /// The walks whose programs must be loaded: those of the VMs at hand, or of every runtime if more VMs may come.
    fn walks(&self, registry: &Registry) -> Vec<WalkKind> {
        let is_in_use = |walk| self.vms.iter().any(|vm| vm.symbolizer.vm.info().walk == walk);
        registry.infos().map(|info| info.walk).filter(|&walk| self.discovery.is_some() || is_in_use(walk)).collect()
    }
}
