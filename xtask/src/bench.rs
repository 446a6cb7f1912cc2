//! `cargo xtask bench`

use anyhow::Result;
use beamsight_harness::supply::{host, root};
use std::path::PathBuf;
use xshell::cmd;

#[derive(clap::Args)]
pub struct Arguments {
    /// Measure this profiler, and not a new release build. It takes root
    #[arg(long, value_name = "FILE")]
    profiler: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    if let Some(profiler) = &arguments.profiler {
        return beamsight_harness::bench::ruby::run(profiler);
    }
    let (shell, sudo, own, profiler) =
        (crate::shell()?, host::sudo(), std::env::current_exe()?, crate::release_binary()?);
    let (cache, path) = (root(), std::env::var("PATH")?);
    Ok(cmd!(shell, "{sudo} env BEAMSIGHT_CACHE={cache} PATH={path} {own} bench --profiler {profiler}").quiet().run()?)
}
