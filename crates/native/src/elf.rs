//! What all readers of an ELF file share: the file's type, its architecture, and the limits on its sections.

use beamsight_offsets::Arch;
use object::read::elf::ElfFile64;
use object::{Architecture, CompressedFileRange, CompressionFormat, LittleEndian, Object, ObjectSection, ReadRef};

/// Both supported architectures are 64-bit and little-endian.
pub(crate) type Elf<'data, R> = ElfFile64<'data, LittleEndian, R>;

/// A section that is larger than this, once decompressed, is not read.
pub(crate) const MAX_SECTION_BYTES: u64 = 256 << 20;

pub(crate) fn arch<'a>(elf: &Elf<'a, impl ReadRef<'a>>) -> Arch {
    if elf.architecture() == Architecture::Aarch64 { Arch::Aarch64 } else { Arch::X86_64 }
}

/// Where a section is stored in its file, or `None` if decompressing it could take too much memory.
///
/// zstd is refused, because its decoder does not stop at the size that the section claims.
pub(crate) fn bounded_range<'a>(section: &impl ObjectSection<'a>) -> Option<CompressedFileRange> {
    let stored = section.compressed_file_range().ok()?;
    (stored.uncompressed_size <= MAX_SECTION_BYTES && stored.format != CompressionFormat::Zstandard).then_some(stored)
}
