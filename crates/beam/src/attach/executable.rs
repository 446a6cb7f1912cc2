//! Searches the target's main program, in its memory, for the strings that show it to be an Erlang VM.

use beamsight_offsets::Banner;
use beamsight_process::{Globals, Memory, ReadError, SegmentChunk, Segments, Target};
use foldhash::HashMap;
use std::ops::Range;

/// The name of the atom table. The table points to this string, and is found by it.
const ATOM_TABLE_NAME: &[u8] = b"atom_tab\0";
/// How many copies of that string are kept track of. A VM has one or two.
const MAX_NAMES: usize = 16;

pub(super) struct Executable {
    /// The release and the kind of emulator, from the format string of the VM's banner.
    pub banner: Banner,
    /// The addresses of [`ATOM_TABLE_NAME`].
    pub atom_table_names: Vec<u64>,
    /// The addresses of the program's executable segments.
    pub code: Vec<Range<u64>>,
    segments: Segments,
}

impl Executable {
    /// `None` if `target` is not an Erlang VM.
    pub fn read(target: &dyn Target) -> Option<Self> {
        let segments = Segments::of_program(target)?;
        let mut banner = None;
        let mut atom_table_names = Vec::new();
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
        if atom_table_names.is_empty() {
            return None;
        }
        Some(Self { banner: banner?, atom_table_names, code: segments.code(), segments })
    }

    /// The address of each occurrence of each of `texts` as a C string, in the segment that has the VM's strings.
    pub fn strings<'a>(&self, memory: &dyn Memory, texts: &[&'a str]) -> HashMap<u64, &'a str> {
        let mut segments = self.segments.with_strings().into_iter();
        let segment = segments.find(|segment| self.atom_table_names.iter().any(|name| segment.contains(name)));
        let mut found = HashMap::default();
        for piece in SegmentChunk::all(memory, segment.unwrap_or_default()) {
            for &text in texts {
                let terminated = [text.as_bytes(), &[0]].concat();
                found.extend(piece.find(&terminated).take(MAX_NAMES).map(|(address, _)| (address, text)));
            }
        }
        found
    }

    /// Copies the program's global variables.
    pub fn globals(&self, target: &dyn Target) -> Result<Globals, ReadError> {
        self.segments.globals(target)
    }
}
