//! From addresses in modules to named frames, with caches that follow the code as it is loaded and purged.

use super::module::{Instance, Module, epoch};
use crate::attach::Attached;
use crate::names;
use crate::structures::Mfa;
use beamsight_offsets::Field;
use beamsight_process::{CachedMemory, Memory};
use beamsight_profile::{Frame, FrameId, Frames, printable};
use beamsight_unwinder::beam::record::Pointer;
use foldhash::HashMap;
use std::collections::VecDeque;
use std::sync::Arc;

/// How much of the newest modules' code is kept. A function is analysed at its first sample, and by the time
/// that sample is resolved its module may have been purged.
const MAX_IMAGE_BYTES: usize = 2 << 20;

/// An address within an instruction of an Erlang function.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Position {
    /// In a call of a function or a BIF. The compiler gives each of those its line.
    Call(u64),
    /// In any other code, whose line depends on the way to it.
    Other(u64),
}

pub(super) struct Known {
    pub module: Module,
    /// By position, and by whether the frame has its line.
    frames: HashMap<(Position, bool), Option<FrameId>>,
    /// Whether the last tidying found it purged, and no sample has been in it since.
    is_gone: bool,
    /// An epoch in which it was loaded. Until that ends it still is.
    loaded_in: Option<u64>,
}

#[derive(Default)]
pub(super) struct Functions {
    modules: HashMap<Instance, Known>,
    /// The modules that have their code, oldest first, each with its size.
    images: VecDeque<(Instance, usize)>,
    image_bytes: usize,
    names: HashMap<Mfa, Arc<str>>,
    /// Export entries are never freed.
    exports: HashMap<u64, Mfa>,
}

impl Functions {
    /// The module that the kernel placed `pointer` in. `None` if it was purged before it could be copied.
    pub fn module(&mut self, memory: &dyn Memory, vm: &Attached, pointer: Pointer) -> Option<&mut Known> {
        let instance = Instance { start: pointer.module, fingerprint: pointer.fingerprint };
        if !self.modules.contains_key(&instance) {
            let module = Module::copy(memory, vm, instance)?;
            self.drop_images();
            let bytes = module.image.as_ref().map_or(0, |image| image.bytes.len());
            self.images.push_back((instance, bytes));
            self.image_bytes += bytes;
            self.modules
                .insert(instance, Known { module, frames: HashMap::default(), is_gone: false, loaded_in: None });
        }
        let known = self.modules.get_mut(&instance)?;
        known.is_gone = false;
        Some(known)
    }

    fn drop_images(&mut self) {
        while let Some((oldest, bytes)) = self.images.pop_front_if(|_| self.image_bytes > MAX_IMAGE_BYTES) {
            self.image_bytes -= bytes;
            self.modules.entry(oldest).and_modify(|known| known.module.image = None);
        }
    }

    /// Forgets the modules that were already gone at the last call, and have had no sample since.
    /// One that has only just gone may still have samples waiting in the buffer.
    pub fn tidy(&mut self, memory: &dyn Memory, vm: &Attached) {
        let (now, memory) = (epoch(memory, vm), &CachedMemory::new(memory));
        self.modules.retain(|instance, known| {
            let was_gone = known.is_gone;
            known.is_gone = (now.is_none() || known.loaded_in != now) && instance.loaded(memory, vm).is_none();
            known.loaded_in = now.filter(|_| !known.is_gone);
            !(was_gone && known.is_gone)
        });
        self.images.retain(|(instance, _)| self.modules.contains_key(instance));
        self.image_bytes = self.images.iter().map(|&(_, bytes)| bytes).sum();
    }

    /// Also forgets the names that no frame has. A loaded module stays however long it is idle: the kernel
    /// reports it as new only once in an epoch, so its next sample may be resolved after it is purged.
    pub fn forget_frames(&mut self) {
        self.modules.values_mut().for_each(|known| known.frames = HashMap::default());
        self.names.retain(|_, name| Arc::strong_count(name) > 1);
    }

    /// The frame of the instruction at `position`, in the module of `pointer`, as of `epoch`.
    pub fn frame(
        &mut self,
        memory: &dyn Memory,
        vm: &Attached,
        pointer: Pointer,
        position: Position,
        epoch: u64,
        frames: &mut Frames,
    ) -> Option<FrameId> {
        let known = self.module(memory, vm, pointer)?;
        if known.module.catch_up(memory, vm, epoch) {
            known.frames.clear();
        }
        let has_line = known.module.has_lines_of(epoch);
        let key = (position, has_line);
        if let Some(&frame) = known.frames.get(&key) {
            return frame;
        }
        let (Position::Call(address) | Position::Other(address)) = position;
        let module = &mut known.module;
        let function = module.function(address)?;
        let location = match position {
            _ if !has_line => None,
            Position::Call(_) => module.location(function, address, None),
            Position::Other(_) => (module.analysis(memory, vm, function))
                .and_then(|analysis| module.location(function, address, Some(&analysis.paths))),
        };
        let mfa = module.name(function);
        let frame =
            self.name(memory, vm, mfa).map(|name| frames.intern(Frame { kind: crate::info::FUNCTION, name, location }));
        self.module(memory, vm, pointer)?.frames.insert(key, frame);
        frame
    }

    pub fn name(&mut self, memory: &dyn Memory, vm: &Attached, mfa: Mfa) -> Option<Arc<str>> {
        if let Some(name) = self.names.get(&mfa) {
            return Some(name.clone());
        }
        let text = |atom| vm.validated.atoms.text(memory, atom);
        let name = names::function(&text(mfa.module)?, &text(mfa.function)?, mfa.arity.into(), vm.banner.release);
        Some(self.names.entry(mfa).or_insert(printable(&name).into()).clone())
    }

    pub fn export(&mut self, memory: &dyn Memory, vm: &Attached, address: u64) -> Option<Mfa> {
        if let Some(&mfa) = self.exports.get(&address) {
            return Some(mfa);
        }
        let mfa = Mfa::read(memory, address, vm.validated.layout.get(Field::ExportMfa)?)?;
        Some(*self.exports.entry(address).or_insert(mfa))
    }
}
