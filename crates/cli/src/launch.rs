//! The command after `--`: started as whoever ran `sudo`, and ended with the recording.

use crate::console::{io_cause, say};
use crate::interrupts::Interrupts;
use beamsight_engine::registry::Registry;
use beamsight_process::LiveProcess;
use beamsight_process::user_rights::{SudoUser, give_up_capabilities, sudo_user};
use rustix::process::{
    Gid, Pid, Signal, Uid, WaitOptions, WaitStatus, getpgid, getpgrp, kill_process, pidfd_send_signal, wait,
};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

/// How long a command has to exit after SIGTERM.
const GRACE: Duration = Duration::from_secs(10);
/// No longer, since `epmd` stays for good.
const DAEMON_START: Duration = Duration::from_millis(1500);
/// A command that exits this soon after Ctrl-C is taken to have been ended by it.
const KEY_TO_EXIT: Duration = Duration::from_secs(2);

/// What the command gets of our standard streams.
#[derive(Clone, Copy)]
pub(crate) enum Streams {
    All,
    /// Its output goes to standard error, since ours is the profile.
    ButOutput,
    None,
}

pub(crate) struct Launched {
    pid: Pid,
    /// Tells which of its descendants are VMs.
    registry: Registry,
    /// With the time at which it was found to have exited.
    status: Option<(WaitStatus, Instant)>,
    /// When Ctrl-C was last pressed.
    last_key: Option<Instant>,
}

impl Launched {
    pub fn start(words: &[OsString], streams: Streams, registry: Registry) -> Result<Self, String> {
        let mut command = Command::new(&words[0]);
        match streams {
            Streams::All => command.args(&words[1..]),
            Streams::ButOutput => command.args(&words[1..]).stdout(std::io::stderr()),
            Streams::None => command.args(&words[1..]).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()),
        };
        if let Some(user) = sudo_user() {
            become_user(&mut command, user);
        }
        // SAFETY: the function only makes system calls, which is safe between fork and exec.
        unsafe { command.pre_exec(give_up_capabilities) };
        // What a release script leaves running as a daemon then stays below us.
        let child = rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
            .map_err(Into::into)
            .and_then(|()| command.spawn());
        let hint = if sudo_user().is_some() {
            " (sudo has a PATH of its own: try `sudo env PATH=\"$PATH\" beamsight`)"
        } else {
            ""
        };
        let child = child.map_err(|error| format!("cannot run {}: {}{hint}", words[0].display(), io_cause(&error)))?;
        Ok(Self { pid: Pid::from_child(&child), registry, status: None, last_key: None })
    }

    /// Reaps it, and the orphans that have come to us. Says whether any child is left.
    fn reap(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    self.status = self.status.or((pid == self.pid).then(|| (status, Instant::now())))
                }
                other => return other.is_ok(),
            }
        }
    }

    fn is_running(&mut self) -> bool {
        self.reap() && self.status.is_none()
    }

    /// Whether it is running, or has just left a daemon that may become a VM.
    pub fn may_start_vms(&mut self) -> bool {
        self.reap() && self.status.is_none_or(|(_, exited)| exited.elapsed() < DAEMON_START)
    }

    /// Whether it has exited with a status other than 0.
    pub fn has_failed(&mut self) -> bool {
        self.reap();
        self.status.is_some_and(|(status, _)| status.exit_status() != Some(0))
    }

    /// Whether Ctrl-C has ended the recording. `is_pressed` says whether it has been pressed since the last call.
    ///
    /// While the command gets the key too, the command decides: a shell goes on, and so does its recording.
    pub fn is_ended_by_key(&mut self, is_pressed: bool) -> bool {
        if is_pressed {
            self.last_key = Some(Instant::now());
        }
        let Some(pressed) = self.last_key else { return false };
        if self.is_running() {
            // The terminal signals one process group.
            return is_pressed && getpgid(Some(self.pid)) != Ok(getpgrp());
        }
        self.status.is_none_or(|(_, exited)| exited.saturating_duration_since(pressed) < KEY_TO_EXIT)
    }

    /// Ends it and the VMs that it started, unless they have exited. Returns its status, as a shell gives it.
    /// An interruption cuts the wait short.
    pub fn end(mut self, mut vms: Vec<LiveProcess>, interrupts: &Interrupts) -> ExitCode {
        let was_running = self.is_running();
        // Those that are still starting, or were left out.
        let below = LiveProcess::open(std::process::id()).map(|own| own.descendants()).unwrap_or_default();
        let others = below
            .into_iter()
            .filter(|&pid| vms.iter().all(|vm| vm.pid != pid) && self.registry.detect_process(pid).is_some());
        let others = Vec::from_iter(others.filter_map(|pid| LiveProcess::open(pid).ok()));
        vms.extend(others);
        if was_running || !vms.is_empty() {
            say("Ending the command");
        }
        for signal in [Signal::TERM, Signal::KILL] {
            // Until it is reaped, its pid is nobody else's.
            let _ = self.is_running().then(|| kill_process(self.pid, signal));
            vms.iter().for_each(|vm| _ = pidfd_send_signal(vm.exit_signal(), signal));
            let start = Instant::now();
            interrupts.take_any();
            let is_patient = || start.elapsed() < GRACE && !interrupts.take_any();
            while (self.is_running() || !vms.iter().all(LiveProcess::has_exited)) && is_patient() {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        let by_signal = |signal| if was_running { 0 } else { 128 + signal };
        let code =
            self.status.and_then(|(status, _)| status.exit_status().or(status.terminating_signal().map(by_signal)));
        ExitCode::from(code.unwrap_or(1) as u8)
    }
}

/// A static program cannot load the system's name services, so it asks the system's own programs.
fn become_user(command: &mut Command, SudoUser { uid, gid }: SudoUser) {
    let ask = |program, arguments: [&str; 2]| {
        let output = Command::new(program).args(arguments).output().map(|output| output.stdout).unwrap_or_default();
        String::from_utf8_lossy(&output).into_owned()
    };
    let mut groups = vec![Gid::from_raw(gid)];
    if let [name, _, _, _, _, home, _] = Vec::from_iter(ask("getent", ["passwd", &uid.to_string()]).split(':'))[..] {
        command.env("HOME", home).env("USER", name).env("LOGNAME", name);
        groups.extend(ask("id", ["-G", name]).split_whitespace().filter_map(|id| id.parse().ok()).map(Gid::from_raw));
    }
    // SAFETY: the closure only makes system calls, which is safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            set_thread_groups(&groups)?;
            set_thread_gid(Gid::from_raw(gid))?;
            Ok(set_thread_uid(Uid::from_raw(uid))?)
        })
    };
}
