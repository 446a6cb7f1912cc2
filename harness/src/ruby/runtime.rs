//! A Ruby to profile, as `vm-images/runtimes.toml` declares it.

use super::{Ruby, build};
use crate::matrix::Place;
use crate::supply::conda;
use crate::supply::debian::{self, Suite};
use anyhow::{Result, bail};
use beamsight_offsets::Arch;
use beamsight_offsets::ruby::Minor;
use serde::Deserialize;
use std::path::Path;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Runtime {
    pub version: Minor,
    pub from: Origin,
    /// The root of its guests. Without one it runs only on the host.
    pub root: Option<toml::Spanned<String>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// This suite's package. A guest's root must have it.
    Debian(String),
    /// This version of conda-forge's `ruby`.
    Conda(String),
    /// This suite's source, with the VM linked into the program.
    Static(String),
    /// This suite's source, built against musl.
    Musl(String),
    /// No build is packaged, so its cells are never run.
    Nowhere,
}

impl Runtime {
    pub fn libc(&self) -> &'static str {
        if matches!(self.from, Origin::Musl(_)) { "musl" } else { "glibc" }
    }

    pub fn archs(&self) -> Vec<Arch> {
        if matches!(self.from, Origin::Debian(_) | Origin::Musl(_)) { Arch::ALL.into() } else { vec![Arch::X86_64] }
    }

    pub fn on_host(&self) -> Result<Ruby> {
        self.install(Arch::HOST, None)
    }

    /// With `guest`, for a guest.
    pub fn install(&self, arch: Arch, guest: Option<Place>) -> Result<Ruby> {
        let package = format!("ruby{}", self.version);
        let prefix = match (&self.from, guest) {
            (Origin::Debian(_), Some(_)) => return Ok(Ruby(vec![Path::new("/usr/bin").join(package)])),
            (Origin::Debian(suite), None) => {
                let root = Suite::open(suite, arch)?.unpack(std::slice::from_ref(&package), true)?;
                return Ok(Ruby([&debian::loader(&root)?[..], &[root.join("usr/bin").join(package)]].concat()));
            }
            (Origin::Conda(version), _) => conda::environment(&[&format!("ruby={version}")])?,
            (Origin::Static(suite), _) => build::statically(suite, &package)?,
            (Origin::Musl(suite), _) => build::for_musl(suite, &package, arch)?,
            (Origin::Nowhere, _) => bail!("Ruby {} is packaged neither by Debian nor by conda-forge", self.version),
        };
        Ok(Ruby(vec![guest.map_or(Ok(prefix.clone()), |place| place(&prefix, "runtime"))?.join("bin/ruby")]))
    }
}
