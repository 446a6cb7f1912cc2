//! The segments of an ELF file, as the target has them in memory.
//!
//! A VM may have no symbols, so attaching searches its segments: for the text that names its release, and for
//! structures that have a known shape.

use crate::memory::{Image, Memory, ReadError};
use crate::read_budget::ReadBudget;
use crate::target::Target;
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, elf};
use std::ops::Range;

/// The limit on the total size of the segments of one kind. Any beyond it are ignored. A real VM has under 20 MiB in
/// all.
const MAX_SEGMENT_BYTES: u64 = 128 << 20;

/// A file is not believed if it claims this many program headers or more.
const TOO_MANY_HEADERS: u64 = 256;

/// Segments are searched in chunks of this size.
const CHUNK_BYTES: u64 = 256 << 10;
/// Each chunk also has this much of the next, so that any text that is searched for is whole in one chunk.
const CHUNK_OVERLAP: u64 = 512;

type Header = elf::ProgramHeader64<LittleEndian>;

/// The program headers of one ELF file that a target has loaded.
pub struct Segments {
    headers: Vec<Header>,
    /// What to add to an address in the file to get the address in the target.
    pub bias: u64,
}

impl Segments {
    /// The segments of the target's main program.
    pub fn of_program(target: &dyn Target) -> Option<Self> {
        let (address, count) = target.program_headers()?;
        let headers = Self::headers(target, address, count)?;
        let own = headers.iter().find(|header| header.p_type(LittleEndian) == elf::PT_PHDR);
        Some(Self { bias: own.map_or(0, |own| address.wrapping_sub(own.p_vaddr(LittleEndian))), headers })
    }

    /// The segments of the file whose first byte is mapped at `start`.
    pub fn at(memory: &dyn Memory, start: u64) -> Option<Self> {
        let bytes = memory.bytes(start, size_of::<elf::FileHeader64<LittleEndian>>())?;
        let file = elf::FileHeader64::<LittleEndian>::parse(&bytes[..]).ok()?;
        let address = start.checked_add(file.e_phoff(LittleEndian))?;
        let headers = Self::headers(memory, address, file.e_phnum(LittleEndian).into())?;
        let first = headers.iter().find(|header| header.p_type(LittleEndian) == elf::PT_LOAD)?;
        Some(Self { bias: start.wrapping_sub(first.p_vaddr(LittleEndian)), headers })
    }

    fn headers(memory: &dyn Memory, address: u64, count: u64) -> Option<Vec<Header>> {
        if count >= TOO_MANY_HEADERS {
            tracing::debug!("a file claims too many ELF program headers");
            return None;
        }
        let bytes = memory.try_bytes(address, count as usize * size_of::<Header>());
        let bytes = bytes.inspect_err(|error| tracing::debug!(%error, "cannot read ELF program headers")).ok()?;
        object::pod::slice_from_all_bytes(&bytes).ok().map(<[Header]>::to_vec)
    }

    /// The addresses of the loaded segments that have all of the flags `wanted`, and none of `unwanted`.
    fn with(&self, wanted: u32, unwanted: u32) -> Vec<Range<u64>> {
        let left = ReadBudget::new(MAX_SEGMENT_BYTES);
        let fits = |header: &&Header| {
            let flags = header.p_flags(LittleEndian) & (wanted | unwanted);
            header.p_type(LittleEndian) == elf::PT_LOAD
                && flags == wanted
                && left.spend(header.p_memsz(LittleEndian)).is_some()
        };
        let span = |header: &Header| {
            let start = self.bias.wrapping_add(header.p_vaddr(LittleEndian));
            start..start.saturating_add(header.p_memsz(LittleEndian))
        };
        self.headers.iter().filter(fits).map(span).collect()
    }

    /// The addresses of the executable segments.
    pub fn code(&self) -> Vec<Range<u64>> {
        self.with(elf::PF_X, 0)
    }

    /// The addresses of the segments that may hold strings, in the order in which to search them. Code comes last: only
    /// some linkers put strings there, and reading it pages all of it in.
    pub fn with_strings(&self) -> Vec<Range<u64>> {
        [self.with(0, elf::PF_X), self.with(elf::PF_X, elf::PF_W)].concat()
    }

    /// Copies the writable segments.
    pub fn globals(&self, memory: &dyn Memory) -> Result<Globals, ReadError> {
        let copy = |segment: &Range<u64>| {
            let start = segment.start.checked_next_multiple_of(8).ok_or(ReadError::OverLimit)?;
            Ok(Image { start, bytes: memory.try_bytes(start, segment.end.saturating_sub(start) as usize)? })
        };
        self.with(elf::PF_W, 0).iter().map(copy).collect::<Result<_, _>>().map(Globals)
    }
}

/// A copy of a part of a segment, to search for text. It overlaps the next chunk a little.
pub struct SegmentChunk(Image);

impl SegmentChunk {
    /// The chunks of `segment`, up to the first that cannot be read.
    pub fn all(memory: &dyn Memory, segment: Range<u64>) -> impl Iterator<Item = Self> {
        let end = segment.end;
        let copy =
            move |start: u64| Image::copy(memory, start, end.min(start.saturating_add(CHUNK_BYTES + CHUNK_OVERLAP)));
        segment.step_by(CHUNK_BYTES as usize).map_while(copy).map(Self)
    }

    /// Each occurrence of `text`: its address, and the chunk's bytes from there on. One that starts in the overlap is
    /// left to the next chunk.
    pub fn find<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = (u64, &'a [u8])> {
        let own = memchr::memmem::find_iter(&self.0.bytes, text).filter(|&at| (at as u64) < CHUNK_BYTES);
        own.map(|at| (self.0.start + at as u64, &self.0.bytes[at..]))
    }
}

/// A copy of a file's writable segments, which hold its global variables. A runtime finds structures in it by their
/// shape.
pub struct Globals(Vec<Image>);

impl Globals {
    /// The address and the value of each aligned word.
    pub fn iter(&self) -> impl Iterator<Item = (u64, u64)> {
        (self.0.iter()).flat_map(|image| {
            (image.start..).step_by(8).zip(image.bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)))
        })
    }

    pub fn contains(&self, address: u64) -> bool {
        self.0.iter().any(|image| image.contains(address))
    }
}

impl Memory for Globals {
    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), ReadError> {
        self.0.iter().find_map(|image| image.read(address, into).ok()).ok_or(ReadError::NotCopied)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_are_limited_by_their_sum() {
        let header = [u64::from(elf::PF_X) << 32 | u64::from(elf::PT_LOAD), 0, 0, 0, 0, 50 << 20, 0];
        let memory = Image { start: 0, bytes: header.map(u64::to_le_bytes).concat().repeat(255) };
        let segments = Segments { headers: Segments::headers(&memory, 0, 255).unwrap(), bias: 0 };
        assert_eq!(segments.code(), [0..50 << 20, 0..50 << 20]);
    }
}
