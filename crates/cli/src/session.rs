//! The life of a recording, which `record`, `top`, `trace` and `serve` share.
//!
//! A command calls [`Session::start`], which attaches to the targets and launches the command after `--`, if any. It
//! calls [`Session::poll`] in a loop, and then [`Session::finish`] for the profile. Once the profile is written,
//! [`FinishedSession::exit_status`] ends the launched command and decides how beamsight exits.

use crate::console::{Outcome, say};
use crate::destination::Destination;
use crate::interrupts::Interrupts;
use crate::job_control;
use crate::launch::{LaunchedCommand, Streams};
use crate::open_files::raise_open_file_limit;
use crate::output_file::Content;
use crate::sampler_choice::SamplerChoice;
use crate::targets::Targets;
use beamsight_engine::attached::AttachedVm;
use beamsight_engine::ptrace::PTRACE_OFFER;
use beamsight_engine::recorder::{Mode, Recorder, Scope};
use beamsight_engine::registry::Registry;
use beamsight_engine::sampler::ProbeControl;
use beamsight_process::{ErrorKind, LiveProcess};
use beamsight_profile::{Measure, Profile, WalkFailure};
use beamsight_unwinder::Stop;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) struct Session {
    pub recorder: Recorder,
    /// What is sampled, in words for the user, such as `every VM`.
    pub subject: String,
    command: Option<LaunchedCommand>,
    interrupts: Arc<Interrupts>,
    /// What to say at the end if no VM was found.
    none_found_message: String,
    /// Whether a signal or a key has ended the recording.
    is_interrupted: bool,
    /// The zero of [`Self::elapsed`].
    started: Instant,
    /// Takes out the probes of a trace or of `--off-cpu`. Sampling the CPU sets no probes, and has `None`.
    probe_control: Option<Arc<ProbeControl>>,
    /// What was given to [`Self::remove_probes_after`].
    probe_duration: Option<Duration>,
}

impl Session {
    /// `streams` says which of our standard streams a launched command gets.
    pub fn start(
        targets: &Targets,
        registry: &Registry,
        mode: Mode,
        sampler: SamplerChoice,
        streams: Streams,
    ) -> Outcome<Self> {
        let interrupts = Interrupts::catch()?;
        let (scope, subject) = targets.scope();
        let has_command = !targets.command.is_empty();
        // A command would inherit the raised limit, so with one the limit is raised only after the launch.
        if !has_command {
            raise_open_file_limit();
        }

        let probe_control = mode.budget().map(|budget| budget.control.clone());
        if let Some(control) = &probe_control {
            // Whether Ctrl-C ends the recording of a command depends on the command, and is decided in `poll`.
            let key_ends_recording = !has_command;
            let interrupts = interrupts.clone();
            control.end_when(move || interrupts.is_pending(key_ends_recording));
            job_control::watch_probes(control.clone())?;
        }

        let with_offsets = registry.with_table_file(targets.offsets.as_deref())?;
        let recorder = start_recorder(&scope, mode, with_offsets, sampler, has_command)?;
        let started = Instant::now();
        if let Scope::Pids(pids) = &scope {
            for vm in &recorder.vms {
                mention_workers(vm, registry, pids);
            }
        }
        let subject = subject.unwrap_or_else(|| describe_vms(&recorder));

        let is_interrupted = interrupts.take_any();
        let command = if has_command && !is_interrupted {
            Some(LaunchedCommand::start(&targets.command, streams, registry.clone())?)
        } else {
            None
        };
        raise_open_file_limit();
        Ok(Self {
            recorder,
            subject,
            command,
            interrupts,
            none_found_message: none_found_message(registry),
            is_interrupted,
            started,
            probe_control,
            probe_duration: None,
        })
    }

    /// Has the probes taken out when [`Self::elapsed`] reaches `duration`. Another thread does that, so it happens on
    /// time even if this thread is stuck in a write.
    pub fn remove_probes_after(&mut self, duration: Option<Duration>) {
        self.probe_duration = duration;
        // The clock of a command starts with its first VM, and `poll` then calls this again.
        if let (Some(control), Some(duration)) = (&self.probe_control, duration)
            && !self.awaits_first_vm()
        {
            control.end_after(duration.saturating_sub(self.elapsed()));
        }
    }

