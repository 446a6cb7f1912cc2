//! Why a Ruby cannot be attached to.

use beamsight_process::{Error, ErrorKind};

/// The advice that ends each message about a missing or wrong table.
const NEW_TABLE: &str = "make a table for it with `cargo xtask offsets --ruby PATH/TO/ruby --source ITS/SOURCE`, and pass it with --offsets";

#[derive(Debug, thiserror::Error)]
pub(crate) enum RubyError {
    #[error("process {pid} runs Ruby {version}, and {tables}: {NEW_TABLE}")]
    UnknownVersion { pid: u32, version: String, tables: String },
    #[error("process {pid} runs Ruby {version}, and beamsight supports Ruby {oldest} and later")]
    OldVersion { pid: u32, version: String, oldest: String },
    #[error("{table} does not fit process {pid}, which runs Ruby {version}: {what} could not be proved; {NEW_TABLE}")]
    WrongTable { pid: u32, version: String, table: String, what: &'static str },
    #[error("only an Erlang VM's offsets can be inferred: for a Ruby, use `cargo xtask offsets --ruby PATH/TO/ruby`")]
    NoInference,
}

impl From<RubyError> for Error {
    fn from(error: RubyError) -> Self {
        let is_mismatch = matches!(error, RubyError::WrongTable { .. });
        Self::new(if is_mismatch { ErrorKind::Mismatch } else { ErrorKind::Other }, error)
    }
}
