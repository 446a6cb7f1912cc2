//! `cargo xtask test`: every check of the project, cheapest first.
//!
//! Most of the time of the tests and of the host's cells goes to waiting for samples. So whatever has no clock to
//! keep, which is builds and emulated guests, runs beside them on the CPU time that they leave.

use crate::phases::Phases;
use crate::{ebpf, install, matrix, offsets};
use anyhow::{Result, ensure};
use beamsight_harness::beam::node::Erlang;
use beamsight_harness::beam::workloads;
use beamsight_harness::checks::Verdict;
use beamsight_harness::matrix::{Cell, Options, prefetch, run as run_cells};
use beamsight_harness::supply::debian::MIRROR_VARIABLE;
use beamsight_harness::supply::host::{self, quietly};
use beamsight_harness::supply::{cached, conda, digest, npm, programs, root, scratch};
use beamsight_offsets::Arch;
use clap::Parser;
use std::sync::Mutex;
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;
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

const SCRIPT_LINTERS: [&str; 3] = ["eslint@9.39.1", "globals@16.5.0", "typescript@5.9.3"];

const CHECKED_ERLANG: &str = "erlang=27.3.4";
/// What the workloads call, beside `erts`. Dialyzer takes minutes over all of `kernel` and `stdlib`.
const CALLED_MODULES: &str = "binary, code, erts_debug, ets, file, filelib, filename, gen_server, io, io_lib, lists, maps, os, proc_lib, re, \
     string, timer, unicode";

/// A guest may get less than half a core while the tests run.
const GUEST_TIMEOUT: Duration = Duration::from_secs(1800);

#[derive(clap::Args)]
pub struct Arguments {
    /// Put the matrix's cells in results/, as `cargo xtask matrix --record` does
    #[arg(long)]
    record: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let phases = Phases::start();
    let outcome = run_phases(&phases, arguments.record);
    phases.print();
    outcome
}

fn run_phases(phases: &Phases, record: bool) -> Result<()> {
    let arguments = matrix::Arguments::parse_from(["matrix"].into_iter().chain(record.then_some("--record")));
    let cells = arguments.cells()?;
    let (real_time, guests): (Vec<_>, Vec<_>) = cells.iter().cloned().partition(Cell::runs_in_real_time);
    let options = Options { progress_bar: false, ..arguments.options() };
    let guest_options = Options { timeout: GUEST_TIMEOUT, ..options.clone() };

    phases.run("install packages", || host::install_base_packages().and_then(|()| conda::prepare_installer()))?;
    thread::scope(|scope| {
        // What the cells need is fetched and built meanwhile, and is done before any test that keeps time.
        let supplies = scope.spawn(|| {
            phases.run("fetch and build runtimes", || {
                cells.iter().for_each(prefetch);
                Ok(())
            })
        });
        let cross_build = scope.spawn(|| {
            let mut others = Arch::ALL.into_iter().filter(|&arch| arch != Arch::HOST);
            let build = |arch| programs::build_for_cells(arch).map(drop);
            phases.run_when_idle("build for the other arch", || others.try_for_each(build))
        });
        let tool_lint = scope.spawn(|| phases.run_when_idle("lint the conda tool", conda::lint_installer));
        phases.run("lint", lint)?;
        phases.run("eBPF object", || ebpf::run(&ebpf::Arguments { check: true }))?;
        phases.run("build for this arch", crate::checked_binary)?;
        phases.run("offset tables", || offsets::run(&offsets::Arguments::check()))?;
        phases.run("build the tests", || cargo_test("--no-run"))?;
        join(supplies)?;
        // perf is scored only for comparison, so no verdict depends on it.
        if host::require("perf", "linux-perf").is_err() {
            println!("perf cannot be installed, so it is skipped");
        }

        // From here on every phase runs whatever fails, since the guests have to be waited for anyway.
        let guests = scope.spawn(|| {
            join(cross_build)?;
            phases.run_when_idle("cells in guests", || run_cells(&guests, &guest_options))
        });
        let installed = scope.spawn(|| phases.run_when_idle("install", install::install));
        let tests = phases.run("tests", || cargo_test("--no-fail-fast"));
        let faults = phases.run("faults", faults_turn_the_matrix_red);
        let real_time = phases.run("cells in real time", || run_cells(&real_time, &options));
        let installed = join(installed).and_then(|installed| phases.run("record as installed", || installed.check()));
        let matrix = join(guests).and_then(|guests| matrix::conclude(&[real_time?, guests].concat(), &arguments));

        let failures = [join(tool_lint), tests, faults, installed, matrix].into_iter().filter_map(Result::err);
        let failures = Vec::from_iter(failures.map(|error| format!("{error:#}")));
        ensure!(failures.is_empty(), "{}", failures.join("\n"));
        Ok(())
    })
}

