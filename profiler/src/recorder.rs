//! The stable way to record one VM.

use crate::profile::Profile;
use crate::runtimes::runtimes;
use beamsight_engine::recorder::{self as engine, DEFAULT_FREQUENCY, Method, Mode, Scope, WallOptions};
use beamsight_engine::sampler::DEFAULT_MAX_OVERHEAD;
use beamsight_process::Error;
use std::path::PathBuf;
use std::time::Duration;

/// How to record.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Samples for each second of CPU time.
    pub frequency: u32,
    /// An offset table to use in place of the built-in ones.
    pub offsets: Option<PathBuf>,
    /// Record where threads block, and for how long, in place of where they use a CPU.
    pub off_cpu: bool,
    /// Record where each process's elapsed time goes, whether it runs or waits. This takes precedence over `off_cpu`.
    pub wall: bool,
    /// With `wall`, record idle processes too.
    pub idle: bool,
    /// Off CPU, the share of its time that recording may take from a thread: above 0, and by default 0.05. Beyond
    /// that only a part of the time is recorded. `None` is no limit.
    pub max_overhead: Option<f64>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            frequency: DEFAULT_FREQUENCY,
            offsets: None,
            off_cpu: false,
            wall: false,
            idle: false,
            max_overhead: Some(DEFAULT_MAX_OVERHEAD),
        }
    }
}

/// A recording in progress. It only reads the VM, and leaves nothing behind when dropped.
pub struct Recorder(engine::Recorder);

impl Recorder {
    /// Attaches to the VM with this process id, and starts sampling it.
    pub fn attach(pid: u32, options: &Options) -> Result<Self, Error> {
        let registry = runtimes().with_table_file(options.offsets.as_deref())?;
        let mode = if options.wall {
            Mode::Wall(options.frequency, WallOptions { idle: options.idle, private: false })
        } else {
            Mode::sampling(options.frequency, options.off_cpu, options.max_overhead)
        };
        engine::Recorder::start(&Scope::Pids(vec![pid]), mode, registry, Method::default()).map(Self)
    }

    /// Takes in samples for at most `limit`. Returns false once the VM has exited.
    ///
    /// Call it again without delay: code that is purged before its samples are taken in has no name.
    pub fn poll(&mut self, limit: Duration) -> Result<bool, Error> {
        self.0.poll(limit)
    }

    /// Stops sampling, and returns all that was recorded.
    pub fn finish(self) -> Profile {
        Profile(self.0.into_parts().0)
    }
}
