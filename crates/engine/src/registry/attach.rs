//! Attaches to a process that the user has named, whichever runtime it is, and retries while that may still succeed.

use super::{Registry, RegistryError};
use beamsight_process::{Error, ErrorKind, LiveProcess, ProcessError, Result, Target};
use beamsight_runtime::{InferenceHints, InferredTable, Runtime, RuntimeInfo, Vm};
use std::time::{Duration, Instant};

/// How often even an old VM is tried. It changes while it is read, so one failure to validate its offsets means little.
const LEAST_ATTEMPTS: usize = 4;
/// A VM this young may still be starting, and is tried again however often it has failed.
const STARTUP_TIME: Duration = Duration::from_secs(5);
/// A process this young may be a wrapper that is about to become a VM, or may not have loaded its libraries yet.
const LAUNCH_TIME: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// The end of the error for a process that is no VM.
const LISTING_HINT: &str = "`beamsight ps` lists those that are";

/// Counts the failed attempts to attach to one VM.
pub(crate) struct Retries {
    /// When the first attempt was made.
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
        self.failures < LEAST_ATTEMPTS || age.max(self.began.elapsed()) <= STARTUP_TIME
    }
}

impl Registry {
    /// Attaches to `target`, waiting for a VM that is still starting. If the process runs `exec` meanwhile, `target` is
    /// replaced by the new program.
    pub fn attach(&self, target: &mut LiveProcess) -> Result<Box<dyn Vm>> {
        let vm = self.with_retries(target, |runtime, target| runtime.attach(target))?;
        self.accept(target, vm)
    }

    /// Makes a single attempt, for a target that does not change, such as a snapshot.
    pub fn attach_once(&self, target: &dyn Target) -> Result<Box<dyn Vm>> {
        match self.try_each(target, |runtime, target| runtime.attach(target)) {
            Some((_, vm)) => self.accept(target, vm?),
            None => Err(self.not_a_vm(target, LISTING_HINT.into()).into()),
        }
    }

    /// Works out the offsets of the VM in `target` from its memory. It retries as [`Self::attach`] does.
    pub fn infer_table(&self, target: &mut LiveProcess, hints: &InferenceHints) -> Result<InferredTable> {
        self.with_retries(target, |runtime, target| runtime.infer_table(target, hints))
    }

    /// Refuses a VM for which the table that the user gave would go unused.
    fn accept(&self, target: &dyn Target, vm: Box<dyn Vm>) -> Result<Box<dyn Vm>> {
        if self.given_table_runtime.is_some_and(|index| self.runtimes[index].info().name != vm.info().name) {
            return Err(RegistryError::OtherRuntime { pid: target.pid(), runs: vm.title() }.into());
        }
        tracing::info!(pid = target.pid(), vm = vm.title(), "attached");
        Ok(vm)
    }

    /// Calls `attempt` with each runtime until one takes `target` for its own, and returns that runtime's answer.
    /// `None` if none does.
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

    /// Repeats [`Self::try_each`] for as long as a later attempt may succeed.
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
            let program_age = if has_run_exec { retries.began.elapsed() } else { target.lifetime() };
            let is_launching = program_age < LAUNCH_TIME;
            match outcome {
                Some((_, Ok(attached))) => return Ok(attached),
                _ if target.is_gone() => {
                    // A process that is exiting looks like one that is running `exec`, but never gets new memory.
                    if target.has_exited() || retries.began.elapsed() > STARTUP_TIME {
                        return Err(ProcessError::Exited(target.pid).into());
                    }
                    if let Some(reopened) = reopen_after_exec(target) {
                        *target = reopened;
                        has_run_exec = true;
                    }
                }
                None if is_launching => {}
                None => {
                    let below = target.descendants().into_iter().find(|&pid| self.detect_process(pid).is_some());
                    let hint = below
                        .map_or_else(|| LISTING_HINT.into(), |pid| format!("one runs below it, so use --pid {pid}"));
                    return Err(self.not_a_vm(target, hint).into());
                }
                Some((info, Err(error))) => {
                    let may_succeed_later = error.kind() == ErrorKind::Mismatch;
                    if !may_succeed_later || !(retries.allows_another(info.age(target)) || is_launching) {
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

/// Opens the program that the process of `old` runs now. `None` if it has none yet, or has exited.
fn reopen_after_exec(old: &LiveProcess) -> Option<LiveProcess> {
    let pid = old.pid;
    let log =
        |error: &Error| tracing::debug!(pid, error = error as &dyn std::error::Error, "cannot reopen the process");
    let reopened = LiveProcess::open(pid).inspect_err(log).ok()?;
    // This is asked after opening, so that the pid cannot have passed to another process.
    if old.has_exited() {
        return None;
    }
    tracing::info!(pid, program = ?reopened.program(), "the process has run exec");
    Some(reopened)
}
