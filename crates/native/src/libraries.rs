//! The files that targets have mapped, each read once however many share it, and the pool of their unwind tables.

use crate::binary::Binary;
use crate::dwarf::DwarfUsage;
use crate::elf::FileId;
use beamsight_process::{Backing, Region, Target};
use beamsight_unwinder::native::TableChunk;
use std::cell::Cell;
use std::rc::Rc;

/// Files that no target maps are kept for the next one, up to 2 MiB of their tables.
const MAX_IDLE_CHUNKS: usize = 128;

pub(crate) struct Library {
    id: FileId,
    pub binary: Binary,
    /// Where its unwind table is in the pool.
    pub first_chunk: Cell<usize>,
}

impl Library {
    /// Whether `region` now has another file, which the mappings need not show.
    pub fn is_replaced(&self, target: &dyn Target, region: &Region) -> bool {
        target.open_mapped(region).is_some_and(|file| FileId::of(&file).is_ok_and(|id| id != self.id))
    }

    fn chunks(&self) -> &[TableChunk] {
        &self.binary.table.chunks
    }
}

fn is_mapped(library: &Rc<Library>) -> bool {
    Rc::strong_count(library) > 1
}

#[derive(Default)]
pub struct Libraries {
    /// In the order of the pool. One that is dropped leaves a gap there, since a walk may still be in its table.
    all: Vec<Rc<Library>>,
    chunks_used: usize,
    pub(crate) dwarf_usage: DwarfUsage,
    pub notices: Vec<String>,
}

impl Libraries {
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

    /// The pool's length, with its gaps.
    pub fn chunks_used(&self) -> usize {
        self.chunks_used
    }

    /// Its length after [`Self::compact`].
    pub fn chunks_mapped(&self) -> usize {
        self.all.iter().filter(|library| is_mapped(library)).map(|library| library.chunks().len()).sum()
    }

    /// Each with its place in the pool.
    pub fn chunks_from(&self, first: usize) -> impl Iterator<Item = (usize, &TableChunk)> {
        self.all.iter().flat_map(move |library| {
            let start = library.first_chunk.get();
            let rest = library.chunks().get(first.saturating_sub(start)..).unwrap_or_default();
            (start.max(first)..).zip(rest)
        })
    }

    /// Drops the files that no target maps from the part of the pool that the kernel has not seen, and closes its gaps.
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

    /// Drops all files that no target maps. The tables of the others move.
    pub fn compact(&mut self) {
        self.withdraw_from(0);
    }
}
