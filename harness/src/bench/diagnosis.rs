//! How often `diagnose` and `report --base` are right, and what the flight recorder costs.

use super::cost::Cost;
use super::{heading, node, row};
use crate::footprint::Footprint;
use crate::incidents::{FATAL_LEAKS, HEALTHY, INCIDENTS, Incident, check_all};
use crate::serving::Serving;
use crate::supply::host;
use anyhow::{Result, ensure};
use std::path::Path;
use std::time::Duration;
use xshell::{Shell, cmd};

const RUNS: usize = 10;
/// How many VMs that are mostly idle are diagnosed at once.
const AT_ONCE: usize = 5;

/// Each incident and each healthy load, in new VMs and with the default options.
pub fn incidents(beamsight: &Path) -> Result<()> {
    heading(&["Workload", "Runtime", "First finding", "Right"]);
    let mut wrong = 0;
    let mut count = |incident: &Incident, at_once, check: &(dyn Fn() -> Result<()> + Sync)| {
        let errors = check_all(&[(); RUNS], at_once, |()| check());
        let expected = incident.expected.map_or("no warning", |(kind, _)| kind);
        println!("| `{}` | {} | {expected} | {} of {RUNS} |", incident.workload, incident.runtime, RUNS - errors.len());
        errors.iter().take(1).for_each(|(_, error)| eprintln!("{error}"));
        wrong += errors.len();
    };
    for it in INCIDENTS.iter().chain(&HEALTHY) {
        let at_once = match it.expected {
            // A scheduler that spins gives way to any other work.
            Some(("busy-wait", _)) => 1,
            _ if it.is_busy => host::cores(),
            _ => AT_ONCE,
        };
        count(it, at_once, &|| it.check(beamsight, ""));
    }
    FATAL_LEAKS.iter().for_each(|it| count(it, AT_ONCE, &|| it.check_fatal(beamsight)));
    ensure!(wrong == 0, "{wrong} runs were wrong");
    Ok(())
}

/// Recordings of one build, and of one whose requests take a tenth more, each in a new VM.
pub fn differences(beamsight: &Path) -> Result<()> {
    let (shell, folder) = (Shell::new()?, tempfile::tempdir()?);
    let record = |name: &str, tax: u32| {
        let (vm, path) = (node("", &[&format!("trouble requests 1000000 {tax}")])?, folder.path().join(name));
        let pid = vm.pid().to_string();
        host::quietly(cmd!(shell, "{beamsight} record --pid {pid} -d 10s -F 999 -f capture -o {path}")).map(|_| path)
    };
    let (mut found, mut alarms) = (0, 0);
    for _ in 0..RUNS / 2 {
        let (old, same, slower) = (record("old", 1_000_000)?, record("same", 1_000_000)?, record("slower", 1_300_000)?);
        let first_row = |new: &Path| {
            let table = cmd!(shell, "{beamsight} report {new} --base {old} -o /dev/null").quiet().read_stderr()?;
            anyhow::Ok(table.lines().skip_while(|line| !line.ends_with("function")).nth(1).map(String::from))
        };
        found +=
            usize::from(first_row(&slower)?.is_some_and(|row| row.contains('+') && row.ends_with("trouble:tax/1")));
        alarms += usize::from(first_row(&same)?.inspect(|row| eprintln!("{row}")).is_some());
    }
    println!(
        "Of {} pairs each, the regression came first in {found}, and the same build had a change in {alarms}",
        RUNS / 2
    );
    Ok(())
}

/// Two runs of `serve` side by side, of which one has the flight recorder.
pub fn flight_recorder(beamsight: &Path) -> Result<()> {
    heading(&["10,000 processes", "`serve`", "With the flight recorder", "More", "Its peak memory"]);
    for workloads in [&["traffic servers 10000"][..], &["compiling checked", "traffic servers 10000"]] {
        let (vm, folder) = (node("", workloads)?, tempfile::tempdir()?);
        let options = [String::new(), format!("--flight-recorder {} --keep 1m", folder.path().display())];
        let [plain, recording] =
            options.map(|options| Serving::start(beamsight, &format!("--pid {} {options}", vm.pid())));
        let pids = [plain.as_ref(), recording.as_ref()].map(|serving| serving.map_or(0, Serving::pid));
        std::thread::sleep(Duration::from_secs(5));
        let round = |_| {
            let (before, seconds) = ([Cost::of(pids[0])?, Cost::of(pids[1])?], 30);
            std::thread::sleep(Duration::from_secs(seconds));
            let percent =
                |index: usize| anyhow::Ok(100.0 * Cost::of(pids[index])?.since(before[index]).process / seconds as f64);
            Ok([percent(0)?, percent(1)?, percent(1)? - percent(0)?, Footprint::of(pids[1])?.most_resident])
        };
        let rounds = (0..3).map(round).collect::<Result<Vec<_>>>();
        drop((plain?, recording?));
        row(&workloads.join(", "), &rounds?, ["%", "%", "%", " MiB"]);
    }
    Ok(())
}
