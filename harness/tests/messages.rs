//! `trace sends` and `trace copies`. The matrix's trace check has each kind of message and of copy on more releases.

mod support;

use beamsight_harness::driven::Node;
use beamsight_harness::folded::Folded;
use beamsight_harness::messages::{Sent, wrong_copies, wrong_sends};
use beamsight_harness::tracing::{Line, Tracing};
use std::path::Path;
use support::*;

/// Large binaries and ETS rows are laid out differently in each.
const RUNTIMES: [&str; 3] = ["debian-25", "conda-27", "conda-29"];

/// The trace, which is still running, and what the workload printed.
fn around(node: &mut Node, arguments: &str, workload: &str) -> (Tracing, Vec<String>) {
    let tracing = Tracing::start(Path::new(&program()), arguments, node.pid()).unwrap();
    let printed = node.run(workload).unwrap();
    assert!(!printed.is_empty());
    (tracing, printed)
}

fn events(node: &mut Node, arguments: &str, workload: &str) -> (Vec<Line>, Vec<String>) {
    let (tracing, printed) = around(node, &format!("{arguments} --json"), workload);
    (tracing.lines().unwrap().0, printed)
}

#[test]
#[ignore = "needs root and downloads"]
fn each_message_is_one_event_with_its_parties_and_sizes() {
    for name in RUNTIMES {
        let node = &mut node(name, "");
        // This burst of large terms can cost more than the default budget, which budget.rs tests.
        let tracing = Tracing::start(Path::new(&program()), "sends --json --max-overhead none", node.pid()).unwrap();
        let printed = ["messages all", "messages ports"].map(|workload| node.run(workload).unwrap()).concat();
        let wrong = wrong_sends(&tracing.lines().unwrap().0, &printed);
        assert!(printed.len() >= 200 && wrong.is_empty(), "{name}: {} of {}: {wrong:#?}", wrong.len(), printed.len());
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn either_size_passes_the_threshold() {
    let (events, printed) = events(&mut node("conda-27", ""), "sends --min-bytes 15000", "messages all");
    for sent in printed.iter().map(|line| Sent::parse(line).unwrap()) {
        let passes = sent.bytes.max(sent.referenced_bytes) >= 15_000;
        assert_eq!(sent.events(&events).len(), usize::from(passes), "{sent:?}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_message_that_is_measured_in_part_is_not_dropped_for_being_small() {
    let (events, printed) = events(&mut node("conda-27", ""), "sends --min-bytes 15000", "messages ports");
    let large = Vec::from_iter(printed.into_iter().filter(|line| Sent::parse(line).unwrap().bytes >= 15_000));
    assert_eq!((large.len(), wrong_sends(&events, &large)), (3, Vec::new()));
}

#[test]
#[ignore = "needs root and downloads"]
fn referenced_bytes_are_in_the_table_and_in_a_profile() {
    let node = &mut node("conda-27", "");
    let (tracing, printed) = around(node, "sends", "messages few");
    let table = tracing.stop().unwrap();
    let rows = Vec::from_iter(table.lines().map(|row| Vec::from_iter(row.split_whitespace())));
    assert_eq!(rows[0][3..5], ["bytes", "referenced"]);
    let sent = printed.iter().map(|line| Sent::parse(line).unwrap()).find(|sent| sent.via == "timer").unwrap();
    let row = rows.iter().find(|row| row.get(4).copied() == sent.sender).unwrap();
    assert_eq!(row[2..4], [sent.bytes, sent.referenced_bytes].map(|bytes| bytes.to_string()), "{row:?}");
    // The receiver's name is between these two, if it was read before the receiver exited.
    let parts = [&format!("by timer to {}", sent.address), ": erlang:send_after/3"];
    assert!(parts.iter().all(|part| row.join(" ").contains(part)), "{row:?}");

    let (tracing, _) = around(node, "sends -f folded -o -", "messages few");
    let profile = Folded::parse(&tracing.stop().unwrap()).unwrap();
    assert_eq!(profile.count(|stack| stack.has("erlang:send_after/3")), 2 * (sent.bytes + sent.referenced_bytes));
}

#[test]
#[ignore = "needs root and downloads"]
fn what_the_vm_drops_is_no_message_and_names_no_receiver() {
    let (events, printed) = events(&mut node("conda-27", ""), "sends", "messages undelivered");
    assert!(events.iter().any(|event| event.to == printed[0]), "{events:#?}");
    assert!(events.iter().all(|event| event.process.as_ref() != Some(&printed[0])), "{events:#?}");
}

#[test]
#[ignore = "needs root and downloads"]
fn each_copy_is_counted_once_and_whole() {
    for name in RUNTIMES {
        let (events, printed) = events(&mut node(name, ""), "copies", "copying all");
        assert_eq!(wrong_copies(&events, &printed), [""; 0], "{name}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn receivers_are_named_and_summed_and_one_can_be_picked() {
    let node = node("conda-27", "trouble mailbox 200");
    let trace = |options: &str| {
        let (text, _) =
            succeeds(&mut beamsight(&format!("trace sends --json -d 500ms --pid {} {options}", node.pid())));
        Vec::from_iter(text.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()))
    };
    let of_kind =
        |lines: &[serde_json::Value], kind: &str| Vec::from_iter(lines.iter().filter(|it| it["kind"] == kind).cloned());

    let picked = trace("--to culprit");
    let (events, routes) = (of_kind(&picked, "sends"), &of_kind(&picked, "routes")[0]["routes"]);
    assert!(events.len() >= 10 && events.iter().all(|event| event["to_name"] == "culprit"), "{events:?}");
    let bytes: u64 = events.iter().map(|event| event["bytes"].as_u64().unwrap()).sum();
    let route = serde_json::json!({
        "from": "leaks:every/3", "to": "culprit", "count": events.len(), "bytes": bytes, "referenced_bytes": 200 * events.len(),
    });
    assert_eq!(routes.as_array().unwrap(), &[route]);
    let all = &of_kind(&trace(""), "routes")[0]["routes"];
    assert!(all[0]["to"] == "culprit" && all.as_array().unwrap().iter().any(|route| route["to"] == "cart"), "{all}");
}
