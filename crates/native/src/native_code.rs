//! The files of native code that one target has mapped, each at its place in that address space.

use crate::derive;
use crate::foreign::Foreign;
use crate::libraries::{Libraries, Library};
use beamsight_offsets::Arch;
use beamsight_process::{Backing, Mappings, Memory, Region, Target};
use beamsight_profile::{FrameId, Frames, Kind, UNKNOWN};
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

#[derive(Default)]
pub struct NativeCode {
    /// Ascending.
    regions: Vec<Placed>,
    address_mask: u64,
    names: HashMap<u64, FrameId>,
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
        self.names.clear();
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

    pub fn forget_frames(&mut self) {
        self.names.clear();
    }

    pub fn frame(&mut self, address: u64, frames: &mut Frames) -> FrameId {
        if let Some(&id) = self.names.get(&address) {
            return id;
        }
        let Some(placed) = self.find(address) else {
            return match self.foreign.name(address) {
                Some(name) => frames.named(Kind::Native, name),
                None => frames.named(Kind::NativeMarker, UNKNOWN),
            };
        };
        let name = match &placed.file {
            Some(file) => {
                let own = address.wrapping_sub(placed.bias);
                let start = || file.binary.function(own).map_or(own, |function| function.start);
                file.binary.symbols.name(own).unwrap_or_else(|| format!("{}+{:#x}", label(&placed.region), start()))
            }
            None => label(&placed.region),
        };
        let id = frames.named(Kind::Native, &name);
        self.names.insert(address, id);
        id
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
