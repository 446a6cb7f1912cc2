//! `dump`'s texts, and `dump` on processes that are running or call other nodes. The matrix checks the rest of its JSON.

mod support;

use beamsight_harness::beam::node::Node;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::collections::BTreeSet;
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
    assert!(succeeds(&mut beamsight(&format!("dump --pid {}", node.pid()))).1.contains("the VM is stopped"));
}

#[test]
#[ignore = "needs root and downloads"]
fn the_text_shows_where_a_process_is_stuck_in_a_nif() {
    let nif = beamsight_harness::beam::workloads::nif(beamsight_offsets::Arch::HOST, true).unwrap();
    let mut node = node("stripped-29", &format!("natives load {}", nif.display()));
    node.run("blocking").unwrap();
    let (text, _) = succeeds(&mut beamsight(&format!("dump --each --pid {}", node.pid())));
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

#[test]
#[ignore = "needs root and downloads"]
fn the_overview_of_a_large_node_is_short_and_starts_with_what_matters() {
    let mut node = node("conda-27", "bulk processes 100000");
    let dump = |node: &Node, options| succeeds(&mut beamsight(&format!("dump --pid {} {options}", node.pid()))).0;
    node.run("stuck").unwrap();
    let text = dump(&node, "");
    let sections = Vec::from_iter(text.split("\n\n").skip(1).take(5).map(|it| it.split([':', '\n']).next().unwrap()));
    let deadlocks = ["Deadlock of 2 processes", "Deadlock of 3 processes", "Deadlock of 50 processes"];
    assert!(deadlocks.iter().all(|it| sections[..3].contains(it)), "{text}");
    assert_eq!(sections[3..], ["Most waited for", "Longest queues"]);
    assert!(text.lines().count() <= 400 && text.contains("\n100002 processes: waiting"), "{text}");

    node.run("stuck crowd 300").unwrap();
    assert!(dump(&node, "").lines().nth(3).unwrap().starts_with("  300 callers: <0."));
    let each = dump(&node, "--each");
    assert!(each.lines().next().unwrap().ends_with("processes, largest first") && each.lines().count() > 300_000);
    let one = dump(&node, "--process popular");
    assert!(one.contains("\n  Callers: 300\n") && one.contains("\n  Monitored by: 300\n"), "{one}");
    let error = fails(&mut beamsight(&format!("dump --pid {} --process populra", node.pid())));
    assert!(error.contains("did you mean popular?"), "{error}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_callee_on_another_node_is_named_with_that_node() {
    for runtime in ["conda-24", "conda-27"] {
        let [_far, mut near] = two_nodes(runtime);
        let server = near.run("stuck remote n@127.0.0.2").unwrap().concat();
        let expected = [("by_pid", Some(&*server), None), ("by_name", None, Some("far")), ("by_erpc", None, None)];
        for (caller, pid, name) in expected {
            let (json, _) = succeeds(&mut beamsight(&format!("dump --json --process {caller} --pid {}", near.pid())));
            let dump: Value = serde_json::from_str(&json).unwrap();
            let callee = &dump["processes"][0]["waiting_on"];
            assert_eq!((callee["node"].as_str(), callee["name"].as_str()), (Some("n@127.0.0.2"), name), "{json}");
            assert!(pid.is_none() || callee["pid"].as_str() == pid, "{json}");
        }
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_process_is_named_by_its_key_in_a_unique_registry() {
    let mut node = elixir(
        r#"
        Registry.start_link(keys: :unique, name: Shop.Carts, partitions: 2)
        Registry.start_link(keys: :duplicate, name: Shop.Topics)
        for key <- [42, "ann", {:room, 7}] do
          {:ok, pid} = Agent.start(fn -> 0 end, name: {:via, Registry, {Shop.Carts, key}})
          IO.puts(:erlang.pid_to_list(pid))
        end
        Registry.register(Shop.Topics, :news, nil)
        Registry.register(Shop.Carts, :gone, nil)
        Registry.unregister(Shop.Carts, :gone)"#,
    );
    let pids = node.run("").unwrap();
    let dump = |options| succeeds(&mut beamsight(&format!("dump --pid {} {options}", node.pid()))).0;
    let all: Value = serde_json::from_str(&dump("--json")).unwrap();
    let named =
        all["processes"].as_array().unwrap().iter().filter_map(|it| it["pid"].as_str().zip(it["name"].as_str()));
    let found = BTreeSet::from_iter(named.filter(|(_, name)| name.starts_with('{')));
    let names = ["{Shop.Carts,42}", r#"{Shop.Carts,<<"ann">>}"#, "{Shop.Carts,{room,7}}"];
    assert_eq!(found, pids.iter().map(String::as_str).zip(names).collect());
    assert!(dump("--process 42").contains(&format!("\n{} {{Shop.Carts,42}}: waiting", pids[0])));
}
