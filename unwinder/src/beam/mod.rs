//! The kernel's half of a BEAM sample: find the process, copy its stack, and place the
//! continuation pointers in their modules. User space then drops the stale ones and names the rest.

mod identify;
pub mod label;
mod locate;
mod place;
mod ranges;
pub mod record;
mod scan;
mod shrunk;
mod vm;

pub use identify::DICTIONARY_SLOTS;
pub(crate) use identify::{IdentityCursor, identify};
pub(crate) use locate::{locate, locate_suspended};
pub(crate) use place::{PlaceCursor, place};
pub use ranges::{MAX_RANGES, Ranges};
pub use scan::{LEAF_POINTERS, ROOT_POINTERS};
pub(crate) use scan::{ScanCursor, scan};
pub use vm::{Key, MAX_PROCESS_BYTES, MAX_SCHEDULERS, Pattern, Scheduler, Structures, Vm};

pub use crate::{Fingerprints, Span};
