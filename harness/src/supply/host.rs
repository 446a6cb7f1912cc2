//! Programs that the host must have, and running them.

use anyhow::{Context, Result, bail};
use std::path::PathBuf;
use std::sync::Mutex;
use xshell::{Cmd, Shell, cmd};

pub fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.map(|folder| folder.join(program)).find(|path| path.is_file())
}

/// The path of `program`, after installing `package` if it was missing.
pub fn require(program: &str, package: &str) -> Result<PathBuf> {
    if find(program).is_none() {
        install(package)?;
    }
    find(program).with_context(|| format!("{package} does not provide {program}"))
}

pub fn install(package: &str) -> Result<()> {
    static APT: Mutex<()> = Mutex::new(());
    let _turn = APT.lock();
    let shell = Shell::new()?;
    eprintln!("Installing {package}");
    let sudo = sudo();
    // A source that is broken is no reason to stop, unless the package is in it.
    let _ = quietly(cmd!(shell, "{sudo} apt-get update"));
    quietly(cmd!(
        shell,
        "{sudo} env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends {package}"
    ))
    .map(drop)
}

/// What to put before a command that needs root.
pub fn sudo() -> &'static str {
    if rustix::process::geteuid().is_root() { "env" } else { "sudo" }
}

/// Runs `command` and returns its output. Only a failure shows what it said.
pub fn quietly(command: Cmd) -> Result<String> {
    let text = command.to_string();
    let output = command.quiet().ignore_status().output()?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    if !output.status.success() {
        let said = format!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
        let lines: Vec<&str> = said.lines().collect();
        bail!("`{text}` failed:\n{}", lines[lines.len().saturating_sub(20)..].join("\n"));
    }
    Ok(stdout.trim_end().into())
}

/// From now on this thread, and the threads and processes that it starts, run only on a CPU that nothing else wants.
pub fn run_only_when_idle() -> Result<()> {
    // SAFETY: the structure holds only integers, and this policy wants them all 0.
    let parameters: libc::sched_param = unsafe { std::mem::zeroed() };
    // SAFETY: the call only reads the parameters. On Linux the pid 0 is the calling thread.
    let result = unsafe { libc::sched_setscheduler(0, libc::SCHED_IDLE, &parameters) };
    if result == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()).context("cannot lower a thread's priority") }
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
