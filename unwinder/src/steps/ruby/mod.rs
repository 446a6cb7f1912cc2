//! The kernel's half of a Ruby's sample: find the thread's execution context, copy its control frames, and give each
//! a fingerprint. User space then names each frame once, from code with the same fingerprint.

mod enter;
mod gather;
mod stamp;

pub(super) use enter::{enter, enter_suspended};
pub(super) use gather::gather;
pub(super) use stamp::stamp;
