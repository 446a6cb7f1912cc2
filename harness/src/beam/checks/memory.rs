//! `memory` against what the VM says of itself: `erlang:memory/0`, `ets:info`, `process_info` and `system_info`.

use super::{Check, Session};
use anyhow::Result;
use serde_json::Value;
use std::collections::BTreeMap;

const KIB: u64 = 1024;
const APPENDED: u64 = 80_000;
/// A process's memory leaves out a few small and rare parts.
const MEMORY_SLACK: u64 = 256;

pub(super) fn check(session: &mut Session) -> Result<Vec<Check>> {
    // Whatever printing loads or interns is there before the figures count.
    for command in ["hoard fill", "hoard record", "hoard classes"] {
        session.node.run(command)?;
    }
    let record = session.node.run("hoard record")?;
    let before = session.node.run("hoard classes")?;
    let json = session.stopped(&["memory", "--json"])?;
    let after = session.node.run("hoard classes")?;
    session.node.run("hoard drop")?;

    let ours: Value = serde_json::from_str(&json)?;
    let lines = |kind: &str| {
        let fields = record.iter().map(|line| Vec::from_iter(line.split('\t')));
        Vec::from_iter(fields.filter(|fields| fields[0] == kind).map(|fields| fields[1..].to_vec()))
    };
    let checks = [
        ("memory: classes within 2%", classes(&ours, &before, &after)),
        ("memory: tables against ets:info", tables(&ours, lines("table"))),
        ("memory: binaries against process_info", processes(&ours, lines("process"))),
        (
            "memory: limits and persistent terms",
            limits(&ours, [lines("limits"), lines("persistent")].concat().concat()),
        ),
        ("memory: garbage, pins and shapes", insides(&ours)),
        ("memory: the parts of the resident size", resident(&ours)),
        ("memory: no data of the user's", Vec::from_iter(json.contains("hunter").then(|| "it has the secret".into()))),
    ];
    Ok(checks.into_iter().map(|(name, faults)| Check::of(name, faults.is_empty(), faults)).collect())
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(u64::MAX)
}

fn rows<'a>(ours: &'a Value, list: &str) -> impl Iterator<Item = &'a Value> {
    ours[list].as_array().into_iter().flatten()
}

fn named<'a>(ours: &'a Value, list: &str, name: &str) -> &'a Value {
    rows(ours, list).find(|row| row["name"] == name).unwrap_or(&Value::Null)
}

/// The fields of `row`, as the workload prints them.
fn texts<const N: usize>(fields: [&Value; N]) -> [String; N] {
    fields.map(|field| field.as_str().map_or_else(|| field.to_string(), String::from))
}

/// Asking the VM changes its figures a little, so each is compared with the nearer of two answers.
fn classes(ours: &Value, before: &[String], after: &[String]) -> Vec<String> {
    let parse = |lines: &[String]| {
        BTreeMap::from_iter(
            lines
                .iter()
                .filter_map(|it| it.split_once('\t'))
                .map(|(class, bytes)| (class.to_owned(), bytes.parse().unwrap_or(0))),
        )
    };
    let (before, after): (BTreeMap<_, u64>, _) = (parse(before), parse(after));
    let mut faults = Vec::from_iter((before.len() != 9).then(|| format!("the VM gave {before:?}")));
    let mut worst = (0.0, "");
    for (class, &first) in &before {
        let own = number(&ours["classes"][class]);
        let error = [first, after[class]]
            .map(|truth| own.abs_diff(truth) as f64 / truth as f64)
            .into_iter()
            .fold(1.0, f64::min);
        worst = if error > worst.0 { (error, class) } else { worst };
        faults.extend(
            (error > 0.02).then(|| format!("{class}: {own}, for {first} and {}; {}", after[class], ours["missing"])),
        );
    }
    println!("the class that is furthest off is {}, by {:.2}%", worst.1, 100.0 * worst.0);
    faults
}

fn tables(ours: &Value, mut truth: Vec<Vec<&str>>) -> Vec<String> {
    let mut faults = Vec::from_iter((truth.len() < 70).then(|| format!("the VM has only {} tables", truth.len())));
    for row in rows(ours, "ets") {
        let fields = texts([&row["name"], &row["owner"]["pid"], &row["type"], &row["size"], &row["memory"]]);
        match truth.iter().position(|line| *line == fields) {
            Some(index) => drop(truth.swap_remove(index)),
            None => faults.push(format!("{fields:?} is not the VM's")),
        }
        // The workload gives each row a binary of its own.
        let expected = match &*fields[0] {
            name if name.starts_with("table_") => Some(96 * number(&row["size"])),
            "one_key" => Some(96),
            "split" => Some(50 * KIB),
            "pinning" => Some(20 * 64 * KIB),
            _ => None,
        };
        faults
            .extend(expected.filter(|&bytes| row["binary_bytes"] != bytes).map(|bytes| format!("{row} lacks {bytes}")));
    }
    faults.into_iter().chain(truth.into_iter().map(|line| format!("{line:?} is missing"))).take(6).collect()
}

