//! From addresses in modules to named frames, with caches that follow the code as it is loaded and purged.

use super::module::{Instance, Module};
use crate::beam::attach::Attached;
use crate::beam::names;
use crate::beam::structures::Mfa;
use crate::profile::{Frame, FrameId, Frames, Kind, printable};
use crate::target::Source;
use beamsight_offsets::Field;
use beamsight_unwinder::beam::record::Pointer;
use foldhash::HashMap;
use std::collections::VecDeque;
use std::sync::Arc;

/// How much of the newest modules' code is kept.
const MAX_IMAGE_BYTES: usize = 4 << 20;

pub(super) struct Known {
    pub module: Module,
    /// By address, and by whether the frame has its line.
    frames: HashMap<(u64, bool), Option<FrameId>>,
    used: bool,
}

#[derive(Default)]
pub(super) struct Functions {
    modules: HashMap<Instance, Known>,
    /// The modules that have their code, oldest first, each with its size.
    images: VecDeque<(Instance, usize)>,
    names: HashMap<Mfa, Arc<str>>,
    /// Export entries are never freed.
    exports: HashMap<u64, Mfa>,
    #[cfg(feature = "proof")]
    pub ignore_fingerprints: bool,
}

impl Functions {
    /// The module that the kernel placed `pointer` in. `None` if it was purged before it could be copied.
    pub fn module(&mut self, memory: &dyn Source, vm: &Attached, pointer: Pointer) -> Option<&mut Known> {
        let instance = Instance { start: pointer.module, fingerprint: pointer.fingerprint };
        #[cfg(feature = "proof")]
        let instance = self
            .ignore_fingerprints
            .then(|| self.modules.keys().find(|known| known.start == instance.start).copied())
            .flatten()
            .unwrap_or(instance);
        if !self.modules.contains_key(&instance) {
            let module = Module::copy(memory, vm, instance)?;
            while self.images.iter().map(|(_, bytes)| bytes).sum::<usize>() > MAX_IMAGE_BYTES {
                let (oldest, _) = self.images.pop_front()?;
                self.modules.entry(oldest).and_modify(|known| known.module.image = None);
            }
            self.images.push_back((instance, module.image.as_ref().map_or(0, |image| image.bytes.len())));
            self.modules.insert(instance, Known { module, frames: HashMap::default(), used: true });
        }
        let known = self.modules.get_mut(&instance)?;
        known.used = true;
        Some(known)
    }

    /// Forgets modules that are gone and that no sample has been in since the last call.
    pub fn forget_purged(&mut self, memory: &dyn Source, vm: &Attached) {
        self.modules.retain(|instance, known| std::mem::take(&mut known.used) || instance.loaded(memory, vm).is_some());
    }

    /// The frame of the instruction at `address`, in the module of `pointer`, as of `epoch`.
    pub fn frame(
        &mut self,
        memory: &dyn Source,
        vm: &Attached,
        pointer: Pointer,
        address: u64,
        epoch: u64,
        frames: &mut Frames,
    ) -> Option<FrameId> {
        let known = self.module(memory, vm, pointer)?;
        if known.module.catch_up(memory, vm, epoch) {
            known.frames.clear();
        }
        let key = (address, known.module.has_lines_of(epoch));
        if let Some(&frame) = known.frames.get(&key) {
            return frame;
        }
        let function = known.module.function(address)?;
        let (mfa, location) = (known.module.name(function), known.module.location(function, address).filter(|_| key.1));
        let frame = self.name(memory, vm, mfa).map(|name| frames.intern(Frame { kind: Kind::Erlang, name, location }));
        self.module(memory, vm, pointer)?.frames.insert(key, frame);
        frame
    }

    pub fn name(&mut self, memory: &dyn Source, vm: &Attached, mfa: Mfa) -> Option<Arc<str>> {
        if let Some(name) = self.names.get(&mfa) {
            return Some(name.clone());
        }
        let text = |atom| vm.proved.atoms.text(memory, atom);
        let name = names::function(&text(mfa.module)?, &text(mfa.function)?, mfa.arity.into(), vm.banner.release);
        Some(self.names.entry(mfa).or_insert(printable(&name).into()).clone())
    }

    pub fn export(&mut self, memory: &dyn Source, vm: &Attached, address: u64) -> Option<Mfa> {
        if let Some(&mfa) = self.exports.get(&address) {
            return Some(mfa);
        }
        let mfa = Mfa::read(memory, address, vm.proved.layout.get(Field::ExportMfa)?)?;
        Some(*self.exports.entry(address).or_insert(mfa))
    }
}
