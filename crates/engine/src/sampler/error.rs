//! The reasons why this kernel cannot sample, or cannot set a probe.

use beamsight_process::{Error, ErrorKind};

/// Why the layout of the kernel's `task_struct` is not known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnknownLayout {
    #[error("the sys_enter tracepoint, which beamsight needs to find a thread's registers, cannot be used")]
    NoTracepoint,
    #[error("a seccomp filter refuses the system call getppid, which beamsight needs to find a thread's registers")]
    SyscallRefused,
    #[error("this kernel keeps a thread's registers in a place that beamsight does not recognise")]
    Unrecognised,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum SamplerError {
    #[error(
        "the kernel is locked down in confidentiality mode, which forbids eBPF to read its memory whatever the capabilities: boot it with lockdown=integrity"
    )]
    Lockdown,
    #[error(
        "this kernel does not let eBPF read a process's memory, so no stack can be walked: on aarch64 that takes Linux 5.5 or later, or a 5.4 to which bpf_probe_read_user was added"
    )]
    UserMemoryUnreadable,
    #[error("process {pid} runs {runtime}, whose stacks cannot be read here: {source}")]
    NoThreadPointer { pid: u32, runtime: &'static str, source: UnknownLayout },
    #[error("the stacks of threads that block cannot be read here: {0}")]
    NoOffCpu(#[source] UnknownLayout),
    #[error(
        "{frequency} Hz is not between 1 Hz and this kernel's limit of {limit} Hz (kernel.perf_event_max_sample_rate)"
    )]
    Frequency { frequency: u32, limit: u32 },
    #[error("the kernel refused the eBPF program `{program}` (Linux 5.4 or later is needed): {reason}")]
    Verifier { program: &'static str, reason: String, log: String },
    #[error(
        "before Linux 6.6 a hardware breakpoint can hang a thread on aarch64, so only C functions can be traced on this kernel"
    )]
    BreakpointsHang,
    #[error("cannot set a uprobe: its file cannot be opened")]
    UprobeFileUnreadable,
    #[error("cannot measure the cost of a probe: /proc/self/maps is unreadable")]
    OwnMappingsUnreadable,
}

impl From<SamplerError> for Error {
    fn from(error: SamplerError) -> Self {
        Self::new(ErrorKind::Other, error)
    }
}

/// The verifier's whole log, if `error` is the kernel's refusal of a program.
pub fn verifier_log(error: &Error) -> Option<&str> {
    match error.downcast_ref()? {
        SamplerError::Verifier { log, .. } => Some(log),
        _ => None,
    }
}

/// Marks a failure to load or start a sampler as one that sampling without eBPF would not have had.
pub(crate) fn refusal_of_ebpf(error: Error) -> Error {
    match error.downcast_ref() {
        Some(SamplerError::Frequency { .. }) => error,
        _ => error.with_kind(ErrorKind::NoEbpf),
    }
}
