//! The files of native code that one target has mapped, each at its place in that address space.

use crate::derive;
use crate::dwarf::{InlinedCall, SourcePosition};
use crate::foreign::Foreign;
use crate::libraries::{Libraries, Library};
use beamsight_offsets::Arch;
use beamsight_process::{Backing, Mappings, Memory, Region, Target};
use beamsight_profile::{Frame, FrameId, Frames, Kind, UNKNOWN};
use beamsight_unwinder::native::{CHUNK_WORDS, MAX_MAPPINGS, Mapping};
use foldhash::HashMap;
use std::ops::Range;
use std::rc::Rc;

struct Placed {
    region: Region,
    /// What to subtract from an address to get the file's own.
    bias: u64,
    file: Option<Rc<Library>>,
}

impl Placed {
    fn function_name(&self, address: u64) -> String {
        let Some(file) = &self.file else { return label(&self.region) };
        let in_file = address.wrapping_sub(self.bias);
        file.binary.symbols.name(in_file).unwrap_or_else(|| {
            let start = file.binary.function(in_file).map_or(in_file, |function| function.start);
            format!("{}+{start:#x}", label(&self.region))
        })
    }

    fn source_position(&self, address: u64) -> Option<SourcePosition> {
        self.file.as_ref()?.binary.debug_info.as_ref()?.find(address.wrapping_sub(self.bias))
    }
}

#[derive(Default)]
pub struct NativeCode {
    /// Ascending.
    regions: Vec<Placed>,
    address_mask: u64,
    /// The frame of the physical function at each address that has been symbolized.
    physical_frames: HashMap<u64, FrameId>,
    /// The frames above that one, for those of the addresses that are in inlined code.
    inlined_frames: HashMap<u64, Box<[FrameId]>>,
    pub foreign: Foreign,
}

impl NativeCode {
    /// Follows the target's mappings, and says whether its code changed.
    pub fn update(&mut self, target: &dyn Target, mappings: &Mappings, libraries: &mut Libraries) -> bool {
        let wanted = || mappings.0.iter().filter(|region| region.is_native_code()).take(MAX_MAPPINGS);
        if wanted().eq(self.regions.iter().map(|placed| &placed.region)) {
            return false;
        }
        let old = std::mem::take(&mut self.regions);
        let earlier_notices = libraries.notices.len();
        for region in wanted() {
            let known = old.iter().chain(&self.regions).find(|placed| placed.region.backing == region.backing);
            let file = match known {
                Some(placed) => placed.file.clone(),
                None => (libraries.load(target, region))
                    .map_err(|why| {
                        tracing::debug!(pid = target.pid(), file = label(region), why, "cannot load a mapped file");
                        libraries.notices.push(format!("{} has no names or unwinding: {why}", label(region)))
                    })
                    .ok(),
            };
            let bias = file.as_ref().and_then(|file| file.binary.bias(region));
            let placed = Placed { region: region.clone(), bias: bias.unwrap_or(0), file: bias.and(file) };
            self.regions.push(placed);
        }
        drop(old);
        // The files of a process that has just exited cannot be opened, which is worth no notice.
        if libraries.notices.len() > earlier_notices && target.is_gone() {
            libraries.notices.truncate(earlier_notices);
        }
        libraries.trim();
        self.address_mask = mappings.address_mask();
        self.forget_frames();
        true
    }

    /// Has the next update read those files again whose place another has taken, as a rebuilt NIF can.
    pub fn forget_replaced(&mut self, target: &dyn Target) {
        let is_replaced = |it: &Placed| it.file.as_ref().is_some_and(|file| file.is_replaced(target, &it.region));
        self.regions.retain(|placed| !is_replaced(placed));
    }

    pub fn describe(&self, into: &mut beamsight_unwinder::native::Mappings) {
        into.address_mask = self.address_mask;
        into.count = self.regions.len() as u64;
        for (Placed { region, bias, file }, mapping) in self.regions.iter().zip(&mut into.items) {
            *mapping = Mapping { start: region.start, end: region.end, ..Mapping::default() };
            if let Some(file) = file {
                let table = &file.binary.table;
                mapping.origin = bias.wrapping_add(table.origin);
                mapping.table = (file.first_chunk.get() * CHUNK_WORDS) as u32;
                (mapping.index, mapping.pages) = (table.index, table.pages);
            }
        }
    }