    pub fn has_command(&self) -> bool {
        self.command.is_some()
    }

    /// Whether a command was launched, and none of its VMs has been attached yet.
    fn awaits_first_vm(&self) -> bool {
        self.has_command() && self.recorder.attached == 0
    }

    /// For how long the session has been sampling. With a command, this is zero while the first VM is being attached,
    /// and starts again from there.
    pub fn elapsed(&self) -> Duration {
        if self.awaits_first_vm() && self.recorder.is_attaching() { Duration::ZERO } else { self.started.elapsed() }
    }

    /// Takes in samples, waiting for at most `timeout`. Returns `false` once the recording is over: it was interrupted,
    /// or no target is left and the command can start no more.
    pub fn poll(&mut self, timeout: Duration) -> Outcome<bool> {
        let may_start_vms = self.command.as_mut().is_some_and(LaunchedCommand::may_start_vms);
        let awaited_first_vm = self.awaits_first_vm();
        let has_targets = self.recorder.poll(timeout)?;
        if awaited_first_vm && !self.awaits_first_vm() {
            self.started = Instant::now();
            self.recorder.restart_clock();
            self.remove_probes_after(self.probe_duration);
        }

        let is_key_pressed = self.interrupts.take_key();
        self.is_interrupted |= match &mut self.command {
            Some(command) => command.is_ended_by_key(is_key_pressed),
            None => is_key_pressed,
        };
        self.is_interrupted |= self.interrupts.take_signal();
        Ok((has_targets || may_start_vms) && !self.is_interrupted)
    }

    /// Stops sampling. A launched command is left running until the [`FinishedSession`] ends it.
    pub fn finish(self) -> (Profile, FinishedSession) {
        let Self { mut recorder, mut command, interrupts, none_found_message, .. } = self;
        recorder.stop_sampler();
        recorder.take_messages().into_iter().for_each(say);
        let attached = recorder.attached;
        let left_out = recorder.left_out;
        let kernel_limit =
            recorder.sampler.ebpf().and_then(|it| it.support.saved_registers.err()).map(|why| why.to_string());
        let trace_error = recorder.trace_failure().map(|why| format!("no probe was set in any VM: {why}"));
        let (profile, vms) = recorder.into_parts();

        let period = (profile.heading.measure == Measure::Cpu).then(|| Duration::from_nanos(profile.heading.period_ns));
        let walk_error = profile.walks.failure(period).map(|it| explain_failed_walks(&it, kernel_limit.as_deref()));
        let error = trace_error.or(walk_error);
        let has_failed = attached == 0 || error.is_some() || command.as_mut().is_some_and(LaunchedCommand::has_failed);
        let finished = FinishedSession {
            attached,
            left_out,
            has_failed,
            is_empty: profile.samples == 0,
            error,
            vms,
            command,
            interrupts,
            none_found_message,
        };
        (profile, finished)
    }
}

/// How a recording went, and what is left to do once sampling has stopped.
pub(crate) struct FinishedSession {
    /// How many VMs were sampled.
    pub attached: u64,
    /// How many VMs were found that could not be sampled.
    left_out: u64,
    /// No VM was attached, `error` is set, or the launched command failed.
    pub has_failed: bool,
    /// The profile has no samples.
    is_empty: bool,
    /// Why the profile is useless: no probe could be set, or next to no stack could be walked.
    error: Option<String>,
    /// The VMs that were still attached. If a command started them, they are ended with it.
    vms: Vec<LiveProcess>,
    command: Option<LaunchedCommand>,
    interrupts: Arc<Interrupts>,
    none_found_message: String,
}

impl FinishedSession {
    /// Writes the profile. A failed recording never costs the user the file that was there before: with no samples
    /// nothing is written, and otherwise a copy of the earlier file is saved first.
    pub fn write(&self, destination: Destination, content: Content) -> Result<(), String> {
        if let Some(path) = destination.earlier_file()
            && self.has_failed
        {
            if self.is_empty {
                say(format!("Nothing was recorded, so {} is left as it was", path.display()));
                return Ok(());
            }
            destination.save_earlier_file();
        }
        destination.write(content)
    }

