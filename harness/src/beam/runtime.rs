//! An Erlang/OTP to profile, as `vm-images/runtimes.toml` declares it.

use super::checks::Vm;
use super::musl;
use crate::beam::node::Erlang;
use crate::matrix::Place;
use crate::supply::debian::Suite;
use crate::supply::host::{self, quietly};
use crate::supply::{cached, conda, digest};
use anyhow::{Context, Result};
use beamsight_offsets::Arch;
use serde::Deserialize;
use std::path::{Path, PathBuf};
use xshell::{Shell, cmd};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Runtime {
    pub release: u32,
    pub from: Origin,
    /// The root of its guests. Without one it runs only on the host.
    pub root: Option<toml::Spanned<String>>,
    /// Run `strip` on the emulator. Debian's are stripped already.
    #[serde(default)]
    pub strip: bool,
    /// Whether it comes from a suite that moves, and so may be missing or be another release.
    #[serde(default)]
    pub optional: bool,
    /// A version on conda-forge that compiles the workloads for it, if it cannot on the host.
    pub compiler: Option<String>,
    pub archs: Option<Vec<Arch>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// This suite's `erlang-base`.
    Debian(String),
    /// This version of conda-forge's `erlang`.
    Conda(String),
    /// This suite's `erlang-base`, with an emulator built from its source against musl.
    Musl(String),
}

impl Runtime {
    pub fn libc(&self) -> &'static str {
        if matches!(self.from, Origin::Musl(_)) { "musl" } else { "glibc" }
    }

    pub fn archs(&self) -> Vec<Arch> {
        self.archs.clone().unwrap_or_else(|| {
            if matches!(self.from, Origin::Conda(_)) { vec![Arch::X86_64] } else { Arch::ALL.into() }
        })
    }

    /// A folder with the installation in `lib/erlang`, and in `lib` any libraries that it brings.
    pub fn prefix(&self, arch: Arch) -> Result<PathBuf> {
        let debian = |suite| {
            Ok::<_, anyhow::Error>(Suite::open(suite, arch)?.unpack(&["erlang-base".into()], false)?.join("usr"))
        };
        let (original, emulator) = match &self.from {
            Origin::Conda(version) => (conda::environment(&[&format!("erlang={version}")])?, None),
            Origin::Debian(suite) => (debian(suite)?, None),
            Origin::Musl(suite) => (debian(suite)?, {
                let same_release = self.stand_in()?.context("a musl runtime needs a `compiler`")?;
                Some(musl::emulator(suite, arch, &same_release)?)
            }),
        };
        let key = digest([format!("{original:?} {emulator:?} {}", self.strip)]);
        cached(&format!("runtimes/otp-{}-{arch}-{key}", self.release), |folder| {
            link_essentials(&original, folder)?;
            let shell = Shell::new()?;
            let own = Erlang(folder.join("lib/erlang")).programs()?.join("beam.smp");
            // A copy, since the file is linked to the original.
            let source = emulator.clone().unwrap_or(Erlang(original.join("lib/erlang")).programs()?.join("beam.smp"));
            quietly(cmd!(shell, "cp --remove-destination {source} {own}"))?;
            if self.strip {
                let strip = host::require("strip", "binutils")?;
                quietly(cmd!(shell, "{strip} {own}"))?;
            }
            Ok(())
        })
    }

    pub fn install(&self, arch: Arch, place: Place) -> Result<Vm> {
        let erlang = Erlang(place(&self.prefix(arch)?, "runtime")?.join("lib/erlang"));
        Ok(Vm {
            erlang,
            nif: place(&super::workloads::nif(arch, true)?.with_extension("so"), "nif.so")?.with_extension(""),
        })
    }

    pub fn on_host(&self) -> Result<Erlang> {
        Ok(Erlang(self.prefix(Arch::HOST)?.join("lib/erlang")))
    }

    /// The workloads, compiled by this release's compiler.
    pub fn workloads(&self) -> Result<PathBuf> {
        super::workloads::compiled(&self.stand_in()?.map_or_else(|| self.on_host(), Ok)?)
    }

    /// The `compiler`'s installation.
    fn stand_in(&self) -> Result<Option<Erlang>> {
        let install = |version| Ok(Erlang(conda::environment(&[&format!("erlang={version}")])?.join("lib/erlang")));
        self.compiler.as_ref().map(install).transpose()
    }
}

/// Links what the workloads need of an installation, which keeps guests' disks small.
fn link_essentials(from: &Path, to: &Path) -> Result<()> {
    let shell = Shell::new()?;
    shell.change_dir(from);
    let starts = |path: &PathBuf, prefixes: &[&str]| {
        path.file_name()
            .and_then(|name| name.to_str())
            .is_some_and(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
    };
    let mut paths = Vec::new();
    let wanted: [(_, &[&str]); 3] = [
        ("lib", &["libstdc++.so", "libgcc_s.so", "libtinfo", "libncurses", "libz.so"]),
        ("lib/erlang", &["bin", "erts-", "releases"]),
        ("lib/erlang/lib", &["compiler-", "erts-", "kernel-", "stdlib-", "syntax_tools-"]),
    ];
    for (folder, prefixes) in wanted {
        for path in shell.read_dir(folder)?.into_iter().filter(|path| starts(path, prefixes)) {
            let path = if folder.ends_with("erlang/lib") { path.join("ebin") } else { path };
            paths
                .extend(path.exists().then_some(path.strip_prefix(from).context("a path left its folder")?.to_owned()));
        }
    }
    quietly(cmd!(shell, "cp --archive --link --parents {paths...} {to}")).map(drop)
}
