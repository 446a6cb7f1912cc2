//! `beamsight offsets`: infers the offset table of a running VM, and prints it in the form that `--offsets` reads.

use crate::console::{Outcome, say};
use crate::pids;
use beamsight_engine::registry::Registry;
use beamsight_process::LiveProcess;
use beamsight_runtime::InferenceHints;
use std::io::Write;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The VM's process id. It should be busy, or the field for its running process cannot be found
    #[arg(short, long, value_parser = pids::one)]
    pid: u32,
    /// What `process_info(whereis(erts_code_purger), reductions)` says, by which that field is found
    #[arg(long, value_name = "COUNT")]
    purger_reductions: Option<u64>,
    /// What to record as the table's source
    #[arg(long, value_name = "TEXT", default_value = "a running VM")]
    source: String,
}

pub(crate) fn run(Arguments { pid, purger_reductions, source }: Arguments, registry: &Registry) -> Outcome {
    let table = registry.infer_table(&mut LiveProcess::open(pid)?, &InferenceHints { source, purger_reductions })?;
    for notice in &table.notices {
        say(format!("note: {notice}"));
    }
    Ok(std::io::stdout().write_all(table.json.as_bytes())?)
}
