//! `cargo xtask check-install`

use anyhow::{Result, ensure};
use beamsight_harness::beam::node::Node;
use beamsight_harness::matrix::{Declarations, Runtime};
use beamsight_harness::repository;
use beamsight_harness::supply::host::{quietly, sudo};
use beamsight_harness::supply::{TempDir, programs::LIBRARIES, root, scratch};
use std::path::Path;
use xshell::cmd;

/// A folder with two installations of the profiler.
pub struct Installed(TempDir);

pub fn check() -> Result<()> {
    install()?.check()
}

impl Installed {
    /// Has each of them record a VM.
    pub fn check(&self) -> Result<()> {
        records(&self.0.path().join("packaged"), "the packaged crates")?;
        records(&self.0.path().join("cloned"), "the last commit, by a git URL")
    }
}

pub fn install() -> Result<Installed> {
    let (shell, folder, version) = (crate::shell()?, scratch()?, env!("CARGO_PKG_VERSION"));
    let (work, packages) = (folder.path(), LIBRARIES.into_iter().chain(["beamsight"]));
    let chosen = &Vec::from_iter(packages.clone().map(|name| format!("--package={name}")));
    // Without the lock file, packaging does not look for the libraries in a registry.
    quietly(cmd!(shell, "cargo package --allow-dirty --no-verify --exclude-lockfile --target-dir {work} {chosen...}"))?;
    shell.change_dir(work);
    for name in packages {
        quietly(cmd!(shell, "tar --extract --file package/{name}-{version}.crate"))?;
    }
    shell.copy_file(repository().join("Cargo.lock"), format!("beamsight-{version}"))?;

    // Both builds are unoptimised, and share what they depend on.
    let (target, url) = (root().join("build-install"), format!("file://{}", repository().display()));
    shell.set_var("CARGO_PROFILE_DEV_DEBUG", "false");
    shell.set_var("CARGO_INCREMENTAL", "0");
    let patches = LIBRARIES
        .map(|name| format!("--config=patch.crates-io.{name}.path={:?}", work.join(format!("{name}-{version}"))));
    quietly(cmd!(
        shell,
        "cargo install {patches...} --debug --target-dir {target} --root packaged --path beamsight-{version}"
    ))?;
    quietly(cmd!(shell, "cargo install --locked --debug --target-dir {target} --root cloned --git {url} beamsight"))?;
    // Remove our own crates' artifacts. Their sources have new paths in each run, so they are never reused.
    shell.change_dir(repository());
    quietly(cmd!(shell, "cargo clean --target-dir {target} {chosen...}"))?;
    Ok(Installed(folder))
}

fn records(prefix: &Path, source: &str) -> Result<()> {
    let Runtime::Beam(runtime) = &Declarations::of_repository()?.runtimes["debian-25"] else {
        anyhow::bail!("the runtime is no Erlang")
    };
    let mut node = Node::start(&runtime.on_host()?, &runtime.workloads()?, &[])?;
    node.run("calls")?;
    let (shell, sudo, pid) = (xshell::Shell::new()?, sudo(), node.pid().to_string());
    shell.change_dir(prefix);
    let folded =
        quietly(cmd!(shell, "{sudo} bin/beamsight record --pid {pid} --duration 1s --format folded --output -"))?;
    ensure!(
        folded.contains("calls:run/1;calls:thrice/1;calls:work/2"),
        "installed from {source}, it recorded: {folded}"
    );
    println!("Installed from {source}, beamsight records");
    Ok(())
}
