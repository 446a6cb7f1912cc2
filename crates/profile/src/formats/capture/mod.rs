//! The capture format, which docs/formats.md describes. Each block stands on those before it alone,
//! so a file that is cut anywhere still reads up to there.

mod read;
mod write;

pub use read::read;
pub use write::Writer;

use crate::model::{Coverage, Estimates, Frame, Heading, Origin};
use serde::{Deserialize, Serialize};

pub const MAGIC: &[u8; 12] = b"\x89beamsight\r\n";
pub const VERSION: u32 = 1;

const MAX_BYTES: u64 = 4 << 30;
const MAX_BLOCK_BYTES: u32 = 4 << 20;
/// Far more than a walk yields.
const MAX_STACK_FRAMES: usize = 4096;
/// Longer names are cut when read. Folded output repeats each for every stack that has it.
const MAX_TEXT_BYTES: usize = 8192;

/// Frames, stacks and origins are each numbered from 0, as they come.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Entry {
    Heading(Heading),
    Frame(Frame),
    Stack(Vec<u32>),
    Origin(Origin),
    /// Time, stack, origin, count and weight.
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
    },
    End,
}

/// A block's length and its checksum, and a checksum of those, which tells a damaged length from a cut.
pub fn block_header(length: u32, checksum: u32) -> [u8; 12] {
    let mut header = [0; 12];
    header[..8].copy_from_slice([length, checksum].map(u32::to_le_bytes).as_flattened());
    let own = crc32fast::hash(&header[..8]);
    header[8..].copy_from_slice(&own.to_le_bytes());
    header
}
