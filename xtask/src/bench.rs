//! `cargo xtask bench`

use anyhow::Result;
use beamsight_harness::bench;
use beamsight_harness::supply::{host, root};
use clap::ValueEnum;
use std::path::PathBuf;
use xshell::cmd;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Benchmark {
    Ruby,
    Trace,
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
    if let Some(profiler) = &arguments.profiler {
        let chosen = if arguments.benchmarks.is_empty() { Benchmark::value_variants() } else { &arguments.benchmarks };
        return chosen.iter().try_for_each(|benchmark| match benchmark {
            Benchmark::Ruby => bench::ruby::run(profiler),
            Benchmark::Trace => bench::trace::run(profiler),
        });
    }
    let (shell, sudo, own, profiler) =
        (crate::shell()?, host::sudo(), std::env::current_exe()?, crate::release_binary()?);
    let chosen = arguments.benchmarks.iter().map(|benchmark| format!("{benchmark:?}").to_lowercase());
    let (cache, path) = (root(), std::env::var("PATH")?);
    Ok(cmd!(shell, "{sudo} env BEAMSIGHT_CACHE={cache} PATH={path} {own} bench {chosen...} --profiler {profiler}")
        .quiet()
        .run()?)
}
