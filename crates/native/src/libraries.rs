//! The files that targets have mapped, each read once however many targets share it.
//!
//! The unwind tables of all files lie one after another in the *pool*, an eBPF array of fixed-size chunks. This module
//! decides where in the pool each table goes, and the recorder uploads the chunks.

use crate::binary::Binary;
use crate::dwarf::DwarfUsage;
use crate::elf::FileId;
use beamsight_process::{Backing, Region, Target};
use beamsight_unwinder::native::TableChunk;
use std::cell::Cell;
use std::rc::Rc;

/// A file that no target maps is idle. Idle files are kept for future targets, up to 2 MiB of unwind tables in all.
const MAX_IDLE_CHUNKS: usize = 128;

/// One file that has been read. Each target that maps it holds an `Rc` to it.
pub(crate) struct Library {
    id: FileId,
    pub binary: Binary,
    /// Where its unwind table is in the pool.
    pub first_chunk: Cell<usize>,
}

impl Library {
    /// Whether the file behind `region` is no longer this one. `/proc/PID/maps` need not show that, since a new file
    /// can have the old one's path, inode number and address.
    pub fn is_replaced(&self, target: &dyn Target, region: &Region) -> bool {
        target.open_mapped(region).is_some_and(|file| FileId::of(&file).is_ok_and(|id| id != self.id))
    }

    fn chunks(&self) -> &[TableChunk] {
        &self.binary.table.chunks
    }
}

/// Whether any target holds the library, beside [`Libraries`] itself.
fn is_mapped(library: &Rc<Library>) -> bool {
    Rc::strong_count(library) > 1
}

/// The files of all targets of one recording, and the layout of their unwind tables in the pool.
#[derive(Default)]
pub struct Libraries {
    /// In the order of the pool. A dropped file leaves a gap there, since a walk in the kernel may still be reading
    /// its table.
    all: Vec<Rc<Library>>,
    chunks_used: usize,
    pub(crate) dwarf_usage: DwarfUsage,
    /// Messages for the user about files that could not be used. The owner drains them.
    pub notices: Vec<String>,
}

impl Libraries {
    /// Larger files have only their symbols.
    pub fn with_only_small_dwarf() -> Self {
        Self { dwarf_usage: DwarfUsage::only_small(), ..Self::default() }
    }

    /// Reads the file that `target` has mapped at `region`, unless it is known. An error is a reason to show the user.
    pub(crate) fn load(&mut self, target: &dyn Target, region: &Region) -> Result<Rc<Library>, String> {
        let file = match region.backing {
            Backing::Vdso => None,
            _ => Some(target.open_mapped(region).ok_or("it cannot be opened")?),
        };
        let id = file.as_ref().map(FileId::of).transpose().map_err(|error| error.to_string())?.unwrap_or_default();
        if let Some(known) = self.all.iter().find(|library| library.id == id) {
            return Ok(known.clone());
        }
        let binary = Binary::load(target, region, file, &self.dwarf_usage, &mut self.notices)?;
        tracing::debug!(file = ?region.backing, table_chunks = binary.table.chunks.len(), "read a mapped file");
        let library = Rc::new(Library { id, binary, first_chunk: self.chunks_used.into() });
        self.chunks_used += library.chunks().len();
        self.all.push(library.clone());
        Ok(library)
    }

    /// Drops the oldest files that no target maps, down to [`MAX_IDLE_CHUNKS`].
    pub(crate) fn trim(&mut self) {
        // A file with DWARF is not kept idle: it holds much memory, or a descriptor that pins a container's file.
        self.all.retain(|library| is_mapped(library) || library.binary.debug_info.is_none());
        let weight = |library: &Rc<Library>| if is_mapped(library) { 0 } else { library.chunks().len().max(1) };
        let mut idle: usize = self.all.iter().map(weight).sum();
        self.all.retain(|library| {
            let stays = is_mapped(library) || idle <= MAX_IDLE_CHUNKS;
            idle -= weight(library);
            stays
        });
    }

    /// The pool's length in chunks, including its gaps.
    pub fn chunks_used(&self) -> usize {
        self.chunks_used
    }

    /// The length that the pool would have after [`Self::compact`].
    pub fn chunks_mapped(&self) -> usize {
        self.all.iter().filter(|library| is_mapped(library)).map(|library| library.chunks().len()).sum()
    }

    /// The chunks at index `first` and later, each with its index in the pool.
    pub fn chunks_from(&self, first: usize) -> impl Iterator<Item = (usize, &TableChunk)> {
        self.all.iter().flat_map(move |library| {
            let start = library.first_chunk.get();
            let rest = library.chunks().get(first.saturating_sub(start)..).unwrap_or_default();
            (start.max(first)..).zip(rest)
        })
    }

    /// Drops the idle files from the part of the pool that starts at chunk `first`, and closes the gaps in that part.
    /// Tables move, so the kernel must not have been given that part yet.
    pub fn withdraw_from(&mut self, first: usize) {
        self.all.retain(|library| library.first_chunk.get() < first || is_mapped(library));
        self.chunks_used = first;
        for library in &self.all {
            if library.first_chunk.get() >= first {
                library.first_chunk.set(self.chunks_used);
            }
            self.chunks_used = self.chunks_used.max(library.first_chunk.get() + library.chunks().len());
        }
    }

    /// Drops all idle files and closes all gaps. Tables move, so the whole pool must then be uploaded to a new sampler.
    pub fn compact(&mut self) {
        self.withdraw_from(0);
    }
}