    fn find(&self, address: u64) -> Option<&Placed> {
        let index = self.regions.partition_point(|placed| placed.region.end <= address);
        self.regions.get(index).filter(|placed| placed.region.start <= address)
    }

    /// The addresses of the function that holds `address`.
    pub fn function(&self, address: u64) -> Option<Range<u64>> {
        let placed = self.find(address)?;
        let function = placed.file.as_ref()?.binary.function(address.wrapping_sub(placed.bias))?;
        Some(function.start.wrapping_add(placed.bias)..function.end.wrapping_add(placed.bias))
    }

    /// The frame pointer of the function that is at `address` with this stack pointer, as its code shows it.
    pub fn frame_pointer(&self, memory: &dyn Memory, address: u64, stack_pointer: u64) -> Option<u64> {
        let function = self.function(address)?;
        let length = function.end.checked_sub(function.start).filter(|&length| length <= derive::MAX_CODE_BYTES)?;
        let code = memory.bytes(function.start, length as usize)?;
        let offset = derive::frame_pointer_offset(Arch::HOST, &code, function.start, address)?;
        stack_pointer.checked_add_signed(offset.into())
    }

    /// The functions whose names `matches` takes, each with its addresses.
    pub fn functions(&self, matches: &dyn Fn(&str) -> bool) -> Vec<(String, Range<u64>)> {
        let mut all = Vec::new();
        // The dynamic linker has private copies of these, which nobody means.
        let files = self.regions.iter().filter_map(|placed| placed.file.as_ref());
        let chosen = Vec::from_iter(files.flat_map(|file| file.binary.symbols.choosers()));
        for Placed { region, bias, file } in &self.regions {
            let own =
                file.iter().filter(|_| region.backing != Backing::Vdso).flat_map(|file| file.binary.symbols.all());
            let placed = own.map(|(name, code)| (name, code.start.wrapping_add(*bias)..code.end.wrapping_add(*bias)));
            all.extend(placed.filter(|(name, code)| {
                (region.start..region.end).contains(&code.start)
                    && !code.is_empty()
                    && matches(name)
                    && !chosen.contains(name)
            }));
        }
        all
    }

    /// The addresses of a function that has no symbol, by the name that its frames have, such as `beam.smp+0x1a2b0`.
    pub fn unnamed_function(&self, name: &str) -> Option<Range<u64>> {
        let (file, start) = name.rsplit_once("+0x")?;
        let start = u64::from_str_radix(start, 16).ok()?;
        let mut own = self.regions.iter().filter(|placed| label(&placed.region) == file);
        own.find_map(|placed| {
            let address = Some(start.wrapping_add(placed.bias))
                .filter(|it| (placed.region.start..placed.region.end).contains(it))?;
            self.function(address).filter(|function| function.start == address)
        })
    }

    /// The symbol of the function that holds `address`.
    pub fn symbol(&self, address: u64) -> Option<String> {
        let placed = self.find(address)?;
        placed.file.as_ref()?.binary.symbols.name(address.wrapping_sub(placed.bias))
    }

    /// The name in the frame of the physical function at `address`: its symbol, or else its file and offset.
    pub fn function_name(&self, address: u64) -> Option<String> {
        self.find(address).map(|placed| placed.function_name(address))
    }

    /// Forgets all frame ids. Call it when the [`Frames`] that they index is replaced.
    pub fn forget_frames(&mut self) {
        self.physical_frames.clear();
        self.inlined_frames.clear();
    }

    /// Appends the frames for `address` to `stack`, root first: the physical function, and then any functions that are
    /// inlined there. For a caller, `address` must be inside its call instruction, and not the return address.
    pub fn push_frames(&mut self, address: u64, frames: &mut Frames, stack: &mut Vec<FrameId>) {
        let known = self.physical_frames.get(&address).copied();
        stack.push(known.unwrap_or_else(|| self.symbolize(address, frames)));
        stack.extend(self.inlined_frames(address));
    }

