//! Packages from conda-forge: the releases of Erlang, Ruby and Rust that Debian does not have.
//!
//! micromamba installs them if the machine has it. Otherwise our own `harness/conda-tool` does, which takes some
//! minutes to build once. Either makes the same environment in the same folder of the cache.

use super::host::{self, quietly};
use super::{cached, digest, root, scratch};
use crate::repository;
use anyhow::{Context, Result};
use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;
use xshell::{Cmd, Shell, cmd};

/// The folder of our own installer, in the repository.
const TOOL_FOLDER: &str = "harness/conda-tool";

/// Keeps micromamba from the other channels that its user may have configured.
const ONLY_CONDA_FORGE: [&str; 3] = ["--override-channels", "--channel", "conda-forge"];

/// The folder of an environment with `packages`, each such as `erlang=27.3.4`, and all that they depend on.
pub fn environment(packages: &[&str]) -> Result<PathBuf> {
    create(packages, Dependencies::Install)
}

/// A folder with the files of one package, without what the package depends on.
pub fn package(package: &str) -> Result<PathBuf> {
    create(&[package], Dependencies::Skip)
}

enum Dependencies {
    Install,
    Skip,
}

fn create(packages: &[&str], dependencies: Dependencies) -> Result<PathBuf> {
    cached(&format!("conda/{}", packages.join("+").replace('=', "-")), |folder| {
        // All runs of micromamba share one cache of downloads, and a run gives up rather than wait for its lock.
        static INSTALLING: Mutex<()> = Mutex::new(());
        let _turn = INSTALLING.lock();
        let shell = Shell::new()?;
        let command = match (micromamba(), dependencies) {
            (Some(micromamba), dependencies) => {
                // micromamba refuses a folder that exists.
                fs::remove_dir(folder)?;
                let no_deps = matches!(dependencies, Dependencies::Skip).then_some("--no-deps");
                cmd!(shell, "{micromamba} create --yes --quiet --prefix {folder} {ONLY_CONDA_FORGE...} {no_deps...}")
            }
            (None, Dependencies::Install) => tool(&shell)?.arg("create").arg(folder),
            (None, Dependencies::Skip) => tool(&shell)?.arg("unpack").arg(folder),
        };
        quietly(command.args(packages)).map(drop)
    })
}

/// The newest version of `package` that conda-forge has.
pub fn newest(package: &str) -> Result<String> {
    let shell = Shell::new()?;
    let Some(micromamba) = micromamba() else {
        return quietly(tool(&shell)?.args(["newest", package]));
    };
    let answer = quietly(cmd!(shell, "{micromamba} search --json {ONLY_CONDA_FORGE...} {package}"))?;
    let answer: serde_json::Value = serde_json::from_str(&answer)?;
    let builds = answer["result"]["pkgs"].as_array().into_iter().flatten();
    let versions = builds.filter_map(|build| build["version"].as_str());
    let numbers = |version: &&str| version.split('.').map(|part| part.parse().unwrap_or(0)).collect::<Vec<u32>>();
    Ok(versions.max_by_key(numbers).with_context(|| format!("conda-forge has no {package}"))?.into())
}

fn micromamba() -> Option<PathBuf> {
    host::find("micromamba")
}

/// Builds our own installer now, if this machine needs it.
///
/// Otherwise the first caller that needs a package builds it, while all others wait. That caller may be a thread of
/// idle priority, or a test under `sudo`, where rustup finds no toolchain.
pub fn prepare_installer() -> Result<()> {
    if micromamba().is_none() {
        build_tool()?;
    }
    Ok(())
}

/// Checks our own installer's formatting, and runs clippy on it unless this clippy has passed these sources before.
pub fn lint_installer() -> Result<()> {
    let shell = tool_shell()?;
    quietly(cmd!(shell, "cargo fmt --check"))?;
    let clippy = quietly(cmd!(shell, "cargo clippy --version"))?;
    cached(&format!("conda-tool/linted-{}", digest([tool_digest()?, clippy])), |_| {
        let target = scratch()?;
        let target = target.path();
        quietly(cmd!(shell, "cargo clippy --locked --target-dir {target} -- -D warnings")).map(drop)
    })?;
    Ok(())
}

/// A command that runs our own installer. The caller appends the subcommand.
fn tool(shell: &Shell) -> Result<Cmd<'_>> {
    // Each user has a folder, since tests run as root and would leave files that the user cannot replace.
    let downloads = root().join(format!("conda-downloads-{}", rustix::process::geteuid().as_raw()));
    Ok(shell.cmd(build_tool()?).arg(downloads))
}

/// The path of our own installer, which is built again only when its sources change.
fn build_tool() -> Result<PathBuf> {
    let folder = cached(&format!("conda-tool/{}", tool_digest()?), |folder| {
        let (shell, target) = (tool_shell()?, scratch()?);
        let target = target.path();
        quietly(cmd!(shell, "cargo build --locked --target-dir {target}"))?;
        Ok(fs::rename(target.join("debug/conda-tool"), folder.join("conda-tool"))?)
    })?;
    Ok(folder.join("conda-tool"))
}

fn tool_shell() -> Result<Shell> {
    let shell = Shell::new()?;
    shell.change_dir(repository().join(TOOL_FOLDER));
    Ok(shell)
}

/// A digest of all that our own installer is built from.
fn tool_digest() -> Result<String> {
    let shell = tool_shell()?;
    let mut files = shell.read_dir("src")?;
    files.extend(["Cargo.toml", "Cargo.lock"].map(PathBuf::from));
    let contents = files.iter().map(|file| shell.read_binary_file(file)).collect::<Result<Vec<_>, _>>()?;
    Ok(digest(contents))
}
