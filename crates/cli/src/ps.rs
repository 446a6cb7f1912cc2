//! `beamsight ps`: the VMs in sight.

use crate::console::{Outcome, say};
use crate::destination::Destination;
use beamsight_engine::listing::{ListedVm, running_vms};
use beamsight_engine::registry::Registry;
use beamsight_process::Target;
use beamsight_profile::printable;
use indicatif::HumanBytes;
use serde::Serialize;
use std::path::PathBuf;
use std::time::Duration;

/// How long CPU time is measured for.
const CPU_WINDOW: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Use this offset table in place of the built-in ones
    #[arg(long, value_name = "FILE")]
    offsets: Option<PathBuf>,
}

/// Its fields are those of `--json`.
#[derive(Serialize)]
struct Row {
    os_pid: u32,
    name: String,
    runtime: String,
    node: Option<String>,
    container: Option<String>,
    pod: Option<String>,
    /// In cores.
    cpu: Option<f64>,
    rss: Option<u64>,
    can_profile: bool,
    error: Option<String>,
}

impl Row {
    fn of(vm: &ListedVm) -> Self {
        let process = vm.process.as_ref();
        Self {
            os_pid: vm.pid,
            name: vm.name.clone(),
            runtime: vm.runtime.clone(),
            node: vm.node.clone(),
            container: process.and_then(Target::container),
            pod: process.and_then(|process| process.placement().pod).map(|pod| printable(&pod.name)),
            cpu: vm.cores(),
            rss: process.and_then(|process| process.usage()).map(|(resident, _)| resident),
            can_profile: vm.refusal.is_none(),
            error: vm.refusal.as_ref().map(|error| printable(&error.to_string())),
        }
    }
}

pub(crate) fn run(Arguments { json, offsets }: Arguments, registry: &Registry) -> Outcome {
    crate::open_files::raise_open_file_limit();
    let vms = running_vms(&registry.with_table_file(offsets.as_deref())?);
    if vms.is_empty() && !json {
        say(none_found(registry));
        return Ok(());
    }
    let text = if json { serde_json::json!({ "vms": measure(&vms) }).to_string() } else { table(&vms).join("\n") };
    Ok(Destination::StandardOutput.write(&|out| writeln!(out, "{text}"))?)
}

fn measure(vms: &[ListedVm]) -> Vec<Row> {
    std::thread::sleep(if vms.is_empty() { Duration::ZERO } else { CPU_WINDOW });
    vms.iter().map(Row::of).collect()
}

/// A line of titles, and a line for each VM. A column that no VM has a value for is left out.
pub(crate) fn table(vms: &[ListedVm]) -> Vec<String> {
    const TITLES: [&str; 9] = ["PID", "NODE", "RUNTIME", "PROGRAM", "CONTAINER", "POD", "CPU", "MEMORY", "CAN PROFILE"];
    let cells = |row: Row| {
        [
            Some(row.os_pid.to_string()),
            row.node,
            Some(row.runtime),
            Some(row.name),
            row.container,
            row.pod,
            row.cpu.map(|cores| format!("{:.0}%", 100.0 * cores)),
            row.rss.map(|bytes| HumanBytes(bytes).to_string()),
            Some(row.error.map_or("yes".into(), |why| format!("no: {why}"))),
        ]
    };
    let rows = Vec::from_iter(measure(vms).into_iter().map(cells));
    let mut lines = vec![String::new(); rows.len() + 1];
    for (column, title) in TITLES.into_iter().enumerate().filter(|&(at, _)| rows.iter().any(|row| row[at].is_some())) {
        let texts = [title].into_iter().chain(rows.iter().map(|row| row[column].as_deref().unwrap_or("-")));
        let width = texts.clone().map(|text| text.chars().count()).max().unwrap_or(0);
        lines.iter_mut().zip(texts).for_each(|(line, text)| *line += &format!("{text:width$}  "));
    }
    lines.iter().map(|line| line.trim_end().into()).collect()
}

pub(crate) fn none_found(registry: &Registry) -> String {
    let kinds = Vec::from_iter(registry.infos().map(|info| info.name)).join(" or ");
    format!("no {kinds} is in sight. In a container, beamsight must share the PID namespace of the VM or of the host")
}
