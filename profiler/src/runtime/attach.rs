//! Attaching to a process, whichever runtime it is.

use super::{Runtime, Tables, glance_at_process};
use crate::error::{Cause, Error, Result};
use crate::target::Target;
use crate::{beam, ruby};
use beamsight_unwinder::Runtime as Kind;
use std::time::{Duration, Instant};

/// The VM changes while it is read, so one failure proves nothing.
const ATTEMPTS: usize = 4;
/// A VM this young may still be starting, and is waited for.
const STARTING: Duration = Duration::from_secs(5);
/// A process this young may be a wrapper that is about to become a VM, or may not have loaded its libraries yet.
const LAUNCHING: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// The failures of attaching to one VM.
pub(crate) struct Patience {
    pub began: Instant,
    failures: usize,
}

impl Patience {
    pub fn new() -> Self {
        Self { began: Instant::now(), failures: 0 }
    }

    /// Counts a failure of a VM of this age, and says whether to try again.
    pub fn lasts(&mut self, age: Duration) -> bool {
        self.failures += 1;
        self.failures < ATTEMPTS || age.max(self.began.elapsed()) <= STARTING
    }
}

/// If the process runs `exec` meanwhile, `target` becomes the new program.
pub(crate) fn attach(target: &mut Target, tables: &Tables) -> Result<Box<dyn Runtime>> {
    let either = |target: &Target| {
        Kind::ALL.into_iter().find_map(|kind| try_attach(target, kind, tables).transpose()).transpose()
    };
    let runtime = patiently(target, either)?;
    match tables.given_for() {
        Some(kind) if kind != runtime.kind() => {
            Err(Cause::OtherRuntime { pid: target.pid, runs: runtime.title() }.into())
        }
        _ => Ok(runtime),
    }
}

/// Repeats `attempt` for as long as its failure may pass. It gives `None` for a process that is no VM.
///
/// A target is bound to one program, so it is opened again when its process has run `exec`.
pub(crate) fn patiently<T>(target: &mut Target, attempt: impl Fn(&Target) -> Result<Option<T>>) -> Result<T> {
    let (mut patience, mut has_run_exec) = (Patience::new(), false);
    loop {
        let outcome = attempt(target);
        let age = |error: &Error| {
            if matches!(error.cause(), Cause::RubyUnproved { .. }) { target.lifetime() } else { target.age() }
        };
        // After `exec` the program is new, however old its process is.
        let is_launching = if has_run_exec { patience.began.elapsed() } else { target.lifetime() } < LAUNCHING;
        match outcome {
            Ok(Some(attached)) => return Ok(attached),
            _ if target.is_gone() => {
                // A process that is exiting has lost its memory too, and never gets any again.
                if target.has_exited() || patience.began.elapsed() > STARTING {
                    return Err(Cause::Exited(target.pid).into());
                }
                match Target::open(target.pid) {
                    // Asked afterwards, so that the pid cannot have passed to another process.
                    Ok(reopened) if !target.has_exited() => (*target, has_run_exec) = (reopened, true),
                    _ => {}
                }
            }
            Ok(None) if is_launching => {}
            Ok(None) => return Err(not_a_vm(target).into()),
            Err(error) if error.may_pass() && (patience.lasts(age(&error)) || is_launching) => {}
            Err(error) => return Err(error),
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
}

/// One attempt, which does not wait. `None` if it is no VM of this kind.
pub(crate) fn try_attach(target: &Target, kind: Kind, tables: &Tables) -> Result<Option<Box<dyn Runtime>>> {
    Ok(match kind {
        Kind::Beam => beam::try_attach(target, &tables.beam, beam::Hints::default())?
            .map(|vm| Box::new(beam::Resolver::new(vm)) as _),
        Kind::Ruby => ruby::try_attach(target, tables.ruby.as_ref())?.map(|vm| Box::new(ruby::Resolver::new(vm)) as _),
    })
}

fn not_a_vm(target: &Target) -> Cause {
    let hint = match target.descendants().into_iter().find(|&pid| glance_at_process(pid).is_some()) {
        Some(pid) => format!("one runs below it, so use --pid {pid}"),
        None => "`pgrep -a beam` and `pgrep -a ruby` list those that are".into(),
    };
    Cause::NotAVm { pid: target.pid, name: target.name(), hint }
}
