//! Staged incidents and healthy loads, each with what `beamsight diagnose` must say of it.

use crate::beam::workloads;
use crate::cgroup::Cgroup;
use crate::driven::Node;
use crate::matrix::{Declarations, Runtime};
use crate::serving::Serving;
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub struct Incident {
    pub runtime: &'static str,
    pub flags: &'static str,
    pub workload: &'static str,
    /// The quota of its cgroup.
    pub cores: Option<f64>,
    /// The kind of the first finding, and a part of its subject. `None` for a healthy load, which must raise no warning.
    pub expected: Option<(&'static str, &'static str)>,
    /// Whether it takes most of a core.
    pub is_busy: bool,
}

const fn healthy(runtime: &'static str, workload: &'static str) -> Incident {
    Incident { runtime, flags: "", workload, cores: None, expected: None, is_busy: false }
}

const fn staged(runtime: &'static str, workload: &'static str, kind: &'static str, subject: &'static str) -> Incident {
    Incident { expected: Some((kind, subject)), ..healthy(runtime, workload) }
}

const fn busy(incident: Incident) -> Incident {
    Incident { is_busy: true, ..incident }
}

pub const INCIDENTS: [Incident; 21] = [
    staged("stripped-29", "trouble deadlock", "deadlock", "culprit"),
    staged("conda-27", "trouble bottleneck", "bottleneck", "culprit"),
    staged("debian-25", "trouble mailbox 200", "mailbox", "culprit"),
    staged("stripped-28", "trouble binaries 20000", "binary-growth", "culprit"),
    staged("stripped-26", "trouble table 10000", "ets-growth", "sessions"),
    staged("conda-24", "trouble heap", "heap-growth", "culprit"),
    staged("conda-27", "trouble atoms", "atom-growth", "tenant_*"),
    staged("stripped-29", "trouble processes", "process-growth", "leaks:forgotten/0"),
    staged("stripped-28", "trouble files", "port-growth", "open files"),
    staged("conda-27", "trouble malloc", "memory-growth", "malloc"),
    Incident { flags: "+P 2048", ..staged("stripped-26", "trouble limit", "limit", "processes") },
    staged("conda-27", "trouble fragmentation", "fragmentation", "binary_alloc"),
    staged("stripped-29", "trouble blocking", "long-schedule", "culprit"),
    Incident { cores: Some(0.2), ..staged("debian-25", "trouble jobs 2", "cpu-throttled", "CPU quota") },
    Incident { cores: Some(0.2), ..staged("ruby-34", "trouble busy", "cpu-throttled", "CPU quota") },
    busy(staged("conda-27", "trouble hogging", "long-schedule", "culprit")),
    busy(staged("stripped-28", "trouble collections", "gc-pressure", "culprit")),
    busy(Incident { flags: "+S 1", ..staged("stripped-29", "trouble jobs 100", "run-queue", "trouble:job/0") }),
    busy(staged("ruby-40", "trouble lock", "bottleneck", "GVL, held by culprit")),
    busy(staged("ruby-debian-31", "trouble collections", "gc-pressure", "culprit")),
    busy(Incident {
        // The scheduler that polls for I/O sleeps there, and does not spin.
        flags: "+S 1 +sbwt very_long +IOs false",
        ..staged("conda-27", "trouble trickle", "busy-wait", "schedulers")
    }),
];

pub const HEALTHY: [Incident; 5] = [
    healthy("stripped-29", "trouble healthy"),
    healthy("ruby-34", "trouble healthy"),
    healthy("conda-27", "trouble warming 20"),
    // It must be full in time. On a shared machine a scheduler that spins, and so yields, gets its timers late.
    Incident { flags: "+sbwt none", ..healthy("stripped-28", "trouble filling 7") },
    busy(healthy("conda-27", "compiling")),
];

/// The holders that grow until the kernel kills their VM, and the kind of each one's finding.
pub const FATAL_LEAKS: [Incident; 3] = [
    staged("stripped-29", "trouble mailbox 50000", "mailbox", "culprit"),
    staged("debian-25", "trouble table 500000", "ets-growth", "sessions"),
    staged("conda-27", "trouble binaries 500000", "binary-growth", "culprit"),
];
const FATAL_BYTES: u64 = 150 << 20;

