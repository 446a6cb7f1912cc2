//! Every way in which attaching or recording can fail, each as one line that says what to do.

use crate::privileges::{self, Privilege, why_denied};
use crate::sample::UnknownLayout;
use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a VM could not be profiled. The text is meant for the user.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Cause>);

impl Error {
    pub(crate) fn cause(&self) -> &Cause {
        &self.0
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self(Box::new(cause))
    }
}

pub(crate) const OLDEST_RELEASE: u32 = 24;

const NEW_TABLE: &str = "make a table for it with `cargo xtask offsets --erl PATH/TO/erl`, and pass it with --offsets";

const NEW_RUBY_TABLE: &str = "make a table for it with `cargo xtask offsets --ruby PATH/TO/ruby --source ITS/SOURCE`, and pass it with --offsets";

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("no process has the pid {0}")]
    NoSuchProcess(u32),
    #[error("process {0} has exited")]
    Exited(u32),
    #[error("process {0} is a kernel thread")]
    KernelThread(u32),
    #[error("no permission to read process {pid}: {why}", pid = .0, why = why_denied(Privilege::Process(*.0)))]
    NoAccess(u32),
    #[error("no permission to {action}: {why}")]
    NoPrivilege { action: &'static str, why: String },
    #[error(
        "the kernel is locked down in confidentiality mode, which forbids eBPF to read its memory whatever the capabilities: boot it with lockdown=integrity"
    )]
    Lockdown,
    #[error(
        "this kernel does not let eBPF read a process's memory, so no stack can be walked: on aarch64 that takes Linux 5.5 or later, or a 5.4 to which bpf_probe_read_user was added"
    )]
    UserMemoryUnreadable,
    #[error("process {pid} runs Ruby, whose stacks cannot be read here: {why}")]
    NoRubyStacks { pid: u32, why: UnknownLayout },
    #[error("the stacks of threads that block cannot be read here: {0}")]
    NoOffCpu(UnknownLayout),
    #[error("process {pid} ({name}) is not an Erlang VM or a Ruby: {hint}")]
    NotAVm { pid: u32, name: String, hint: String },
    #[error("process {pid} runs OTP {release}, and beamsight supports OTP {OLDEST_RELEASE} and later")]
    OldRelease { pid: u32, release: u32 },
    #[error(
        "process {pid} runs the interpreter flavour of OTP {release}, and beamsight supports only the JIT (`erl -emu_flavor jit`)"
    )]
    Interpreter { pid: u32, release: u32 },
    #[error(
        "process {pid} runs OTP {release}, which matches no offset table (there are tables for OTP {known}), and {what} could not be inferred: {NEW_TABLE}"
    )]
    Unproved { pid: u32, release: u32, known: String, what: String },
    #[error("the given offset table does not fit process {pid}: {what} is wrong or missing; {NEW_TABLE}")]
    WrongTable { pid: u32, what: String },
    #[error("the given offset table is for another runtime: process {pid} runs {runs}")]
    OtherRuntime { pid: u32, runs: String },
    #[error("process {pid} runs Ruby {version}, and {tables}: {NEW_RUBY_TABLE}")]
    UnknownRuby { pid: u32, version: String, tables: String },
    #[error("process {pid} runs Ruby {version}, and beamsight supports Ruby {oldest} and later")]
    OldRuby { pid: u32, version: String, oldest: String },
    #[error(
        "{table} does not fit process {pid}, which runs Ruby {version}: {what} could not be proved; {NEW_RUBY_TABLE}"
    )]
    RubyUnproved { pid: u32, version: String, table: String, what: &'static str },
    #[error("cannot use the offset table {path}: {reason}")]
    BadTable { path: String, reason: String },
    #[error(
        "{frequency} Hz is not between 1 Hz and this kernel's limit of {limit} Hz (kernel.perf_event_max_sample_rate)"
    )]
    Frequency { frequency: u32, limit: u32 },
    #[error("the kernel refused the eBPF program `{program}` (Linux 5.4 or later is needed): {reason}")]
    Verifier { program: &'static str, reason: String, log: String },
    #[error("the processes of this VM cannot be listed, since {0} could not be proved: {NEW_TABLE}")]
    NoInventory(&'static str),
    #[error("cannot trace that in process {pid}: {why}")]
    Untraceable { pid: u32, why: String },
    #[error(
        "before Linux 6.6 a hardware breakpoint can hang a thread on aarch64, so only C functions can be traced on this kernel"
    )]
    BreakpointsHang,
    #[error("cannot {action}: {reason}")]
    System { action: &'static str, reason: String },
}

impl Error {
    /// Whether another attempt may succeed: the VM changes while it is read, and may still be starting.
    pub(crate) fn may_pass(&self) -> bool {
        matches!(self.cause(), Cause::Unproved { .. } | Cause::WrongTable { .. } | Cause::RubyUnproved { .. })
    }

    /// The kernel's account of why it refused a program, if that is what happened.
    pub(crate) fn verifier_log(&self) -> Option<&str> {
        match self.cause() {
            Cause::Verifier { log, .. } => Some(log),
            _ => None,
        }
    }
}

/// Turns the failure of a system call into an [`Error`].
pub(crate) trait Failed<T> {
    /// `action` completes "cannot ...".
    fn or_cannot(self, action: &'static str) -> Result<T>;

    /// The same for an action that takes a privilege. If it is denied, the error says what this process lacks.
    fn or_denied(self, action: &'static str, needs: Privilege) -> Result<T>;
}

impl<T, E: std::error::Error + 'static> Failed<T> for Result<T, E> {
    fn or_cannot(self, action: &'static str) -> Result<T> {
        self.map_err(|error| {
            let mut reason = root_cause(&error).to_string();
            // These are what the filters of container runtimes and of systemd answer.
            if matches!(errno(&error), Some(libc::EPERM | libc::ENOSYS)) && privileges::has_seccomp_filter() {
                reason += "; this process runs under a seccomp filter, which may be what refuses";
            }
            Cause::System { action, reason }.into()
        })
    }

    fn or_denied(self, action: &'static str, needs: Privilege) -> Result<T> {
        match self {
            Err(error) if matches!(errno(&error), Some(libc::EPERM | libc::EACCES)) => {
                Err(Cause::NoPrivilege { action, why: why_denied(needs) }.into())
            }
            other => other.or_cannot(action),
        }
    }
}

fn root_cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> &'a (dyn std::error::Error + 'static) {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error)
}

/// That of the system call whose failure caused `error`.
pub(crate) fn errno(error: &(dyn std::error::Error + 'static)) -> Option<i32> {
    let root = root_cause(error);
    let of_rustix = root.downcast_ref::<rustix::io::Errno>().map(|errno| errno.raw_os_error());
    root.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error).or(of_rustix)
}
