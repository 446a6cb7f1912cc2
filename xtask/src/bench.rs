//! `cargo xtask bench`: the command line of the benchmarks in `harness/src/bench/`.

use anyhow::Result;
use beamsight_harness::supply::{host, root};
use beamsight_harness::{bench, endurance};
use clap::ValueEnum;
use std::path::PathBuf;
use std::time::Duration;
use xshell::cmd;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Benchmark {
    /// The eBPF time of a sample, beside a floor
    Sample,
    /// A whole recording, beside perf's
    Recording,
    /// `serve` after a minute of scrapes, beside the floor and on a restless node
    Steady,
    /// `serve`, on usual and on large VMs
    Scale,
    /// The target's slowdown, beside perf and tprof
    Slowdown,
    /// A Ruby sample, beside rbspy's
    Ruby,
    /// For how long the ptrace sampler stops a busy thread, beside rbspy
    Stopped,
    /// Each probe of `trace`
    Trace,
    /// `record --wall` and `dump`, beside `process_info`
    Wall,
    /// `memory`, beside recon and on large VMs
    Memory,
    /// `serve`, with and without the flight recorder
    Flight,
    /// The throughput that each probe leaves to its worst case. It fails below 85%
    Budget,
    /// The walk, naming and table building, with criterion
    Parts,
    /// 1,000 attaches, which must leave nothing behind. Only by name
    Attaches,
    /// 1,000 attaches with ptrace, to a node that does I/O and takes signals. Only by name
    Pauses,
    /// 1,000 runs of `memory` on a VM that frees everything at once. Only by name
    Turnover,
    /// `diagnose`, ten times on each staged incident and each healthy load. Only by name
    Incidents,
    /// `report --base`, on a staged regression and on one build twice. Only by name
    Differences,
    /// 30 minutes of `serve`, which must not grow. Only by name
    Soak,
}

#[derive(clap::Args)]
pub struct Arguments {
    /// Run only these
    benchmarks: Vec<Benchmark>,
    /// Measure this profiler, and not a new release build. It takes root
    #[arg(long, value_name = "FILE")]
    profiler: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (shell, mut chosen) = (crate::shell()?, arguments.benchmarks.clone());
    if chosen.is_empty() {
        chosen.extend(Benchmark::value_variants().iter().take_while(|&&it| it != Benchmark::Attaches));
    }
    chosen.into_iter().try_for_each(|benchmark| match (benchmark, &arguments.profiler) {
        (Benchmark::Parts, _) => Ok(cmd!(shell, "cargo bench --locked -p beamsight-harness --bench parts").run()?),
        (Benchmark::Sample, Some(profiler)) => bench::sample::run(profiler),
        (Benchmark::Recording, Some(profiler)) => bench::recording::run(profiler),
        (Benchmark::Steady, Some(profiler)) => bench::steady::run(profiler),
        (Benchmark::Scale, Some(profiler)) => bench::scale::run(profiler),
        (Benchmark::Slowdown, Some(profiler)) => bench::slowdown::run(profiler),
        (Benchmark::Ruby, Some(profiler)) => bench::ruby::run(profiler),
        (Benchmark::Stopped, Some(profiler)) => bench::stopped::run(profiler),
        (Benchmark::Pauses, Some(profiler)) => endurance::pauses::run(profiler, 1000),
        (Benchmark::Trace, Some(profiler)) => bench::trace::run(profiler),
        (Benchmark::Wall, Some(profiler)) => bench::wall::run(profiler),
        (Benchmark::Memory, Some(profiler)) => bench::memory::run(profiler),
        (Benchmark::Flight, Some(profiler)) => bench::diagnosis::flight_recorder(profiler),
        (Benchmark::Incidents, Some(profiler)) => bench::diagnosis::incidents(profiler),
        (Benchmark::Differences, Some(profiler)) => bench::diagnosis::differences(profiler),
        (Benchmark::Budget, Some(profiler)) => bench::budget::run(profiler),
        (Benchmark::Attaches, Some(profiler)) => endurance::attaches::run(profiler, 1000),
        (Benchmark::Turnover, Some(profiler)) => bench::memory::under_churn(profiler),
        (Benchmark::Soak, Some(profiler)) => endurance::soak::run(profiler, Duration::from_secs(30 * 60)),
        (_, None) => {
            if matches!(benchmark, Benchmark::Sample | Benchmark::Steady) {
                crate::ebpf::cargo(&["build"], &[])?;
            }
            let (sudo, own, profiler) = (host::sudo(), std::env::current_exe()?, crate::release_binary()?);
            let (name, cache, path) = (format!("{benchmark:?}").to_lowercase(), root(), std::env::var("PATH")?);
            let command =
                cmd!(shell, "{sudo} env BEAMSIGHT_CACHE={cache} PATH={path} {own} bench {name} --profiler {profiler}");
            Ok(command.quiet().run()?)
        }
    })
}
