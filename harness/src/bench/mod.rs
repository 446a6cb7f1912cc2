//! Benchmarks. Each prints tables in Markdown, where a figure stands beside a peer's from the same run. All need root.

pub mod budget;
mod cost;
pub mod diagnosis;
mod floor;
pub mod memory;
pub mod recording;
pub mod ruby;
pub mod sample;
pub mod scale;
pub mod slowdown;
pub mod stages;
pub mod steady;
pub mod stopped;
pub mod trace;
pub mod wall;

use crate::beam::node::{Erlang, Node};
use crate::beam::workloads;
use crate::supply::conda;
use anyhow::Result;

/// A stock OTP 27 that has run these workloads, and is running the last.
pub fn node(flags: &str, workloads: &[&str]) -> Result<Node> {
    let erlang = Erlang(conda::environment(&["erlang=27.3.4"])?.join("lib/erlang"));
    let flags = Vec::from_iter(flags.split_whitespace().map(String::from));
    let mut node = Node::start(&erlang, &workloads::compiled(&erlang)?, &flags)?;
    workloads.iter().try_for_each(|workload| node.run(workload).map(drop))?;
    Ok(node)
}

fn heading(columns: &[&str]) {
    println!("\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

/// For each column the median of the rounds, and their range.
fn row<const N: usize>(name: &str, rounds: &[[f64; N]], units: [&str; N]) {
    let cell = |(column, unit): (usize, &str)| {
        let [median, least, most] = cost::spread(rounds.iter().map(|round| round[column]).collect());
        let digits = [100.0, 1.0, 0.1].iter().filter(|&&limit| median.abs() < limit).count();
        format!("{median:.digits$}{unit} ({least:.digits$} to {most:.digits$})")
    };
    println!("| {name} | {} |", Vec::from_iter(units.into_iter().enumerate().map(cell)).join(" | "));
}
