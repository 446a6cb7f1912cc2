//! What `record`, `top`, `trace` and `serve` share: choosing targets, and sampling them until something ends that.

use crate::console::{Outcome, say};
use crate::destination::Destination;
use crate::interrupts::Interrupts;
use crate::launch::{Launched, Streams};
use crate::output_file::Content;
use crate::pids::{self, Pids};
use crate::{job_control, quantities};
use beamsight_engine::attached::AttachedVm;
use beamsight_engine::recorder::{DEFAULT_FREQUENCY, Recorder};
use beamsight_engine::recorder::{Mode, Scope};
use beamsight_engine::registry::Registry;
use beamsight_engine::sampler::{Control, Transport};
use beamsight_process::LiveProcess;
use beamsight_profile::Profile;
use beamsight_profile::{Measure, Unwalked};
use beamsight_unwinder::Stop;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

#[derive(clap::Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("target").required(true).args(["pid", "all", "command"])))]
pub(crate) struct Targets {
    /// The process ids of VMs, with commas or spaces between them
    #[arg(short, long, value_name = "PID[,PID...]", value_parser = pids::several)]
    pid: Vec<Pids>,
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
pub(crate) struct Rate {
    /// Samples for each second of CPU time
    #[arg(short = 'F', long, value_name = "HZ", default_value_t = DEFAULT_FREQUENCY, value_parser = quantities::frequency)]
    pub frequency: u32,
}

impl Targets {
    fn pids(&self) -> Vec<u32> {
        pids::without_profilers(self.pid.iter().flat_map(|pids| &pids.0).copied().collect())
    }

    /// How the name of a new file starts.
    pub fn stem(&self) -> String {
        let program = self.command.first().and_then(|program| std::path::Path::new(program).file_name());
        let own = self
            .pids()
            .first()
            .map_or_else(|| program.map_or("all".into(), |name| name.display().to_string()), u32::to_string);
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
        format!("beamsight-{own}-{time}")
    }
}

pub(crate) struct Session {
    pub recorder: Recorder,
    /// What is sampled, in words.
    pub subject: String,
    command: Option<Launched>,
    interrupts: Arc<Interrupts>,
    /// What to say if no VM was found.
    none_found: String,
    is_interrupted: bool,
    /// See [`Self::elapsed`].
    started: Instant,
    /// Over the probes of a trace or of `--off-cpu`.
    control: Option<Arc<Control>>,
    /// See [`Self::remove_probes_after`].
    duration: Option<Duration>,
}

impl Session {
    pub fn start(targets: &Targets, registry: &Registry, mode: Mode, streams: Streams) -> Outcome<Self> {
        let interrupts = Interrupts::catch()?;
        let (Targets { subprocesses, all, offsets, command, .. }, pids) = (targets, targets.pids());
        let listed = Vec::from_iter(pids.iter().map(u32::to_string)).join(", ");
        let (scope, subject) = match command.first() {
            Some(program) => {
                (Scope::Below(vec![std::process::id()]), Some(format!("the VMs of {}", program.display())))
            }
            None if *all => (Scope::All, Some("every VM".into())),
            None if *subprocesses => (Scope::Below(pids.clone()), Some(format!("the VMs at and below pid {listed}"))),
            None => (Scope::Pids(pids.clone()), None),
        };
        // A command is to keep its own limit.
        if command.is_empty() {
            allow_more_files();
        }
        let control = mode.budget().map(|budget| budget.control.clone());
        if let Some(control) = &control {
            // Whether a key ends a command's recording depends on the command, which only `poll` asks.
            let (interrupts, takes_keys) = (interrupts.clone(), command.is_empty());
            control.end_when(move || interrupts.is_pending(takes_keys));
            job_control::watch(control.clone())?;
        }
        let recorder = Recorder::start(&scope, mode, registry.with_table_file(offsets.as_deref())?, Transport::Best)?;
        let started = Instant::now();
        if matches!(scope, Scope::Pids(_)) {
            recorder.vms.iter().for_each(|vm| mention_workers(vm, registry, &pids));
        }
        let each = recorder.vms.iter().map(|vm| format!("{} ({})", vm.os_process.runtime, vm.os_process.details()));
        let subject = subject.unwrap_or_else(|| Vec::from_iter(each).join(", "));
        let is_interrupted = interrupts.take_any();
        let is_wanted = !command.is_empty() && !is_interrupted;
        let command = is_wanted.then(|| Launched::start(command, streams, registry.clone())).transpose()?;
        allow_more_files();
        let mut names = registry.infos().map(|info| info.name);
        let none_found = format!("No {} was found", names.next().unwrap_or("VM"));
        let none_found = names.fold(none_found, |text, name| format!("{text}, and no {name}"));
        Ok(Self {
            recorder,
            subject,
            command,
            interrupts,
            is_interrupted,
            started,
            control,
            duration: None,
            none_found,
        })
    }

    /// Once [`Self::elapsed`] has come to this, the probes go, even if this thread is stuck in a write.
    pub fn remove_probes_after(&mut self, duration: Option<Duration>) {
        self.duration = duration;
        // The clock of a command starts with its first VM.
        let has_begun = !self.has_command() || self.recorder.attached > 0;
        if let Some((control, duration)) = self.control.as_ref().zip(duration).filter(|_| has_begun) {
            control.end_after(duration.saturating_sub(self.elapsed()));
        }
    }

    pub fn has_command(&self) -> bool {
        self.command.is_some()
    }

