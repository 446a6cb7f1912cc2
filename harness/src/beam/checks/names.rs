//! Names: against the VM's own perf map, and against what the shell prints.

use super::{Check, Fault, Job, Session};
use crate::beam::node::Node;
use crate::checks::recording::{fold, progress};
use crate::inspector::Inspector;
use anyhow::{Context, Result};
use beamsight_offsets::Field;
use beamsight_profile::View;

/// Only this VM has a flag. It also makes the code memory anonymous.
pub(super) fn against_perf_map(job: &Job) -> Result<Check> {
    progress("starting a VM with a perf map");
    let mut node =
        Node::start(&job.vm.erlang, &job.workloads, &["+JPperf", "map", "-mode", "minimal"].map(String::from))?;
    node.run(if job.emulated { "odd_names" } else { "loaded compiler stdlib" })?;
    node.run("")?;
    let mut inspector = Inspector::attach(node.pid(), None)?;
    if job.fault == Some(Fault::WrongOffset) {
        inspector.shift_offset(Field::HeaderFunctions, 8)?;
    }

    // The VM writes atoms in Latin-1 where it can, and does not escape all that the shell does.
    let map = std::fs::read(node.perf_map()).context("cannot read the perf map")?;
    let (mut good, mut total, mut wrong) = (0, 0, Vec::new());
    for (start, size, name) in String::from_utf8_lossy(&map).lines().filter_map(entry) {
        if !name.is_ascii() || name.contains('\\') {
            continue;
        }
        for address in [start, start + size - 1] {
            let ours = inspector.frame_at(address).map(|frame| frame.name);
            total += 1;
            if ours.as_deref().map(unquoted) == Some(unquoted(name)) {
                good += 1;
            } else if wrong.len() < 5 {
                wrong.push(format!("{address:#x} is in {name}, not {ours:?}"));
            }
        }
    }
    Ok(Check::ratio("names against the perf map", good, total, 1.0, wrong))
}

/// The entry for a function or its prologue, if `line` is one. The JIT's own stubs are in no module.
fn entry(line: &str) -> Option<(u64, u64, &str)> {
    let mut fields = line.splitn(3, ' ');
    let mut number = || u64::from_str_radix(fields.next()?.trim_start_matches("0x"), 16).ok();
    let (start, size) = (number()?, number()?);
    let name = fields.next()?.trim_start_matches('$').trim_end_matches("-CodeInfoPrologue");
    let stubs_of_24 = [
        "exit/0",
        "continue_exit/0",
        "return_trace/0",
        "return_to_trace/0",
        "return_time_trace/0",
        "exception_trace/0",
        "apply/3",
    ];
    let is_stub = name.starts_with("erts_beamasm:")
        || name.strip_prefix("erts_internal:").is_some_and(|name| stubs_of_24.contains(&name));
    (size > 0 && name.rsplit_once('/')?.1.parse::<u8>().is_ok() && !is_stub).then_some((start, size, name))
}

/// The VM and the shell differ on which atoms need quotes.
fn unquoted(name: &str) -> String {
    name.replace('\'', "")
}

pub(super) fn odd(session: &mut Session) -> Result<Vec<Check>> {
    let mut printed: Vec<String> = session.run("odd_names")?.iter().map(|name| name.replace(';', "\\x{3B}")).collect();
    printed.sort();
    let own = fold(&session.profile(150)?, View::default())?.filter(|stack| !stack.is_overhead());
    Ok(vec![Check::share("names as the shell prints them", &own, 0.99, |stack| {
        let mut frames = stack.erlang();
        frames.sort();
        frames.len() == 5 && frames == printed
    })])
}
