//! `cargo xtask ebpf`: rebuilds the committed eBPF object, or checks that it is up to date and fit for Linux 5.4.

use anyhow::{Context, Result, bail, ensure};
use beamsight_harness::repository;
use beamsight_harness::supply::host::quietly;
use beamsight_harness::supply::{cached, conda, digest, root};
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use std::fs;
use std::path::{Path, PathBuf};
use xshell::{Shell, cmd};

const OBJECT: &str = "crates/engine/src/sampler/unwinder.bpf.o";
/// Says which sources and compiler the object is of.
const STAMP: &str = "unwinder-ebpf/built-from.txt";
const LINKER: &str = "0.10.4";

/// Old verifiers refuse calls to `memcpy`, and the loops that LLVM's block placement makes.
const FLAGS: &str = "--cfg bpf_target_arch=\"x86_64\" -Clink-arg=--disable-expand-memcpy-in-order -Clink-arg=--llvm-args=-disable-block-placement";

/// The helpers of Linux 5.4 end at `bpf_tcp_gen_syncookie`.
const LAST_HELPER_OF_5_4: i32 = 110;
/// aya turns `bpf_probe_read_user` and `bpf_probe_read_kernel` into `bpf_probe_read` where they are missing.
const REWRITTEN_HELPERS: [i32; 2] = [112, 113];
/// They are loaded only where the kernel has ring buffers, or `bpf_snprintf`.
const NEWER_PROGRAMS: [&str; 3] = ["emit_ring_buffer", "hotplug_ring_buffer", "name_address"];

#[derive(clap::Args)]
pub struct Arguments {
    /// Write nothing, and fail if the committed object is stale
    #[arg(long)]
    pub check: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let shell = crate::shell()?;
    let stamp = format!("sources {}\n{}\n", sources_digest(&shell)?, quietly(cmd!(shell, "rustc --version"))?);
    let object = fs::read(cargo(&["build"], &[])?.join("bpfel-unknown-none/release/unwinder"))?;
    check_for_linux_5_4(&object)?;
    if !arguments.check {
        shell.write_file(OBJECT, object)?;
        shell.write_file(STAMP, stamp)?;
        println!("Wrote {OBJECT}");
        return Ok(());
    }

    let (committed, recorded) = (shell.read_binary_file(OBJECT)?, shell.read_file(STAMP)?);
    check_for_linux_5_4(&committed)?;
    let stale = recorded.lines().next() != stamp.lines().next() || (recorded == stamp && committed != object);
    ensure!(!stale, "{OBJECT} is stale: run `cargo xtask ebpf`");
    let how = if recorded == stamp {
        "byte for byte"
    } else {
        "by its sources; its bytes were not compared, since another rustc built it"
    };
    println!("The eBPF object is up to date, {how}, and needs nothing that Linux 5.4 lacks");
    Ok(())
}

fn sources_digest(shell: &Shell) -> Result<String> {
    let listing = quietly(cmd!(
        shell,
        "find unwinder/src unwinder-ebpf/src unwinder-ebpf/Cargo.toml unwinder-ebpf/Cargo.lock -type f"
    ))?;
    let mut paths: Vec<&str> = listing.lines().collect();
    paths.sort();
    let contents = paths.iter().map(|path| shell.read_binary_file(path)).collect::<Result<Vec<_>, _>>()?;
    Ok(digest(contents.into_iter().chain([FLAGS.into(), LINKER.into()])))
}

