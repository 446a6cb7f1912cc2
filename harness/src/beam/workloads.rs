//! Compiles the workloads and their NIF library.

use crate::beam::node::Erlang;
use crate::repository;
use crate::supply::host::{self, quietly};
use crate::supply::programs::Toolchain;
use crate::supply::{cached, digest};
use anyhow::{Result, ensure};
use beamsight_offsets::Arch;
use std::path::PathBuf;
use xshell::{Shell, cmd};

/// The Erlang modules and headers.
pub fn sources() -> Result<Vec<PathBuf>> {
    Ok(Shell::new()?.read_dir(repository().join("harness/workloads/beam"))?)
}

/// A folder of `.beam` files. Any warning is an error, and so is a function without a spec.
pub fn compiled(compiler: &Erlang) -> Result<PathBuf> {
    let sources = sources()?;
    let contents = sources.iter().map(std::fs::read).collect::<Result<Vec<_>, _>>()?;
    cached(&format!("workloads/{}-{}", digest([format!("{compiler:?}")]), digest(contents)), |folder| {
        let modules = sources.iter().filter(|path| path.extension().is_some_and(|extension| extension == "erl"));
        let script = "[Out | Files] = init:get_plain_arguments(), \
            Options = [report, debug_info, deterministic, warnings_as_errors, warn_missing_spec_all, {outdir, Out}], \
            halt(length([File || File <- Files, element(1, {compile:file(File, Options)}) =:= error]))";
        let status = compiler.command()?.args(["-eval", script, "-extra"]).arg(folder).args(modules).status()?;
        ensure!(status.success(), "the workloads do not compile");
        Ok(())
    })
}

/// The NIF library's path, without its `.so`.
pub fn nif(arch: Arch, unwind_information: bool) -> Result<PathBuf> {
    let source = repository().join("harness/nif/lib.rs");
    let folder = cached(&format!("nif/{arch}-{unwind_information}-{}", digest([std::fs::read(&source)?])), |folder| {
        let (shell, toolchain) = (Shell::new()?, Toolchain::for_arch(arch)?);
        let (rustc, target, linker) = (toolchain.program("rustc"), toolchain.target(), toolchain.linker()?);
        let options =
            "--edition 2024 --crate-type cdylib -O -Cpanic=abort -Cforce-unwind-tables=yes -Clink-arg=-nostdlib"
                .split(' ');
        quietly(cmd!(shell, "{rustc} {options...} --target {target} -Clinker={linker} {source} -o {folder}/nif.so"))?;
        if !unwind_information {
            let objcopy = host::require("objcopy", "binutils")?;
            quietly(cmd!(
                shell,
                "{objcopy} --remove-section .eh_frame --remove-section .eh_frame_hdr {folder}/nif.so"
            ))?;
        }
        Ok(())
    })?;
    Ok(folder.join("nif"))
}