    /// The frames that [`Self::push_frames`] has put above the physical function for `address`.
    pub fn inlined_frames(&self, address: u64) -> &[FrameId] {
        self.inlined_frames.get(&address).map_or(&[], |inlined| inlined)
    }

    /// Makes and caches the frames for `address`, and returns that of the physical function.
    fn symbolize(&mut self, address: u64, frames: &mut Frames) -> FrameId {
        let Some(placed) = self.find(address) else {
            // Not cached, since a JIT may put other code at this address.
            return match self.foreign.name(address) {
                Some(name) => frames.named(Kind::Native, name),
                None => frames.named(Kind::NativeMarker, UNKNOWN),
            };
        };
        let (location, inlined) = match placed.source_position(address) {
            Some(SourcePosition { location, inlined }) => (location, inlined),
            None => (None, Vec::new()),
        };
        let mut intern = |name: &str, location| frames.intern(Frame { location, ..Frame::named(Kind::Native, name) });
        let physical = intern(&placed.function_name(address), location);
        self.physical_frames.insert(address, physical);
        if !inlined.is_empty() {
            let ids = inlined.into_iter().map(|InlinedCall { name, location }| intern(&name, location));
            self.inlined_frames.insert(address, ids.collect());
        }
        physical
    }
}

/// The name of a mapping's file, without its folder.
fn label(region: &Region) -> String {
    match &region.backing {
        Backing::File { path, .. } => {
            beamsight_profile::printable(&path.file_name().unwrap_or_default().to_string_lossy())
        }
        _ => "vdso".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use beamsight_process::LiveProcess;
    use std::os::unix::fs::MetadataExt;
    use std::path::Path;

    /// Writes a program to `path`, and has it count as mapped.
    fn install(program: &str, path: &Path) -> Mappings {
        std::fs::write(path, std::fs::read(program).unwrap()).unwrap();
        let backing = Backing::File { path: path.into(), device: String::new(), inode: path.metadata().unwrap().ino() };
        Mappings(vec![Region { start: 1 << 32, end: 1 << 33, offset: 0, readable: true, executable: true, backing }])
    }

    #[test]
    fn a_file_that_takes_the_place_and_the_inode_of_another_is_read_anew() {
        let (target, file) = (LiveProcess::open(std::process::id()).unwrap(), tempfile::NamedTempFile::new().unwrap());
        let (mut native, mut libraries) = (NativeCode::default(), Libraries::default());
        let changes = ["/bin/true", "", "/bin/sh"].into_iter().scan(Mappings::default(), |mappings, program| {
            if !program.is_empty() {
                *mappings = install(program, file.path());
            }
            native.forget_replaced(&target);
            Some((native.update(&target, mappings, &mut libraries), libraries.chunks_used()))
        });
        let [(true, first), (false, second), (true, third)] = Vec::from_iter(changes)[..] else { panic!() };
        assert!(0 < first && first == second && second < third);
    }

    #[test]
    fn files_that_nothing_maps_are_let_go_and_the_tables_of_the_others_stay() {
        let (target, folder) = (LiveProcess::open(std::process::id()).unwrap(), tempfile::tempdir().unwrap());
        let (mut resident, mut libraries) = (NativeCode::default(), Libraries::default());
        let mut visit = |native: &mut NativeCode, name: usize| {
            native.update(&target, &install("/bin/true", &folder.path().join(name.to_string())), &mut libraries)
        };
        assert!((0..300).all(|name| if name == 5 {
            visit(&mut resident, 5)
        } else {
            visit(&mut Default::default(), name)
        }));
        let (each, place) =
            (libraries.chunks_mapped(), || resident.regions[0].file.as_ref().unwrap().first_chunk.get());
        let kept = Vec::from_iter(libraries.chunks_from(0).map(|(index, _)| index));
        assert!(kept.len() <= 128 + 2 * each && kept[0] == 5 * each && place() == kept[0], "{kept:?}");
        assert_eq!(libraries.chunks_used(), 300 * each);
        libraries.withdraw_from(6 * each);
        assert_eq!((libraries.chunks_used(), place()), (6 * each, 5 * each));
        libraries.compact();
        assert_eq!((libraries.chunks_used(), place()), (each, 0));
    }
}