/// Runs a cargo command on the eBPF crate, and returns its target folder. Stable Rust can do this, but only by
/// building `core` itself.
pub fn cargo(command: &[&str], trailing: &[&str]) -> Result<PathBuf> {
    let shell = Shell::new()?;
    shell.change_dir(repository().join("unwinder-ebpf"));
    let version =
        quietly(cmd!(shell, "rustc --version"))?.split(' ').nth(1).context("rustc gave no version")?.to_owned();
    // It uses the LLVM of the rustc that built it.
    let linker = cached(&format!("bpf-linker-{LINKER}-{version}"), |folder| {
        quietly(cmd!(shell, "cargo install bpf-linker --version {LINKER} --locked --debug --root {folder}")).map(drop)
    })?;
    let path = std::env::var_os("PATH").unwrap_or_default();
    shell.set_var("PATH", std::env::join_paths([linker.join("bin")].into_iter().chain(std::env::split_paths(&path)))?);

    let library = "lib/rustlib/src/rust/library";
    let own = Path::new(&quietly(cmd!(shell, "rustc --print sysroot"))?).join(library);
    if !own.exists() && quietly(cmd!(shell, "rustup component add rust-src")).is_err() {
        shell.set_var("__CARGO_TESTS_ONLY_SRC_ROOT", conda::package(&format!("rust-src={version}"))?.join(library));
    }
    shell.set_var("RUSTC_BOOTSTRAP", "1");
    shell.set_var("RUSTFLAGS", FLAGS);
    let output = root().join("build-ebpf");
    quietly(cmd!(
        shell,
        "cargo {command...} --locked --release --target bpfel-unknown-none -Zbuild-std=core --target-dir {output} {trailing...}"
    ))?;
    Ok(output)
}

/// What can be told without its verifier. A guest on 5.10 has a verifier nearly as old.
fn check_for_linux_5_4(bytes: &[u8]) -> Result<()> {
    let file = object::File::parse(bytes)?;
    for name in [".BTF", ".maps", ".rodata", ".data", ".bss"] {
        ensure!(
            file.sections().all(|section| !section.name().is_ok_and(|own| own.starts_with(name))),
            "the object has a {name} section"
        );
    }
    // What is left in .text is never loaded, since nothing calls it.
    for program in file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text) {
        let section = file.section_by_index(program.section_index().context("a function is undefined")?)?;
        if section.name()? != ".text" && !NEWER_PROGRAMS.contains(&program.name()?) {
            let code = section.data_range(program.address(), program.size())?.context("a program has no code")?;
            code.as_chunks()
                .0
                .iter()
                .try_for_each(check_instruction)
                .with_context(|| format!("{} will not load on Linux 5.4", program.name().unwrap_or_default()))?;
        }
    }
    Ok(())
}

/// The encodings are those of Documentation/bpf/standardization/instruction-set.rst.
fn check_instruction(&[opcode, registers, low, high, a, b, c, d]: &[u8; 8]) -> Result<()> {
    let (offset, immediate) = (i16::from_le_bytes([low, high]), i32::from_le_bytes([a, b, c, d]));
    match opcode {
        0x85 if registers != 0 => {
            bail!("it calls a function, which cannot be mixed with tail calls")
        }
        0x85 if immediate > LAST_HELPER_OF_5_4 && !REWRITTEN_HELPERS.contains(&immediate) => {
            bail!("it calls helper {immediate}")
        }
        0xc3 | 0xdb if immediate != 0 => bail!("it has an atomic operation other than add"),
        0x06 | 0x81 | 0x89 | 0x91 | 0xd7 | 0xe5 => bail!("it has the newer opcode {opcode:#x}"),
        _ if matches!(opcode & 7, 4 | 7) && offset != 0 => {
            bail!("it has signed division or a sign-extending move")
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_helper_or_a_call_in_the_committed_object_is_caught() {
        let object = fs::read(repository().join(OBJECT)).unwrap();
        check_for_linux_5_4(&object).unwrap();
        let read_user = [0x85, 0, 0, 0, 112, 0, 0, 0];
        let at = 8 * object.as_chunks::<8>().0.iter().position(|instruction| *instruction == read_user).unwrap();
        for (index, byte, cause) in [(4, 181, "helper 181"), (1, 0x10, "calls a function"), (0, 0x91, "0x91")] {
            let mut broken = object.clone();
            broken[at + index] = byte;
            assert!(format!("{:#}", check_for_linux_5_4(&broken).unwrap_err()).contains(cause));
        }
    }
}
