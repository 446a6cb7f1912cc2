//! Runs the command after `--`. It is started as the user who ran `sudo`, and is ended when the recording ends.

use crate::console::{io_cause, say};
use crate::interrupts::Interrupts;
use beamsight_engine::registry::Registry;
use beamsight_process::LiveProcess;
use beamsight_process::user_rights::{SudoUser, give_up_capabilities, sudo_user};
use rustix::process::{
    Gid, Pid, Signal, Uid, WaitOptions, WaitStatus, getpgid, getpgrp, kill_process, pidfd_send_signal, waitpid,
};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};
use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

/// How long a command has to exit after SIGTERM.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
/// For how long after the command's exit a daemon that it left behind may still become a VM. It is not possible to wait
/// for all such daemons to exit, since `epmd` never does.
const DAEMON_START_TIMEOUT: Duration = Duration::from_millis(1500);
/// A command that exits this soon after Ctrl-C is taken to have been ended by it.
const KEY_EXIT_WINDOW: Duration = Duration::from_secs(2);
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A shell reports a command that a signal ended with this status, plus the signal's number.
const SIGNAL_STATUS_BASE: i32 = 128;

/// It has the credentials for `serve --push`, which are no business of the command's.
pub(crate) const PUSH_AUTH_VARIABLE: &str = "BEAMSIGHT_PUSH_AUTH";

/// Which of our standard streams the command inherits.
#[derive(Clone, Copy)]
pub(crate) enum Streams {
    All,
    /// The command's output goes to standard error, since our standard output carries the profile or the trace.
    ButOutput,
    /// All three are `/dev/null`, since `top` has the terminal.
    None,
}

