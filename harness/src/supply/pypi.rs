//! Packages from PyPI.

use super::cached;
use super::host::{self, quietly};
use anyhow::Result;
use std::path::PathBuf;
use xshell::{Shell, cmd};

/// A folder for `$PYTHONPATH` with just these packages, each of which has its exact version.
pub fn installed(packages: &[&str]) -> Result<PathBuf> {
    cached(&format!("pypi/{}", packages.join("+")), |into| {
        let shell = Shell::new()?;
        if quietly(cmd!(shell, "python3 -m pip --version")).is_err() {
            host::install("python3-pip")?;
        }
        quietly(cmd!(shell, "python3 -m pip install --no-deps --target {into} {packages...}")).map(drop)
    })
}
