//! `cargo xtask matrix`: chooses cells, runs them, and compares or records their results.

use anyhow::{Context, Result, ensure};
use beamsight_harness::checks::{Fault, Verdict};
use beamsight_harness::matrix::report::{CellReport, Report};
use beamsight_harness::matrix::{self, Cell, Declarations, Options, Selection};
use beamsight_harness::repository;
use beamsight_harness::supply::host;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The README's support table stands between these lines.
const TABLE_START: &str = "<!-- Generated from results/report.json. -->\n";
const TABLE_END: &str = "<!-- End of the generated table. -->\n";

#[derive(clap::Parser)]
pub struct Arguments {
    /// Run every pair of a kernel and a runtime that can be built, and not only the default set
    #[arg(long)]
    full: bool,
    /// Run the cells whose names contain TEXT, in the default set or not (may be repeated)
    #[arg(long, value_name = "TEXT")]
    filter: Vec<String>,
    /// Only name the cells
    #[arg(long)]
    list: bool,
    /// How many cells to run at once
    #[arg(long, value_name = "N", default_value_t = host::cores() as u16, value_parser = clap::value_parser!(u16).range(1..))]
    jobs: u16,
    /// Run the Ith of N equal parts, counting from 1
    #[arg(long, value_name = "I/N", value_parser = shard)]
    shard: Option<(usize, usize)>,
    /// Boot this kernel image or .deb in place of the declared ones
    #[arg(long, value_name = "PATH")]
    kernel: Option<PathBuf>,
    /// Use KVM for guests of the host's architecture
    #[arg(long)]
    kvm: bool,
    /// How long a cell may take
    #[arg(long, value_name = "SECONDS", default_value_t = 900)]
    timeout: u64,
    /// Break the profiler on purpose: wrong-offset, broken-walk or stale-names
    #[arg(long, conflicts_with = "record")]
    fault: Option<Fault>,
    /// Put these cells' results and snapshots in results/, and update the README's table
    #[arg(long)]
    record: bool,
}

fn shard(text: &str) -> Result<(usize, usize), &'static str> {
    let parse = || Some((text.split_once('/')?.0.parse().ok()?, text.split_once('/')?.1.parse().ok()?));
    parse().filter(|(shard, shards)| (1..=*shards).contains(shard)).ok_or("expected I/N, with I from 1 to N")
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let cells = arguments.cells()?;
    if arguments.list {
        cells.iter().for_each(|cell| println!("{}", cell.name()));
        return Ok(());
    }
    conclude(&matrix::run(&cells, &arguments.options())?, arguments)
}

impl Arguments {
    pub fn cells(&self) -> Result<Vec<Cell>> {
        let selection =
            Selection { full: self.full, filters: self.filter.clone(), shard: self.shard, kernel: self.kernel.clone() };
        matrix::select(Declarations::of_repository()?.cells, &selection)
    }

    pub fn options(&self) -> Options {
        let timeout = Duration::from_secs(self.timeout);
        Options { jobs: self.jobs.into(), kvm: self.kvm, timeout, fault: self.fault, logs: logs(), progress_bar: true }
    }
}

/// Leaves the report of these cells in `target/matrix`, and fails unless each passed and matches its snapshot.
pub fn conclude(reports: &[CellReport], arguments: &Arguments) -> Result<()> {
    write(&Report { cells: reports.to_vec() }, &logs())?;
    if arguments.record {
        record(reports.to_vec())?;
    }
    let changed = reports
        .iter()
        .filter(|report| arguments.fault.is_none() && !matches_snapshot(report, arguments.record))
        .count();
    let count = |verdict| reports.iter().filter(|report| report.verdict == verdict).count();
    // Again, so that the end of a long log gives the causes.
    let summaries = Vec::from_iter(reports.iter().filter(|it| it.is_red()).map(|it| it.summary(&logs())));
    eprint!("{}", summaries.concat());
    let red = summaries.len();
    println!(
        "matrix: {} passed, {red} failed, {} skipped",
        count(Verdict::Passed),
        reports.len() - red - count(Verdict::Passed)
    );
    ensure!(red == 0, "{red} of {} cells did not pass", reports.len());
    ensure!(changed == 0, "{changed} cells differ from their snapshots: if that is right, run them with --record");
    Ok(())
}

