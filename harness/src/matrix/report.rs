//! What the matrix found, as `results/` holds it.

use super::{Cell, Kernel};
use crate::checks::{Check, Outcome, Verdict};
use beamsight_offsets::Arch;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::Path;
use std::time::Duration;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CellReport {
    pub name: String,
    /// Such as `5.10.223`. For a cell that never booted, the declared name.
    pub kernel: String,
    pub arch: Arch,
    pub libc: String,
    pub runtime: String,
    /// Of OTP, or the first number of Ruby's version.
    pub release: u32,
    /// Such as `OTP 27` or `Ruby 3.4`.
    pub version: String,
    pub verdict: Verdict,
    pub on_host: bool,
    /// Its kernel was given with `--kernel`, so no declared run repeats it.
    pub run_by_hand: bool,
    /// Its kernel or runtime comes from a suite that moves.
    pub optional: bool,
    pub seconds: u64,
    pub details: Outcome,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub cells: Vec<CellReport>,
}

impl CellReport {
    pub(super) fn new(cell: &Cell, verdict: Verdict, details: Outcome, took: Duration) -> Self {
        let kernel = details
            .kernel
            .split(|c: char| !c.is_ascii_digit() && c != '.')
            .next()
            .filter(|version| !version.is_empty());
        Self {
            name: cell.name(),
            kernel: kernel.unwrap_or(&cell.kernel_name).into(),
            arch: cell.arch,
            libc: cell.runtime.libc().into(),
            runtime: cell.runtime_name.clone(),
            release: version(cell.runtime.version().rsplit(' ').next().unwrap_or_default())[0],
            version: cell.runtime.version(),
            verdict,
            on_host: matches!(cell.kernel, Kernel::Host),
            run_by_hand: matches!(cell.kernel, Kernel::Image(_)),
            optional: cell.runtime.is_optional() || matches!(&cell.kernel, Kernel::Debian(kernel) if kernel.optional),
            seconds: took.as_secs(),
            details,
        }
    }

    /// Whether it makes the run fail. Only an optional cell may go unrun.
    pub fn is_red(&self) -> bool {
        self.verdict != Verdict::Passed && !(self.verdict == Verdict::NotRun && self.optional)
    }

    /// A line, and one more for each thing that went wrong.
    pub fn summary(&self, logs: &Path) -> String {
        let mut lines = vec![format!("{:<12}{} ({} s)", self.verdict, self.name, self.seconds)];
        lines.extend(self.details.error.iter().map(|error| format!("    {error}")));
        for check in self.details.checks.iter().filter(|check| check.verdict == Verdict::Failed) {
            lines.push(format!("    {}: {} of {}", check.name, check.good, check.total));
            lines.extend(check.notes.iter().map(|note| format!("        {note}")));
        }
        if matches!(self.verdict, Verdict::Failed | Verdict::BootFailed) {
            lines.push(format!("    console: {}/{}.log", logs.display(), self.name));
        }
        lines.join("\n") + "\n"
    }

    /// What a rerun must reproduce: verdicts, and no counts.
    pub fn snapshot(&self) -> String {
        let Outcome { stack, offsets, checks, .. } = &self.details;
        let checks: String = checks.iter().map(|check| format!("{:<9}{}\n", check.verdict, check.name)).collect();
        format!("{}: {stack}; offsets {offsets}\n\n{checks}", self.verdict)
    }

    fn checks<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a Check> {
        self.details.checks.iter().filter(move |check| check.name.starts_with(prefix))
    }
}

/// The share of good samples over some checks.
fn share<'a>(checks: impl Iterator<Item = &'a Check>) -> String {
    match checks.fold((0, 0), |(good, total), check| (good + check.good, total + check.total)) {
        (_, 0) => "not run".into(),
        // Rounded down, so that only all is 100.
        (good, total) => format!("{:.2}% of {total}", (good * 10_000 / total) as f64 / 100.0),
    }
}

/// Titles, each with the start of the names of its checks.
type Columns = [(&'static str, &'static str); 6];

const COLUMNS: [(&str, Columns); 2] = [
    (
        "OTP",
        [
            ("Names", "names against"),
            ("Legal stacks", "legal stacks"),
            ("Root reached", "root reached"),
            ("Single-step", "single-step"),
            ("C under caller", "under its caller"),
            ("Named when swapped", "hot loading: named"),
        ],
    ),
    (
        "Ruby",
        [
            ("Own backtrace", "own backtrace"),
            ("Legal stacks", "legal stacks"),
            ("Lines", "lines"),
            ("Deep stacks", "deep"),
            ("Not misnamed in churn", "churn: none misnamed"),
            ("Named in churn", "churn: named"),
        ],
    ),
];

impl Report {
    /// Adds cells, in place of any of the same names.
    pub fn merge(&mut self, cells: Vec<CellReport>) {
        self.cells.retain(|old| {
            cells.iter().all(|new| {
                (&new.name, new.run_by_hand.then_some(&new.kernel))
                    != (&old.name, old.run_by_hand.then_some(&old.kernel))
            })
        });
        self.cells.extend(cells);
        self.cells.sort_by_key(|cell| {
            (cell.arch, !cell.on_host, version(&cell.kernel), cell.version.clone(), cell.name.clone())
        });
    }

