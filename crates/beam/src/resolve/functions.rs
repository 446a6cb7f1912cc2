//! Names addresses in modules, and caches the modules, frames and names for as long as they can be needed.

use super::mailbox_scans::MailboxScans;
use super::module::{Instance, Module, RaisingBifs, current_epoch};
use crate::attach::Attached;
use crate::info::FUNCTION;
use crate::names;
use crate::structures::Mfa;
use beamsight_offsets::Field;
use beamsight_process::clock::now_ns;
use beamsight_process::{CachedMemory, Memory};
use beamsight_profile::{Frame, FrameId, Frames, printable};
use beamsight_unwinder::beam::record::{Pointer, WAKE_WINDOW_BITS};
use foldhash::HashMap;
use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::ops::RangeInclusive;
use std::sync::Arc;

/// How much code of the most recently copied modules is kept. A function is analysed at its first sample, and by the
/// time that sample is resolved, its module may have been purged.
const MAX_IMAGE_BYTES: usize = 2 << 20;

/// How long the copy of a purged module is kept. Samples in it may be waiting in the buffer. And if it is loaded again
/// within a window of [`WAKE_WINDOW_BITS`], the eBPF program does not wake the recorder to copy it again.
const PURGED_LIFETIME_NS: u64 = (1 << WAKE_WINDOW_BITS) + 2_000_000_000;

/// An address within an instruction of an Erlang function. The variant says how its line is found.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Position {
    /// In a call of a function or a BIF. The compiler gives each such call an entry in the line table.
    Call(u64),
    /// In any other code, whose line depends on the paths that lead to it.
    Other(u64),
}

struct CachedModule {
    module: Module,
    /// The frames that have been named, by position and by whether the module's lines were known for the sample.
    frames: HashMap<(Position, bool), Option<FrameId>>,
    /// When a check first found the module purged, if no sample has been in it since.
    purged_at_ns: Option<u64>,
    /// The epoch of the last check, if that found the module loaded. Until this epoch ends it needs no other check.
    loaded_in_epoch: Option<u64>,
}

/// The frame of a return address. It holds for the samples of `epochs`, in a module that has this `fingerprint`.
struct Caller {
    frame: FrameId,
    fingerprint: u32,
    epochs: RangeInclusive<u64>,
}

/// All that is cached about one VM's Erlang functions.
#[derive(Default)]
pub(super) struct Functions {
    modules: HashMap<Instance, CachedModule>,
    /// The modules that still have a copy of their code, oldest first, each with the size of that copy.
    images: VecDeque<(Instance, usize)>,
    /// The sum of those sizes.
    image_bytes: usize,
    /// By return address. Nearly all frames are callers that have been seen before, and each takes only this lookup.
    callers: HashMap<u64, Caller>,
    names: HashMap<Mfa, Arc<str>>,
    /// By their atoms.
    module_names: HashMap<u64, Arc<str>>,
    raising_bifs: RaisingBifs,
    /// By the address of an export entry. The VM never frees those.
    exports: HashMap<u64, Mfa>,
    gone: GoneInstances,
    pub mailbox_scans: MailboxScans,
}

/// The instances that were lately looked for in vain, each with the time until which it is not looked for again.
///
/// A search takes dozens of reads. Once the recorder has fallen behind a VM that replaces code, every sample is of an
/// instance that is gone. If each cost several searches, it would never catch up.
#[derive(Default)]
struct GoneInstances(HashMap<Instance, u64>);

impl GoneInstances {
    /// The pause after a search is this many times as long as the search. The instance may be loaded again.
    const PAUSE_FACTOR: u64 = 20;
    const MAX_PAUSE_NS: u64 = 10_000_000;

