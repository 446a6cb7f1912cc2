//! `dump` on processes that are running. Each cell of the matrix checks it on those that are not.

mod support;

use beamsight_harness::beam::node::Node;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use support::*;

fn running_stack(node: &Node) -> Vec<String> {
    let dump: Value =
        serde_json::from_str(&succeeds(&mut beamsight(&format!("dump --json --pid {}", node.pid()))).0).unwrap();
    let busy =
        dump["processes"].as_array().unwrap().iter().find(|process| process["initial_call"] == "deep:run/3").unwrap();
    serde_json::from_value(busy["stack"].clone()).unwrap()
}

#[test]
#[ignore = "needs root and downloads"]
fn a_process_that_never_rests_has_its_stack_whether_or_not_the_vm_is_stopped() {
    let node = node("debian-25", "deep narrow 300");
    let live = running_stack(&node);
    assert_eq!((live.len(), &*live[0], &*live[299]), (300, "deep:run/3", "deep:spin/1"));
    kill_process(Pid::from_raw(node.pid() as i32).unwrap(), Signal::STOP).unwrap();
    assert_eq!(running_stack(&node), live);
}

#[test]
#[ignore = "needs root and downloads"]
fn the_text_shows_where_a_process_is_stuck_in_a_nif() {
    let nif = beamsight_harness::beam::workloads::nif(beamsight_offsets::Arch::HOST, true).unwrap();
    let mut node = node("stripped-29", &format!("natives load {}", nif.display()));
    node.run("blocking").unwrap();
    let (text, _) = succeeds(&mut beamsight(&format!("dump --pid {}", node.pid())));
    let stuck = text.split("\n\n").find(|entry| entry.contains("started as blocking:stuck/1")).unwrap();
    let lines: Vec<_> = stuck.lines().map(str::trim).collect();
    assert!(lines[0].contains(": running, ") && lines[0].contains(", 0 queued"), "{stuck}");
    assert!(
        lines[1..3] == ["[dirty-io]", "natives:io_sleep/1"] && lines[3].starts_with("blocking:stuck/1 (blocking.erl:"),
        "{stuck}"
    );
}

/// On a node that runs, a process may exit and leave its heap to another while it is being read.
#[test]
#[ignore = "needs root and downloads"]
fn no_process_gets_a_label_from_memory_that_has_changed_owner() {
    let mut node = node("conda-27", "");
    let printed = node.run("requests spawned").unwrap();
    let labels = Vec::from_iter(printed.iter().filter_map(|line| Some(line.split_once(' ')?.1)));
    let mut seen = 0;
    for _ in 0..8 {
        let (json, _) = succeeds(&mut beamsight(&format!("dump --json --pid {}", node.pid())));
        let dump: Value = serde_json::from_str(&json).unwrap();
        for process in dump["processes"].as_array().unwrap() {
            let is_request = process["initial_call"] == "requests:serve/1";
            seen += usize::from(is_request);
            assert!(process["label"].as_str().is_none_or(|label| is_request && labels.contains(&label)), "{process}");
        }
    }
    assert!(seen > 0);
}
