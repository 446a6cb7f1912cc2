//! Reads one ELF file, and keeps what profiling needs of it: its functions, their names, and its unwind table.

use crate::dwarf::{DebugInfo, DwarfUsage};
use crate::elf::{Elf, arch};
use crate::rule::{Place, compose};
use crate::symbols::Symbols;
use crate::table::{Table, TableBuilder};
use crate::{cfi, debug_file, derive};
use beamsight_offsets::Arch;
use beamsight_process::{BoundedFile, Image, Region, Target};
use beamsight_unwinder::native::Base;
use beamsight_unwinder::registers::LINK;
use object::read::elf::ProgramHeader;
use object::{LittleEndian, Object, ObjectSection, ReadRef, RelocationTarget, elf};
use std::fs::File;
use std::ops::Range;

/// The first entry of `.plt`, which enters the dynamic linker and gets no rule.
const AARCH64_PLT_HEADER_BYTES: u64 = 32;
const X86_64_PLT_HEADER_BYTES: u64 = 16;
/// An x86_64 `.plt` entry is `jmp *slot; push index; jmp header`. From this offset on, it has pushed a word.
const X86_64_PLT_PUSHED_FROM: u8 = 11;

/// An executable segment.
struct Segment {
    addresses: Range<u64>,
    file_offset: u64,
}

/// All addresses here are the file's own, as its headers give them. [`Binary::bias`] relates them to a target's.
pub(crate) struct Binary {
    segments: Vec<Segment>,
    /// Ascending. A stripped file's functions are still known from their unwind information.
    functions: Vec<Range<u64>>,
    pub symbols: Symbols,
    pub table: Table,
    /// `None` unless the file or its debug file has DWARF.
    pub debug_info: Option<DebugInfo>,
}

impl Binary {
    /// Reads `file`, which `target` has mapped at `region`, and its separate debug file if there is one. `file` is
    /// `None` for the vDSO, which is copied from the target's memory. An error is a reason to show to the user.
    pub fn load(
        target: &dyn Target,
        region: &Region,
        file: Option<File>,
        dwarf_usage: &DwarfUsage,
        notices: &mut Vec<String>,
    ) -> Result<Self, String> {
        let Some(file) = file else {
            let image = Image::copy(target, region.start, region.end).ok_or("it cannot be read")?;
            let elf = Elf::parse(&image.bytes[..]).map_err(|error| error.to_string())?;
            return Ok(Self::from_files(&elf, None::<&Elf<&[u8]>>));
        };
        // `BoundedFile` takes its file, so DWARF needs a second descriptor. It is closed at once if there is no DWARF.
        let with_copy = |file: File| (file.try_clone().ok(), BoundedFile::new(file));
        let (copy, data) = with_copy(file);
        let elf = Elf::parse(&data).map_err(|error| error.to_string())?;
        let (debug_copy, debug_data) = debug_file::find(target, region, &elf, notices).map(with_copy).unzip();
        let debug = debug_data.as_ref().and_then(|data| Elf::parse(data).ok());

        let binary = Self::from_files(&elf, debug.as_ref());
        let debug_info = debug
            .and_then(|debug| DebugInfo::locate(&debug, debug_copy??, dwarf_usage))
            .or_else(|| DebugInfo::locate(&elf, copy?, dwarf_usage));
        Ok(Self { debug_info, ..binary })
    }

    fn from_files<'a, 'b>(elf: &Elf<'a, impl ReadRef<'a>>, debug: Option<&Elf<'b, impl ReadRef<'b>>>) -> Self {
        let segments: Vec<_> = (elf.elf_program_headers().iter())
            .filter(|header| {
                header.p_type(LittleEndian) == elf::PT_LOAD && header.p_flags(LittleEndian) & elf::PF_X != 0
            })
            .map(|header| {
                let start = header.p_vaddr(LittleEndian);
                let end = start.saturating_add(header.p_filesz(LittleEndian));
                Segment { addresses: start..end, file_offset: header.p_offset(LittleEndian) }
            })
            .collect();
        let start = segments.iter().map(|segment| segment.addresses.start).min().unwrap_or(0);
        let end = segments.iter().map(|segment| segment.addresses.end).max().unwrap_or(0);

        let mut builder = TableBuilder::new(start..end);
        let mut symbols = Symbols::default();
        cfi::read(elf, &mut builder);
        symbols.read(elf);
        if let Some(debug) = debug {
            cfi::read(debug, &mut builder);
            symbols.read(debug);
        }
        derive_missing_rules(elf, &symbols, &mut builder);
        add_linkage_tables(elf, &mut builder);
        let (table, functions) = builder.finish();
        Self { segments, functions, symbols, table, debug_info: None }
    }

