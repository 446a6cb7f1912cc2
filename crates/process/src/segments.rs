//! The segments of an ELF file, as the target has them in memory.

use crate::memory::{Image, Memory, ReadError};
use crate::read_budget::ReadBudget;
use crate::target::Target;
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, elf};
use std::ops::Range;

/// A VM's segments are under 20 MiB together. Those of one kind are left out from where their sum is far larger.
const MAX_SEGMENT_BYTES: u64 = 128 << 20;

/// Segments are searched in pieces of this size, which overlap by more than a banner's length.
const PIECE: u64 = 256 << 10;
const OVERLAP: u64 = 512;

type Header = elf::ProgramHeader64<LittleEndian>;

pub struct Segments {
    headers: Vec<Header>,
    /// What to add to the file's own addresses.
    pub bias: u64,
}

impl Segments {
    pub fn of_program(target: &dyn Target) -> Option<Self> {
        let (address, count) = target.program_headers()?;
        let headers = Self::headers(target, address, count)?;
        let own = headers.iter().find(|header| header.p_type(LittleEndian) == elf::PT_PHDR);
        Some(Self { bias: own.map_or(0, |own| address.wrapping_sub(own.p_vaddr(LittleEndian))), headers })
    }

    /// Of the file whose first byte is mapped at `start`.
    pub fn at(memory: &dyn Memory, start: u64) -> Option<Self> {
        let bytes = memory.bytes(start, size_of::<elf::FileHeader64<LittleEndian>>())?;
        let file = elf::FileHeader64::<LittleEndian>::parse(&bytes[..]).ok()?;
        let address = start.checked_add(file.e_phoff(LittleEndian))?;
        let headers = Self::headers(memory, address, file.e_phnum(LittleEndian).into())?;
        let first = headers.iter().find(|header| header.p_type(LittleEndian) == elf::PT_LOAD)?;
        Some(Self { bias: start.wrapping_sub(first.p_vaddr(LittleEndian)), headers })
    }

    fn headers(memory: &dyn Memory, address: u64, count: u64) -> Option<Vec<Header>> {
        let bytes = memory.try_bytes(address, (count < 256).then_some(count as usize)? * size_of::<Header>());
        let bytes = bytes.inspect_err(|error| tracing::debug!(%error, "cannot read ELF program headers")).ok()?;
        object::pod::slice_from_all_bytes(&bytes).ok().map(<[Header]>::to_vec)
    }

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

    pub fn code(&self) -> Vec<Range<u64>> {
        self.with(elf::PF_X, 0)
    }

    /// Those that may hold strings. The code comes last: it does only with some linkers, and reading
    /// it pages all of it in.
    pub fn with_strings(&self) -> Vec<Range<u64>> {
        [self.with(0, elf::PF_X), self.with(elf::PF_X, elf::PF_W)].concat()
    }

    pub fn globals(&self, memory: &dyn Memory) -> Result<Globals, ReadError> {
        let copy = |segment: &Range<u64>| {
            let start = segment.start.checked_next_multiple_of(8).ok_or(ReadError::OverLimit)?;
            Ok(Image { start, bytes: memory.try_bytes(start, segment.end.saturating_sub(start) as usize)? })
        };
        self.with(elf::PF_W, 0).iter().map(copy).collect::<Result<_, _>>().map(Globals)
    }
}

/// A part of a segment, and the start of the next.
pub struct SegmentChunk(Image);

impl SegmentChunk {
    /// Those of `segment`, up to the first that cannot be read.
    pub fn all(memory: &dyn Memory, segment: Range<u64>) -> impl Iterator<Item = Self> {
        let end = segment.end;
        let copy = move |start: u64| Image::copy(memory, start, end.min(start.saturating_add(PIECE + OVERLAP)));
        segment.step_by(PIECE as usize).map_while(copy).map(Self)
    }

    /// The address of each `text`, and the bytes from there on.
    pub fn find<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = (u64, &'a [u8])> {
        let own = memchr::memmem::find_iter(&self.0.bytes, text).filter(|&at| (at as u64) < PIECE);
        own.map(|at| (self.0.start + at as u64, &self.0.bytes[at..]))
    }
}

/// A copy of a file's writable segments. With no symbols, structures are found in it by their shape.
pub struct Globals(Vec<Image>);

impl Globals {
    /// Each word, after its address.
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
