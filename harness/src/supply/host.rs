//! The machine that the harness runs on: finding its programs, installing those that it lacks, and running them.

use anyhow::{Context, Result, bail, ensure};
use beamsight_offsets::Arch;
use std::path::PathBuf;
use std::sync::{Mutex, Once};
use xshell::{Cmd, Shell, cmd};

/// What `cargo xtask test` runs beyond the essential packages of Debian and Ubuntu: a program, and its package.
///
/// What only fills the cache once (pip) or is optional (perf) is not here, but installed where it is used.
const BASE_PROGRAMS: [(&str, &str); 14] = [
    // They build runtimes, NIFs and the probes for offset tables.
    ("gcc", "gcc"),
    ("g++", "g++"),
    ("make", "make"),
    ("objcopy", "binutils"),
    // It unpacks source packages, and brings perl, patch, xz and bzip2.
    ("dpkg-source", "dpkg-dev"),
    // It makes the disks of guests.
    ("mke2fs", "e2fsprogs"),
    // It lints the Ruby workloads.
    ("rubocop", "rubocop"),
    // The end-to-end tests run these.
    ("chromium", "chromium"),
    ("gcore", "gdb"),
    ("kill", "procps"),
    ("mount", "mount"),
    ("node", "nodejs"),
    ("npm", "npm"),
    ("setcap", "libcap2-bin"),
];

/// How many of its last lines of output are shown for a command that fails.
const SHOWN_LINES: usize = 20;

/// Held while apt installs. A program that is looked for meanwhile could be there without its libraries.
static INSTALLING: Mutex<()> = Mutex::new(());

/// The path of `program`. The folders for administrators are searched too, which a user's `$PATH` may lack.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.map(|folder| folder.join(program)).find(|path| path.is_file())
}

/// The path of `program`, after installing `package` if the program was missing.
pub fn require(program: &str, package: &str) -> Result<PathBuf> {
    let _turn = INSTALLING.lock();
    if find(program).is_none() {
        apt_install(&[package])?;
    }
    find(program).with_context(|| format!("{package} does not provide {program}"))
}

/// The path of Debian's `g++` for `arch`, which is installed if it is missing. With it come `gcc`, binutils and the
/// static C library for `arch`.
pub fn require_cross_compiler(arch: Arch) -> Result<PathBuf> {
    let (program, package) = cross_compiler(arch);
    require(&program, &package)
}

/// The name of `g++` for `arch`, and of its package.
fn cross_compiler(arch: Arch) -> (String, String) {
    (format!("{arch}-linux-gnu-g++"), format!("g++-{}-linux-gnu", arch.name().replace('_', "-")))
}

/// Installs, in one run of apt, all that `cargo xtask test` needs and this machine lacks. Where nothing is missing,
/// this runs no command and needs no root.
pub fn install_base_packages() -> Result<()> {
    let mut needed = Vec::from(BASE_PROGRAMS.map(|(program, package)| (program.to_owned(), package.to_owned())));
    needed.extend(Arch::ALL.into_iter().filter(|&arch| arch != Arch::HOST).map(cross_compiler));

    let _turn = INSTALLING.lock();
    let missing = needed.iter().filter(|(program, _)| find(program).is_none());
    let packages = Vec::from_iter(missing.map(|(_, package)| package.as_str()));
    if packages.is_empty() { Ok(()) } else { apt_install(&packages) }
}

/// Installs `package` on the system. For a package that is wanted for one of its programs, use [`require`].
pub fn install(package: &str) -> Result<()> {
    let _turn = INSTALLING.lock();
    apt_install(&[package])
}

fn apt_install(packages: &[&str]) -> Result<()> {
    let (shell, sudo, names) = (Shell::new()?, sudo(), packages.join(" "));
    ensure!(find("apt-get").is_some(), "this system has no apt: install what Debian packages as {names}");
    ensure!(find(sudo).is_some(), "this system has no sudo: as root, run `apt-get install sudo {names}`");
    eprintln!("Installing {names}");
    update_package_lists();
    // A machine that has just booted may be installing its own updates, so wait some minutes for dpkg's lock.
    let options = ["--yes", "--no-install-recommends", "-oDPkg::Lock::Timeout=600"];
    quietly(cmd!(shell, "{sudo} env DEBIAN_FRONTEND=noninteractive apt-get install {options...} {packages...}"))
        .map(drop)
}

/// Has the system's apt fetch its lists of packages, once in each process. A fresh image has none, or old ones.
pub fn update_package_lists() {
    static UPDATED: Once = Once::new();
    UPDATED.call_once(|| {
        let (Ok(shell), sudo) = (Shell::new(), sudo()) else { return };
        // One broken source fails the update. That matters only if a package is in that source, and apt then says so.
        let _ = quietly(cmd!(shell, "{sudo} apt-get update"));
    });
}

/// The program to put before a command that needs root: `sudo`, or for root `env`, which just runs the command.
pub fn sudo() -> &'static str {
    if rustix::process::geteuid().is_root() { "env" } else { "sudo" }
}

/// Runs `command` and returns its standard output. Nothing is printed: if it fails, the error has its last lines.
pub fn quietly(command: Cmd) -> Result<String> {
    let command_line = command.to_string();
    let output = command.quiet().ignore_status().output()?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    if !output.status.success() {
        let printed = format!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
        let lines: Vec<&str> = printed.lines().collect();
        bail!("`{command_line}` failed:\n{}", lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n"));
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

/// How many CPUs this process may use.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
