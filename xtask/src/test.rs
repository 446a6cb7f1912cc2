//! `cargo xtask test`: every check of the project, cheapest first.

use crate::{ebpf, install, matrix, offsets};
use anyhow::{Result, ensure};
use beamsight_harness::beam::node::Erlang;
use beamsight_harness::beam::workloads;
use beamsight_harness::checks::Verdict;
use beamsight_harness::matrix::{Declarations, prefetch};
use beamsight_harness::supply::host::{self, quietly};
use beamsight_harness::supply::{cached, conda, digest, root, scratch};
use clap::Parser;
use xshell::cmd;

/// A cell, a deliberate defect, and the checks that must notice it.
const FAULTS: [(&str, &str, &[&str]); 6] = [
    (
        "host-stripped-29",
        "wrong-offset",
        &[
            "legal stacks: calls",
            "whole: 900",
            "own backtrace",
            "under its caller: gc by allocation",
            "root reached",
            "single-step",
            "names against",
        ],
    ),
    ("host-stripped-29", "broken-walk", &["legal stacks: wide", "single-step"]),
    ("host-stripped-29", "stale-names", &["hot loading: none misnamed"]),
    ("host-ruby-40-yjit", "wrong-offset", &["own backtrace", "classes", "legal stacks", "deep", "shares", "[gc]"]),
    ("host-ruby-40-yjit", "broken-walk", &["lines: of a loop"]),
    ("host-ruby-40-yjit", "stale-names", &["churn: none misnamed"]),
];

const CHECKED_ERLANG: &str = "erlang=27.3.4";
/// What the workloads call, beside `erts`. Dialyzer takes minutes over all of `kernel` and `stdlib`.
const CALLED_MODULES: &str = "binary, code, erts_debug, ets, file, filelib, filename, gen_server, io, io_lib, lists, maps, os, proc_lib, re, \
     string, timer, unicode";

pub fn run() -> Result<()> {
    // What the cells need is fetched and built meanwhile, and is done before any test that keeps time.
    let cells = Declarations::of_repository()?.cells;
    let supplies = std::thread::spawn(move || cells.iter().filter(|cell| cell.default).for_each(prefetch));
    lint()?;
    ebpf::run(&ebpf::Arguments { check: true })?;
    offsets::run(&offsets::Arguments::check())?;
    supplies.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));

    let shell = crate::shell()?;
    // The end-to-end tests sample VMs, which needs root.
    let mut runner =
        vec![host::sudo().to_owned(), "env".into(), format!("BEAMSIGHT={}", crate::checked_binary()?.display())];
    runner.extend([format!("BEAMSIGHT_CACHE={}", root().display()), format!("PATH={}", std::env::var("PATH")?)]);
    let runner = format!("--config=target.'cfg(unix)'.runner={runner:?}");
    cmd!(shell, "cargo test {runner} --locked --workspace --no-fail-fast").run()?;
    install::check()?;

    // Its figures stand beside ours, and no verdict depends on them.
    if host::require("perf", "linux-perf").is_err() {
        println!("perf cannot be installed, so it is skipped");
    }
    faults_turn_the_matrix_red()?;
    matrix::run(&matrix::Arguments::parse_from(["matrix"]))
}

fn lint() -> Result<()> {
    let shell = crate::shell()?;
    cmd!(shell, "cargo fmt --all --check").run()?;
    cmd!(shell, "cargo fmt --check --manifest-path unwinder-ebpf/Cargo.toml").run()?;
    cmd!(shell, "rustfmt --check --edition 2024 harness/nif/lib.rs").run()?;
    cmd!(
        shell,
        "cargo clippy --locked --workspace --all-targets --features beamsight-fuzz/libfuzzer-sys -- -D warnings"
    )
    .run()?;
    // Without the harness, the profiler is built without its `proof` feature.
    cmd!(shell, "cargo clippy --locked -- -D warnings").run()?;
    ebpf::cargo(&["clippy"], &["--", "-D", "warnings"])?;
    let work = scratch()?;
    let work = work.path();
    cmd!(shell, "clippy-driver --edition 2024 --crate-type cdylib -Cpanic=abort --emit metadata --out-dir {work} -D warnings -D clippy::undocumented_unsafe_blocks harness/nif/lib.rs").run()?;

    let rubocop = host::require("rubocop", "rubocop")?;
    cmd!(shell, "{rubocop} --lint --cache false --config harness/workloads/rubocop.yml harness/workloads/ruby")
        .run()?;

    let environment = conda::environment(&[CHECKED_ERLANG])?;
    let (dialyzer, modules) =
        (environment.join("bin/dialyzer"), workloads::compiled(&Erlang(environment.join("lib/erlang")))?);
    let table = cached(&format!("dialyzer-{CHECKED_ERLANG}-{}", digest([CALLED_MODULES])), |folder| {
        let find = format!("[io:format(\"~s~n\", [code:which(M)]) || M <- [{CALLED_MODULES}]], halt().");
        let files = quietly(cmd!(shell, "{environment}/bin/erl -noshell -eval {find}"))?;
        let files = files.lines();
        quietly(cmd!(shell, "{dialyzer} --build_plt --output_plt {folder}/otp.plt -Wno_unknown --apps erts {files...}"))
            .map(drop)
    })?;
    Ok(cmd!(shell, "{dialyzer} --quiet --no_check_plt --plt {table}/otp.plt -Wno_unknown {modules}").run()?)
}

/// A check that cannot fail proves nothing.
fn faults_turn_the_matrix_red() -> Result<()> {
    for (cell, fault, checks) in FAULTS {
        println!("With the fault {fault}, this cell must fail:");
        let reports = matrix::reports(&matrix::Arguments::parse_from(["matrix", "--filter", cell, "--fault", fault]))?;
        ensure!(reports.iter().all(|report| report.is_red()), "the matrix stayed green with the fault {fault}");
        let failed: Vec<_> = reports
            .iter()
            .flat_map(|report| &report.details.checks)
            .filter(|check| check.verdict == Verdict::Failed)
            .collect();
        for name in checks {
            ensure!(
                failed.iter().any(|check| check.name.starts_with(name)),
                "the check `{name}` did not notice the fault {fault}"
            );
        }
    }
    Ok(())
}
