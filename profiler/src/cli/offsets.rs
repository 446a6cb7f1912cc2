//! `beamsight offsets`

use super::{Outcome, pids, say};
use crate::beam::{self, Hints, Tables};
use crate::runtime::{glance_at_process, patiently};
use crate::target::Target;
use beamsight_unwinder::Runtime;
use std::io::Write;

#[derive(clap::Args)]
pub(super) struct Arguments {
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

pub(super) fn run(arguments: Arguments) -> Outcome {
    let hints = Hints { purger_reductions: arguments.purger_reductions };
    let mut target = Target::open(arguments.pid)?;
    if glance_at_process(target.pid) == Some(Runtime::Ruby) {
        return Err(
            "only an Erlang VM's offsets can be inferred: for a Ruby, use `cargo xtask offsets --ruby PATH/TO/ruby`"
                .into(),
        );
    }
    let vm = patiently(&mut target, |target| beam::try_attach(target, &Tables::Infer, hints))?;
    // The first only says that inference took place.
    vm.notices.iter().skip(1).for_each(|notice| say(format!("note: {notice}")));
    Ok(std::io::stdout().write_all(vm.inferred_table(arguments.source).to_json().as_bytes())?)
}
