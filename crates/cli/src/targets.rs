//! The options that say which VMs to sample, and how often.

use crate::console::Outcome;
use crate::pids::{self, Pids};
use crate::sampler_choice::SamplerChoice;
use crate::{choice, quantities};
use beamsight_engine::recorder::{DEFAULT_FREQUENCY, Scope};
use beamsight_engine::registry::Registry;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

#[derive(clap::Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("target").args(["pid", "node", "all", "command"])))]
pub(crate) struct Targets {
    /// The process ids of VMs, with commas or spaces between them [default: the only VM that is running]
    #[arg(short, long, value_name = "PID[,PID...]", value_parser = pids::several)]
    pid: Vec<Pids>,
    /// The node name of an Erlang VM, with or without its host
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Take every VM that is or comes to be below these processes, which need not be VMs
    #[arg(short, long, conflicts_with = "all", requires = "target")]
    subprocesses: bool,
    /// Take every VM, also those that start later
    #[arg(short, long)]
    all: bool,
    /// Use this offset table in place of the built-in ones
    #[arg(long, value_name = "FILE")]
    pub offsets: Option<PathBuf>,
    /// Run this command, and take every VM that it starts
    #[arg(last = true)]
    pub command: Vec<OsString>,
}

#[derive(clap::Args)]
pub(crate) struct Rate {
    /// Samples for each second of CPU time
    #[arg(short = 'F', long, value_name = "HZ", default_value_t = DEFAULT_FREQUENCY, value_parser = quantities::frequency)]
    pub frequency: u32,
    #[command(flatten)]
    pub sampler: SamplerChoice,
}

impl Targets {
    /// Finds the pid of a VM that was given by its name, or not at all. It must be called before the other methods.
    pub fn resolve(mut self, registry: &Registry) -> Outcome<Self> {
        if self.pid.is_empty() && !self.all && self.command.is_empty() {
            let registry = registry.with_table_file(self.offsets.as_deref())?;
            self.pid.push(Pids(vec![choice::choose(self.node.as_deref(), &registry)?]));
        }
        Ok(self)
    }

    fn pids(&self) -> Vec<u32> {
        pids::without_profilers(self.pid.iter().flat_map(|pids| &pids.0).copied().collect())
    }

    /// Where the recorder is to look for VMs, and the same in words for the user. There are no words for a plain list
    /// of pids, which is better described by its VMs once they are attached.
    pub fn scope(&self) -> (Scope, Option<String>) {
        if let Some(program) = self.command.first() {
            (Scope::Below(vec![std::process::id()]), Some(format!("the VMs of {}", program.display())))
        } else if self.all {
            (Scope::All, Some("every VM".into()))
        } else if self.subprocesses {
            let pids = self.pids();
            let listed = Vec::from_iter(pids.iter().map(u32::to_string)).join(", ");
            (Scope::Below(pids), Some(format!("the VMs at and below pid {listed}")))
        } else {
            (Scope::Pids(self.pids()), None)
        }
    }

    /// The default name of an output file, without its ending, such as `beamsight-812-20250131T120000Z`.
    pub fn file_stem(&self) -> String {
        let program = self.command.first().and_then(|program| Path::new(program).file_name());
        let target = match (self.pids().first(), program) {
            (Some(pid), _) => pid.to_string(),
            (None, Some(program)) => program.display().to_string(),
            (None, None) => "all".into(),
        };
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
        format!("beamsight-{target}-{time}")
    }
}