    /// Whether a signal or a key has come since the recording ended, or since the last call.
    pub fn is_interrupted_again(&self) -> bool {
        self.interrupts.take_any()
    }

    /// Ends the launched command and returns its status, or success if there is none.
    ///
    /// `serve` calls this in place of [`Self::exit_status`]: a service that is stopped has not failed, whatever it
    /// found.
    pub fn end_command(self) -> ExitCode {
        self.command.map_or(ExitCode::SUCCESS, |command| command.end(self.vms, &self.interrupts))
    }

    /// Ends the launched command, and returns the status with which beamsight exits, or why the recording failed.
    pub fn exit_status(mut self) -> Outcome<ExitCode> {
        if self.attached + self.left_out == 0 {
            say(&self.none_found_message);
        }
        let error = self.error.take();
        let all_left_out = self.attached == 0 && self.left_out > 0;
        let status = self.end_command();
        match error {
            Some(error) => Err(error.into()),
            None if all_left_out && status == ExitCode::SUCCESS => Err("every VM was left out".into()),
            None => Ok(status),
        }
    }
}

/// ptrace pauses threads, so it takes the place of eBPF unasked only for a command of our own. Elsewhere it is offered.
fn start_recorder(
    scope: &Scope,
    mode: Mode,
    registry: Registry,
    sampler: SamplerChoice,
    has_command: bool,
) -> Outcome<Recorder> {
    match Recorder::start(scope, mode.clone(), registry.clone(), sampler.method()?) {
        Err(error) if error.kind() == ErrorKind::NoEbpf && mode.budget().is_none() => {
            if !has_command || sampler.kind.is_some() {
                return Err(format!("{error}{PTRACE_OFFER}").into());
            }
            let recorder = Recorder::start(scope, mode, registry, SamplerChoice::PTRACE.method()?)
                .map_err(|second| format!("{error}; and {second}"))?;
            say(format!(
                "note: sampling with ptrace, which pauses a thread for each sample, and has no kernel frames ({error})"
            ));
            Ok(recorder)
        }
        outcome => Ok(outcome?),
    }
}

/// The attached VMs, such as `OTP 27 (pid 7), OTP 28 (pid 9)`.
fn describe_vms(recorder: &Recorder) -> String {
    let each = recorder.vms.iter().map(|vm| format!("{} ({})", vm.os_process.runtime, vm.os_process.details()));
    Vec::from_iter(each).join(", ")
}

/// A sentence that names every runtime that was looked for.
fn none_found_message(registry: &Registry) -> String {
    let mut names = registry.infos().map(|info| info.name);
    let mut message = format!("No {} was found", names.next().unwrap_or("VM"));
    for name in names {
        message += &format!(", and no {name}");
    }
    message
}

/// The error for a profile in which next to no stack could be walked, with its likeliest cause.
///
/// `kernel_limit` says why samples in the kernel have no user stack, on a host where that is so.
fn explain_failed_walks(&WalkFailure { failed, total, cause }: &WalkFailure, kernel_limit: Option<&str>) -> String {
    let reason = cause.map_or("the running process or thread could not be found", Stop::text);
    let hint = match (cause, kernel_limit) {
        (Some(stop), _) if stop.is_code_gone() => "the VM exited or dropped its code before it could be read",
        (_, Some(limit)) => limit,
        _ => "`beamsight info --pid PID` checks the kernel and the VM",
    };
    format!("next to no stack could be walked: {failed} of {total} samples have no function ({reason}); {hint}")
}

/// Suggests `--subprocesses` if `vm` has forked workers that are not among the `chosen` pids. The pid file of a forking
/// server names its master, which does no work, so its profile alone would be all but empty.
fn mention_workers(vm: &AttachedVm, registry: &Registry, chosen: &[u32]) {
    if registry.workers(&vm.target).iter().any(|pid| !chosen.contains(pid)) {
        let (name, pid) = (vm.symbolizer.vm.info().name, vm.target.pid);
        say(format!("note: other {name} processes run below pid {pid}: add --subprocesses to take them too"));
    }
}
