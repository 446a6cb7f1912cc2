//! What `record`, `top`, `trace` and `serve` share: choosing targets, and sampling them until something ends that.

use super::launch::{Launched, Streams};
use super::{Outcome, quantities, say};
use crate::recorder::{Mode, Scope};
use crate::runtime::glance_at_process;
use crate::target::Target;
use crate::{Options, Profile, Recorder};
use beamsight_unwinder::Runtime;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

#[derive(clap::Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("target").required(true).args(["pid", "all", "command"])))]
pub(super) struct Targets {
    /// The process ids of VMs
    #[arg(short, long, value_name = "PID[,PID...]", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Take every VM that is or comes to be below these processes, which need not be VMs
    #[arg(short, long, conflicts_with = "all")]
    subprocesses: bool,
    /// Take every VM, also those that start later
    #[arg(short, long)]
    all: bool,
    /// Use this offset table in place of the built-in ones
    #[arg(long, value_name = "FILE")]
    offsets: Option<PathBuf>,
    /// Run this command, and take every VM that it starts
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub(super) struct Rate {
    /// Samples for each second of CPU time
    #[arg(short = 'F', long, value_name = "HZ", default_value_t = Options::default().frequency, value_parser = quantities::frequency)]
    pub frequency: u32,
}

impl Targets {
    /// How the name of a new file starts.
    pub fn stem(&self) -> String {
        let program = self.command.first().and_then(|program| std::path::Path::new(program).file_name());
        let own = self
            .pid
            .first()
            .map_or_else(|| program.map_or("all".into(), |name| name.display().to_string()), u32::to_string);
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
        format!("beamsight-{own}-{time}")
    }
}

pub(super) struct Session {
    pub recorder: Recorder,
    /// What is sampled, in words.
    pub subject: String,
    command: Option<Launched>,
    interrupted: Arc<AtomicBool>,
}

impl Session {
    pub fn start(targets: &Targets, mode: Mode, streams: Streams) -> Outcome<Self> {
        let interrupted = Arc::new(AtomicBool::new(false));
        // Under `nohup`, a hangup is not meant to end anything.
        for signal in [SIGINT, SIGTERM, SIGHUP].into_iter().filter(|&signal| signal != SIGHUP || !is_ignored(signal)) {
            signal_hook::flag::register(signal, interrupted.clone())?;
        }
        let Targets { pid, subprocesses, all, offsets, command } = targets;
        let pids = Vec::from_iter(pid.iter().map(u32::to_string)).join(", ");
        let (scope, subject) = match command.first() {
            Some(program) => {
                (Scope::Below(vec![std::process::id()]), Some(format!("the VMs of {}", program.display())))
            }
            None if *all => (Scope::All, Some("every VM".into())),
            None if *subprocesses => (Scope::Below(pid.clone()), Some(format!("the VMs at and below pid {pids}"))),
            None => (Scope::Pids(pid.clone()), None),
        };
        // A command is to keep its own limit.
        if command.is_empty() {
            allow_more_files();
        }
        let recorder = Recorder::start(&scope, mode, offsets.as_deref())?;
        if matches!(scope, Scope::Pids(_)) {
            recorder.vms.iter().for_each(|vm| mention_workers(&vm.target, pid));
        }
        let each = recorder.vms.iter().map(|vm| format!("{} ({})", vm.os_process.runtime, vm.os_process.details()));
        let subject = subject.unwrap_or_else(|| Vec::from_iter(each).join(", "));
        let is_wanted = !command.is_empty() && !interrupted.load(Ordering::Relaxed);
        let command = is_wanted.then(|| Launched::start(command, streams)).transpose()?;
        allow_more_files();
        Ok(Self { recorder, subject, command, interrupted })
    }

    pub fn has_command(&self) -> bool {
        self.command.is_some()
    }

    /// Takes in samples for at most `limit`, and says whether to go on.
    pub fn poll(&mut self, limit: Duration) -> Outcome<bool> {
        let may_start_vms = self.command.as_mut().is_some_and(Launched::may_start_vms);
        Ok((self.recorder.poll(limit)? || may_start_vms) && !self.interrupted.load(Ordering::Relaxed))
    }

    pub fn finish(self) -> (Profile, Aftermath) {
        let Self { recorder, command, interrupted, .. } = self;
        let (attached, left_out) = (recorder.attached, recorder.left_out);
        let (profile, vms) = recorder.into_parts();
        (profile, Aftermath { attached, left_out, vms, command, interrupted })
    }
}

/// What is left to do once the profile is safe.
pub(super) struct Aftermath {
    /// How many VMs were sampled.
    pub attached: u64,
    left_out: u64,
    vms: Vec<Target>,
    command: Option<Launched>,
    interrupted: Arc<AtomicBool>,
}

impl Aftermath {
    /// For a service, which has not failed when it is stopped, whatever it found.
    pub fn settle_as_service(self) -> ExitCode {
        self.command.map_or(ExitCode::SUCCESS, |command| command.end(self.vms, &self.interrupted))
    }

    pub fn settle(self) -> Outcome<ExitCode> {
        if self.attached + self.left_out == 0 {
            say("No Erlang VM was found, and no Ruby");
        }
        match self.command {
            Some(command) => Ok(command.end(self.vms, &self.interrupted)),
            None if self.attached == 0 && self.left_out > 0 => Err("every VM was left out".into()),
            None => Ok(ExitCode::SUCCESS),
        }
    }
}

/// The pid that a forking server writes down is that of its master, which does no work.
fn mention_workers(target: &Target, chosen: &[u32]) {
    let is_ruby = |&pid: &u32| glance_at_process(pid) == Some(Runtime::Ruby);
    if is_ruby(&target.pid) && target.descendants().into_iter().any(|pid| !chosen.contains(&pid) && is_ruby(&pid)) {
        say(format!("note: other Rubies run below pid {}: add --subprocesses to take them too", target.pid));
    }
}

/// Each VM takes three descriptors, and each probe one.
fn allow_more_files() {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}

fn is_ignored(signal: i32) -> bool {
    let status = procfs::process::Process::myself().and_then(|process| process.status());
    status.is_ok_and(|status| status.sigign >> (signal - 1) & 1 == 1)
}