fn join<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn cargo_test(option: &str) -> Result<()> {
    let shell = crate::shell()?;
    // The end-to-end tests sample VMs, which needs root.
    let mut runner =
        vec![host::sudo().to_owned(), "env".into(), format!("BEAMSIGHT={}", crate::checked_binary()?.display())];
    runner.extend([format!("BEAMSIGHT_CACHE={}", root().display()), format!("PATH={}", std::env::var("PATH")?)]);
    runner.extend(std::env::var(MIRROR_VARIABLE).map(|mirror| format!("{MIRROR_VARIABLE}={mirror}")));
    let runner = format!("--config=target.'cfg(unix)'.runner={runner:?}");
    Ok(cmd!(shell, "cargo test {runner} --locked --workspace {option} -- --include-ignored").run()?)
}

fn lint() -> Result<()> {
    let shell = crate::shell()?;
    cmd!(shell, "cargo fmt --all --check").run()?;
    crate::structure::check()?;
    cmd!(shell, "cargo fmt --check --manifest-path unwinder-ebpf/Cargo.toml").run()?;
    cmd!(shell, "rustfmt --check --edition 2024 harness/nif/lib.rs").run()?;
    cmd!(
        shell,
        "cargo clippy --locked --workspace --all-targets --features beamsight-fuzz/libfuzzer-sys -- -D warnings"
    )
    .run()?;
    ebpf::cargo(&["clippy"], &["--", "-D", "warnings"])?;
    let work = scratch()?;
    let work = work.path();
    cmd!(shell, "clippy-driver --edition 2024 --crate-type cdylib -Cpanic=abort --emit metadata --out-dir {work} -D warnings -D clippy::undocumented_unsafe_blocks harness/nif/lib.rs").run()?;

    let rubocop = host::require("rubocop", "rubocop")?;
    cmd!(shell, "{rubocop} --lint --cache false --config harness/workloads/rubocop.yml harness/workloads/ruby")
        .run()?;

    lint_scripts()?;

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

/// The scripts of the page and of the flame graph, whose types are in their comments, and the test that drives those.
fn lint_scripts() -> Result<()> {
    let (shell, modules) = (crate::shell()?, npm::installed(&SCRIPT_LINTERS)?.join("node_modules"));
    cmd!(shell, "{modules}/.bin/tsc --project harness/browser").run()?;
    let eslint =
        cmd!(shell, "{modules}/.bin/eslint --config harness/browser/eslint.cjs crates/profile harness/browser");
    Ok(eslint.args(["--max-warnings", "0"]).env("NODE_PATH", modules).run()?)
}

/// A check that cannot fail proves nothing.
///
/// These cells run beside each other, unlike those of the matrix: the checks that must fail count samples, and a
/// busy machine does not change their verdicts.
fn faults_turn_the_matrix_red() -> Result<()> {
    println!("Each of these cells has a deliberate fault, and must fail:");
    let queue = Mutex::new(FAULTS.into_iter());
    let next = || queue.lock().ok()?.next();
    let work = || std::iter::from_fn(next).try_for_each(|(cell, fault, checks)| is_noticed(cell, fault, checks));
    thread::scope(|scope| {
        let workers = Vec::from_iter((0..host::cores()).map(|_| scope.spawn(work)));
        workers.into_iter().try_for_each(join)
    })
}

fn is_noticed(cell: &str, fault: &str, checks: &[&str]) -> Result<()> {
    let arguments = matrix::Arguments::parse_from(["matrix", "--filter", cell, "--fault", fault]);
    let options = arguments.options();
    let options = Options { logs: options.logs.join(fault), progress_bar: false, ..options };
    let reports = run_cells(&arguments.cells()?, &options)?;
    ensure!(reports.iter().all(|report| report.is_red()), "the matrix stayed green with the fault {fault}");
    let all = reports.iter().flat_map(|report| &report.details.checks);
    let failed = Vec::from_iter(all.filter(|check| check.verdict == Verdict::Failed));
    for name in checks {
        ensure!(
            failed.iter().any(|check| check.name.starts_with(name)),
            "the check `{name}` did not notice the fault {fault}"
        );
    }
    Ok(())
}
