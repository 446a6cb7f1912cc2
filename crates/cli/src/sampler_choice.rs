//! The option `--sampler`.

use crate::console::Outcome;
use crate::job_control;
use beamsight_engine::ptrace::StopControl;
use beamsight_engine::recorder::Method;
use std::sync::Arc;

#[derive(clap::Args, Clone, Copy, Default)]
pub(crate) struct SamplerChoice {
    /// How to take samples [default: ebpf, or for a command after -- ptrace where eBPF is refused]
    #[arg(long = "sampler", id = "sampler", value_name = "KIND", ignore_case = true)]
    pub kind: Option<SamplerKind>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum SamplerKind {
    /// In the kernel. It never stops the VM, and needs root or capabilities
    Ebpf,
    /// Pauses a running thread for each sample. It needs only the right to debug the VM, and has no kernel frames
    Ptrace,
}

impl SamplerChoice {
    pub const EBPF: Self = Self { kind: Some(SamplerKind::Ebpf) };
    pub const PTRACE: Self = Self { kind: Some(SamplerKind::Ptrace) };

    /// For ptrace, this also starts the watchdog that keeps a thread from staying stopped when beamsight is.
    pub fn method(self) -> Outcome<Method> {
        if self.kind != Some(SamplerKind::Ptrace) {
            return Ok(Method::default());
        }
        let control = Arc::new(StopControl::default());
        job_control::watch_stopped_threads(control.clone())?;
        Ok(Method::Ptrace(control))
    }
}
