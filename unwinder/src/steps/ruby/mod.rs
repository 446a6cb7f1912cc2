//! The kernel's half of a Ruby's sample: find the thread's execution context, copy its control frames, and give each a
//! fingerprint. User space then symbolizes each distinct frame once, and only from code with the same fingerprint.

mod enter;
mod fingerprint;
mod gather;

pub(super) use enter::{enter, enter_suspended};
pub(super) use fingerprint::fingerprint_frames;
pub(super) use gather::gather;
