//! Static builds of `beamsight` and of the cell runner, which run in any guest.

use super::host::{self, quietly};
use super::{conda, root};
use crate::repository;
use anyhow::Result;
use beamsight_offsets::Arch;
use std::path::PathBuf;
use xshell::{Shell, cmd};

/// The version of Rust that builds for another architecture when the machine's own Rust has no standard library for
/// it. This is the newest version for which conda-forge has an aarch64 standard library, and is also the project's
/// `rust-version`.
const CROSS_RUST: &str = "1.94.0";

/// The crates of this repository that the package `beamsight` is built from.
pub const LIBRARIES: [&str; 11] = [
    "beamsight-beam",
    "beamsight-cli",
    "beamsight-diagnosis",
    "beamsight-engine",
    "beamsight-native",
    "beamsight-offsets",
    "beamsight-process",
    "beamsight-profile",
    "beamsight-ruby",
    "beamsight-runtime",
    "beamsight-unwinder",
];

/// A Rust toolchain and a linker that build for one architecture.
pub struct Toolchain {
    arch: Arch,
    /// The folder with `cargo` and `rustc`, or `None` for those on the `$PATH`.
    folder: Option<PathBuf>,
}

impl Toolchain {
    /// The machine's own Rust if it has the standard library for `arch`, or else one from conda-forge.
    pub fn for_arch(arch: Arch) -> Result<Self> {
        let own = Self { arch, folder: None };
        let (shell, target) = (Shell::new()?, own.target());
        if PathBuf::from(quietly(cmd!(shell, "rustc --print target-libdir --target {target}"))?).exists() {
            return Ok(own);
        }
        let environment =
            conda::environment(&[&format!("rust={CROSS_RUST}"), &format!("rust-std-{target}={CROSS_RUST}")])?;
        Ok(Self { arch, folder: Some(environment.join("bin")) })
    }

    /// The path of this toolchain's `cargo` or `rustc`.
    pub fn program(&self, name: &str) -> PathBuf {
        self.folder.as_ref().map_or(name.into(), |folder| folder.join(name))
    }

    /// The value for `--target`.
    pub fn target(&self) -> String {
        format!("{}-unknown-linux-gnu", self.arch)
    }

    /// The path of `gcc` for the architecture, which is installed if it is missing.
    pub fn linker(&self) -> Result<PathBuf> {
        if self.arch == Arch::HOST {
            return host::require("gcc", "gcc");
        }
        host::require_cross_compiler(self.arch)?;
        host::require(&format!("{}-linux-gnu-gcc", self.arch), "gcc")
    }
}

/// The paths of the two programs that a cell of the matrix runs.
#[derive(Clone, Debug)]
pub struct Programs {
    pub beamsight: PathBuf,
    /// `beamsight-cell`, which runs the checks, and is also the `init` of a guest.
    pub cell: PathBuf,
}

/// Builds the static programs of `packages` from the checkout as it is now. Returns their folder.
pub fn build_static(arch: Arch, profile: &str, packages: &[&str]) -> Result<PathBuf> {
    let (shell, toolchain) = (Shell::new()?, Toolchain::for_arch(arch)?);
    shell.change_dir(repository());
    let cargo = toolchain.program("cargo");
    let target = toolchain.target();
    let output = root().join(format!("build-{arch}"));

    // All checkouts share the target folder, and cargo tells their sources apart only by modification times. So a
    // file records which checkout built there last, and after another checkout our own crates are built again.
    let record = output.join(format!("{profile}.checkout"));
    let checkout = repository().display().to_string();
    let last_checkout = shell.read_file(&record).ok();
    if last_checkout.as_ref().is_some_and(|last| *last != checkout) {
        let own =
            ["beamsight", "beamsight-harness"].into_iter().chain(LIBRARIES).map(|name| format!("--package={name}"));
        quietly(
            cmd!(shell, "{cargo} clean --profile {profile} --target {target} --target-dir {output} {own...}")
                .env("RUSTC", toolchain.program("rustc")),
        )?;
    }
    // The record is written only when it changes, since another thread of this run may be reading it.
    if last_checkout.as_ref() != Some(&checkout) {
        shell.write_file(record, checkout)?;
    }

    let packages = packages.iter().map(|package| format!("--package={package}"));
    // The cargo that runs xtask points `LD_LIBRARY_PATH` at its own toolchain, which must not reach another one.
    let build = cmd!(
        shell,
        "{cargo} build --locked --profile {profile} --target {target} --target-dir {output} {packages...} --bins"
    )
    .env("RUSTC", toolchain.program("rustc"))
    .env("RUSTFLAGS", format!("-Ctarget-feature=+crt-static -Clinker={}", toolchain.linker()?.display()))
    .env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", "cc")
    .env_remove("LD_LIBRARY_PATH");
    eprintln!("Building beamsight for {arch}");
    quietly(build).map(|_| output.join(&target).join(profile))
}

/// Builds the [`Programs`] for `arch`, and returns their folder.
pub fn build_for_cells(arch: Arch) -> Result<PathBuf> {
    build_static(arch, "cell", &["beamsight", "beamsight-harness"])
}

/// Builds the [`Programs`] for `arch`, and copies them into the folder `into`, where no later build replaces them.
pub fn build(arch: Arch, into: &std::path::Path) -> Result<Programs> {
    let folder = build_for_cells(arch)?;
    let copy = |name: &str| {
        let path = into.join(format!("{name}-{arch}"));
        std::fs::copy(folder.join(name), &path).map(|_| path)
    };
    Ok(Programs { beamsight: copy("beamsight")?, cell: copy("beamsight-cell")? })
}
