//! The project's own commands, one module each.

mod bench;
mod demo;
mod dist;
mod ebpf;
mod fuzz;
mod install;
mod matrix;
mod offsets;
mod phases;
mod structure;
mod test;

use anyhow::Result;
use beamsight_harness::supply::programs;
use beamsight_offsets::Arch;
use clap::Parser;
use std::path::PathBuf;
use std::process::ExitCode;
use xshell::{Shell, cmd};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Profile a bundled workload on a stock Erlang, and name the flame graph
    Demo,
    /// Install what is missing, and run every check
    Test(test::Arguments),
    /// Check that no module is in a cycle, and that shared code names no runtime
    Structure,
    /// Rebuild the eBPF object that the profiler embeds
    Ebpf(ebpf::Arguments),
    /// Make the offset tables
    Offsets(offsets::Arguments),
    /// Score the profiler across kernels, archs, libcs and releases
    Matrix(matrix::Arguments),
    /// Measure what samples and probes cost, and check long runs
    Bench(bench::Arguments),
    /// Fuzz the readers of untrusted input
    Fuzz(fuzz::Arguments),
    /// Make an archive and a .deb for each arch: a static binary, man pages and shell completions
    Dist,
    /// Check that the profiler works once installed from its packaged crates, and from git
    CheckInstall,
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Demo => demo::run(),
        Command::Test(arguments) => test::run(&arguments),
        Command::Structure => structure::check(),
        Command::Ebpf(arguments) => ebpf::run(&arguments),
        Command::Offsets(arguments) => offsets::run(&arguments),
        Command::Matrix(arguments) => matrix::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Fuzz(arguments) => fuzz::run(&arguments),
        Command::Dist => dist::run(),
        Command::CheckInstall => install::check(),
    };
    result.map_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// A shell at the root of the checkout.
fn shell() -> Result<Shell> {
    let shell = Shell::new()?;
    shell.change_dir(beamsight_harness::repository());
    Ok(shell)
}

/// Builds the profiler as a user does, and returns its path.
fn release_binary() -> Result<PathBuf> {
    let shell = shell()?;
    cmd!(shell, "cargo build --quiet --release --locked").quiet().run()?;
    Ok(target_folder()?.join("release/beamsight"))
}

/// The build that the matrix runs. Checks share it, since each build takes minutes.
fn checked_binary() -> Result<PathBuf> {
    Ok(programs::build_for_cells(Arch::HOST)?.join("beamsight"))
}

fn target_folder() -> Result<PathBuf> {
    let shell = shell()?;
    let metadata: serde_json::Value =
        serde_json::from_str(&cmd!(shell, "cargo metadata --no-deps --format-version 1").quiet().read()?)?;
    Ok(metadata["target_directory"].as_str().unwrap_or("target").into())
}
