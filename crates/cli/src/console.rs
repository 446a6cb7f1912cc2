//! Messages and errors for the user.

use beamsight_profile::printable;
use std::io::{self, ErrorKind, Write};

/// The result of a command. Its error is printed as one line.
pub(crate) type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Writes a line to standard error, without any control characters that a target's names may have put in it.
///
/// Unlike `eprintln!`, it ignores a failed write: the profile must still be saved after the terminal has gone away.
pub(crate) fn say(line: impl AsRef<str>) {
    let _ = writeln!(std::io::stderr(), "{}", printable(line.as_ref()));
}

/// Reports a mistake in the arguments and exits, in the same style and with the same status as clap's own errors.
pub(crate) fn wrong_usage(message: &str) -> ! {
    clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{message}\n")).exit()
}

/// Why a file could not be used. For the usual causes this leaves out the error number, and the name of any
/// temporary file, which would only puzzle the user.
pub(crate) fn io_cause(error: &io::Error) -> String {
    use ErrorKind::*;
    match error.kind() {
        NotFound => "no such file or folder".into(),
        kind @ (PermissionDenied | IsADirectory | NotADirectory | ReadOnlyFilesystem | StorageFull | QuotaExceeded
        | FileTooLarge) => kind.to_string(),
        _ => error.to_string(),
    }
}
