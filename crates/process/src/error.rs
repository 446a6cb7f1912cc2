//! The error that all of beamsight's crates return, and the ways in which a process can fail to be read.

use crate::memory::ReadError;
use crate::privileges::{self, Privilege, why_denied};
use std::error::Error as StdError;
use std::{fmt, io};

/// The result type of all of beamsight's crates.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a VM could not be profiled. Its text is one line for the user, and [`StdError::source`] gives what caused it.
///
/// Like [`io::Error`], it wraps an error of any type. Each crate has an enum of its own failures, which converts to
/// this.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    inner: Box<dyn StdError + Send + Sync>,
}

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// beamsight has no permission to read the process.
    NoAccess,
    /// The offsets did not fit the VM. Another attempt may succeed, since a VM changes while it is read, and may still
    /// be starting.
    Mismatch,
    /// The VM lacks the function or the probe that was to be traced. It may still load that code later.
    Untraceable,
    /// eBPF or its timers cannot be used here. The ptrace sampler needs neither.
    NoEbpf,
    /// Any other failure. Trying again is not expected to help.
    Other,
}

impl Error {
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, inner: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self { kind, inner: inner.into() }
    }

    #[doc(hidden)]
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    #[doc(hidden)]
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// The wrapped error, if it is a `T`.
    #[doc(hidden)]
    pub fn downcast_ref<T: StdError + 'static>(&self) -> Option<&T> {
        self.inner.downcast_ref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.inner.fmt(out)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.inner.source()
    }
}

/// Why a process could not be read, or a system call of our own failed.
#[derive(Debug, thiserror::Error)]
pub enum ProcessError {
    #[error("no process has the pid {0}")]
    NoSuchProcess(u32),
    #[error("process {0} has exited")]
    Exited(u32),
    #[error("process {0} is a kernel thread")]
    KernelThread(u32),
    #[error("no permission to read process {pid}: {why}", pid = .0, why = why_denied(Privilege::Process(*.0)))]
    NoAccess(u32),
    /// `what` names the structure that was needed.
    #[error("cannot read {what} of process {pid}: {source}")]
    Unreadable { pid: u32, what: &'static str, source: ReadError },
    /// See [`Failed::or_denied`].
    #[error("no permission to {action}: {why}")]
    NoPrivilege { action: &'static str, why: String, source: Box<dyn StdError + Send + Sync> },
    /// See [`Failed::or_cannot`].
    #[error("cannot {action}: {reason}")]
    System { action: &'static str, reason: String, source: Box<dyn StdError + Send + Sync> },
}

impl From<ProcessError> for Error {
    fn from(error: ProcessError) -> Self {
        let kind = if matches!(error, ProcessError::NoAccess(_)) { ErrorKind::NoAccess } else { ErrorKind::Other };
        Self::new(kind, error)
    }
}

/// Turns the failure of a system call into an [`Error`].
pub trait Failed<T> {
    /// The error reads "cannot ACTION: CAUSE", where the cause is the innermost error.
    fn or_cannot(self, action: &'static str) -> Result<T>;

    /// Like [`Self::or_cannot`], for an action that `needs` a privilege. If the kernel denies it, the error says what
    /// beamsight lacks.
    fn or_denied(self, action: &'static str, needs: Privilege) -> Result<T>;
}

impl<T, E: StdError + Send + Sync + 'static> Failed<T> for Result<T, E> {
    fn or_cannot(self, action: &'static str) -> Result<T> {
        self.map_err(|error| {
            let mut reason = root_cause(&error).to_string();
            // The seccomp filters of container runtimes and of systemd refuse a call with one of these two.
            if matches!(errno(&error), Some(libc::EPERM | libc::ENOSYS)) && privileges::has_seccomp_filter() {
                reason += "; this process runs under a seccomp filter, which may be what refuses";
            }
            ProcessError::System { action, reason, source: error.into() }.into()
        })
    }

    fn or_denied(self, action: &'static str, needs: Privilege) -> Result<T> {
        match self {
            Err(error) if matches!(errno(&error), Some(libc::EPERM | libc::EACCES)) => {
                Err(ProcessError::NoPrivilege { action, why: why_denied(needs), source: error.into() }.into())
            }
            other => other.or_cannot(action),
        }
    }
}

fn root_cause<'a>(error: &'a (dyn StdError + 'static)) -> &'a (dyn StdError + 'static) {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error)
}

/// The errno of the system call whose failure caused `error`, if one did.
pub fn errno(error: &(dyn StdError + 'static)) -> Option<i32> {
    let root = root_cause(error);
    let of_rustix = root.downcast_ref::<rustix::io::Errno>().map(|errno| errno.raw_os_error());
    root.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error).or(of_rustix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_errno_of_a_failed_call_stays_among_the_causes() {
        let failed = |code| Err::<(), _>(io::Error::from_raw_os_error(code));
        let errors = [failed(libc::EMFILE).or_cannot("open"), failed(libc::EPERM).or_denied("load", Privilege::Bpf)];
        assert_eq!(errors.map(|error| errno(&error.unwrap_err())), [Some(libc::EMFILE), Some(libc::EPERM)]);
    }
}
