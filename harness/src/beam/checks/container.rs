//! A VM as a container has it: PID 1 of its own namespace, on a read-only root that the host does not see.

use super::{Check, Job};
use crate::beam::node::{Erlang, Node};
use crate::checks::recording::{output_of, progress};
use crate::folded::Folded;
use anyhow::{Context, Result, bail};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

/// As its first argument, this makes the cell runner one of [`helper`]'s. A guest has no other programs.
pub const HELPER: &str = "--helper";

const RECORD: [&str; 6] = ["record", "-d300ms", "-F997", "-ffolded", "-o-", "--pid"];

pub(super) fn check(job: &Job) -> Result<Vec<Check>> {
    progress("starting a VM in a container");
    // Its programs are copies, which can be deleted.
    let work = tempfile::tempdir()?;
    let (programs, emulator) = (work.path().join("bin"), work.path().join("bin/beam.smp"));
    fs::create_dir(&programs)?;
    for name in ["erlexec", "beam.smp", "erl_child_setup"] {
        fs::copy(job.vm.erlang.programs()?.join(name), programs.join(name))?;
    }
    let mut contain = helper_command("contain")?;
    contain.arg(work.path()).arg(serde_json::to_string(job)?);
    // SAFETY: this changes only which namespace the thread's children get.
    let mut node = on_a_thread(|| unsafe { unshare_unsafe(UnshareFlags::NEWPID) }, || Node::spawn(contain))?;
    node.run("natives load /nif")?;
    node.run("natives bif")?;

    let pid = node.pid().to_string();
    let from_host = |name| score(name, Command::new(&job.beamsight).args(RECORD).arg(&pid));
    let mut checks = vec![from_host("from the host")?];
    let namespace = File::open(format!("/proc/{pid}/ns/pid"))?;
    checks.push(on_a_thread(
        || move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::ProcessID)),
        || score("from inside", helper_command("enter")?.arg(&pid).args(RECORD).arg("1")),
    )?);
    fs::remove_file(&emulator)?;
    checks.push(from_host("binary deleted")?);
    fs::copy(&job.beamsight, &emulator)?;
    checks.push(from_host("binary replaced")?);
    Ok(checks)
}

/// The C frames above the BIF are whole only if the VM's own files were read.
fn score(name: &str, command: &mut Command) -> Result<Check> {
    let own = Folded::parse(&output_of(command)?.0)?
        .filter(|stack| stack.has("erlang:adler32/1") || stack.has("[truncated]"));
    let is_right = |stack: &crate::folded::Stack| {
        stack.erlang() == ["natives:run/2", "natives:caller/2", "erlang:adler32/1"] && !stack.has("[truncated]")
    };
    let passed = own.total() >= 30 && own.count(is_right) * 100 >= own.total() * 99;
    Ok(Check::of(&format!("container: {name}"), passed, own.examples()))
}

fn on_a_thread<T: Send>(
    prepare: impl FnOnce() -> rustix::io::Result<()> + Send,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let both = || prepare().context("cannot change the PID namespace").and_then(|()| work());
    std::thread::scope(|scope| scope.spawn(both).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub(super) fn helper_command(name: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args([HELPER, name]);
    Ok(command)
}

pub fn helper(arguments: &[String]) -> Result<()> {
    match arguments {
        [name] if name == "spin" => {
            let start = Instant::now();
            while start.elapsed() < Duration::from_millis(50) {}
            Ok(())
        }
        [name, work, job] if name == "contain" => contain(Path::new(work), &serde_json::from_str(job)?),
        [name, pid, rest @ ..] if name == "enter" => {
            move_into_link_name_space(
                File::open(format!("/proc/{pid}/ns/mnt"))?.as_fd(),
                Some(LinkNameSpaceType::Mount),
            )?;
            Err(Command::new("/beamsight").args(rest).exec().into())
        }
        _ => bail!("no such helper"),
    }
}

/// Makes the root, and becomes the VM.
fn contain(work: &Path, job: &Job) -> Result<()> {
    // SAFETY: the process has one thread.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let root = &work.join("root");
    fs::create_dir(root)?;
    mount::mount("root", root, "tmpfs", MountFlags::empty(), None)?;
    let bind = |from: &Path, to: &Path| {
        let to = root.join(to);
        if from.is_dir() { fs::create_dir_all(&to) } else { fs::write(&to, "") }?;
        mount::mount_bind_recursive(from, &to).with_context(|| format!("cannot mount {}", from.display()))
    };
    let prefix = job.vm.erlang.0.ancestors().nth(2).context("the runtime has no prefix")?;
    for folder in ["usr", "lib", "lib64", "dev", "sys"].map(Path::new) {
        let own = Path::new("/").join(folder);
        own.exists().then(|| bind(&own, folder)).transpose()?;
    }
    bind(prefix, Path::new("app"))?;
    bind(&work.join("bin"), &Path::new("app").join(job.vm.erlang.programs()?.strip_prefix(prefix)?))?;
    bind(&job.workloads, Path::new("workloads"))?;
    bind(&job.vm.nif.with_extension("so"), Path::new("nif.so"))?;
    bind(&job.beamsight, Path::new("beamsight"))?;
    fs::create_dir(root.join("proc"))?;
    mount::mount("proc", root.join("proc"), "proc", MountFlags::empty(), None)?;

    std::env::set_current_dir(root)?;
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    mount::mount_remount("/", MountFlags::RDONLY, "")?;
    let mut erl = Erlang("/app/lib/erlang".into()).command()?;
    Err(erl.args(["-mode", "minimal", "-pa", "/workloads", "-s", "driver", "main"]).exec().into())
}