    /// For how long it has been sampling. With a command, this starts again from zero when its first VM is attached.
    pub fn elapsed(&self) -> Duration {
        let is_attaching = self.has_command() && self.recorder.attached == 0 && self.recorder.is_attaching();
        if is_attaching { Duration::ZERO } else { self.started.elapsed() }
    }

    /// Takes in samples for at most `limit`, and says whether to go on.
    pub fn poll(&mut self, limit: Duration) -> Outcome<bool> {
        let may_start_vms = self.command.as_mut().is_some_and(Launched::may_start_vms);
        let awaits_first_vm = self.has_command() && self.recorder.attached == 0;
        let has_targets = self.recorder.poll(limit)?;
        if awaits_first_vm && self.recorder.attached > 0 {
            self.started = Instant::now();
            self.recorder.restart_clock();
            self.remove_probes_after(self.duration);
        }
        let key = self.interrupts.take_key();
        let by_key = self.command.as_mut().map_or(key, |command| command.is_ended_by_key(key));
        self.is_interrupted |= by_key | self.interrupts.take_signal();
        Ok((has_targets || may_start_vms) && !self.is_interrupted)
    }

    pub fn finish(self) -> (Profile, FinishedSession) {
        let Self { recorder, mut command, interrupts, none_found, .. } = self;
        let (attached, left_out) = (recorder.attached, recorder.left_out);
        let kernel_limit = recorder.sampler.support.saved_registers.err().map(|why| why.to_string());
        let untraced = recorder.trace_failure().map(|why| format!("no probe was set in any VM: {why}"));
        let (profile, vms) = recorder.into_parts();
        let period = (profile.heading.measure == Measure::Cpu).then(|| Duration::from_nanos(profile.heading.period_ns));
        let unwalked = profile.walks.failure(period).map(|failure| explain(&failure, kernel_limit.as_deref()));
        let error = untraced.or(unwalked);
        let has_failed = attached == 0 || error.is_some() || command.as_mut().is_some_and(Launched::has_failed);
        let is_empty = profile.samples == 0;
        (
            profile,
            FinishedSession { attached, left_out, has_failed, is_empty, error, vms, command, interrupts, none_found },
        )
    }
}

/// What is left to do once sampling has stopped.
pub(crate) struct FinishedSession {
    /// How many VMs were sampled.
    pub attached: u64,
    left_out: u64,
    /// No VM was attached, there is an error, or the command failed.
    pub has_failed: bool,
    is_empty: bool,
    /// No probe could be set, or next to no stack could be walked.
    error: Option<String>,
    vms: Vec<LiveProcess>,
    command: Option<Launched>,
    interrupts: Arc<Interrupts>,
    /// What to say if no VM was found.
    none_found: String,
}

impl FinishedSession {
    /// Writes the profile. If the recording failed, an earlier file is not lost to it.
    pub fn write(&self, destination: Destination, content: Content) -> Result<(), String> {
        if let Some(path) = destination.earlier_file().filter(|_| self.has_failed) {
            if self.is_empty {
                say(format!("Nothing was recorded, so {} is left as it was", path.display()));
                return Ok(());
            }
            destination.save_earlier_file();
        }
        destination.write(content)
    }

    /// Whether the user has asked it to end since the recording did.
    pub fn is_interrupted_again(&self) -> bool {
        self.interrupts.take_any()
    }

    /// For a service, which has not failed when it is stopped, whatever it found.
    pub fn settle_as_service(self) -> ExitCode {
        self.command.map_or(ExitCode::SUCCESS, |command| command.end(self.vms, &self.interrupts))
    }

    /// Ends the command, and gives the exit status.
    pub fn settle(mut self) -> Outcome<ExitCode> {
        if self.attached + self.left_out == 0 {
            say(&self.none_found);
        }
        let (error, all_left_out) = (self.error.take(), self.attached == 0 && self.left_out > 0);
        let status = self.settle_as_service();
        match error {
            Some(error) => Err(error.into()),
            None if all_left_out && status == ExitCode::SUCCESS => Err("every VM was left out".into()),
            None => Ok(status),
        }
    }
}

/// `kernel_limit` says why samples in the kernel have no user stack, on a host where that is so.
fn explain(&Unwalked { failed, total, cause }: &Unwalked, kernel_limit: Option<&str>) -> String {
    let reason = cause.map_or("the running process or thread could not be found", Stop::text);
    let hint = match (cause, kernel_limit) {
        (Some(stop), _) if stop.is_code_gone() => "the VM exited or dropped its code before it could be read",
        (_, Some(limit)) => limit,
        _ => "`beamsight info --pid PID` checks the kernel and the VM",
    };
    format!("next to no stack could be walked: {failed} of {total} samples have no function ({reason}); {hint}")
}

/// The pid that a forking server writes down is that of its master, which does no work.
fn mention_workers(vm: &AttachedVm, registry: &Registry, chosen: &[u32]) {
    let (pid, info) = (vm.target.pid, vm.symbolizer.vm.info());
    let is_worker =
        |pid| !chosen.contains(&pid) && registry.detect_process(pid).is_some_and(|it| it.info().name == info.name);
    if info.forks_workers && vm.target.descendants().into_iter().any(is_worker) {
        say(format!("note: other {} processes run below pid {pid}: add --subprocesses to take them too", info.name));
    }
}

/// Each VM takes three descriptors, and each probe one.
fn allow_more_files() {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}
