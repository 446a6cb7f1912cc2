//! What all readers of an ELF file share: the file's type, identity and architecture, and the limits on its sections.

use beamsight_offsets::Arch;
use object::read::elf::ElfFile64;
use object::{Architecture, CompressedFileRange, CompressionFormat, LittleEndian, Object, ObjectSection, ReadRef};
use std::fs::File;
use std::os::unix::fs::MetadataExt;

/// Both supported architectures are 64-bit and little-endian.
pub(crate) type Elf<'data, R> = ElfFile64<'data, LittleEndian, R>;

/// A section that is larger than this, once decompressed, is not read.
pub(crate) const MAX_SECTION_BYTES: u64 = 256 << 20;

/// Tells one version of one file from all others. The inode alone does not: its number is reused, and a file can be
/// rewritten in place. The default value stands for the vDSO, which has no file.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct FileId {
    device: u64,
    inode: u64,
    size: u64,
    modified_seconds: i64,
    modified_nanoseconds: i64,
}

impl FileId {
    pub fn of(file: &File) -> std::io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.size(),
            modified_seconds: metadata.mtime(),
            modified_nanoseconds: metadata.mtime_nsec(),
        })
    }
}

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
