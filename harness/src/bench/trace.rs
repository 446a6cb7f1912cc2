//! The time that each probe takes from its target, beside the same work untraced.

use super::cost::spread;
use crate::beam::node::Node;
use crate::beam::workloads;
use crate::tracing::Tracing;
use anyhow::Result;
use beamsight_offsets::Arch;
use std::path::Path;

const ROUNDS: usize = 5;

/// A part of `costs.erl`, a probe, and the options with which it only counts and with which it reports all.
const PROBES: [(&str, &str, [Option<&str>; 2]); 8] = [
    ("call", "calls costs:called/1", DURATIONS),
    ("native", "calls harness_spin", DURATIONS),
    ("send", "sends", [Some("--min-bytes 1000000"), Some("")]),
    ("copy", "copies", [None, Some("")]),
    ("gc", "gc", DURATIONS),
    ("yield", "schedules", DURATIONS),
    ("syscall", "syscalls getpid", [None, Some("")]),
    ("allocate", "allocations", [None, Some("")]),
];
const DURATIONS: [Option<&str>; 2] = [Some("--min-duration 1h"), Some("--min-duration 0")];

pub fn run(beamsight: &Path) -> Result<()> {
    let mut node = super::node("", &[&format!("natives load {}", workloads::nif(Arch::HOST, true)?.display())])?;
    super::heading(&["Probe", "Untraced", "Under the threshold", "Reported"]);
    for (part, probe, options) in PROBES {
        let mut cells = vec![time(&mut node, part)?];
        for options in options {
            let start = |options| {
                Tracing::start(beamsight, &format!("{probe} {options} --max-overhead none -f folded -o -"), node.pid())
            };
            let tracing = options.map(start).transpose()?;
            cells.push(if tracing.is_some() { time(&mut node, part)? } else { String::new() });
            tracing.map(Tracing::stop).transpose()?;
        }
        println!("| `{probe}` | {} |", cells.join(" | "));
    }
    Ok(())
}

fn time(node: &mut Node, part: &str) -> Result<String> {
    let each = (0..ROUNDS).map(|_| Ok(node.run(&format!("costs {part}"))?.concat().parse::<f64>()? / 1000.0));
    let [median, least, most] = spread(each.collect::<Result<_>>()?);
    Ok(format!("{median:.1} µs ({least:.1} to {most:.1})"))
}