fn processes(ours: &Value, truth: Vec<Vec<&str>>) -> Vec<String> {
    let is_wrong = |line: &&Vec<&str>| {
        let row = named(ours, "processes", line[0]);
        let own = texts([&row["binary_bytes"], &row["binary_references"], &row["message_queue_len"]]);
        // OTP 25's `process_info` leaves out a binary that is being appended to. That has up to twice the room that it uses.
        let has_same_binaries = match line[..3] {
            ["appender", "0", "0"] => {
                own[1] == "1" && (APPENDED..=2 * APPENDED).contains(&number(&row["binary_bytes"]))
            }
            _ => line[1..3] == own[..2],
        };
        !has_same_binaries
            || line[3] != own[2]
            || !line[4].parse().is_ok_and(|memory: u64| memory.abs_diff(number(&row["memory"])) <= MEMORY_SLACK)
    };
    let wrong =
        truth.iter().filter(is_wrong).map(|line| format!("{line:?}, not {}", named(ours, "processes", line[0])));
    wrong.chain((truth.len() != 9).then(|| format!("the VM described {} processes", truth.len()))).collect()
}

fn limits(ours: &Value, truth: Vec<&str>) -> Vec<String> {
    let limits = ["atoms", "processes", "ports", "tables"].map(|name| &ours["limits"][name]);
    let terms = &ours["persistent_terms"];
    let own = [
        limits.map(|it| texts([&it["count"], &it["limit"]])).concat(),
        texts([&terms["count"], &terms["memory"]]).into(),
    ]
    .concat();
    let mut faults = Vec::from_iter((own != truth).then(|| format!("{own:?}, for {truth:?}")));
    let largest = &terms["largest"][0];
    faults.extend(
        (largest["key"] != "{hoard, large}" || largest["binary_bytes"] != 300 * KIB).then(|| largest.to_string()),
    );
    faults.extend((ours["atoms"]["newest"][0]["pattern"] != "hoarded_*_atom").then(|| ours["atoms"].to_string()));
    faults
}

/// The figures are those of `hoard.erl`.
fn insides(ours: &Value) -> Vec<String> {
    let mut faults = Vec::new();
    let mut expect = |row: &Value, field: &str, range: std::ops::RangeInclusive<u64>| {
        faults.extend((!range.contains(&number(&row[field]))).then(|| format!("{field} is not {range:?} in {row}")));
    };
    let process = |name| named(ours, "processes", name);
    // The newest of the dropped binaries may still be in a register that was saved.
    expect(process("littered"), "binary_garbage", 2900 * KIB..=3000 * KIB);
    expect(process("owner"), "binary_garbage", 0..=0);
    expect(process("owner"), "binary_pinned", 0..=0);
    expect(process("slicer"), "binary_pinned", 2000 * KIB..=2000 * KIB);
    expect(process("slicer"), "binary_pinned_used", 4000..=4000);
    expect(named(ours, "ets", "pinning"), "binary_used", 2000..=2000);
    expect(process("dictionary"), "dictionary_entries", 10_000..=10_000);
    // Each entry is two tuples, and a cell if it shares its slot.
    expect(process("dictionary"), "dictionary_terms", 560_000..=720_000);
    for name in ["on_heap", "off_heap"] {
        let shapes = &named(ours, "mailboxes", name)["shapes"];
        let shape =
            |text: &str| shapes.as_array().into_iter().flatten().find(|it| it["shape"] == text).unwrap_or(shapes);
        let [calls, events] = ["{'$gen_call', _, {lookup, _}}", "%Shop.Event{}"].map(shape);
        expect(&shapes[0], "count", 200..=200);
        expect(calls, "bytes", 200 * 150..=200 * 250);
        expect(events, "count", 100..=100);
        expect(events, "binary_share", 400 * KIB..=400 * KIB);
    }
    // Three holders have references to one binary of 500 KiB.
    let held: u64 =
        ours["binaries"].as_object().into_iter().flatten().map(|(_, it)| it["bytes"].as_u64().unwrap_or(0)).sum();
    expect(&ours["classes"], "binary", held..=held + held / 3);
    faults
}

fn resident(ours: &Value) -> Vec<String> {
    let bytes = |row: &Value| row["bytes"].as_i64().unwrap_or(0);
    let rss = ours["rss"].as_i64().unwrap_or(0);
    let is_whole = rows(ours, "resident").map(bytes).sum::<i64>() == rss && rows(ours, "resident").count() == 12;
    // The kernel's own total is a sum of counters that each thread or CPU flushes only now and then.
    let is_explained = bytes(named(ours, "resident", "unexplained")).abs() < rss / 25;
    let is_complete = ours["missing"].as_array().is_some_and(Vec::is_empty);
    Vec::from_iter(
        (!is_whole || !is_explained || !is_complete)
            .then(|| format!("{rss}: {} {}", ours["resident"], ours["missing"])),
    )
}
