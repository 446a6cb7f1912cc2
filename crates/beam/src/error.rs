//! Why an Erlang VM cannot be attached to or inspected.

use beamsight_process::{Error, ErrorKind};

/// The first release of OTP that has the JIT.
pub(crate) const OLDEST_RELEASE: u32 = 24;

const NEW_TABLE: &str = "make a table for it with `cargo xtask offsets --erl PATH/TO/erl`, and pass it with --offsets";
const REPORT: &str = "please report this, with the output of `beamsight info -v --pid PID`";

#[derive(Debug, thiserror::Error)]
pub(crate) enum BeamError {
    #[error("process {pid} runs OTP {release}, and beamsight supports OTP {OLDEST_RELEASE} and later")]
    OldRelease { pid: u32, release: u32 },
    #[error(
        "process {pid} runs the interpreter flavour of OTP {release}, and beamsight supports only the JIT (`erl -emu_flavor jit`)"
    )]
    Interpreter { pid: u32, release: u32 },
    #[error(
        "process {pid} runs OTP {release}, which matches no offset table (there are tables for OTP {known}), and {what} could not be inferred: {NEW_TABLE}"
    )]
    NoTableFits { pid: u32, release: u32, known: String, what: String },
    #[error("process {pid} runs OTP {release}, but the JIT's own code cannot be found in it: {REPORT}")]
    NoGlobalCode { pid: u32, release: u32 },
    #[error("process {pid} runs OTP {release}, but the search for its structures reached the limit on reads: {REPORT}")]
    TooManyReads { pid: u32, release: u32 },
    #[error("the given offset table does not fit process {pid}: {what} is wrong or missing; {NEW_TABLE}")]
    WrongTable { pid: u32, what: String },
    #[error("the processes of this VM cannot be listed, since the process table could not be proved: {NEW_TABLE}")]
    NoProcessTable,
}

impl From<BeamError> for Error {
    fn from(error: BeamError) -> Self {
        use BeamError::*;
        let is_mismatch =
            matches!(error, NoTableFits { .. } | WrongTable { .. } | NoGlobalCode { .. } | TooManyReads { .. });
        Self::new(if is_mismatch { ErrorKind::Mismatch } else { ErrorKind::Other }, error)
    }
}
