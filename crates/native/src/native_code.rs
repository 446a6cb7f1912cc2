//! One target's native code: which files it has mapped where, and the functions and frames at its addresses.

use crate::derive;
use crate::dwarf::{DebugInfo, InlinedCall, SourcePosition};
use crate::jit_symbols::JitSymbols;
use crate::libraries::{Libraries, Library};
use crate::table::UnwindTables;
use beamsight_offsets::Arch;
use beamsight_process::{Backing, Mappings, Memory, Region, Target};
use beamsight_profile::{Frame, FrameId, Frames, Kind, UNKNOWN};
use beamsight_unwinder::native::{CHUNK_WORDS, MAX_MAPPINGS, Mapping};
use foldhash::HashMap;
use std::ops::Range;
use std::rc::Rc;

/// An executable mapping of a file, or the vDSO.
struct MappedCode {
    region: Region,
    /// What to subtract from an address to get the file's own.
    bias: u64,
    /// `None` if the file could not be read, or has no code in this region.
    file: Option<Rc<Library>>,
}

impl MappedCode {
    fn function_name(&self, address: u64) -> String {
        let Some(file) = &self.file else { return file_name(&self.region) };
        let in_file = address.wrapping_sub(self.bias);
        file.binary.symbols.name(in_file).unwrap_or_else(|| {
            let start = file.binary.function(in_file).map_or(in_file, |function| function.start);
            format!("{}+{start:#x}", file_name(&self.region))
        })
    }

    fn source_position(&self, address: u64, postpones_large_dwarf: bool) -> Option<SourcePosition> {
        let debug_info = self.file.as_ref()?.binary.debug_info.as_ref();
        debug_info.filter(|it| !(postpones_large_dwarf && it.is_slow_to_read()))?.find(address.wrapping_sub(self.bias))
    }
}

/// The native code of one target. All addresses that it takes and returns are in the target's address space.
#[derive(Default)]
pub struct NativeCode {
    /// Ascending.
    regions: Vec<MappedCode>,
    /// See [`Mappings::address_mask`].
    address_mask: u64,
    /// The frame of the physical function at each address that has been symbolized.
    physical_frames: HashMap<u64, FrameId>,
    /// The frames above that one, for those of the addresses that are in inlined code.
    inlined_frames: HashMap<u64, Box<[FrameId]>>,
    /// See [`Self::postpone_large_dwarf`].
    postpones_large_dwarf: bool,
    /// Names for code that is in no file.
    pub jit_symbols: JitSymbols,
}

