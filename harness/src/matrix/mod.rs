//! The matrix: the checks of [`crate::checks`], run cell by cell across kernels, archs, libcs and runtimes.

mod declarations;
mod guest;
pub mod report;
mod run;

pub use declarations::{Cell, Declarations, Kernel, Runtime};
pub use run::prefetch;

use crate::checks::{Fault, Outcome, Verdict};
use crate::supply::programs::{self, Programs};
use crate::supply::{debian, scratch};
use anyhow::{Context, Result, ensure};
use beamsight_offsets::Arch;
use indicatif::{ProgressBar, ProgressStyle};
use report::CellReport;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

/// What the cell runner prints when it starts, and before its outcome.
pub const STARTED_MARK: &str = "beamsight-cell: started";
pub const OUTCOME_MARK: &str = "beamsight-cell: outcome ";
pub const GUEST_JOB: &str = "/cell/job.json";

/// Makes a file or folder of the host's available to a cell under a name, and returns its path there.
pub type Place<'a> = &'a dyn Fn(&Path, &str) -> Result<PathBuf>;

/// The kernel name of cells that boot an image given by hand.
const GIVEN: &str = "given";

#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub full: bool,
    /// A cell is chosen if its name contains any of these. They choose among all cells.
    pub filters: Vec<String>,
    /// Which, from 1, of how many.
    pub shard: Option<(usize, usize)>,
    /// An image or a .deb, to boot in place of the declared kernels.
    pub kernel: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub jobs: usize,
    pub kvm: bool,
    pub timeout: Duration,
    pub fault: Option<Fault>,
    /// Where the consoles are kept.
    pub logs: PathBuf,
    /// Runs that share a terminal show none.
    pub progress_bar: bool,
}

pub fn select(mut cells: Vec<Cell>, selection: &Selection) -> Result<Vec<Cell>> {
    if let Some(path) = &selection.kernel {
        let (image, arch) = given_kernel(path)?;
        cells.retain(|cell| cell.arch == arch && !matches!(cell.kernel, Kernel::Host));
        for cell in &mut cells {
            (cell.kernel, cell.kernel_name) = (Kernel::Image(image.clone()), GIVEN.into());
        }
        let mut seen = std::collections::HashSet::new();
        cells.retain(|cell| seen.insert(cell.name()));
    }
    cells.retain(|cell| match &selection.filters[..] {
        [] => selection.full || cell.default,
        filters => filters.iter().any(|filter| cell.name().contains(filter)),
    });
    ensure!(!cells.is_empty(), "no cell matches: `cargo xtask matrix --full --list` names them all");
    let (shard, shards) = selection.shard.unwrap_or((1, 1));
    Ok(cells.into_iter().skip(shard - 1).step_by(shards).collect())
}

/// The image, and its architecture.
fn given_kernel(path: &Path) -> Result<(PathBuf, Arch)> {
    let read = |path: &Path| std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    let (mut image, mut bytes) = (path.to_owned(), read(path)?);
    if bytes.starts_with(b"!<arch>") {
        let name = format!("kernels/given-{}", crate::supply::digest([&bytes]));
        image = crate::supply::cached(&name, |folder| debian::extract_kernel(path, &folder.join("vmlinuz")))?
            .join("vmlinuz");
        bytes = read(&image)?;
    }
    // The magic numbers of the x86 boot protocol and of an arm64 Image, which may also be gzipped or an EFI program.
    let has = |at: usize, magic: &[u8]| bytes.get(at..).is_some_and(|rest| rest.starts_with(magic));
    let is_arm = has(0x38, b"ARM\x64") || has(0, b"\x1f\x8b") || has(4, b"zimg");
    ensure!(has(0x202, b"HdrS") || is_arm, "{} is neither a kernel image nor a .deb", path.display());
    Ok((image.canonicalize()?, if is_arm { Arch::Aarch64 } else { Arch::X86_64 }))
}

/// Returns a report for each cell, in order.
pub fn run(cells: &[Cell], options: &Options) -> Result<Vec<CellReport>> {
    std::fs::create_dir_all(&options.logs)?;
    let binaries = scratch()?;
    let mut built = BTreeMap::new();
    for arch in Arch::ALL.into_iter().filter(|&arch| cells.iter().any(|cell| cell.arch == arch)) {
        built.insert(arch, programs::build(arch, binaries.path())?);
    }

    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} cells, {elapsed}")?;
    let bar = if options.progress_bar { ProgressBar::new(cells.len() as u64) } else { ProgressBar::hidden() };
    let bar = bar.with_style(style);
    bar.enable_steady_tick(Duration::from_secs(1));
    // Cells that run in real time take turns. The other guests have clocks of their own.
    // The first worker takes real-time cells from the front of the queue. The others take guests from its back, so
    // that they do not wait for the host's lock while guests are left.
    let (mut queue, host) = (Vec::from_iter(cells.iter().enumerate()), Mutex::new(()));
    queue.sort_by_key(|(_, cell)| !cell.runs_in_real_time());
    let (queue, reports) = (Mutex::new(queue.into_iter()), Mutex::new(BTreeMap::new()));
    let next =
        |first: bool| queue.lock().ok().and_then(|mut queue| if first { queue.next() } else { queue.next_back() });
    let work = |first: bool| {
        while let Some((index, cell)) = next(first) {
            let report = run_cell(cell, &built[&cell.arch], options, &host);
            bar.suspend(|| eprint!("{}", report.summary(&options.logs)));
            bar.inc(1);
            reports.lock().map(|mut reports| reports.insert(index, report)).ok();
        }
    };
    std::thread::scope(|scope| (0..options.jobs).for_each(|job| _ = scope.spawn(move || work(job == 0))));
    bar.finish_and_clear();
    Ok(reports.into_inner()?.into_values().collect())
}

fn run_cell(cell: &Cell, programs: &Programs, options: &Options, host: &Mutex<()>) -> CellReport {
    let not_run = |why: String| {
        CellReport::new(cell, Verdict::NotRun, Outcome { error: Some(why), ..Outcome::default() }, Duration::ZERO)
    };
    let on_host = matches!(cell.kernel, Kernel::Host);
    if on_host && cell.arch != Arch::HOST {
        return not_run(format!("the host is {}", Arch::HOST));
    }
    let console = options.logs.join(format!("{}.log", cell.name()));
    let attempt = run::prepare(cell, programs, options).and_then(|prepared| {
        let _turn = cell.runs_in_real_time().then(|| host.lock());
        run::run(cell, prepared, options.timeout, &console)
    });
    attempt.unwrap_or_else(|error| not_run(format!("{error:#}")))
}
