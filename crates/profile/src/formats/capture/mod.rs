//! The capture format, which keeps all that was recorded. docs/formats.md describes it.
//!
//! A capture is a series of checksummed blocks of entries. An entry refers only to entries before it, so a file that is
//! cut anywhere can still be read up to the cut.
//!
//! Format 1 has one profile. Format 2 has the facts of a diagnosis, and any number of *parts*, each of which is like
//! the content of format 1.
//!
//! Old captures must keep opening. The `.beamsight` files in this folder were written by earlier versions, and
//! `formats/tests.rs` reads them. Never write them anew.

mod read;
mod selection;
mod write;

pub use read::{Capture, read};
pub use selection::{Moment, Selection};
pub use write::{Writer, write_part, write_with_facts};

use crate::model::{Coverage, Estimates, Frame, Heading, Origin, Package};
use serde::{Deserialize, Serialize};

/// The bytes that every capture starts with.
pub const MAGIC: &[u8; 12] = b"\x89beamsight\r\n";
/// The number of the format, which follows [`MAGIC`].
pub const VERSION: u32 = 1;
/// The same for a capture that has facts.
pub const VERSION_WITH_FACTS: u32 = 2;

/// The size of a [`block_header`].
const HEADER_BYTES: usize = 12;

/// The limit on the size of a capture, both for writing and for reading.
const MAX_BYTES: u64 = 4 << 30;
const MAX_BLOCK_BYTES: u32 = 4 << 20;
/// A capture with a deeper stack is damaged, since no walk yields nearly this many frames.
const MAX_STACK_FRAMES: usize = 4096;
/// Longer texts are cut when they are read, because folded output repeats a name for every stack that has it.
const MAX_TEXT_BYTES: usize = 8192;

/// One line of JSON in a block. Frames, stacks and origins are each numbered from 0, in the order of their entries.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    /// What a diagnosis is made from. This crate reads only its `start_unix_ns`.
    Facts(serde_json::Value),
    /// Starts a part, in which all is numbered anew.
    Heading(Heading),
    Frame(Frame),
    /// The numbers of its frames, root first.
    Stack(Vec<u32>),
    Origin(Origin),
    /// Time, stack, origin, count and weight. They have no names, to keep the commonest line short.
    Sample(u64, u32, u32, u64, u64),
    /// The totals so far. `cut_short` pairs a [`beamsight_unwinder::Stop::code`] with its count.
    Progress {
        duration_ns: u64,
        lost: u64,
        cut_short: Vec<(u32, u64)>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        coverage: Option<Coverage>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        estimates: Option<Estimates>,
        /// Each with the numbers of its frames.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        packages: Vec<(Package, Vec<u32>)>,
    },
    /// The recording ended in order. Nothing may follow.
    End,
}

/// The bytes before a block's content: its length, its checksum, and a checksum of those two. Without the second
/// checksum, a damaged length could pass for a file that was cut off.
pub fn block_header(length: u32, checksum: u32) -> [u8; HEADER_BYTES] {
    let mut header = [0; HEADER_BYTES];
    header[..8].copy_from_slice([length, checksum].map(u32::to_le_bytes).as_flattened());
    let header_checksum = crc32fast::hash(&header[..8]);
    header[8..].copy_from_slice(&header_checksum.to_le_bytes());
    header
}
