//! Runs `memory` again and again on the workload `turnover`, which frees everything as fast as it makes it.

use crate::beam::node::Node;
use anyhow::{Result, ensure};
use serde_json::Value;
use std::path::Path;
use std::process::Command;

/// The workload's secrets.
const SECRETS: [&str; 3] = ["hunter", "8675309", "104, 117, 110"];
/// Nothing that the workload makes comes near these: the bytes of any process, table or shape, and any count.
const MOST_BYTES: u64 = 64 << 20;
const MOST_ITEMS: u64 = 20_000;
/// The shapes of the messages that each of its named processes gets.
const SHAPES: [(&str, [&str; 2]); 2] = [
    ("sink", ["{sink, _, {_, _, _, _, #{...}}}", "{batch, _}"]),
    ("slow", ["{slow, _, {_, _, _, _, #{...}}}", "{batch, _}"]),
];

/// Fails on a crash, a hang, an absurd figure, a message in the wrong mailbox, or a secret in any output. Returns how many of the
/// runs had something missing, and how many had shapes.
pub fn survey_repeatedly(beamsight: &Path, node: &Node, runs: usize) -> Result<[usize; 2]> {
    let mut counts = [0; 2];
    for run in 0..runs {
        let options = ["--json", "--json", "--json", "--top=1000", "--output=- --format=folded"][run % 5];
        let mut command = Command::new("timeout");
        command
            .arg("30")
            .arg(beamsight)
            .args(["memory", "-v", &format!("--pid={}", node.pid())])
            .args(options.split(' '));
        let output = command.output()?;
        let (printed, logged) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
        ensure!(output.status.success(), "run {run} ended with {}: {logged}", output.status);
        // A figure may have those digits by chance, but only among others.
        let words =
            printed.split(|it: char| !it.is_alphanumeric()).chain(logged.split(|it: char| !it.is_alphanumeric()));
        let has_secret =
            words.clone().any(|word| word.contains(SECRETS[0]) || word == SECRETS[1]) || printed.contains(SECRETS[2]);
        ensure!(!has_secret, "run {run} has a secret: {printed}");
        if options == "--json" {
            let survey: Value = serde_json::from_str(&printed)?;
            check(&survey)?;
            counts[0] += usize::from(!survey["missing"][0].is_null());
            counts[1] += usize::from(!survey["mailboxes"][0]["shapes"][0].is_null());
        }
    }
    Ok(counts)
}

fn check(survey: &Value) -> Result<()> {
    let rows = |value: &'_ Value| value.as_array().cloned().unwrap_or_default();
    let shapes = rows(&survey["mailboxes"]).into_iter().flat_map(|mailbox| rows(&mailbox["shapes"]));
    let lists = ["processes", "groups", "ets", "mailboxes"].into_iter().flat_map(|list| rows(&survey[list]));
    for row in lists.chain(shapes) {
        for (field, figure) in
            row.as_object().into_iter().flatten().filter_map(|(field, it)| Some((field, it.as_u64()?)))
        {
            let is_count = ["count", "size", "length", "message_queue_len", "binary_references"].contains(&&**field);
            ensure!(figure <= if is_count { MOST_ITEMS } else { MOST_BYTES }, "{field} is absurd in {row}");
        }
    }
    for (name, allowed) in SHAPES {
        let own = rows(&survey["mailboxes"]).into_iter().filter(|mailbox| mailbox["name"] == name);
        for shape in own.flat_map(|mailbox| rows(&mailbox["shapes"])) {
            ensure!(allowed.iter().any(|allowed| shape["shape"] == *allowed), "{name} never gets {shape}");
        }
    }
    let rss = survey["rss"].as_i64().unwrap_or(0);
    let parts =
        Vec::from_iter(rows(&survey["resident"]).iter().map(|part| part["bytes"].as_i64().unwrap_or(i64::MAX / 16)));
    ensure!(
        parts.iter().sum::<i64>() == rss && parts.iter().all(|part| part.abs() <= rss),
        "{rss}: {}",
        survey["resident"]
    );
    ensure!(survey["classes"]["total"].as_i64().is_some_and(|total| total < 2 * rss), "{}", survey["missing"]);
    Ok(())
}
