//! Messages and errors for the user.

use beamsight_profile::printable;
use std::io::{self, ErrorKind, Write};

/// The result of a command. Its error is printed as one line.
pub(crate) type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Writes a line to standard error. A terminal that has gone away must not cost the profile.
pub(crate) fn say(line: impl AsRef<str>) {
    let _ = writeln!(std::io::stderr(), "{}", printable(line.as_ref()));
}

/// Exits as the parser does.
pub(crate) fn wrong_usage(message: &str) -> ! {
    clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{message}\n")).exit()
}

/// Why a file could not be used. For the usual causes this leaves out the error number, and the name of any
/// temporary file, which would only puzzle.
pub(crate) fn io_cause(error: &io::Error) -> String {
    use ErrorKind::*;
    match error.kind() {
        kind @ (NotFound | PermissionDenied | IsADirectory | NotADirectory | ReadOnlyFilesystem | StorageFull
        | QuotaExceeded | FileTooLarge) => kind.to_string(),
        _ => error.to_string(),
    }
}
