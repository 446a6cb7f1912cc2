//! A `gimli` reader that counts its reads, and fails once a budget is spent.
//!
//! The size of DWARF does not bound the work of parsing it: thousands of entries may all point at one long range
//! list or abbreviation table, and `addr2line` parses and keeps a copy for each. It has no limits of its own, but all
//! that it keeps comes through its reader, so a budget here bounds both its time and its memory.

use gimli::{Error, LittleEndian, ReaderOffsetId, Result};
use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

/// Searching or copying a string counts as one more read for each this many bytes.
const STRING_BYTES_PER_READ: usize = 8;

/// The reads that are left to the work under way. All readers of one file share it.
#[derive(Debug, Default)]
pub(super) struct Meter(Cell<usize>);

impl Meter {
    /// Runs `work`, and takes its reads from `budget`. If the budget runs out, it is left at 0 and the result is
    /// `None` whatever `work` returned, since `addr2line` passes over some failed reads.
    pub fn run<T>(&self, budget: &mut usize, work: impl FnOnce() -> Option<T>) -> Option<T> {
        self.0.set(*budget);
        let result = work();
        *budget = self.0.take();
        result.filter(|_| *budget > 0)
    }

    /// Returns whether any budget is left afterwards.
    pub fn spend(&self, reads: usize) -> bool {
        self.0.set(self.0.get().saturating_sub(reads));
        self.0.get() > 0
    }
}

#[derive(Debug, Default)]
struct Section {
    bytes: Vec<u8>,
    meter: Rc<Meter>,
}

/// The unread part of a section.
#[derive(Clone, Debug, Default)]
pub(super) struct MeteredReader {
    section: Rc<Section>,
    unread: Range<usize>,
}

impl MeteredReader {
    pub fn new(bytes: Vec<u8>, meter: Rc<Meter>) -> Self {
        Self { unread: 0..bytes.len(), section: Rc::new(Section { bytes, meter }) }
    }

    /// The unread bytes, free of charge.
    pub fn bytes(&self) -> &[u8] {
        &self.section.bytes[self.unread.clone()]
    }

    fn end_of_input(&self) -> Error {
        Error::UnexpectedEof(gimli::Reader::offset_id(self))
    }

    fn spend(&self, reads: usize) -> Result<()> {
        if self.section.meter.spend(reads) { Ok(()) } else { Err(self.end_of_input()) }
    }

    /// Moves past the next `length` bytes, and returns their place in the section.
    fn advance(&mut self, length: usize) -> Result<Range<usize>> {
        if length > self.unread.len() {
            return Err(self.end_of_input());
        }
        self.spend(1)?;
        let start = self.unread.start;
        self.unread.start += length;
        Ok(start..self.unread.start)
    }
}

impl gimli::Reader for MeteredReader {
    type Endian = LittleEndian;
    type Offset = usize;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    fn len(&self) -> usize {
        self.unread.len()
    }

    fn empty(&mut self) {
        self.unread.start = self.unread.end;
    }

    fn truncate(&mut self, length: usize) -> Result<()> {
        *self = self.clone().split(length)?;
        Ok(())
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.unread.start.wrapping_sub(base.unread.start)
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.unread.start as u64)
    }

    /// Only `gimli`'s error messages need this, and they are never shown.
    fn lookup_offset_id(&self, _id: ReaderOffsetId) -> Option<usize> {
        None
    }

    fn find(&self, byte: u8) -> Result<usize> {
        self.spend(1)?;
        let position = memchr::memchr(byte, self.bytes());
        self.spend(position.unwrap_or(self.len()) / STRING_BYTES_PER_READ)?;
        position.ok_or_else(|| self.end_of_input())
    }

    fn skip(&mut self, length: usize) -> Result<()> {
        self.advance(length).map(drop)
    }

    fn split(&mut self, length: usize) -> Result<Self> {
        Ok(Self { unread: self.advance(length)?, section: self.section.clone() })
    }

    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        Ok(self.bytes().into())
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        self.spend(1 + self.len() / STRING_BYTES_PER_READ)?;
        str::from_utf8(self.bytes()).map(Cow::from).map_err(|_| Error::BadUtf8)
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        self.spend(1 + self.len() / STRING_BYTES_PER_READ)?;
        Ok(String::from_utf8_lossy(self.bytes()))
    }

    fn read_slice(&mut self, into: &mut [u8]) -> Result<()> {
        let range = self.advance(into.len())?;
        into.copy_from_slice(&self.section.bytes[range]);
        Ok(())
    }
}
