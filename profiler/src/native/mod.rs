//! The target's native code: unwind tables for the kernel, and names for what comes back.

mod binary;
mod cfi;
mod debug_file;
mod derive;
mod foreign;
mod kernel;
mod libraries;
mod symbols;
mod table;

pub(crate) use kernel::KernelSymbols;
pub(crate) use libraries::Libraries;

use crate::profile::{FrameId, Frames, Kind, UNKNOWN};
use crate::target::{Backing, Mappings, Region, Target};
use beamsight_unwinder::native::{CHUNK_WORDS, MAX_MAPPINGS, Mapping};
use foldhash::HashMap;
use foreign::Foreign;
use libraries::Library;
use std::ops::Range;
use std::rc::Rc;

struct Placed {
    region: Region,
    /// What to subtract from an address to get the file's own.
    bias: u64,
    file: Option<Rc<Library>>,
}

#[derive(Default)]
pub(crate) struct NativeCode {
    /// Ascending.
    regions: Vec<Placed>,
    address_mask: u64,
    names: HashMap<u64, FrameId>,
    pub foreign: Foreign,
}

impl NativeCode {
    /// Follows the target's mappings, and says whether its code changed.
    pub fn update(&mut self, target: &Target, mappings: &Mappings, libraries: &mut Libraries) -> bool {
        let wanted = || mappings.0.iter().filter(|region| region.is_native_code()).take(MAX_MAPPINGS);
        if wanted().eq(self.regions.iter().map(|placed| &placed.region)) {
            return false;
        }
        let old = std::mem::take(&mut self.regions);
        for region in wanted() {
            let known = old.iter().chain(&self.regions).find(|placed| placed.region.backing == region.backing);
            let file = match known {
                Some(placed) => placed.file.clone(),
                None => (libraries.load(target, region))
                    .map_err(|why| {
                        libraries.notices.push(format!("{} has no names or unwinding: {why}", label(region)))
                    })
                    .ok(),
            };
            let bias = file.as_ref().and_then(|file| file.binary.bias(region));
            let placed = Placed { region: region.clone(), bias: bias.unwrap_or(0), file: bias.and(file) };
            self.regions.push(placed);
        }
        self.address_mask = mappings.address_mask();
        self.names.clear();
        true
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
            crate::profile::printable(&path.file_name().unwrap_or_default().to_string_lossy())
        }
        _ => "vdso".into(),
    }
}
