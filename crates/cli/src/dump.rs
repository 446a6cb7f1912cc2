//! `beamsight dump`: prints every process or thread of one VM with its stack, as text or as JSON.

use crate::console::{Outcome, say};
use crate::destination::Destination;
use beamsight_engine::dump::{self, Dump, Row};
use beamsight_engine::registry::Registry;
use beamsight_profile::{FrameId, Process};
use beamsight_runtime::GvlUse;
use indicatif::HumanBytes;
use serde::Serialize;
use std::collections::HashMap;
use std::io::{self, Write};
use std::path::PathBuf;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The VM's process id
    #[arg(short, long, value_parser = crate::pids::one)]
    pid: u32,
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

/// The output of `--json`.
#[derive(Serialize)]
struct Document<'a> {
    os_pid: u32,
    runtime: &'a str,
    node: &'a Option<String>,
    processes: Vec<Entry<'a>>,
}

/// One Erlang process or Ruby thread in a [`Document`].
#[derive(Serialize)]
struct Entry<'a> {
    #[serde(flatten)]
    process: &'a Process,
    state: &'a str,
    message_queue_len: Option<u64>,
    memory: Option<u64>,
    memory_is_estimate: bool,
    /// `holds` or `waits`, for a Ruby thread that does either.
    #[serde(skip_serializing_if = "Option::is_none")]
    gvl: Option<&'static str>,
    /// For a thread that waits, the thread that holds the GVL.
    #[serde(skip_serializing_if = "Option::is_none")]
    gvl_holder: Option<&'a Process>,
    stack: Vec<&'a str>,
}

/// The Ruby threads that hold a GVL for which another thread waits, by pid. `None` is a holder that is not in the dump.
struct GvlHolders<'a>(HashMap<&'a str, Option<&'a Process>>);

impl<'a> GvlHolders<'a> {
    fn new(dump: &'a Dump) -> Self {
        let mut holders = HashMap::from_iter(dump.rows.iter().filter_map(Self::awaited).map(|pid| (pid, None)));
        for Row { process, .. } in &dump.rows {
            if let Some(holder) = process.pid.as_deref().and_then(|pid| holders.get_mut(pid)) {
                *holder = Some(process);
            }
        }
        Self(holders)
    }

    /// The pid of the thread that holds the GVL for which `row` waits.
    fn awaited(row: &Row) -> Option<&str> {
        if let Some(GvlUse::Waits(pid)) = &row.gvl { pid.as_deref() } else { None }
    }

    /// The thread for which `row` waits.
    fn blocking(&self, row: &Row) -> Option<&'a Process> {
        *self.0.get(Self::awaited(row)?)?
    }
}

/// A process's pid, name and label, as far as it has them.
fn names(process: &Process) -> String {
    Vec::from_iter([&process.pid, &process.name, &process.label].into_iter().flatten().map(|name| &**name)).join(" ")
}

pub(crate) fn run(Arguments { pid, json, lines, offsets }: Arguments, registry: &Registry) -> Outcome {
    let dump = dump::of_process(pid, &registry.with_table_file(offsets.as_deref())?)?;
    for notice in &dump.notices {
        say(format!("note: {notice}"));
    }
    let labels: Vec<String> = dump.frames.0.iter().map(|frame| frame.label(lines || !json)).collect();
    let write = if json { write_json } else { write_text };
    Ok(Destination::StandardOutput.write(&|out| write(&dump, &labels, out))?)
}

/// `labels` has the text of each of the dump's frames, by its id.
fn write_json(dump: &Dump, labels: &[String], out: &mut dyn Write) -> io::Result<()> {
    let holders = GvlHolders::new(dump);
    let processes = dump.rows.iter().map(|row @ Row { process, status, gvl, stack, .. }| Entry {
        process,
        state: status.state,
        message_queue_len: status.message_queue_len,
        memory: status.memory,
        memory_is_estimate: status.memory_is_estimate,
        gvl: gvl.as_ref().map(|gvl| if matches!(gvl, GvlUse::Holds) { "holds" } else { "waits" }),
        gvl_holder: holders.blocking(row),
        stack: stack.iter().map(|frame| &*labels[frame.0 as usize]).collect(),
    });
    let vm = &dump.os_process;
    let document = Document { os_pid: vm.pid, runtime: &vm.runtime, node: &vm.node, processes: processes.collect() };
    // Small writes through `dyn` would take longer than reading the VM did.
    out.write_all(&serde_json::to_vec(&document)?)?;
    writeln!(out)
}

fn write_text(dump: &Dump, labels: &[String], out: &mut dyn Write) -> io::Result<()> {
    let vm = &dump.os_process;
    writeln!(out, "{} ({}): {} {}", vm.runtime, vm.details(), dump.rows.len(), dump.heading)?;
    let holders = GvlHolders::new(dump);
    for row @ Row { process, status, stack, .. } in &dump.rows {
        write!(out, "\n{}: {}", names(process), status.state)?;
        let about = if status.memory_is_estimate { "about " } else { "" };
        if let Some(bytes) = status.memory {
            write!(out, ", {about}{}", HumanBytes(bytes))?;
        }
        if let Some(count) = status.message_queue_len {
            write!(out, ", {count} queued")?;
        }
        if let Some(call) = &process.initial_call {
            write!(out, ", started as {call}")?;
        }
        match (&row.gvl, holders.blocking(row)) {
            (Some(GvlUse::Holds), _) => writeln!(out, ", holds the GVL"),
            (Some(_), Some(holder)) => writeln!(out, ", waits for the GVL, held by {}", names(holder)),
            (Some(_), None) => writeln!(out, ", waits for the GVL"),
            (None, _) => writeln!(out),
        }?;
        // Leaf first, with one line for each run of a recursive frame.
        for run in stack.chunk_by(FrameId::eq).rev() {
            let repeats = if run.len() > 1 { format!(", {} times", run.len()) } else { String::new() };
            writeln!(out, "    {}{repeats}", labels[run[0].0 as usize])?;
        }
    }
    Ok(())
}