    pub fn markdown(&self) -> String {
        let mut text = String::from(
            "# Accuracy\n\nGenerated by `cargo xtask matrix --record`. [docs/testing.md](../docs/testing.md) explains each check.\n\n",
        );
        let count = |verdict| self.cells.iter().filter(|cell| cell.verdict == verdict).count();
        let counts = [Verdict::Passed, Verdict::Failed, Verdict::BootFailed, Verdict::NotRun]
            .map(|verdict| format!("{} {verdict}", count(verdict)));
        let _ = writeln!(text, "{} cells: {}.\n\n## All cells together\n", self.cells.len(), counts.join(", "));
        text += "| Runtime | Check | Right |\n|---|---|---|\n";
        for (language, columns) in COLUMNS {
            for (title, prefix) in columns {
                let share = share(self.of(language).flat_map(|cell| cell.checks(prefix)));
                let _ = writeln!(text, "| {language} | {title} | {share} |");
            }
        }

        text += "\n## Beside perf\n\nLegal stacks. perf runs on a VM restarted with `+JPperf true`, and beamsight on one with no flags.\n\n";
        text += "| Cell | Workload | beamsight | perf |\n|---|---|---|---|\n";
        for cell in &self.cells {
            for (check, perf) in &cell.details.perf {
                let workload = check.trim_start_matches("legal stacks: ");
                let _ = writeln!(
                    text,
                    "| {} | {workload} | {} | {:.1}% |",
                    cell.name,
                    share(cell.checks(check)),
                    100.0 * perf
                );
            }
        }

        for (language, columns) in COLUMNS {
            self.write_cells(&mut text, language, columns);
        }
        text
    }

    fn of(&self, language: &str) -> impl Iterator<Item = &CellReport> {
        self.cells.iter().filter(move |cell| cell.version.starts_with(language))
    }

    fn write_cells(&self, text: &mut String, language: &str, columns: Columns) {
        let (titles, rule) = (columns.map(|(title, _)| title).join(" | "), "---|".repeat(columns.len() + 5));
        let _ = writeln!(
            text,
            "\n## Each {language} cell\n\n| Cell | Linux | Version | Verdict | {titles} | Cut short |\n|{rule}"
        );
        for cell in self.of(language) {
            let by_hand = if cell.run_by_hand { ", run by hand" } else { "" };
            let shares = columns.map(|(_, prefix)| share(cell.checks(prefix))).join(" | ");
            let reasons: Vec<_> =
                cell.details.stop_reasons.iter().map(|(reason, count)| format!("{count}: {reason}")).collect();
            let error = cell.details.error.as_deref().and_then(|error| error.lines().next()).map(String::from);
            let remarks = error.unwrap_or_else(|| reasons.join("<br>")).replace('|', "\\|");
            let _ = writeln!(
                text,
                "| {} | {} | {} | {}{by_hand} | {shares} | {remarks} |",
                cell.name, cell.kernel, cell.details.erts, cell.verdict
            );
        }
    }

    /// For the README: on which kernels each release passed, by architecture and libc.
    pub fn support_table(&self) -> String {
        let mut rows = BTreeMap::<_, BTreeMap<&str, BTreeMap<Vec<u32>, bool>>>::new();
        for cell in self.cells.iter().filter(|cell| cell.verdict != Verdict::NotRun) {
            let kernel = version(&cell.kernel).into_iter().take(2).collect();
            let (language, release) = cell.version.split_once(' ').unwrap_or_default();
            let passed = rows
                .entry((language, cell.arch, &cell.libc))
                .or_default()
                .entry(release)
                .or_default()
                .entry(kernel)
                .or_insert(true);
            *passed &= cell.verdict == Verdict::Passed;
        }
        let mut text = String::from("| Arch | libc | Runtime | Passed on Linux | Failed on |\n|---|---|---|---|---|\n");
        for ((language, arch, libc), releases) in rows {
            // Releases with the same results share a row.
            let mut alike = BTreeMap::<_, BTreeSet<&str>>::new();
            for (release, kernels) in releases {
                alike.entry(kernels).or_default().insert(release);
            }
            let mut alike: Vec<_> = alike.into_iter().collect();
            alike.sort_by_key(|(_, releases)| releases.first().copied());
            for (kernels, releases) in alike {
                let list = |wanted| {
                    join(
                        kernels.iter().filter(|(_, passed)| **passed == wanted).map(|(kernel, _)| join(kernel, ".")),
                        ", ",
                    )
                };
                let _ = writeln!(
                    text,
                    "| {arch} | {libc} | {language} {} | {} | {} |",
                    join(&releases, ", "),
                    list(true),
                    list(false)
                );
            }
        }
        let ran = |version: &&String| {
            self.cells.iter().any(|cell| cell.version == **version && cell.verdict != Verdict::NotRun)
        };
        let untested: BTreeSet<_> =
            self.cells.iter().map(|cell| &cell.version).filter(|version| !ran(version)).collect();
        if !untested.is_empty() {
            let _ = writeln!(text, "\nUntested, since no build is to be had: {}.", join(untested, ", "));
        }
        text
    }
}

fn version(kernel: &str) -> Vec<u32> {
    kernel.split('.').map_while(|part| part.parse().ok()).collect()
}

fn join(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}