/// A VM of a declared runtime that has no workload yet. An Erlang VM has its NIFs loaded.
pub fn start(runtime: &str, flags: &str) -> Result<Node> {
    let flags = Vec::from_iter(flags.split_whitespace().map(String::from));
    match Declarations::of_repository()?.runtimes.remove(runtime).context("no such runtime")? {
        Runtime::Ruby(ruby) => ruby.on_host()?.start(&crate::ruby::workloads()?, &flags),
        Runtime::Beam(erlang) => {
            let mut node = Node::start(&erlang.on_host()?, &erlang.workloads()?, &flags)?;
            node.run(&format!("natives load {}", workloads::nif(beamsight_offsets::Arch::HOST, true)?.display()))?;
            Ok(node)
        }
    }
}

/// What `beamsight diagnose --json` prints, with these arguments.
pub fn diagnose(beamsight: &Path, arguments: &str) -> Result<Value> {
    let output = Command::new(beamsight).args(["diagnose", "--json"]).args(arguments.split_whitespace()).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    ensure!(!String::from_utf8_lossy(&output.stdout).contains("hunter2"), "it has printed a user's data");
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn is_finding(finding: &Value, (kind, subject): (&str, &str)) -> bool {
    finding["kind"] == kind && finding["subject"].as_str().is_some_and(|own| own.contains(subject))
}

impl Incident {
    /// Stages it in a new VM, and fails unless `diagnose` with these `options` says what it must.
    pub fn check(&self, beamsight: &Path, options: &str) -> Result<()> {
        let mut node = start(self.runtime, self.flags)?;
        let cgroup = self.cores.map(|cores| Cgroup::with_cores(node.pid(), cores)).transpose()?;
        let diagnosis =
            node.run(self.workload).and_then(|_| diagnose(beamsight, &format!("--pid {} {options}", node.pid())));
        drop((node, cgroup));
        let findings = &diagnosis?["findings"];
        let is_right = match self.expected {
            Some(expected) => is_finding(&findings[0], expected),
            None => findings.as_array().is_some_and(|all| all.iter().all(|finding| finding["severity"] == "note")),
        };
        ensure!(is_right, "`{}` on {} gave {findings:#}", self.workload, self.runtime);
        Ok(())
    }

    /// Lets it run into a limit on memory under a flight recorder, and fails unless the capture names the holder.
    pub fn check_fatal(&self, beamsight: &Path) -> Result<()> {
        let (mut node, folder) = (start(self.runtime, self.flags)?, tempfile::tempdir()?);
        let cgroup = Cgroup::with_memory(node.pid(), FATAL_BYTES)?;
        let serving =
            Serving::start(beamsight, &format!("--pid {} --flight-recorder {}", node.pid(), folder.path().display()));
        let capture = serving.and_then(|_serving| {
            // A VM is recorded from when it is a second old.
            std::thread::sleep(Duration::from_secs(1));
            node.run(self.workload)?;
            wait_for_capture(folder.path(), "-oom.beamsight")
        });
        drop((node, cgroup));
        let (findings, expected) =
            (&diagnose(beamsight, &capture?.display().to_string())?["findings"], self.expected.context("no leak")?);
        ensure!(
            is_finding(&findings[0], ("exit", expected.1)) && is_finding(&findings[1], expected),
            "`{}` gave {findings:#}",
            self.workload
        );
        Ok(())
    }
}

/// The first file in `folder` whose name has this `ending`.
pub fn wait_for_capture(folder: &Path, ending: &str) -> Result<PathBuf> {
    let start = Instant::now();
    loop {
        let paths = xshell::Shell::new()?.read_dir(folder)?;
        if let Some(path) = paths.iter().find(|path| path.to_string_lossy().ends_with(ending)) {
            return Ok(path.clone());
        }
        ensure!(start.elapsed() < Duration::from_secs(60), "no capture ends in {ending}: {paths:?}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Calls `check` with each of `items`, this many at a time, and returns the errors with their items' indices.
pub fn check_all<T: Sync>(
    items: &[T],
    at_once: usize,
    check: impl Fn(&T) -> Result<()> + Sync,
) -> Vec<(usize, String)> {
    let queue = std::sync::Mutex::new(items.iter().enumerate());
    let work = || {
        let taken = std::iter::from_fn(|| queue.lock().ok()?.next());
        Vec::from_iter(taken.filter_map(|(index, item)| Some((index, format!("{:#}", check(item).err()?)))))
    };
    std::thread::scope(|scope| {
        let workers = Vec::from_iter((0..at_once).map(|_| scope.spawn(work)));
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
