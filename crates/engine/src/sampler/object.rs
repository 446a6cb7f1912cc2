//! The compiled eBPF object, fitted to the running kernel.

use super::budget::Link;
use super::uprobe_links::{self, Loader};
use super::{Hook, Transport};
use crate::sampler::error::SamplerError;
use aya::maps::{Array, Map, MapData, MapError, MapType};
use aya::programs::raw_trace_point::RawTracePointLink;
use aya::programs::uprobe::{UProbeAttachLocation, UProbeScope};
use aya::programs::{PerfEvent, Program, ProgramError, ProgramFd, RawTracePoint, UProbe};
use aya::{Ebpf, EbpfLoader};
use beamsight_process::Privilege;
use beamsight_process::{Failed, Result};
use beamsight_unwinder::Step;
use object::{Object as _, ObjectSection, ObjectSymbol};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::num::NonZero;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{LazyLock, Mutex, PoisonError};

/// Built by `cargo xtask ebpf`.
const OBJECT: &[u8] = include_bytes!("unwinder.bpf.o");

pub(super) const ENTRY: &str = if cfg!(target_arch = "aarch64") { "sample_aarch64" } else { "sample_x86_64" };
pub(super) const REGISTER: &str = if cfg!(target_arch = "aarch64") { "register_aarch64" } else { "register_x86_64" };

static LOADER: LazyLock<Mutex<EbpfLoader<'static>>> = LazyLock::new(|| {
    let mut loader = EbpfLoader::new();
    loader.btf(None);
    Mutex::new(loader)
});

/// A new loader always reads the kernel's BTF, which takes 16 MiB and is not needed. This makes it while no
/// file can be opened, so there must be no other thread.
pub fn skip_kernel_btf() {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..files });
    LazyLock::force(&LOADER);
    let _ = setrlimit(Resource::Nofile, files);
}

/// A map value whose type comes from the unwinder, which does not know aya.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Plain<T>(pub T);

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: the type is `repr(C)` and holds only integers, with no padding between them. A config also
        // has an enum, but is only ever written to a map.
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

pub(super) struct Object {
    ebpf: Ebpf,
    pub has_ring_buffer: bool,
    /// The kernel empties a table of programs when its last descriptor is closed.
    steps: Option<Array<MapData, i32>>,
    tracepoints: Vec<RawTracePointLink>,
    /// For a trace with uprobes, where the kernel has links for them.
    link_loader: Option<Loader>,
}

impl Object {
    /// `sizes` gives maps their numbers of entries.
    pub fn open(
        sizes: &[(&'static str, u32)],
        hook: Option<Hook>,
        transport: Transport,
        ring_bytes: u32,
    ) -> Result<Self> {
        // Before Linux 5.11, maps count against this limit even for root. If it stays, loading says so.
        for limit in [getrlimit(Resource::Memlock).maximum, None] {
            let _ = setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit });
        }
        let has_ring_buffer = aya::sys::is_map_supported(MapType::RingBuf).or_denied("use eBPF", Privilege::Bpf)?;
        let has_ring_buffer = has_ring_buffer && transport == Transport::Best;
        let mut bytes = OBJECT.to_vec();
        if has_ring_buffer {
            make_ring_buffer(&mut bytes, ring_bytes).expect("a test checks that the object has this map");
        }
        match hook {
            Some(Hook::Uprobe) => rename_steps(&mut bytes, b"uprobe\0"),
            Some(Hook::Syscall) => rename_steps(&mut bytes, b"raw_tp\0"),
            Some(Hook::Breakpoint) | None => Some(()),
        }
        .expect("a test checks that the object has this section");
        let mut loader = LOADER.lock().unwrap_or_else(PoisonError::into_inner);
        let ebpf =
            sizes.iter().fold(&mut *loader, |loader, &(map, size)| loader.map_max_entries(map, size)).load(&bytes);
        let ebpf = ebpf.or_denied("create eBPF maps", Privilege::Bpf)?;
        tracing::debug!(has_ring_buffer, ring_bytes, ?sizes, "created the eBPF maps");
        let maps = ebpf.maps().filter_map(|(name, map)| Some((name, descriptor(map)?))).collect();
        let link_loader =
            (hook == Some(Hook::Uprobe) && uprobe_links::are_usable()).then(|| Loader::new(&bytes, &maps));
        let link_loader = link_loader.transpose().or_cannot("load an eBPF program")?;
        Ok(Self { ebpf, has_ring_buffer, steps: None, tracepoints: Vec::new(), link_loader })
    }

