//! The compiled eBPF object: creates its maps, and loads and attaches its programs by name.

use super::budget::Link;
use super::error::SamplerError;
use super::patches::{make_ring_buffer, rename_steps};
use super::uprobe_links::{self, LinkLoader};
use super::{Hook, Transport, UPDATE};
use aya::maps::{Array, Map, MapData, MapError, MapType};
use aya::programs::raw_trace_point::RawTracePointLink;
use aya::programs::uprobe::{UProbeAttachLocation, UProbeScope};
use aya::programs::{PerfEvent, Program, ProgramError, ProgramFd, RawTracePoint, UProbe};
use aya::{Ebpf, EbpfLoader};
use beamsight_process::{Failed, Privilege, ProcessError, Result};
use beamsight_unwinder::Step;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::num::NonZero;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{LazyLock, Mutex, PoisonError};

/// Built by `cargo xtask ebpf`.
pub(super) const OBJECT: &[u8] = include_bytes!("unwinder.bpf.o");

/// The program that a timer or a context switch runs. It begins a walk if the running thread is a target's.
pub(super) const ENTRY: &str = if cfg!(target_arch = "aarch64") { "sample_aarch64" } else { "sample_x86_64" };
/// The program by which a target enters its own id in the kernel's map, when we are in a PID namespace.
pub(super) const REGISTER: &str = if cfg!(target_arch = "aarch64") { "register_aarch64" } else { "register_x86_64" };

/// All samplers share one loader, so that [`skip_kernel_btf`] can make it at the start of the program.
static LOADER: LazyLock<Mutex<EbpfLoader<'static>>> = LazyLock::new(|| {
    let mut loader = EbpfLoader::new();
    loader.btf(None);
    Mutex::new(loader)
});

/// Keeps aya from reading the kernel's BTF, which takes 16 MiB and which our programs do not need.
///
/// In aya 0.14 the only constructor, `EbpfLoader::new`, reads `/sys/kernel/btf/vmlinux` at once, and `btf(None)` can
/// only drop the result. It does ignore a failure, so this makes the loader while the limit on descriptors is 0. No
/// other thread may be running, since it could not open files either. Calling this is optional.
///
/// From 0.15 aya reads the BTF only for an object that needs it, so this function can go with that upgrade. That
/// release needs Rust 1.98.
pub fn skip_kernel_btf() {
    let files = getrlimit(Resource::Nofile);
    let lowered = setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..files });
    LazyLock::force(&LOADER);
    let restored = setrlimit(Resource::Nofile, files);
    if let Err(error) = lowered.and(restored) {
        tracing::debug!(%error, "cannot change the limit on descriptors");
    }
}

/// Before Linux 5.11, maps count against the limit on locked memory, even for root. This raises it to the hard limit,
/// and then lifts that too if we may. If it is still too low, creating the maps fails, and that error names it.
fn raise_memlock_limit() {
    for limit in [getrlimit(Resource::Memlock).maximum, None] {
        if let Err(error) = setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }) {
            tracing::debug!(?limit, %error, "cannot raise the limit on locked memory");
        }
    }
}

/// Wraps a map value whose type comes from the unwinder. That crate does not know aya, so it cannot implement `Pod`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Plain<T>(pub T);

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: the type is `repr(C)` and holds only integers, with no padding between them. `WalkConfig` also has
        // an enum, for which not every bit pattern is valid, but a config is only written to a map and never read back.
        unsafe impl aya::Pod for Plain<$type> {}
    )*};
}
plain!(
    beamsight_unwinder::WalkConfig,
    beamsight_unwinder::record::Block,
    beamsight_unwinder::budget::Gate,
    beamsight_unwinder::budget::Meter,
    beamsight_unwinder::probe::Pending,
    beamsight_unwinder::probe::Point,
    beamsight_unwinder::probe::Tally,
    beamsight_unwinder::interface::Settings,
    beamsight_unwinder::interface::TaskProbe
);

/// One instance of the object in the kernel. Its maps exist from the start, and each program is loaded on demand.
pub(super) struct BpfObject {
    ebpf: Ebpf,
    /// Whether records come through a ring buffer, as opposed to perf buffers.
    pub has_ring_buffer: bool,
    /// The table of tail calls. It is kept because the kernel empties such a table when its last descriptor is closed.
    steps: Option<Array<MapData, i32>>,
    /// See [`Self::keep_on_tracepoint`].
    tracepoints: Vec<RawTracePointLink>,
    /// Set in a trace with uprobes, on a kernel that has [`uprobe_links`]. It then loads the probe's programs in place
    /// of aya.
    link_loader: Option<LinkLoader>,
}