    /// What to add to one of the file's own addresses to get the target's, where the file is mapped as `region`.
    /// `None` if the region has no part of an executable segment.
    pub fn bias(&self, region: &Region) -> Option<u64> {
        let mapped = region.offset..region.offset.saturating_add(region.end - region.start);
        let segment = self.segments.iter().find(|segment| {
            let length = segment.addresses.end - segment.addresses.start;
            segment.file_offset < mapped.end && mapped.start < segment.file_offset.saturating_add(length)
        })?;
        let start_in_file = segment.addresses.start.wrapping_sub(segment.file_offset).wrapping_add(region.offset);
        Some(region.start.wrapping_sub(start_in_file))
    }

    /// The addresses of the function that holds `address`, according to the unwind information.
    pub fn function(&self, address: u64) -> Option<Range<u64>> {
        let index = self.functions.partition_point(|function| function.start <= address).checked_sub(1)?;
        Some(self.functions[index].clone()).filter(|function| function.contains(&address))
    }
}

/// Derives rules from the machine code, if the unwind information covers no more than half of it.
fn derive_missing_rules<'a>(elf: &Elf<'a, impl ReadRef<'a>>, symbols: &Symbols, table: &mut TableBuilder) {
    let Some(text) = elf.section_by_name(".text") else { return };
    let is_mostly_uncovered = text.size() >= 2 * table.bytes_covered();
    // No user code is in the upper half of the address space, where sums of addresses could overflow.
    let is_in_user_space = text.address() >> 63 == 0;
    if !is_mostly_uncovered || !is_in_user_space || text.size() > derive::MAX_CODE_BYTES {
        return;
    }
    let Ok(code) = text.data() else { return };
    // A static function that is only called through a table, as a NIF is, may have no symbol. But the table's
    // pointer to it has a relocation.
    let relocations = elf.dynamic_relocations().into_iter().flatten();
    let pointed_to = relocations.filter(|(_, relocation)| relocation.target() == RelocationTarget::Absolute);
    let entries = symbols.starts().chain(pointed_to.map(|(_, relocation)| relocation.addend() as u64));
    derive::add_rules(arch(elf), code, text.address(), entries, table);
}

/// Adds rules for the procedure linkage tables (PLTs), the stubs through which a file calls other files. Only GNU ld
/// for x86_64 writes unwind information for them.
fn add_linkage_tables<'a>(elf: &Elf<'a, impl ReadRef<'a>>, table: &mut TableBuilder) {
    let arch = arch(elf);
    let mut places = [Place::Unchanged; _];
    if arch == Arch::X86_64 {
        places[LINK] = Place::At(-8);
    }
    for name in [".plt", ".plt.got", ".plt.sec", ".iplt"] {
        let Some(section) = elf.section_by_name(name) else { continue };
        let (header_bytes, rule) = match (arch, name) {
            (Arch::Aarch64, ".plt") => (AARCH64_PLT_HEADER_BYTES, compose(Base::Stack, 0, 0, places)),
            (Arch::Aarch64, _) => (0, compose(Base::Stack, 0, 0, places)),
            (Arch::X86_64, ".plt") => (X86_64_PLT_HEADER_BYTES, compose(Base::Plt, 8, X86_64_PLT_PUSHED_FROM, places)),
            (Arch::X86_64, _) => (0, compose(Base::Stack, 8, 0, places)),
        };
        let start = section.address().saturating_add(header_bytes);
        let end = section.address().saturating_add(section.size());
        table.add_function(start..end, rule.map(|rule| (start, rule)).as_slice());
    }
}