    pub fn map(&mut self, name: &str) -> &mut Map {
        self.ebpf.map_mut(name).expect("the object has each map")
    }

    /// The map must then outlive the loading of every program that uses it.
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

    /// The program, loaded.
    pub fn perf_program(&mut self, name: &'static str) -> Result<&mut PerfEvent> {
        let program: &mut PerfEvent = self.program(name).try_into().or_cannot("load an eBPF program")?;
        loaded(name, program.load()).map(|()| program)
    }

    /// Loads a program of whichever type.
    pub fn load(&mut self, name: &'static str) -> Result<&ProgramFd> {
        let program = self.program(name);
        let result = match program {
            Program::UProbe(program) => program.load(),
            Program::RawTracePoint(program) => program.load(),
            other => <&mut PerfEvent>::try_from(other).and_then(PerfEvent::load),
        };
        loaded(name, result)?;
        self.program(name).fd().or_cannot("load an eBPF program")
    }

    /// Loads a program that a probe runs, or a step of a walk.
    pub fn load_for_hook(&mut self, name: &'static str) -> Result<BorrowedFd<'_>> {
        if let Some(Err(error)) = self.link_loader.as_mut().map(|loader| loader.load(name)) {
            // If it is the verifier that refuses, aya gets its reasons.
            self.load(name)?;
            return Err(error).or_denied("load an eBPF program", Privilege::Bpf);
        }
        if self.link_loader.is_none() {
            return self.load(name).map(AsFd::as_fd);
        }
        Ok(self.link_loader.as_ref().and_then(|loader| loader.get(name)).expect("it has just been loaded"))
    }

    /// Runs a program that has been loaded whenever the process `pid` comes to `offset` in the file at `path`.
    pub fn uprobe(&mut self, name: &'static str, path: &str, offset: u64, pid: u32) -> Result<Link> {
        const SET: &str = "set a uprobe (CONFIG_UPROBE_EVENTS)";
        if let Some(program) = self.link_loader.as_ref().and_then(|loader| loader.get(name)) {
            return uprobe_links::attach(program, path, offset, pid).map(Link::new).or_denied(SET, Privilege::Bpf);
        }
        let program: &mut UProbe = self.program(name).try_into().or_cannot(SET)?;
        let scope =
            UProbeScope::OneProcess(NonZero::new(pid).ok_or(beamsight_process::ProcessError::NoSuchProcess(0))?);
        let link = program.attach(UProbeAttachLocation::AbsoluteOffset(offset), path, scope);
        let link = program.take_link(link.or_denied(SET, Privilege::Uprobes)?).or_cannot(SET)?;
        Ok(Link { lingers: true, ..Link::new(link) })
    }

    /// Runs the program on a tracepoint, until the link is dropped.
    pub fn tracepoint_link(&mut self, name: &'static str, tracepoint: &str) -> Result<RawTracePointLink> {
        const ATTACH: &str = "attach to a tracepoint";
        let program: &mut RawTracePoint = self.program(name).try_into().or_cannot(ATTACH)?;
        loaded(name, program.load())?;
        let link = program.attach(tracepoint).or_denied(ATTACH, Privilege::Bpf)?;
        tracing::debug!(program = name, tracepoint, "attached to a tracepoint");
        program.take_link(link).or_cannot(ATTACH)
    }

    /// Runs the program on a tracepoint, for as long as the object lives.
    pub fn trace(&mut self, name: &'static str, tracepoint: &str) -> Result<()> {
        self.tracepoint_link(name, tracepoint).map(|link| self.tracepoints.push(link))
    }

    /// Loads the program of each step of a walk, and chains them.
    pub fn load_steps(&mut self, own: &[Step]) -> Result<()> {
        let emit = if self.has_ring_buffer { "emit_ring_buffer" } else { "emit_perf_buffer" };
        // It is written as an array of descriptors, since not every program is one of aya's.
        let Some(Map::ProgramArray(steps)) = self.ebpf.take_map("STEPS") else {
            unreachable!("the object has this map")
        };
        let mut steps = Array::try_from(Map::Array(steps)).or_cannot("open an eBPF map")?;
        for &step in own.iter().chain(&[Step::Native, Step::Emit]) {
            let name = step.program().unwrap_or(emit);
            steps.set(step as u32, self.load_for_hook(name)?.as_raw_fd(), 0).or_cannot("update an eBPF map")?;
        }
        self.steps = Some(steps);
        Ok(())
    }
}

/// For each type of map that the object has.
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

pub(super) fn loaded(name: &'static str, result: Result<(), ProgramError>) -> Result<()> {
    match result {
        Ok(()) => {
            tracing::debug!(program = name, "loaded an eBPF program");
            Ok(())
        }
        Err(ProgramError::AlreadyLoaded) => Ok(()),
        // The verifier also answers EACCES or EPERM for a program that it finds unsafe, but then it says why.
        Err(ProgramError::LoadError { verifier_log, .. }) if !verifier_log.to_string().is_empty() => {
            let log = verifier_log.to_string();
            let statistics = ["processed ", "verification time", "stack depth", "subprog "];
            let mut reasons = log.lines().rev().filter(|line| !statistics.iter().any(|start| line.starts_with(start)));
            Err(SamplerError::Verifier { program: name, reason: reasons.next().unwrap_or_default().into(), log }.into())
        }
        Err(error) => Err(error).or_denied("load an eBPF program", Privilege::Bpf),
    }
}

/// A program's type is the name of its section, so one copy of the steps serves timers and probes alike.
fn rename_steps(object: &mut [u8], name: &[u8]) -> Option<()> {
    let file = object::File::parse(&*object).ok()?;
    let own = file.section_by_name("perf_event")?.name_bytes().ok()?;
    let at = own.as_ptr().addr() - object.as_ptr().addr();
    object.get_mut(at..)?.get_mut(..name.len())?.copy_from_slice(name);
    Some(())
}

/// Rewrites the definition of `SAMPLES`. Declared as a ring buffer, it would fail the whole object
/// on a kernel that has none.
fn make_ring_buffer(object: &mut [u8], bytes: u32) -> Option<()> {
    let file = object::File::parse(&*object).ok()?;
    let symbol = file.symbol_by_name("SAMPLES")?;
    let at = file.section_by_index(symbol.section_index()?).ok()?.file_range()?.0 + symbol.address();
    // struct bpf_map_def: type, key size, value size, entries.
    let definition = [MapType::RingBuf as u32, 0, 0, bytes].map(u32::to_le_bytes);
    object.get_mut(at as usize..)?.get_mut(..16)?.copy_from_slice(definition.as_flattened());
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_steps_change_their_type_and_the_timers_do_not() {
        let mut bytes = OBJECT.to_vec();
        rename_steps(&mut bytes, b"uprobe\0").unwrap();
        let file = object::File::parse(&*bytes).unwrap();
        let section = |name| file.section_by_index(file.symbol_by_name(name)?.section_index()?).ok()?.name().ok();
        assert_eq!(["scan", REGISTER].map(section), [Some("uprobe"), Some("perf_event/timer")]);
    }

    #[test]
    fn only_the_samples_map_is_rewritten() {
        let mut bytes = OBJECT.to_vec();
        make_ring_buffer(&mut bytes, 1 << 20).unwrap();
        let changed: Vec<_> =
            OBJECT.iter().zip(&bytes).filter(|(old, new)| old != new).map(|(&old, &new)| (old, new)).collect();
        // From a perf event array with keys and values of four bytes.
        assert_eq!(changed, [(4, 27), (4, 0), (4, 0), (0, 0x10)]);
    }
}