    fn unless_gone<T>(
        &mut self,
        instance: Instance,
        clock: impl Fn() -> u64,
        search: impl FnOnce() -> Option<T>,
    ) -> Option<T> {
        let start_ns = clock();
        self.0.retain(|_, until_ns| *until_ns > start_ns);
        if self.0.contains_key(&instance) {
            return None;
        }
        search().or_else(|| {
            let end_ns = clock();
            self.0.insert(instance, end_ns + Self::MAX_PAUSE_NS.min(Self::PAUSE_FACTOR * (end_ns - start_ns)));
            None
        })
    }
}

impl Functions {
    /// The module that held `pointer` when the sample was taken. `None` if it was purged before it could be copied.
    pub fn module(&mut self, memory: &dyn Memory, vm: &Attached, pointer: Pointer) -> Option<&mut Module> {
        self.instance(memory, vm, Instance::of(pointer))
    }

    /// The copy of `instance`, which is made now if there is none. `None` if it has been purged.
    pub fn instance(&mut self, memory: &dyn Memory, vm: &Attached, instance: Instance) -> Option<&mut Module> {
        self.cached_module(memory, vm, instance).map(|cached| &mut cached.module)
    }

    fn cached_module(&mut self, memory: &dyn Memory, vm: &Attached, instance: Instance) -> Option<&mut CachedModule> {
        if !self.modules.contains_key(&instance) {
            let copy = || Module::copy(memory, vm, instance, self.raising_bifs.clone());
            let module = self.gone.unless_gone(instance, now_ns, copy)?;
            self.drop_oldest_images();
            let bytes = module.image.as_ref().map_or(0, |image| image.bytes.len());
            self.images.push_back((instance, bytes));
            self.image_bytes += bytes;
            let cached = CachedModule { module, frames: HashMap::default(), purged_at_ns: None, loaded_in_epoch: None };
            self.modules.insert(instance, cached);
        }
        let cached = self.modules.get_mut(&instance)?;
        cached.purged_at_ns = None;
        Some(cached)
    }

    fn drop_oldest_images(&mut self) {
        while self.image_bytes > MAX_IMAGE_BYTES
            && let Some((oldest, bytes)) = self.images.pop_front()
        {
            self.image_bytes -= bytes;
            if let Some(cached) = self.modules.get_mut(&oldest) {
                cached.module.image = None;
            }
        }
    }

    /// Forgets the modules that have been purged, with no sample, for [`PURGED_LIFETIME_NS`].
    pub fn forget_purged_modules(&mut self, memory: &dyn Memory, vm: &Attached) {
        let (epoch, now, count) = (current_epoch(memory, vm), now_ns(), self.modules.len());
        let memory = &CachedMemory::new(memory);
        self.modules.retain(|instance, cached| {
            let is_same_epoch = epoch.is_some() && cached.loaded_in_epoch == epoch;
            let is_loaded = is_same_epoch || instance.end_if_loaded(memory, vm).is_some();
            cached.purged_at_ns = if is_loaded { None } else { cached.purged_at_ns.or(Some(now)) };
            cached.loaded_in_epoch = if is_loaded { epoch } else { None };
            cached.purged_at_ns.is_none_or(|time| now - time < PURGED_LIFETIME_NS)
        });
        if self.modules.len() < count {
            self.callers.clear();
        }
        self.images.retain(|(instance, _)| self.modules.contains_key(instance));
        self.image_bytes = self.images.iter().map(|&(_, bytes)| bytes).sum();
    }

    /// Forgets every [`FrameId`], and the names that no frame uses any more.
    ///
    /// Loaded modules are kept however long they have been idle. The eBPF program reports a module as new at most once in
    /// an epoch, so its next sample would not be hurried, and might be resolved only after a purge.
    pub fn forget_frames(&mut self) {
        for cached in self.modules.values_mut() {
            cached.frames = HashMap::default();
        }
        self.callers.clear();
        self.module_names.clear();
        self.names.retain(|_, name| Arc::strong_count(name) > 1);
    }

