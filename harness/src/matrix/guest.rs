//! A guest's disk, and the QEMU command that boots it. Neither needs root, and a guest has no network.

use super::declarations::{Cell, Root};
use super::{GUEST_JOB, Place};
use crate::checks::{Job, Vm};
use crate::supply::debian::{self, Suite};
use crate::supply::host::{self, quietly};
use anyhow::Result;
use beamsight_offsets::Arch;
use std::path::{Path, PathBuf};
use std::process::Command;
use xshell::{Shell, cmd};

/// The suite whose QEMU is unpacked where the host has none.
const QEMU_SUITE: &str = "bookworm";

/// Makes a disk in `work`. `job` puts on it what it needs.
pub(super) fn disk(
    work: &Path,
    cell: &Cell,
    root: &Root,
    init: &Path,
    job: impl Fn(Place) -> Result<Job<Vm>>,
) -> Result<PathBuf> {
    let shell = Shell::new()?;
    let (tree, image) = (work.join("root"), work.join("root.img"));
    let base = Suite::open(&root.suite, cell.arch)?.unpack(&root.packages, true)?;
    quietly(cmd!(shell, "cp --archive --link {base} {tree}"))?;
    ["proc", "sys", "dev", "tmp", "cell"]
        .iter()
        .try_for_each(|folder| shell.create_dir(tree.join(folder)).map(drop))?;

    let place = |from: &Path, name: &str| {
        quietly(cmd!(shell, "cp --archive --link {from} {tree}/cell/{name}"))?;
        anyhow::Ok(Path::new("/cell").join(name))
    };
    let inside = job(&place)?;
    place(init, "init")?;
    shell.write_file(tree.join(GUEST_JOB.trim_start_matches('/')), serde_json::to_string(&inside)?)?;
    let mke2fs = host::require("mke2fs", "e2fsprogs")?;
    quietly(cmd!(shell, "{mke2fs} -q -t ext4 -O ^has_journal,^metadata_csum -d {tree} {image} 1G"))?;
    Ok(image)
}

/// The host's QEMU, or else Debian's, run with its own libraries.
pub(super) fn program(arch: Arch) -> Result<Command> {
    let name = format!("qemu-system-{arch}");
    if let Some(installed) = host::find(&name) {
        return Ok(Command::new(installed));
    }
    let root =
        Suite::open(QEMU_SUITE, Arch::HOST)?.unpack(&["qemu-system-x86".into(), "qemu-system-arm".into()], true)?;
    let [loader, option, libraries] = debian::loader(&root)?;
    let mut command = Command::new(loader);
    command.arg(option).arg(&libraries).arg(root.join("usr/bin").join(name));
    command.env("QEMU_MODULE_DIR", libraries.join("qemu"));
    command.arg("-L").arg(root.join("usr/share/qemu")).arg("-L").arg(root.join("usr/share/seabios"));
    Ok(command)
}

pub(super) fn qemu(cell: &Cell, kernel: &Path, disk: &Path, kvm: bool) -> Result<Command> {
    let mut command = program(cell.arch)?;
    let (machine, cpu, console) = match cell.arch {
        Arch::X86_64 => ("q35", "max", "ttyS0"),
        // The architected pointer authentication is slow to emulate.
        Arch::Aarch64 => ("virt", "max,pauth-impdef=on", "ttyAMA0"),
    };
    command.args([
        "-M",
        machine,
        "-m",
        "2G",
        "-nodefaults",
        "-nic",
        "none",
        "-display",
        "none",
        "-no-reboot",
        "-serial",
        "stdio",
    ]);
    if kvm {
        command.args(["-accel", "kvm", "-cpu", "host"]);
    } else if cell.machine {
        // With -icount a guest can hang once a second CPU runs.
        command.args(["-accel", "tcg", "-cpu", cpu]);
    } else {
        // Without -icount an interrupt only ever lands at the start of a translated block, never in a prologue.
        command.args(["-accel", "tcg", "-cpu", cpu, "-icount", "shift=1,sleep=off"]);
    }
    // A second CPU is present, and is not started at boot.
    let (cpus, limit) = if cell.offline_cpu || cell.machine { ("2", " maxcpus=1") } else { ("1", "") };
    command.args(["-smp", cpus, "-kernel"]).arg(kernel);
    let file = disk.display().to_string().replace(',', ",,");
    command.args([
        "-drive",
        &format!("file={file},format=raw,if=none,id=root,readonly=on"),
        "-device",
        "nvme,drive=root,serial=root",
    ]);
    // An idle guest's clock leaps ahead, so a read that takes the host a moment could time out.
    let patience = "nvme_core.io_timeout=1000000 nvme_core.admin_timeout=1000000";
    command.args([
        "-append",
        &format!("console={console} quiet panic=-1 root=/dev/nvme0n1 rootwait ro {patience} init=/cell/init{limit}"),
    ]);
    Ok(command)
}