impl NativeCode {
    /// Catches up with the target's mappings, and reads the files that are new. Returns whether its native code
    /// changed, in which case the unwinder needs a new description.
    pub fn update(&mut self, target: &dyn Target, mappings: &Mappings, libraries: &mut Libraries) -> bool {
        let wanted = || mappings.0.iter().filter(|region| region.is_native_code()).take(MAX_MAPPINGS);
        if wanted().eq(self.regions.iter().map(|mapped| &mapped.region)) {
            return false;
        }
        let old = std::mem::take(&mut self.regions);
        let earlier_notices = libraries.notices.len();
        for region in wanted() {
            let known = old.iter().chain(&self.regions).find(|mapped| mapped.region.backing == region.backing);
            let file = match known {
                Some(mapped) => mapped.file.clone(),
                None => match libraries.load(target, region) {
                    Ok(library) => Some(library),
                    Err(why) => {
                        let file = file_name(region);
                        tracing::debug!(pid = target.pid(), file, why, "cannot load a mapped file");
                        libraries.notices.push(format!("{file} has no names or unwinding: {why}"));
                        None
                    }
                },
            };
            let bias = file.as_ref().and_then(|file| file.binary.bias(region));
            let mapped = MappedCode { region: region.clone(), bias: bias.unwrap_or(0), file: bias.and(file) };
            self.regions.push(mapped);
        }
        // Files that were only in the old mappings must count as idle when the libraries are trimmed.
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

    /// Reads the DWARF that samples are likeliest to need. A large file takes some 30 ms, and a recorder that
    /// spent that on a first sample would be too late for the waits that end meanwhile.
    pub fn read_debug_info_ahead(&self) {
        // The program comes first in the address space. Libraries are mapped from the top down, so those that it was
        // linked with, such as the C library, are above those that it loaded later.
        let Some((program, libraries)) = self.regions.split_first() else { return };
        let files = [program].into_iter().chain(libraries.iter().rev()).filter_map(|mapped| mapped.file.as_ref());
        files.filter_map(|file| file.binary.debug_info.as_ref()).for_each(DebugInfo::read_ahead);
    }

    /// While this is set, no large DWARF is read, and frames in such files have only their symbols. That is for a VM which
    /// may exit while it is read, and whose own frames could then not be named at all.
    pub fn postpone_large_dwarf(&mut self, postpones: bool) {
        if std::mem::replace(&mut self.postpones_large_dwarf, postpones) && !postpones {
            self.forget_frames();
        }
    }

    /// Forgets each mapping whose file has been replaced by another, as when a NIF is rebuilt and loaded again. The
    /// next [`Self::update`] then reads the new file.
    pub fn forget_replaced(&mut self, target: &dyn Target) {
        let is_replaced = |it: &MappedCode| it.file.as_ref().is_some_and(|file| file.is_replaced(target, &it.region));
        self.regions.retain(|mapped| !is_replaced(mapped));
    }

    /// Tells the unwinder where each mapping is, and where in the pool its unwind table is.
    pub fn describe(&self, into: &mut beamsight_unwinder::native::Mappings) {
        into.address_mask = self.address_mask;
        into.count = self.regions.len() as u64;
        for (MappedCode { region, bias, file }, mapping) in self.regions.iter().zip(&mut into.items) {
            *mapping = Mapping { start: region.start, end: region.end, ..Mapping::default() };
            if let Some(file) = file {
                let table = &file.binary.table;
                mapping.origin = bias.wrapping_add(table.origin);
                mapping.table = (file.first_chunk.get() * CHUNK_WORDS) as u32;
                (mapping.index, mapping.pages) = (table.index, table.pages);
            }
        }
    }

    /// The tables at their places in the pool, as [`Self::describe`] gives those, for a walk in user space.
    pub fn unwind_tables(&self) -> UnwindTables {
        let files = self.regions.iter().filter_map(|mapped| mapped.file.as_ref());
        UnwindTables(files.map(|file| (file.first_chunk.get(), file.binary.table.chunks.clone())).collect())
    }

    fn find(&self, address: u64) -> Option<&MappedCode> {
        let index = self.regions.partition_point(|mapped| mapped.region.end <= address);
        self.regions.get(index).filter(|mapped| mapped.region.start <= address)
    }

    /// The addresses of the function that holds `address`.
    pub fn function(&self, address: u64) -> Option<Range<u64>> {
        let mapped = self.find(address)?;
        let function = mapped.file.as_ref()?.binary.function(address.wrapping_sub(mapped.bias))?;
        Some(function.start.wrapping_add(mapped.bias)..function.end.wrapping_add(mapped.bias))
    }

    /// Recovers the frame pointer of a thread that is at `address` with this stack pointer, by analyzing the function's
    /// code. It is for blocked threads, whose frame pointer `/proc` does not show.
    pub fn frame_pointer(&self, memory: &dyn Memory, address: u64, stack_pointer: u64) -> Option<u64> {
        let function = self.function(address)?;
        let length = function.end.checked_sub(function.start).filter(|&length| length <= derive::MAX_CODE_BYTES)?;
        let code = memory.bytes(function.start, length as usize)?;
        let offset = derive::frame_pointer_offset(Arch::HOST, &code, function.start, address)?;
        stack_pointer.checked_add_signed(offset.into())
    }

    /// The functions whose symbols satisfy `matches`, each with its addresses. They are the candidates for tracing.
    pub fn functions(&self, matches: &dyn Fn(&str) -> bool) -> Vec<(String, Range<u64>)> {
        // An indirect function's name is left out in every file. Its own symbol is only the resolver, and the dynamic
        // linker has a private function of the same name, which is not the one that a user means.
        let files = self.regions.iter().filter_map(|mapped| mapped.file.as_ref());
        let ifunc_names = Vec::from_iter(files.flat_map(|file| file.binary.symbols.ifunc_names()));
        let mut found = Vec::new();
        for MappedCode { region, bias, file } in &self.regions {
            let Some(file) = file.as_ref().filter(|_| region.backing != Backing::Vdso) else { continue };
            for (name, code) in file.binary.symbols.all() {
                let code = code.start.wrapping_add(*bias)..code.end.wrapping_add(*bias);
                let is_in_region = (region.start..region.end).contains(&code.start);
                if is_in_region && !code.is_empty() && matches(&name) && !ifunc_names.contains(&name) {
                    found.push((name, code));
                }
            }
        }
        found
    }

    /// The addresses of a function that has no symbol, by the name that its frames have, such as `beam.smp+0x1a2b0`.
    pub fn unnamed_function(&self, name: &str) -> Option<Range<u64>> {
        let (file, start) = name.rsplit_once("+0x")?;
        let start = u64::from_str_radix(start, 16).ok()?;
        let mut of_file = self.regions.iter().filter(|mapped| file_name(&mapped.region) == file);
        of_file.find_map(|mapped| {
            let address = Some(start.wrapping_add(mapped.bias))
                .filter(|it| (mapped.region.start..mapped.region.end).contains(it))?;
            self.function(address).filter(|function| function.start == address)
        })
    }

    /// The symbol of the function that holds `address`.
    pub fn symbol(&self, address: u64) -> Option<String> {
        let mapped = self.find(address)?;
        mapped.file.as_ref()?.binary.symbols.name(address.wrapping_sub(mapped.bias))
    }

    /// The name in the frame of the physical function at `address`: its symbol, or else its file and offset.
    pub fn function_name(&self, address: u64) -> Option<String> {
        self.find(address).map(|mapped| mapped.function_name(address))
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
        let Some(mapped) = self.find(address) else {
            // Not cached, since a JIT may put other code at this address.
            return match self.jit_symbols.name(address) {
                Some(name) => frames.named(Kind::Native, name),
                None => frames.named(Kind::NativeMarker, UNKNOWN),
            };
        };
        let (location, inlined) = match mapped.source_position(address, self.postpones_large_dwarf) {
            Some(SourcePosition { location, inlined }) => (location, inlined),
            None => (None, Vec::new()),
        };
        let mut intern = |name: &str, location| frames.intern(Frame { location, ..Frame::named(Kind::Native, name) });
        let physical = intern(&mapped.function_name(address), location);
        self.physical_frames.insert(address, physical);
        if !inlined.is_empty() {
            let ids = inlined.into_iter().map(|InlinedCall { name, location }| intern(&name, location));
            self.inlined_frames.insert(address, ids.collect());
        }
        physical
    }
}

/// The name of a mapping's file, without its folder.
fn file_name(region: &Region) -> String {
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

    /// Copies a program to `path`, and returns mappings that claim it is mapped.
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
