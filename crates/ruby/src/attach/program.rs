//! Finds the file that holds the VM, whatever it is called. That is a shared library, or the executable itself.

use beamsight_offsets::ruby::Banner;
use beamsight_process::{BoundedFile, Mappings, Region, SegmentChunk, Segments, Target};
use beamsight_unwinder::native::MAX_MAPPINGS;
use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{LittleEndian, elf};

const DURING_GC: &[u8] = b"rb_during_gc";
const GC_COUNT: &[u8] = b"rb_gc_count";

/// A message that every Ruby VM has among its strings.
const VM_MESSAGE: &[u8] = b"stack level too deep\0";

/// A file whose `.dynsym` or `.dynstr` is larger than this is not a Ruby.
const MAX_SECTION_BYTES: u64 = 4 << 20;

/// The addresses of two functions that every version exports for extensions.
#[derive(Clone, Copy)]
pub struct Accessors {
    /// `rb_during_gc`, which reads the collector's flags.
    pub(crate) during_gc: u64,
    /// `rb_gc_count`, which reads the count of collections.
    pub(crate) gc_count: u64,
}

/// The file that holds the VM, as the target has mapped it.
pub(crate) struct Program {
    pub banner: Banner,
    pub segments: Segments,
    /// `None` for an executable that exports nothing, as one may that loads no extensions.
    pub accessors: Option<Accessors>,
}

impl Program {
    /// Takes the mapped file that exports the accessors, or else the executable. `None` if that is not a Ruby.
    pub fn find(target: &dyn Target, mappings: &Mappings) -> Option<Self> {
        let code = Vec::from_iter(mappings.0.iter().filter(|region| region.is_native_code()).take(MAX_MAPPINGS));
        let has_code = |first: &Region| code.iter().any(|region| region.backing == first.backing);
        let mut files = mappings.0.iter().filter(|region| region.offset == 0 && has_code(region)).take(MAX_MAPPINGS);
        let (segments, accessors) = match files.find_map(|region| Some((region.start, accessors(target, region)?))) {
            Some((start, in_file)) => {
                let segments = Segments::at(target, start)?;
                let in_memory = Accessors {
                    during_gc: in_file.during_gc.wrapping_add(segments.bias),
                    gc_count: in_file.gc_count.wrapping_add(segments.bias),
                };
                (segments, Some(in_memory))
            }
            None => (Segments::of_program(target)?, None),
        };
        let chunks = || segments.with_strings().into_iter().flat_map(|segment| SegmentChunk::all(target, segment));
        // A banner alone is not enough, since another program may quote one.
        if accessors.is_none() && !chunks().any(|chunk| chunk.find(VM_MESSAGE).next().is_some()) {
            return None;
        }
        let banner = chunks()
            .find_map(|chunk| chunk.find(Banner::PREFIX.as_bytes()).find_map(|(_, text)| Banner::parse(text)))?;
        Some(Self { banner, segments, accessors })
    }
}

/// Looks up the accessors among the dynamic symbols of the file that is mapped at `region`. The addresses are those in
/// the file, without the load bias. `None` unless the file defines both.
pub fn accessors(target: &dyn Target, region: &Region) -> Option<Accessors> {
    let data = BoundedFile::new(target.open_mapped(region)?);
    let sections = elf::FileHeader64::<LittleEndian>::parse(&data).ok()?.sections(LittleEndian, &data).ok()?;
    let section = |name: &[u8]| {
        let (_, section) = sections.section_by_name(LittleEndian, name)?;
        (section.sh_size(LittleEndian) <= MAX_SECTION_BYTES).then_some(section)
    };
    let names = section(b".dynstr")?.data(LittleEndian, &data).ok()?;
    // This rules out most files before their symbols are read.
    memchr::memmem::find(names, DURING_GC)?;
    let symbols: &[elf::Sym64<LittleEndian>] = section(b".dynsym")?.data_as_array(LittleEndian, &data).ok()?;
    let address = |wanted: &[u8]| {
        let is_wanted = |name: &[u8]| name.strip_prefix(wanted).is_some_and(|rest| rest.starts_with(&[0]));
        let mut defined = symbols.iter().filter(|symbol| !symbol.is_undefined(LittleEndian));
        let symbol =
            defined.find(|symbol| names.get(symbol.st_name(LittleEndian) as usize..).is_some_and(is_wanted))?;
        Some(symbol.st_value(LittleEndian))
    };
    Some(Accessors { during_gc: address(DURING_GC)?, gc_count: address(GC_COUNT)? })
}
