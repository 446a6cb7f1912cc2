//! Inlined functions and source lines for native code, from the DWARF of a mapped file or of its debug file.
//!
//! When a file is loaded, only the places of its DWARF sections are noted, and the file is kept open, since the target
//! may have exited by the time that its samples are symbolized. The sections are read when an address in the file
//! is first looked up, unless [`DebugInfo::read_ahead`] has read them. DWARF that is damaged or over a limit gives no
//! answer, and frames then have only their symbols.

mod reader;
#[cfg(test)]
mod tests;
mod units;

use crate::elf::{Elf, FileId, bounded_range};
use beamsight_profile::Location;
use gimli::SectionId;
use object::{CompressedData, CompressedFileRange, Object, ReadRef};
use reader::{Meter, MeteredReader};
use std::cell::{Cell, RefCell};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use units::Units;

/// The sections that functions and lines need. Those that describe variables and macros are never read.
const SECTIONS: [SectionId; 10] = [
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// The most that [`SECTIONS`] may take in one file, decompressed. Reading them holds up the draining of samples.
const MAX_FILE_BYTES: u64 = 64 << 20;
/// The most that they may take in all files together.
const MAX_TOTAL_BYTES: u64 = 128 << 20;
/// No file is read ahead once all files take this much.
const READ_AHEAD_BYTES: u64 = 24 << 20;
/// A file with no more DWARF than this is always read ahead, whichever others come before it in the address space.
const SMALL_BYTES: u64 = 256 << 10;
/// The most files that are kept open in case their DWARF is needed.
const MAX_OPEN_FILES: u64 = 128;

/// Where an address is in the source.
pub(crate) struct SourcePosition {
    /// The place in the physical function. If the address is in inlined code, it is that of the outermost call.
    pub location: Option<Location>,
    /// The inlined calls that the address is in, outermost first.
    pub inlined: Vec<InlinedCall>,
}

pub(crate) struct InlinedCall {
    /// The function that was inlined.
    pub name: String,
    /// The place in that function.
    pub location: Option<Location>,
}

/// What the DWARF of all files uses together.
#[derive(Clone, Default)]
pub(crate) struct DwarfUsage {
    open_files: Rc<Cell<u64>>,
    bytes: Rc<Cell<u64>>,
    /// Whether a file may have only [`SMALL_BYTES`].
    is_only_small: bool,
}

impl DwarfUsage {
    pub fn only_small() -> Self {
        Self { is_only_small: true, ..Self::default() }
    }
}

/// A share of one count in [`DwarfUsage`], which is given back on drop.
struct Reservation {
    used: Rc<Cell<u64>>,
    amount: u64,
}

impl Reservation {
    fn new(used: &Rc<Cell<u64>>, amount: u64, limit: u64) -> Option<Self> {
        let total = used.get() + amount;
        if total > limit {
            return None;
        }
        used.set(total);
        Some(Self { used: used.clone(), amount })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.used.set(self.used.get() - self.amount);
    }
}

/// The DWARF of one file.
pub(crate) struct DebugInfo(RefCell<State>);

enum State {
    Unread(Unread),
    Loaded { units: Box<Units>, _bytes: Reservation },
    Unusable,
}

struct Unread {
    file: File,
    /// As it was when the file's symbols were read.
    id: FileId,
    sections: Vec<(SectionId, CompressedFileRange)>,
    /// What the sections will take in memory.
    bytes: u64,
    usage: DwarfUsage,
    _open_file: Reservation,
}

impl DebugInfo {
    /// Notes where the DWARF of `elf` is, without reading it. `None` if it has none, or too much. `file` is the file
    /// that `elf` was parsed from.
    pub fn locate<'a>(elf: &Elf<'a, impl ReadRef<'a>>, file: File, usage: &DwarfUsage) -> Option<Self> {
        elf.section_by_name(SectionId::DebugInfo.name())?;
        let mut sections = Vec::new();
        let mut bytes: u64 = 0;
        for id in SECTIONS {
            let Some(section) = elf.section_by_name(id.name()) else { continue };
            let Some(stored) = bounded_range(&section) else {
                tracing::debug!(section = id.name(), "DWARF is not used: a section is too large, damaged or in zstd");
                return None;
            };
            bytes = bytes.saturating_add(stored.uncompressed_size.max(stored.compressed_size));
            sections.push((id, stored));
        }
        if bytes > if usage.is_only_small { SMALL_BYTES } else { MAX_FILE_BYTES } {
            tracing::debug!(bytes, "DWARF is not used: it is too large");
            return None;
        }
        let Some(_open_file) = Reservation::new(&usage.open_files, 1, MAX_OPEN_FILES) else {
            tracing::debug!("DWARF is not used: too many files are open");
            return None;
        };
        let id = FileId::of(&file).ok()?;
        Some(Self(State::Unread(Unread { file, id, sections, bytes, usage: usage.clone(), _open_file }).into()))
    }

    /// Reads the DWARF before it is needed, unless it is large and [`READ_AHEAD_BYTES`] are in use.
    pub fn read_ahead(&self) {
        let state = &mut *self.0.borrow_mut();
        let is_affordable = |it: &Unread| it.bytes <= SMALL_BYTES || it.usage.bytes.get() < READ_AHEAD_BYTES;
        if matches!(state, State::Unread(unread) if is_affordable(unread)) {
            state.read();
        }
    }

    /// Whether a lookup would first have to read more than a little.
    pub fn is_slow_to_read(&self) -> bool {
        matches!(&*self.0.borrow(), State::Unread(unread) if unread.bytes > SMALL_BYTES)
    }

    /// Looks up one of the file's own addresses, and first reads the DWARF if that is still to do.
    pub fn find(&self, address: u64) -> Option<SourcePosition> {
        let state = &mut *self.0.borrow_mut();
        state.read();
        let State::Loaded { units, .. } = state else { return None };
        let position = units.find(address);
        if units.is_exhausted() {
            tracing::debug!("DWARF is no longer used: parsing it takes too many reads");
            *state = State::Unusable;
        }
        position
    }
}