impl BpfObject {
    /// Creates the maps. `sizes` gives the number of entries of each map that it names, `hook` is that of a trace, and
    /// `ring_bytes` is the size of the ring buffer if one is used.
    pub fn open(
        sizes: &[(&'static str, u32)],
        hook: Option<Hook>,
        transport: Transport,
        ring_bytes: u32,
    ) -> Result<Self> {
        raise_memlock_limit();
        let has_ring_buffer = aya::sys::is_map_supported(MapType::RingBuf).or_denied("use eBPF", Privilege::Bpf)?;
        let has_ring_buffer = has_ring_buffer && transport == Transport::Best;
        let mut bytes = OBJECT.to_vec();
        if has_ring_buffer {
            make_ring_buffer(&mut bytes, ring_bytes).expect("a test checks that the object has this map");
        }
        if let Some(section) = hook.and_then(Hook::section) {
            rename_steps(&mut bytes, section).expect("a test checks that the object has this section");
        }
        let mut loader = LOADER.lock().unwrap_or_else(PoisonError::into_inner);
        for &(map, size) in sizes {
            loader.map_max_entries(map, size);
        }
        let ebpf = loader.load(&bytes).or_denied("create eBPF maps", Privilege::Bpf)?;
        tracing::debug!(has_ring_buffer, ring_bytes, ?sizes, "created the eBPF maps");
        let mut link_loader = None;
        if hook == Some(Hook::Uprobe) && uprobe_links::are_usable() {
            tracing::debug!("uprobes will be set through uprobe_multi links");
            let maps = ebpf.maps().filter_map(|(name, map)| Some((name, descriptor(map)?))).collect();
            link_loader = Some(LinkLoader::new(&bytes, &maps).or_cannot("load an eBPF program")?);
        }
        Ok(Self { ebpf, has_ring_buffer, steps: None, tracepoints: Vec::new(), link_loader })
    }

    pub fn map(&mut self, name: &str) -> &mut Map {
        self.ebpf.map_mut(name).expect("the object has each map")
    }

    /// Moves a map out of the object. The caller must keep it until every program that uses it has been loaded.
    pub fn take_map<M: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> Result<M> {
        self.ebpf
            .take_map(name)
            .expect("the object has each map, and each is taken once")
            .try_into()
            .or_cannot("open an eBPF map")
    }

    pub fn program(&mut self, name: &str) -> &mut Program {
        self.ebpf.program_mut(name).expect("the object has each program")
    }

    /// A program for perf events. It is loaded if it has not been yet.
    pub fn perf_program(&mut self, name: &'static str) -> Result<&mut PerfEvent> {
        let program: &mut PerfEvent = self.program(name).try_into().or_cannot("load an eBPF program")?;
        check_load(name, program.load()).map(|()| program)
    }

    /// Loads a program of any type through aya, unless it is loaded already.
    pub fn load(&mut self, name: &'static str) -> Result<&ProgramFd> {
        let program = self.program(name);
        let result = match program {
            Program::UProbe(program) => program.load(),
            Program::RawTracePoint(program) => program.load(),
            other => <&mut PerfEvent>::try_from(other).and_then(PerfEvent::load),
        };
        check_load(name, result)?;
        self.program(name).fd().or_cannot("load an eBPF program")
    }

    /// Loads a program that a probe runs, or a step of a walk.
    pub fn load_for_hook(&mut self, name: &'static str) -> Result<BorrowedFd<'_>> {
        let Some(link_loader) = &mut self.link_loader else { return self.load(name).map(AsFd::as_fd) };
        if let Err(error) = link_loader.load(name) {
            tracing::debug!(program = name, %error, "cannot load an eBPF program for a uprobe_multi link");
            // Our loader does not ask for the verifier's log. If the verifier is what refuses, aya's error has that
            // log.
            self.load(name)?;
            return Err(error).or_denied("load an eBPF program", Privilege::Bpf);
        }
        Ok(self.link_loader.as_ref().and_then(|loader| loader.get(name)).expect("it has just been loaded"))
    }

    /// Sets a uprobe at `offset` in the file at `path`, for the process `pid` only. It runs the program `name`, which
    /// must have been loaded.
    pub fn uprobe(&mut self, name: &'static str, path: &str, offset: u64, pid: u32) -> Result<Link> {
        const SET: &str = "set a uprobe (CONFIG_UPROBE_EVENTS)";
        if let Some(program) = self.link_loader.as_ref().and_then(|loader| loader.get(name)) {
            return uprobe_links::attach(program, path, offset, pid).map(Link::new).or_denied(SET, Privilege::Bpf);
        }
        let program: &mut UProbe = self.program(name).try_into().or_cannot(SET)?;
        let scope = UProbeScope::OneProcess(NonZero::new(pid).ok_or(ProcessError::NoSuchProcess(0))?);
        let link = program.attach(UProbeAttachLocation::AbsoluteOffset(offset), path, scope);
        let link = program.take_link(link.or_denied(SET, Privilege::Uprobes)?).or_cannot(SET)?;
        Ok(Link { lingers: true, ..Link::new(link) })
    }

    /// Loads the program `name`, and runs it on `tracepoint` until the link is dropped.
    pub fn tracepoint_link(&mut self, name: &'static str, tracepoint: &str) -> Result<RawTracePointLink> {
        const ATTACH: &str = "attach to a tracepoint";
        let program: &mut RawTracePoint = self.program(name).try_into().or_cannot(ATTACH)?;
        check_load(name, program.load())?;
        let link = program.attach(tracepoint).or_denied(ATTACH, Privilege::Bpf)?;
        program.take_link(link).or_cannot(ATTACH)
    }

    /// Like [`Self::tracepoint_link`], for as long as the object lives.
    pub fn keep_on_tracepoint(&mut self, name: &'static str, tracepoint: &str) -> Result<()> {
        let link = self.tracepoint_link(name, tracepoint)?;
        self.tracepoints.push(link);
        tracing::debug!(program = name, tracepoint, "attached to a tracepoint");
        Ok(())
    }

    /// Loads the programs for the runtimes' steps of a walk, and for the two steps that every walk has. It enters each
    /// in the table through which they tail-call each other.
    pub fn load_steps(&mut self, runtime_steps: &[Step]) -> Result<()> {
        let emit = if self.has_ring_buffer { "emit_ring_buffer" } else { "emit_perf_buffer" };
        // aya's `ProgramArray` takes only programs that aya has loaded, so the table is written as a plain array of
        // descriptors.
        let Some(Map::ProgramArray(steps)) = self.ebpf.take_map("STEPS") else {
            unreachable!("the object has this map")
        };
        let mut steps = Array::try_from(Map::Array(steps)).or_cannot("open an eBPF map")?;
        for &step in runtime_steps.iter().chain(&[Step::Native, Step::Emit]) {
            let name = step.program().unwrap_or(emit);
            steps.set(step as u32, self.load_for_hook(name)?.as_raw_fd(), 0).or_cannot(UPDATE)?;
        }
        self.steps = Some(steps);
        Ok(())
    }
}

/// The descriptor of `map`. This covers each type of map that our object has.
fn descriptor(map: &Map) -> Option<BorrowedFd<'_>> {
    match map {
        Map::Array(data)
        | Map::HashMap(data)
        | Map::LruHashMap(data)
        | Map::PerCpuArray(data)
        | Map::PerCpuHashMap(data)
        | Map::PerfEventArray(data)
        | Map::ProgramArray(data)
        | Map::RingBuf(data) => Some(data.fd().as_fd()),
        _ => None,
    }
}

/// Turns the result of loading the program `name` into our error, which quotes the verifier if that refused.
fn check_load(name: &'static str, result: Result<(), ProgramError>) -> Result<()> {
    match result {
        Ok(()) => {
            tracing::debug!(program = name, "loaded an eBPF program");
            Ok(())
        }
        Err(ProgramError::AlreadyLoaded) => Ok(()),
        // The verifier also answers EACCES or EPERM for a program that it finds unsafe, but then it says why.
        Err(ProgramError::LoadError { verifier_log, .. }) if !verifier_log.to_string().is_empty() => {
            let log = verifier_log.to_string();
            // The reason is the last line before the statistics.
            let statistics = ["processed ", "verification time", "stack depth", "subprog "];
            let mut reasons = log.lines().rev().filter(|line| !statistics.iter().any(|start| line.starts_with(start)));
            Err(SamplerError::Verifier { program: name, reason: reasons.next().unwrap_or_default().into(), log }.into())
        }
        Err(error) => Err(error).or_denied("load an eBPF program", Privilege::Bpf),
    }
}
