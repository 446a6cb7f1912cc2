//! From addresses in modules to named frames, with caches that follow the code as it is loaded and purged.

use super::module::{Instance, Module, epoch};
use crate::beam::attach::Attached;
use crate::beam::names;
use crate::beam::structures::Mfa;
use crate::profile::{Frame, FrameId, Frames, Kind, printable};
use crate::target::{Cached, Source};
use beamsight_offsets::Field;
use beamsight_unwinder::beam::record::Pointer;
use foldhash::HashMap;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How much of the newest modules' code is kept, and for how long.
const MAX_IMAGE_BYTES: usize = 1 << 20;
const IMAGE_LIFE: Duration = Duration::from_secs(2);

pub(super) struct Known {
    pub module: Module,
    /// By address, and by whether the frame has its line.
    frames: HashMap<(u64, bool), Option<FrameId>>,
    /// Whether a sample has been in it since it was last tidied.
    used: bool,
    /// An epoch in which it was loaded. Until that ends it still is.
    loaded_in: Option<u64>,
}

#[derive(Default)]
pub(super) struct Functions {
    modules: HashMap<Instance, Known>,
    /// The modules that have their code, oldest first, each with its size and the time of the copy.
    images: VecDeque<(Instance, usize, Instant)>,
    image_bytes: usize,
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
            self.drop_images();
            let bytes = module.image.as_ref().map_or(0, |image| image.bytes.len());
            self.images.push_back((instance, bytes, Instant::now()));
            self.image_bytes += bytes;
            self.modules.insert(instance, Known { module, frames: HashMap::default(), used: true, loaded_in: None });
        }
        let known = self.modules.get_mut(&instance)?;
        known.used = true;
        Some(known)
    }

    fn drop_images(&mut self) {
        while let Some((oldest, bytes, _)) =
            self.images.pop_front_if(|(.., time)| self.image_bytes > MAX_IMAGE_BYTES || time.elapsed() > IMAGE_LIFE)
        {
            self.image_bytes -= bytes;
            self.modules.entry(oldest).and_modify(|known| known.module.image = None);
        }
    }

    /// Forgets modules that are gone and that no sample has been in since the last call.
    pub fn tidy(&mut self, memory: &dyn Source, vm: &Attached) {
        self.drop_images();
        let (now, memory) = (epoch(memory, vm), &Cached::new(memory));
        self.modules.retain(|instance, known| {
            std::mem::take(&mut known.used)
                || std::mem::replace(&mut known.loaded_in, now) == now
                || instance.loaded(memory, vm).is_some()
        });
    }

    /// Also forgets the modules and names that no sample has had since the last call.
    pub fn forget_frames(&mut self) {
        self.modules.retain(|_, known| !std::mem::take(&mut known.frames).is_empty() || known.used);
        self.names.retain(|_, name| Arc::strong_count(name) > 1);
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