impl State {
    fn read(&mut self) {
        if let Self::Unread(unread) = self {
            *self = unread.load().unwrap_or_else(|why| {
                tracing::debug!(why, "DWARF is not used");
                Self::Unusable
            });
        }
    }
}

impl Unread {
    fn load(&self) -> Result<State, &'static str> {
        let _bytes = Reservation::new(&self.usage.bytes, self.bytes, MAX_TOTAL_BYTES)
            .ok_or("that of other files takes too much memory")?;
        let meter = Rc::<Meter>::default();
        let dwarf = gimli::Dwarf::load(|wanted| match self.sections.iter().find(|(id, _)| *id == wanted) {
            Some((_, stored)) => match read_section(&self.file, stored) {
                Some(bytes) => Ok(MeteredReader::new(bytes, meter.clone())),
                None => Err("a section cannot be read"),
            },
            None => Ok(MeteredReader::new(Vec::new(), meter.clone())),
        })?;
        if FileId::of(&self.file).ok() != Some(self.id) {
            return Err("the file has been rewritten");
        }
        let units = Units::index(dwarf, meter).ok_or("it is over a limit")?;
        tracing::debug!(bytes = self.bytes, "read the DWARF of a file");
        Ok(State::Loaded { units: units.into(), _bytes })
    }
}

fn read_section(file: &File, stored: &CompressedFileRange) -> Option<Vec<u8>> {
    let mut data = vec![0; stored.compressed_size as usize];
    file.read_exact_at(&mut data, stored.offset).ok()?;
    if stored.format == object::CompressionFormat::None {
        return Some(data);
    }
    let compressed = CompressedData { format: stored.format, data: &data, uncompressed_size: stored.uncompressed_size };
    Some(compressed.decompress().ok()?.into_owned())
}
