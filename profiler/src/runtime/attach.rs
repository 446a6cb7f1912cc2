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
/// A process this young may not have loaded its libraries yet.
const LOADING: Duration = Duration::from_millis(100);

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

pub(crate) fn attach(target: &Target, tables: &Tables) -> Result<Box<dyn Runtime>> {
    let either = || Kind::ALL.into_iter().find_map(|kind| try_attach(target, kind, tables).transpose()).transpose();
    let runtime = patiently(target, either)?;
    match tables.given_for() {
        Some(kind) if kind != runtime.kind() => {
            Err(Cause::OtherRuntime { pid: target.pid, runs: runtime.title() }.into())
        }
        _ => Ok(runtime),
    }
}

/// Repeats `attempt` for as long as its failure may pass. It gives `None` for a process that is no VM.
pub(crate) fn patiently<T>(target: &Target, attempt: impl Fn() -> Result<Option<T>>) -> Result<T> {
    let mut patience = Patience::new();
    let age = |error: &Error| {
        if matches!(error.cause(), Cause::RubyUnproved { .. }) { target.lifetime() } else { target.age() }
    };
    loop {
        match attempt() {
            Ok(Some(attached)) => return Ok(attached),
            Ok(None) if target.lifetime() < LOADING => {}
            Ok(None) => return Err(not_a_vm(target).into()),
            Err(error) if error.may_pass() && patience.lasts(age(&error)) => {}
            Err(error) => return Err(error),
        }
        std::thread::sleep(Duration::from_millis(20));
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
    if target.is_gone() {
        return Cause::Exited(target.pid);
    }
    let hint = match target.descendants().into_iter().find(|&pid| glance_at_process(pid).is_some()) {
        Some(pid) => format!("one runs below it, so use --pid {pid}"),
        None => "`pgrep -a beam` and `pgrep -a ruby` list those that are".into(),
    };
    Cause::NotAVm { pid: target.pid, name: target.name(), hint }
}
