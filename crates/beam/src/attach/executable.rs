//! The target's main program, read from its memory: what it says it is, and its global variables.

use beamsight_offsets::Banner;
use beamsight_process::{Globals, ReadError, SegmentChunk, Segments, Target};
use std::ops::Range;

/// The name that the atom table's hash gives itself.
const ATOM_TABLE_NAME: &[u8] = b"atom_tab\0";
/// A VM has it once or twice.
const MAX_NAMES: usize = 16;

pub(super) struct Executable {
    pub banner: Banner,
    /// Where [`ATOM_TABLE_NAME`] is.
    pub atom_table_names: Vec<u64>,
    pub code: Vec<Range<u64>>,
    segments: Segments,
}

impl Executable {
    /// `None` if it is not an Erlang VM.
    pub fn read(target: &dyn Target) -> Option<Self> {
        let segments = Segments::of_program(target)?;
        let (mut banner, mut atom_table_names) = (None, Vec::new());
        for segment in segments.with_strings() {
            if banner.is_some() && !atom_table_names.is_empty() {
                break;
            }
            for piece in SegmentChunk::all(target, segment) {
                banner =
                    banner.or_else(|| piece.find(Banner::PREFIX.as_bytes()).find_map(|(_, text)| Banner::parse(text)));
                atom_table_names.extend(piece.find(ATOM_TABLE_NAME).map(|(address, _)| address));
                atom_table_names.truncate(MAX_NAMES);
            }
        }
        tracing::trace!(has_banner = banner.is_some(), atom_tables = atom_table_names.len(), "searched the program");
        (!atom_table_names.is_empty()).then_some(())?;
        Some(Self { banner: banner?, atom_table_names, code: segments.code(), segments })
    }

    pub fn globals(&self, target: &dyn Target) -> Result<Globals, ReadError> {
        self.segments.globals(target)
    }
}
