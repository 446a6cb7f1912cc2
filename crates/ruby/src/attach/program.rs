//! The file that holds the VM, whatever it is called: a shared library, or the program itself.

use beamsight_offsets::ruby::Banner;
use beamsight_process::{BoundedFile, Mappings, Region, SegmentChunk, Segments, Target};
use beamsight_unwinder::native::MAX_MAPPINGS;
use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{LittleEndian, elf};

/// Every version exports these for extensions. The first reads the collector's flags, and the second its count.
const ACCESSORS: [&[u8]; 2] = [b"rb_during_gc", b"rb_gc_count"];

/// A file with larger tables of symbols is something else.
const MAX_TABLE_BYTES: u64 = 4 << 20;

pub(crate) struct Program {
    pub banner: Banner,
    pub segments: Segments,
    /// The addresses of [`ACCESSORS`]. A program that loads no extensions may export nothing.
    pub accessors: Option<[u64; 2]>,
}

impl Program {
    /// `None` if it is no Ruby.
    pub fn find(target: &dyn Target, mappings: &Mappings) -> Option<Self> {
        let code = Vec::from_iter(mappings.0.iter().filter(|region| region.is_native_code()).take(MAX_MAPPINGS));
        let has_code = |first: &Region| code.iter().any(|it| it.backing == first.backing);
        let mut starts = mappings.0.iter().filter(|region| region.offset == 0 && has_code(region)).take(MAX_MAPPINGS);
        let (segments, accessors) = match starts.find_map(|region| Some((region.start, accessors(target, region)?))) {
            Some((start, own)) => {
                let segments = Segments::at(target, start)?;
                let accessors = own.map(|address| address.wrapping_add(segments.bias));
                (segments, Some(accessors))
            }
            None => (Segments::of_program(target)?, None),
        };
        let pieces = || segments.with_strings().into_iter().flat_map(|segment| SegmentChunk::all(target, segment));
        // Other programs may quote a banner, but not with a message of the VM's own.
        (accessors.is_some() || pieces().any(|piece| piece.find(b"stack level too deep\0").next().is_some()))
            .then_some(())?;
        let banner = pieces()
            .find_map(|piece| piece.find(Banner::PREFIX.as_bytes()).find_map(|(_, text)| Banner::parse(text)))?;
        Some(Self { banner, segments, accessors })
    }
}

pub fn accessors(target: &dyn Target, region: &Region) -> Option<[u64; 2]> {
    let data = BoundedFile::new(target.open_mapped(region)?);
    let sections = elf::FileHeader64::<LittleEndian>::parse(&data).ok()?.sections(LittleEndian, &data).ok()?;
    let section = |name: &[u8]| {
        sections.section_by_name(LittleEndian, name).filter(|(_, it)| it.sh_size(LittleEndian) <= MAX_TABLE_BYTES)
    };
    let names = section(b".dynstr")?.1.data(LittleEndian, &data).ok()?;
    memchr::memmem::find(names, ACCESSORS[0])?;
    let symbols: &[elf::Sym64<LittleEndian>] = section(b".dynsym")?.1.data_as_array(LittleEndian, &data).ok()?;
    let address = |wanted: &[u8]| {
        let is_it = |name: &[u8]| name.strip_prefix(wanted).is_some_and(|rest| rest.starts_with(&[0]));
        let mut defined = symbols.iter().filter(|symbol| !symbol.is_undefined(LittleEndian));
        Some(
            defined
                .find(|symbol| names.get(symbol.st_name(LittleEndian) as usize..).is_some_and(is_it))?
                .st_value(LittleEndian),
        )
    };
    Some([address(ACCESSORS[0])?, address(ACCESSORS[1])?])
}
