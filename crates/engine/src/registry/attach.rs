//! Attaching to a process, whichever runtime it is.

use super::{Registry, RegistryError};
use beamsight_process::{ErrorKind, LiveProcess, ProcessError, Result, Target};
use beamsight_runtime::{InferenceHints, InferredTable, Runtime, RuntimeInfo, Vm};
use std::time::{Duration, Instant};

/// The VM changes while it is read, so one failure proves nothing.
const ATTEMPTS: usize = 4;
/// A VM this young may still be starting, and is waited for.
const STARTING: Duration = Duration::from_secs(5);
/// A process this young may be a wrapper that is about to become a VM, or may not have loaded its libraries yet.
const LAUNCHING: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// The failures of attaching to one VM.
pub(crate) struct Retries {
    pub began: Instant,
    failures: usize,
}

impl Retries {
    pub fn new() -> Self {
        Self { began: Instant::now(), failures: 0 }
    }

    /// Counts a failure of a VM of this age, and says whether to try again.
    pub fn allows_another(&mut self, age: Duration) -> bool {
        self.failures += 1;
        self.failures < ATTEMPTS || age.max(self.began.elapsed()) <= STARTING
    }
}

impl Registry {
    /// Waits for a VM that is still starting. If the process runs `exec` meanwhile, `target` becomes the new program.
    pub fn attach(&self, target: &mut LiveProcess) -> Result<Box<dyn Vm>> {
        let vm = self.with_retries(target, |runtime, target| runtime.attach(target))?;
        self.accept(target, vm)
    }

    /// For a target that does not change, such as a snapshot.
    pub fn attach_once(&self, target: &dyn Target) -> Result<Box<dyn Vm>> {
        match self.try_each(target, |runtime, target| runtime.attach(target)) {
            Some((_, vm)) => self.accept(target, vm?),
            None => Err(self.not_a_vm(target, self.pgrep_hint()).into()),
        }
    }

    pub fn infer_table(&self, target: &mut LiveProcess, hints: &InferenceHints) -> Result<InferredTable> {
        self.with_retries(target, |runtime, target| runtime.infer_table(target, hints))
    }

    /// Refuses a VM for which the table that the user gave would go unused.
    fn accept(&self, target: &dyn Target, vm: Box<dyn Vm>) -> Result<Box<dyn Vm>> {
        if self.has_given_table.is_some_and(|index| self.runtimes[index].info().name != vm.info().name) {
            return Err(RegistryError::OtherRuntime { pid: target.pid(), runs: vm.title() }.into());
        }
        tracing::info!(pid = target.pid(), vm = vm.title(), "attached");
        Ok(vm)
    }

    /// The answer of the first runtime that takes `target` for one of its own.
    fn try_each<T>(
        &self,
        target: &dyn Target,
        attempt: impl Fn(&dyn Runtime, &dyn Target) -> Result<Option<T>>,
    ) -> Option<(&'static RuntimeInfo, Result<T>)> {
        self.runtimes.iter().find_map(|runtime| {
            let (pid, info) = (target.pid(), runtime.info());
            let outcome = attempt(&**runtime, target).transpose();
            match &outcome {
                None => tracing::debug!(pid, runtime = info.name, "the process is not of this runtime"),
                Some(Err(error)) => tracing::info!(
                    pid,
                    runtime = info.name,
                    error = error as &dyn std::error::Error,
                    "an attempt failed"
                ),
                Some(Ok(_)) => {}
            }
            Some((info, outcome?))
        })
    }

    /// Repeats `attempt` for as long as its failure may pass.
    ///
    /// A [`LiveProcess`] is bound to one program, so it is opened again when its process has run `exec`.
    fn with_retries<T>(
        &self,
        target: &mut LiveProcess,
        attempt: impl Fn(&dyn Runtime, &dyn Target) -> Result<Option<T>>,
    ) -> Result<T> {
        tracing::info!(pid = target.pid, program = ?target.program(), "attaching");
        let mut retries = Retries::new();
        let mut has_run_exec = false;
        loop {
            let outcome = self.try_each(target, &attempt);
            // After `exec` the program is new, however old its process is.
            let is_launching = if has_run_exec { retries.began.elapsed() } else { target.lifetime() } < LAUNCHING;
            match outcome {
                Some((_, Ok(attached))) => return Ok(attached),
                _ if target.is_gone() => {
                    // A process that is exiting has lost its memory too, and never gets any again.
                    if target.has_exited() || retries.began.elapsed() > STARTING {
                        return Err(ProcessError::Exited(target.pid).into());
                    }
                    // Whether it has exited is asked afterwards, so that the pid cannot have passed to another process.
                    if let Some(reopened) = LiveProcess::open(target.pid).ok().filter(|_| !target.has_exited()) {
                        tracing::info!(pid = target.pid, program = ?reopened.program(), "the process has run exec");
                        *target = reopened;
                        has_run_exec = true;
                    }
                }
                None if is_launching => {}
                None => {
                    let below = target.descendants().into_iter().find(|&pid| self.detect_process(pid).is_some());
                    let hint =
                        below.map_or_else(|| self.pgrep_hint(), |pid| format!("one runs below it, so use --pid {pid}"));
                    return Err(self.not_a_vm(target, hint).into());
                }
                Some((info, Err(error))) => {
                    let may_pass = error.kind() == ErrorKind::Mismatch;
                    if !may_pass || !(retries.allows_another(info.age(target)) || is_launching) {
                        return Err(error);
                    }
                }
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
    }

    fn not_a_vm(&self, target: &dyn Target, hint: String) -> RegistryError {
        let kinds = Vec::from_iter(self.infos().map(|info| format!("{} {}", info.article, info.name))).join(" or ");
        RegistryError::NotAVm { pid: target.pid(), name: target.name(), kinds, hint }
    }
}
