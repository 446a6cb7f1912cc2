//! The offset tables of an earlier release still fit the VMs that they were made for.

mod support;

use beamsight_harness::beam::node::Node;
use beamsight_harness::repository;
use support::*;

fn dump_with(table: &str, node: &Node) -> String {
    let path = repository().join("offsets/tests/tables").join(table);
    succeeds(beamsight(&format!("dump --pid {} --offsets", node.pid())).arg(path)).0
}

#[test]
#[ignore = "needs root and downloads"]
fn an_old_erlang_table_gives_a_dump() {
    let dump = dump_with("otp-27-x86_64.json", &node("conda-27", ""));
    assert!(dump.contains("code_server:loop/1"), "{dump}");
}

#[test]
#[ignore = "needs root and downloads"]
fn an_old_ruby_table_gives_a_dump() {
    let mut command = ruby("ruby-34").command();
    command.args(["-e", "def rest = (puts 'ready'; $stdout.flush; sleep); rest"]);
    let node = Node::spawn(command).unwrap();
    let dump = dump_with("ruby-3.4.json", &node);
    assert!(dump.contains("Object#rest"), "{dump}");
}
