//! Packages from npm, for the tests and the linters of what runs in a browser.

use super::{cached, host};
use anyhow::Result;
use std::path::PathBuf;

/// A folder whose `node_modules` has these packages, each of which has its exact version.
pub fn installed(packages: &[&str]) -> Result<PathBuf> {
    cached(&format!("npm/{}", packages.join("+").replace('/', "-")), |into| {
        let (shell, npm) = (xshell::Shell::new()?, host::require("npm", "npm")?);
        host::quietly(xshell::cmd!(shell, "{npm} install --ignore-scripts --prefix {into} {packages...}")).map(drop)
    })
}