pub(crate) struct LaunchedCommand {
    pid: Pid,
    /// Tells which of the command's descendants are VMs.
    registry: Registry,
    /// `None` until the command has been reaped.
    exit: Option<Exit>,
    /// When Ctrl-C was last pressed.
    last_key: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Exit {
    status: WaitStatus,
    reaped_at: Instant,
}

impl LaunchedCommand {
    /// `words` has the program and then its arguments, and must not be empty.
    pub fn start(words: &[OsString], streams: Streams, registry: Registry) -> Result<Self, String> {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).env_remove(PUSH_AUTH_VARIABLE);
        match streams {
            Streams::All => &mut command,
            Streams::ButOutput => command.stdout(std::io::stderr()),
            Streams::None => command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()),
        };
        if let Some(user) = sudo_user() {
            become_user(&mut command, user);
        }
        // SAFETY: the function only makes system calls, which is safe between fork and exec.
        unsafe { command.pre_exec(give_up_capabilities) };
        // As a subreaper we inherit orphans, so a VM that a release script leaves as a daemon stays our descendant.
        let child = rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
            .map_err(Into::into)
            .and_then(|()| command.spawn());
        let hint = if sudo_user().is_some() {
            " (sudo has a PATH of its own: try `sudo env PATH=\"$PATH\" beamsight`)"
        } else {
            ""
        };
        let child = child.map_err(|error| format!("cannot run {}: {}{hint}", words[0].display(), io_cause(&error)))?;
        Ok(Self { pid: Pid::from_child(&child), registry, exit: None, last_key: None })
    }

    /// Reaps the command, and any orphans that we have inherited. Returns whether any child is left.
    fn reap(&mut self) -> bool {
        loop {
            match exited_child() {
                Ok(Some(pid)) => {
                    let reaped = waitpid(Some(pid), WaitOptions::NOHANG).ok().flatten().filter(|_| pid == self.pid);
                    self.exit = self.exit.or(reaped.map(|(_, status)| Exit { status, reaped_at: Instant::now() }));
                }
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    fn is_running(&mut self) -> bool {
        self.reap() && self.exit.is_none()
    }

    /// Whether the command is running, or has just left a daemon that may become a VM.
    pub fn may_start_vms(&mut self) -> bool {
        self.reap() && self.exit.is_none_or(|exit| exit.reaped_at.elapsed() < DAEMON_START_TIMEOUT)
    }

    /// Whether the command has ended, other than with a status of 0.
    pub fn has_failed(&mut self) -> bool {
        self.reap();
        self.exit.is_some_and(|exit| exit.status.exit_status() != Some(0))
    }

    /// Whether Ctrl-C has ended the recording. `is_pressed` says whether it has been pressed since the last call.
    ///
    /// If the command gets the key too, the command decides: the recording ends only if the command exits soon after.
    /// An interactive shell goes on, and so does its recording.
    pub fn is_ended_by_key(&mut self, is_pressed: bool) -> bool {
        if is_pressed {
            self.last_key = Some(Instant::now());
        }
        let Some(pressed) = self.last_key else { return false };
        if self.is_running() {
            // The terminal signals only our process group. A command in another group never sees the key.
            return is_pressed && getpgid(Some(self.pid)) != Ok(getpgrp());
        }
        self.exit.is_none_or(|exit| exit.reaped_at.saturating_duration_since(pressed) < KEY_EXIT_WINDOW)
    }

    /// Ends the command and the VMs that it started, first with SIGTERM and then with SIGKILL. `vms` are those that
    /// were attached. An interrupt cuts the wait after each signal short.
    ///
    /// Returns the command's status as a shell gives it, except that being ended by our own signal counts as success.
    pub fn end(mut self, mut vms: Vec<LiveProcess>, interrupts: &Interrupts) -> ExitCode {
        let was_running = self.is_running();
        vms.extend(self.unattached_vms(&vms));
        if was_running || !vms.is_empty() {
            say("Ending the command");
        }
        for signal in [Signal::TERM, Signal::KILL] {
            // A process that is stopped takes SIGTERM only once it goes on.
            for signal in [signal, Signal::CONT] {
                // Until the command is reaped, its pid cannot be reused.
                if self.is_running() {
                    let _ = kill_process(self.pid, signal);
                }
                for vm in &vms {
                    let _ = pidfd_send_signal(vm.pidfd(), signal);
                }
            }
            let start = Instant::now();
            // Only an interrupt from now on ends the wait.
            interrupts.take_any();
            let may_wait = || start.elapsed() < EXIT_TIMEOUT && !interrupts.take_any();
            while (self.is_running() || !vms.iter().all(LiveProcess::has_exited)) && may_wait() {
                std::thread::sleep(EXIT_POLL_INTERVAL);
            }
        }
        let for_signal = |signal| if was_running { 0 } else { SIGNAL_STATUS_BASE + signal };
        let code = self
            .exit
            .and_then(|Exit { status, .. }| status.exit_status().or(status.terminating_signal().map(for_signal)));
        ExitCode::from(code.unwrap_or(1) as u8)
    }

    /// The VMs below us that are not among `attached`, because they are still starting or were left out.
    fn unattached_vms(&self, attached: &[LiveProcess]) -> Vec<LiveProcess> {
        let descendants = LiveProcess::open(std::process::id()).map(|own| own.descendants()).unwrap_or_default();
        descendants
            .into_iter()
            .filter(|&pid| attached.iter().all(|vm| vm.pid != pid) && self.registry.detect_process(pid).is_some())
            .filter_map(|pid| LiveProcess::open(pid).ok())
            .collect()
    }
}

/// A child that has exited and has yet to be reaped. It fails if there is no child at all.
///
/// A child that the ptrace sampler has stopped is reported too, whatever is asked for. So this only looks: collecting that
/// stop would hide it from the sampler, which would then never let the child go.
fn exited_child() -> io::Result<Option<Pid>> {
    let options = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WNOTHREAD;
    // SAFETY: a `siginfo_t` holds only integers. The call writes only that, and leaves the pid 0 if nothing happened.
    unsafe {
        let mut event: libc::siginfo_t = std::mem::zeroed();
        match libc::waitid(libc::P_ALL, 0, &mut event, options) {
            0 => Ok(Pid::from_raw(event.si_pid()).filter(|_| event.si_code != libc::CLD_TRAPPED)),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Makes `command` run as the user who ran `sudo`, with that user's groups and home.
///
/// A statically linked beamsight cannot load the system's name services, so this asks `getent` and `id`.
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
