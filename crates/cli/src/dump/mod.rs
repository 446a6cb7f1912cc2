//! `beamsight dump`: prints the processes or threads of one VM with their stacks.
//!
//! By default that is an [`overview`]. `--each` and `--process` print [`entries`], and `--json` prints [`json`].

mod entries;
mod json;
mod overview;

use crate::console::{Outcome, say};
use crate::destination::Destination;
use crate::one_vm::{OneVm, Source};
use beamsight_engine::dump::{self, CrashSite, Dump, Row};
use beamsight_engine::registry::Registry;
use beamsight_process::signal_name;
use beamsight_profile::Process;
use std::cmp::Reverse;
use std::io::Write;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    vm: OneVm,
    /// List every process, and do not group those with equal stacks
    #[arg(long)]
    each: bool,
    /// Show this process in full, with its links, monitors and callers. It may be given by its pid, name, label or initial call
    #[arg(long, value_name = "NAME|PID", conflicts_with = "each")]
    process: Option<String>,
    /// What comes first [default: among groups, the busy and the large; among single processes, memory]
    #[arg(long, ignore_case = true)]
    sort: Option<Order>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// In JSON too, append the file and line to each frame
    #[arg(long)]
    lines: bool,
}

// The value of `--sort`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Order {
    /// The most memory
    Memory,
    /// The longest message queue
    Queue,
}

impl Order {
    /// Smaller keys come first.
    fn key(self, memory: Option<u64>, queued: Option<u64>) -> Reverse<[Option<u64>; 2]> {
        Reverse(if self == Self::Memory { [memory, queued] } else { [queued, memory] })
    }
}

/// A dump, with what it takes to print it.
struct Listing<'a> {
    dump: &'a Dump,
    /// The text of each of the dump's frames, by its id.
    labels: Vec<String>,
}

impl Listing<'_> {
    /// Every row. Those that are equal in this `order` stay as the VM has them.
    fn sorted(&self, order: Order) -> impl Iterator<Item = &Row> {
        let rows = &self.dump.rows;
        let mut indices = Vec::from_iter(0..rows.len() as u32);
        indices.sort_unstable_by_key(|&index| {
            let sizes = rows[index as usize].sizes();
            (order.key(sizes.memory, sizes.message_queue_len), index)
        });
        indices.into_iter().map(|index| &rows[index as usize])
    }

    /// The rows of the processes that are in a call to the one with this `id`.
    fn callers(&self, id: u64) -> impl Iterator<Item = &Row> {
        self.dump.rows.iter().filter(move |row| self.dump.rows.callee(row).and_then(|callee| callee.id()) == Some(id))
    }
}

pub(crate) fn run(arguments: Arguments, registry: &Registry) -> Outcome {
    let Arguments { vm, each, process, sort, json, lines } = arguments;
    let select = process.as_deref().map(|typed| move |process: &Process| process.is_named(typed));
    let select = select.as_ref().map(|select| select as &dyn Fn(&Process) -> bool);
    let dump = &match vm.open(registry)? {
        (Source::Pid(pid), registry) => dump::of_process(pid, &registry, select)?,
        (Source::Core(core), registry) => {
            core.notices().iter().for_each(|notice| say(format!("note: {notice}")));
            dump::of_snapshot(*core, &registry, select)?
        }
    };
    for notice in &dump.notices {
        say(format!("note: {notice}"));
    }
    if let Some(typed) = process.as_ref().filter(|_| dump.selected.is_empty()) {
        return Err(not_found(dump, typed).into());
    }
    let listing = &Listing { dump, labels: dump.frames.0.iter().map(|frame| frame.label(lines || !json)).collect() };
    let order = sort.unwrap_or(Order::Memory);
    let write = |out: &mut dyn Write| match (json, each, &process) {
        (true, ..) => json::write(listing, order, out),
        (_, true, _) => entries::write_each(listing, order, out),
        (.., Some(_)) => entries::write_selected(listing, out),
        _ => overview::write(listing, sort, out),
    };
    Ok(Destination::StandardOutput
        .write(&|out| if json { write(out) } else { write_crash(listing, out).and_then(|()| write(out)) })?)
}

/// For a core: the signal, and the whole stack of the thread that caused it.
fn write_crash(listing: &Listing, out: &mut dyn Write) -> std::io::Result<()> {
    let Some(CrashSite { crash, process, stack }) = &listing.dump.crash else { return Ok(()) };
    let mut line = format!("Ended by {}", signal_name(crash.signal));
    line.extend(crash.address.map(|address| format!(" at the address {address:#x}")));
    line += &crash.thread.map_or(", which came from outside".into(), |thread| format!(", in thread {thread}"));
    line.extend(
        process.as_ref().map(|it| format!(", which ran {} {}", it.pid.as_deref().unwrap_or_default(), it.title())),
    );
    writeln!(out, "{line}")?;
    listing.stack_lines(stack).try_for_each(|line| writeln!(out, "{line}"))?;
    writeln!(out)
}

/// The error for a `--process` that names none, with the nearest registered name.
fn not_found(dump: &Dump, typed: &str) -> String {
    let names = dump.rows.iter().filter_map(|row| dump.rows.names(row).name);
    let scored = names.map(|name| (strsim::jaro_winkler(&name, typed), name)).filter(|&(score, _)| score >= 0.8);
    let hint = match scored.max_by(|one, other| one.0.total_cmp(&other.0)) {
        Some((_, nearest)) => format!("did you mean {nearest}?"),
        None => "`--each` lists them all".into(),
    };
    format!("none of the VM's {} is `{}`; {hint}", dump.noun(), beamsight_profile::printable(typed))
}
