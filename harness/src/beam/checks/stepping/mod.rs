//! The single-step oracle, for x86_64 with the native stack.
//!
//! A thread is stopped wherever it is and walked. Then it is stepped to the next function entry or
//! return. There no frame is half built, so every code address on the stack is a caller, and the
//! truth needs no offset and no analysis.

#[cfg(target_arch = "x86_64")]
mod oracle;
#[cfg(target_arch = "x86_64")]
mod tracee;

#[cfg(target_arch = "x86_64")]
pub use oracle::snapshot;

use super::{Check, Session};
use anyhow::Result;

const NAME: &str = "single-step oracle: compiler";

/// The compiler must be running.
pub(super) fn check(session: &mut Session) -> Result<Check> {
    #[cfg(target_arch = "x86_64")]
    if !session.job.emulated {
        return oracle::check(session.node.pid(), session.job.fault);
    }
    let _ = session;
    Ok(Check::not_run(NAME, "it runs on x86_64 hosts"))
}
