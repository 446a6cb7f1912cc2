//! Static builds of `beamsight` and of the cell runner, which run in any guest.

use super::host::{self, quietly};
use super::{conda, root};
use crate::repository;
use anyhow::Result;
use beamsight_offsets::Arch;
use std::path::PathBuf;
use xshell::{Shell, cmd};

/// The newest for which conda-forge has an aarch64 standard library. It is also the project's `rust-version`.
const CROSS_RUST: &str = "1.94.0";

/// The crates of this repository that the package `beamsight` is built from.
pub const LIBRARIES: [&str; 10] = [
    "beamsight-beam",
    "beamsight-cli",
    "beamsight-engine",
    "beamsight-native",
    "beamsight-offsets",
    "beamsight-process",
    "beamsight-profile",
    "beamsight-ruby",
    "beamsight-runtime",
    "beamsight-unwinder",
];

pub struct Toolchain {
    arch: Arch,
    /// `None` is the one on the path.
    folder: Option<PathBuf>,
}

impl Toolchain {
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

    pub fn program(&self, name: &str) -> PathBuf {
        self.folder.as_ref().map_or(name.into(), |folder| folder.join(name))
    }

    pub fn target(&self) -> String {
        format!("{}-unknown-linux-gnu", self.arch)
    }

    pub fn linker(&self) -> Result<PathBuf> {
        if self.arch == Arch::HOST {
            return host::require("gcc", "gcc");
        }
        // The C++ package also brings the static C library.
        host::require(
            &format!("{}-linux-gnu-g++", self.arch),
            &format!("g++-{}-linux-gnu", self.arch.name().replace('_', "-")),
        )?;
        host::require(&format!("{}-linux-gnu-gcc", self.arch), "gcc")
    }
}

#[derive(Clone, Debug)]
pub struct Programs {
    pub beamsight: PathBuf,
    pub cell: PathBuf,
}

/// Builds the static programs of `packages` from the checkout as it is now. Returns their folder.
pub fn build_static(arch: Arch, profile: &str, packages: &[&str]) -> Result<PathBuf> {
    let (shell, toolchain) = (Shell::new()?, Toolchain::for_arch(arch)?);
    shell.change_dir(repository());
    let (cargo, target, output) =
        (toolchain.program("cargo"), toolchain.target(), root().join(format!("build-{arch}")));
    // Checkouts share the folder, and cargo tells their sources apart only by their times.
    let (owner, checkout) = (output.join(format!("{profile}.checkout")), repository().display().to_string());
    let last = shell.read_file(&owner).ok();
    if last.as_ref().is_some_and(|last| *last != checkout) {
        let own =
            ["beamsight", "beamsight-harness"].into_iter().chain(LIBRARIES).map(|name| format!("--package={name}"));
        quietly(
            cmd!(shell, "{cargo} clean --profile {profile} --target {target} --target-dir {output} {own...}")
                .env("RUSTC", toolchain.program("rustc")),
        )?;
    }
    // Another thread of this run may be reading it.
    if last.as_ref() != Some(&checkout) {
        shell.write_file(owner, checkout)?;
    }
    let packages = packages.iter().map(|package| format!("--package={package}"));
    // What cargo set for us must not reach a build by another toolchain.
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

pub fn build_for_cells(arch: Arch) -> Result<PathBuf> {
    build_static(arch, "cell", &["beamsight", "beamsight-harness"])
}

/// Builds them, and copies them to `into`, out of reach of later builds.
pub fn build(arch: Arch, into: &std::path::Path) -> Result<Programs> {
    let folder = build_for_cells(arch)?;
    let copy = |name: &str| {
        let path = into.join(format!("{name}-{arch}"));
        std::fs::copy(folder.join(name), &path).map(|_| path)
    };
    Ok(Programs { beamsight: copy("beamsight")?, cell: copy("beamsight-cell")? })
}