    /// What [`Self::remember_caller`] was told of this return address, if that holds in `epoch`.
    pub fn known_caller(&self, pointer: Pointer, epoch: u64) -> Option<FrameId> {
        let caller = self.callers.get(&pointer.address)?;
        (caller.fingerprint == pointer.fingerprint && caller.epochs.contains(&epoch)).then_some(caller.frame)
    }

    /// `frame` is what [`Self::frame`] has just given for the call that returns to `pointer`.
    pub fn remember_caller(&mut self, pointer: Pointer, epoch: u64, frame: FrameId) {
        if let Some(cached) = self.modules.get(&Instance::of(pointer)) {
            let epochs = cached.module.epochs_like(epoch);
            self.callers.insert(pointer.address, Caller { frame, fingerprint: pointer.fingerprint, epochs });
        }
    }

    /// The frame of the instruction at `position`, in the module of `pointer`, for a sample that was taken in `epoch`.
    pub fn frame(
        &mut self,
        memory: &dyn Memory,
        vm: &Attached,
        pointer: Pointer,
        position: Position,
        epoch: u64,
        frames: &mut Frames,
    ) -> Option<FrameId> {
        let cached = self.cached_module(memory, vm, Instance::of(pointer))?;
        if cached.module.refresh_lines(memory, vm, epoch) {
            cached.frames.clear();
        }
        let has_lines = cached.module.has_lines_for(epoch);
        let key = (position, has_lines);
        if let Some(&frame) = cached.frames.get(&key) {
            return frame;
        }

        let (Position::Call(address) | Position::Other(address)) = position;
        let module = &mut cached.module;
        let function = module.function(address)?;
        let location = match position {
            _ if !has_lines => None,
            Position::Call(_) => module.location(function, address, None),
            Position::Other(_) => {
                let analysis = module.analysis(memory, vm, function);
                analysis.and_then(|analysis| module.location(function, address, Some(&analysis.paths)))
            }
        };
        let mfa = module.name(function);
        let frame = self.name(memory, vm, mfa).map(|name| frames.intern(Frame { kind: FUNCTION, name, location }));
        self.cached_module(memory, vm, Instance::of(pointer))?.frames.insert(key, frame);
        frame
    }

    /// A function's name as it is printed, such as `lists:map/2` or `Enum.map/2`.
    pub fn name(&mut self, memory: &dyn Memory, vm: &Attached, mfa: Mfa) -> Option<Arc<str>> {
        if let Some(name) = self.names.get(&mfa) {
            return Some(name.clone());
        }
        let text = |atom| vm.validated.atoms.text(memory, atom);
        let module = match self.module_names.entry(mfa.module) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(text(mfa.module)?.into()),
        };
        let name = names::function(module, &text(mfa.function)?, mfa.arity.into(), vm.banner.release);
        Some(self.names.entry(mfa).or_insert(printable(&name).into()).clone())
    }

    /// The function that the export entry at `address` stands for.
    pub fn export(&mut self, memory: &dyn Memory, vm: &Attached, address: u64) -> Option<Mfa> {
        if let Some(&mfa) = self.exports.get(&address) {
            return Some(mfa);
        }
        let mfa = Mfa::read(memory, address, vm.validated.layout.get(Field::ExportMfa)?)?;
        self.exports.insert(address, mfa);
        Some(mfa)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::Cell;

    #[test]
    fn a_backlog_in_a_purged_instance_costs_few_searches_and_a_reload_is_still_found() {
        let (time, searches, mut gone) = (Cell::new(0), Cell::new(0), GoneInstances::default());
        let mut sample = |is_loaded: bool| {
            time.set(time.get() + 1);
            let search = || {
                searches.set(searches.get() + 1);
                time.set(time.get() + 10);
                is_loaded.then_some(())
            };
            gone.unless_gone(Instance { start: 1, fingerprint: 2 }, || time.get(), search)
        };
        assert!((0..1000).all(|_| sample(false).is_none()));
        assert_eq!(searches.get(), 5);
        assert!((0..200).any(|_| sample(true).is_some()));
    }
}
