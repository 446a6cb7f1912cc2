//! Times the phases of `cargo xtask test`, some of which run beside others.

use anyhow::Result;
use beamsight_harness::supply::host;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

pub struct Phases {
    start: Instant,
    finished: Mutex<Vec<Phase>>,
}

struct Phase {
    name: String,
    /// From the start of the run.
    began: Duration,
    took: Duration,
    passed: bool,
}

impl Phases {
    pub fn start() -> Self {
        Self { start: Instant::now(), finished: Mutex::default() }
    }

    /// A failure is shown at once, since the run may go on for minutes.
    pub fn run<T>(&self, name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let began = self.start.elapsed();
        let outcome = work().inspect_err(|error| eprintln!("The phase `{name}` failed: {error:#}"));
        let phase = Phase { name: name.into(), began, took: self.start.elapsed() - began, passed: outcome.is_ok() };
        self.finished.lock().unwrap_or_else(PoisonError::into_inner).push(phase);
        outcome
    }

    /// Runs a phase on the CPU time that the others leave. The calling thread keeps that priority.
    pub fn run_when_idle<T>(&self, name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.run(&format!("{name}, when a CPU is idle"), || host::run_only_when_idle().and_then(|()| work()))
    }

    pub fn print(self) {
        let mut phases = self.finished.into_inner().unwrap_or_else(PoisonError::into_inner);
        phases.sort_by_key(|phase| phase.began);
        println!("\n{:>7} {:>7}  Phase", "Began", "Took");
        for Phase { name, began, took, passed } in phases {
            let failed = if passed { "" } else { " (failed)" };
            println!("{:5} s {:5} s  {name}{failed}", began.as_secs(), took.as_secs());
        }
        println!("{:7} {:5} s  in all", "", self.start.elapsed().as_secs());
    }
}
