//! `beamsight dump`: prints the processes or threads of one VM with their stacks.
//!
//! By default that is an [`overview`]. `--each` and `--process` print [`entries`], and `--json` prints [`json`].

mod entries;
mod json;
mod overview;

use crate::console::{Outcome, say};
use crate::destination::Destination;
use beamsight_engine::dump::{self, Dump, Row};
use beamsight_engine::registry::Registry;
use beamsight_profile::Process;
use std::cmp::Reverse;
use std::io::Write;
use std::path::PathBuf;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The VM's process id
    #[arg(short, long, value_parser = crate::pids::one)]
    pid: u32,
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
    /// Use this offset table in place of the built-in ones
    #[arg(long, value_name = "FILE")]
    offsets: Option<PathBuf>,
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
    let Arguments { pid, each, process, sort, json, lines, offsets } = arguments;
    let select = process.as_deref().map(|typed| move |process: &Process| is_named(process, typed));
    let select = select.as_ref().map(|select| select as &dyn Fn(&Process) -> bool);
    let dump = &dump::of_process(pid, &registry.with_table_file(offsets.as_deref())?, select)?;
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
    Ok(Destination::StandardOutput.write(&write)?)
}

/// Whether `typed` is a process's pid, name, label or initial call, in any of the ways that its language writes those.
fn is_named(process: &Process, typed: &str) -> bool {
    fn bare(text: &str) -> &str {
        let text = text.trim().trim_start_matches("#PID").trim_start_matches([':', '<']).trim_end_matches('>');
        text.trim_matches(['\'', '"']).trim_start_matches("Elixir.")
    }
    let names = [&process.pid, &process.name, &process.label, &process.initial_call];
    // A registry's name is `{REGISTRY,KEY}`.
    let key =
        process.name.as_ref().and_then(|name| Some(name.strip_prefix('{')?.strip_suffix('}')?.split_once(',')?.1));
    // The module of an initial call is written `module:function/1` or `Module.function/1`.
    let module = process.initial_call.as_ref().and_then(|call| Some(call.rsplit_once([':', '.'])?.0));
    names.into_iter().flatten().map(|name| &**name).chain(key).chain(module).any(|name| bare(name) == bare(typed))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_found_as_erlang_and_elixir_write_it() {
        let process =
            |name: &str| Process { pid: Some("<0.84.0>".into()), name: Some(name.into()), ..Process::default() };
        for typed in ["<0.84.0>", "0.84.0", "#PID<0.84.0>", " Shop.Cart ", "Elixir.Shop.Cart", "'Elixir.Shop.Cart'"] {
            assert!(is_named(&process("Shop.Cart"), typed), "{typed}");
        }
        assert!(["my-pool", ":\"my-pool\"", "'my-pool'"].iter().all(|typed| is_named(&process("'my-pool'"), typed)));
        assert!(["0.84", "<0.8.0>", "Cart", ""].iter().all(|typed| !is_named(&process("Shop.Cart"), typed)));
    }
}
