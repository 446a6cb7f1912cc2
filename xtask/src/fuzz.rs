//! `cargo xtask fuzz`: libFuzzer on each reader of untrusted input, with stable Rust.

use anyhow::{Context, Result};
use beamsight_harness::fuzz::TARGETS;
use beamsight_harness::fuzz::{seeds, snapshots, vms};
use beamsight_harness::supply::{digest, host, root};
use clap::builder::PossibleValuesParser;
use std::path::{Path, PathBuf};
use xshell::cmd;

const COVERAGE: [&str; 4] = ["level=4", "inline-8bit-counters", "pc-table", "trace-compares"];

/// Seconds for one input, and MiB for the process and for one allocation.
const LIMITS: [&str; 3] = ["-timeout=20", "-rss_limit_mb=2048", "-malloc_limit_mb=512"];

#[derive(clap::Args)]
pub struct Arguments {
    /// Run only these
    #[arg(value_parser = PossibleValuesParser::new(TARGETS.map(|(name, _)| name)))]
    targets: Vec<String>,
    /// How long to run each
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub fn run(Arguments { targets, seconds }: &Arguments) -> Result<()> {
    let folder = root().join("fuzz");
    let program = build(&folder.join("build"))?;
    let mut wanted = TARGETS.iter().filter(|(name, _)| targets.is_empty() || targets.iter().any(|it| it == name));
    wanted.try_for_each(|(name, _)| fuzz(&program, name, &folder.join(name), *seconds))
}

fn build(folder: &Path) -> Result<PathBuf> {
    let shell = crate::shell()?;
    host::require("g++", "g++")?;
    let flags = COVERAGE.map(|option| format!("-Cllvm-args=-sanitizer-coverage-{option}")).join(" ");
    // With `--target`, RUSTFLAGS does not instrument build scripts.
    let triple = cmd!(shell, "rustc --print host-tuple").quiet().read()?;
    cmd!(shell, "cargo build --locked -p beamsight-fuzz --features libfuzzer-sys/link_libfuzzer --profile fuzz --target {triple} --target-dir {folder}")
        .env("RUSTFLAGS", format!("-Cpasses=sancov-module {flags}"))
        .run()?;
    Ok(folder.join(triple).join("fuzz/beamsight-fuzz"))
}

fn fuzz(program: &Path, name: &str, folder: &Path, seconds: u32) -> Result<()> {
    let (shell, corpus) = (crate::shell()?, folder.join("corpus"));
    seeds(name)?.iter().try_for_each(|seed| shell.write_file(corpus.join(digest([seed])), seed))?;
    let nodes = vms(name).collect::<Result<Vec<_>>>()?;
    let pids = String::from_iter(nodes.iter().map(|node| format!("{}\n", node.pid())));
    let snapshots = String::from_iter(snapshots(name).iter().map(|path| format!("{}\n", path.display())));
    // Only root may read the VMs, which are not the fuzzer's children.
    let sudo = if nodes.is_empty() { "env" } else { host::sudo() };
    // An input that is a list of edits to a VM's memory, or machine code, can be short.
    let length = if nodes.is_empty() && name != "code" { "-max_len=16384" } else { "-max_len=513" };
    cmd!(shell, "{sudo} env RUST_BACKTRACE=1 FUZZ_TARGET={name} FUZZ_VMS={pids} FUZZ_SNAPSHOTS={snapshots} {program}")
        .args(LIMITS)
        .args([length, "-len_control=0", "-entropic_scale_per_exec_time=1", &format!("-max_total_time={seconds}")])
        .arg(format!("-artifact_prefix={}/", folder.display()))
        .arg(corpus)
        .quiet()
        .run()
        .with_context(|| format!("`{name}` did not run clean: any input that failed is in {}", folder.display()))
}