fn logs() -> PathBuf {
    repository().join("target/matrix")
}

fn write(report: &Report, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    fs::write(folder.join("report.json"), serde_json::to_string_pretty(report)? + "\n")?;
    Ok(fs::write(folder.join("README.md"), report.markdown())?)
}

fn recorded() -> Result<Report> {
    match fs::read(repository().join("results/report.json")) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Report::default()),
        bytes => serde_json::from_slice(&bytes?).context("results/report.json is damaged"),
    }
}

fn record(cells: Vec<CellReport>) -> Result<()> {
    let mut report = recorded()?;
    let declared: Vec<String> = Declarations::of_repository()?.cells.iter().map(|cell| cell.name()).collect();
    report.cells.retain(|cell| cell.run_by_hand || declared.contains(&cell.name));
    report.merge(cells);
    write(&report, &repository().join("results"))?;
    Ok(fs::write(repository().join("README.md"), readme(&report)?)?)
}

/// The README as it should be.
fn readme(report: &Report) -> Result<String> {
    let text = fs::read_to_string(repository().join("README.md"))?;
    let parts = text.split_once(TABLE_START).and_then(|(before, rest)| Some((before, rest.split_once(TABLE_END)?.1)));
    let (before, after) = parts.context("the README has lost the markers around its support table")?;
    Ok(format!("{before}{TABLE_START}\n{}\n{TABLE_END}{after}", report.support_table()))
}

/// Prints the difference if there is one. A cell that was not run, or was run by hand, has no snapshot.
fn matches_snapshot(report: &CellReport, update: bool) -> bool {
    if report.verdict == Verdict::NotRun || report.run_by_hand {
        return true;
    }
    let folder = repository().join("results/snapshots");
    if update {
        let text = format!("---\nsource: xtask/src/matrix.rs\n---\n{}", report.snapshot());
        return fs::create_dir_all(&folder)
            .and_then(|()| fs::write(folder.join(format!("{}.snap", report.name)), text))
            .is_ok();
    }
    let mut settings = insta::Settings::clone_current();
    settings.set_snapshot_path(folder);
    settings.set_prepend_module_to_snapshot(false);
    settings.set_omit_expression(true);
    let (name, snapshot) = (report.name.clone(), report.snapshot());
    // insta prints a difference and then panics. A backtrace would only bury that.
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|panic| eprintln!("{}", panic.payload_as_str().unwrap_or_default())));
    let compare = std::panic::AssertUnwindSafe(|| settings.bind(|| insta::assert_snapshot!(name, snapshot)));
    let matches = std::panic::catch_unwind(compare).is_ok();
    std::panic::set_hook(hook);
    matches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_readme_and_the_markdown_report_are_those_of_the_recorded_results() {
        let report = recorded().unwrap();
        assert!(!report.cells.is_empty());
        assert_eq!(fs::read_to_string(repository().join("README.md")).unwrap(), readme(&report).unwrap());
        assert_eq!(fs::read_to_string(repository().join("results/README.md")).unwrap(), report.markdown());
    }

    #[test]
    fn shards_divide_the_cells() {
        let names = |shard| {
            let selection = Selection { full: true, shard, ..Selection::default() };
            matrix::select(Declarations::of_repository().unwrap().cells, &selection)
                .unwrap()
                .iter()
                .map(|cell| cell.name())
                .collect::<Vec<_>>()
        };
        let (mut whole, mut parts) = (names(None), (1..=3).flat_map(|part| names(Some((part, 3)))).collect::<Vec<_>>());
        whole.sort();
        parts.sort();
        assert_eq!(whole, parts);
        assert!(["0/3", "4/3", "1", "a/b"].iter().all(|text| shard(text).is_err()));
    }
}
