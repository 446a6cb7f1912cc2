//! `-v` and `RUST_LOG`, and the report of `info --pid`.

mod support;

use beamsight_harness::supply::scratch;
use beamsight_offsets::{Field, Table};
use support::*;

const COOKIE: &str = "cookie4711";

fn assert_in_order(log: &str, steps: &[&str]) {
    let mut rest = log;
    for step in steps {
        rest = rest.split_once(step).unwrap_or_else(|| panic!("no `{step}` in its place in:\n{log}")).1;
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn the_log_tells_each_step_and_nothing_of_the_target() {
    let node = node_with("conda-27", &["-setcookie", COOKIE], "crowd named");
    let record =
        |options| beamsight(&format!("record -s -p {} -d 300ms -f folded -o - -g process {options}", node.pid()));
    let (folded, said) = succeeds(&mut record("-vv"));
    let log =
        Vec::from_iter(said.lines().filter(|line| line.contains(" beamsight_") || line.contains(" aya"))).join("\n");
    let attaching = ["examined a program", "may be a VM", "scanned /proc", "banner", "the offsets fit", "attached"];
    let loading =
        ["loading the eBPF programs", "created the eBPF maps", "loaded an eBPF program", "started the timers"];
    assert_in_order(&log, &[&attaching[..], &loading].concat());
    assert!(log.contains("a read failed") && log.contains("Input/output error"), "{log}");

    let processes =
        folded.lines().filter(|line| line.contains("crowd:work/1")).filter_map(|line| line.split(';').next());
    let secrets = Vec::from_iter(processes.chain([COOKIE, "crowd", "0x"]));
    assert!(secrets.len() > 3);
    secrets.iter().for_each(|secret| assert!(!log.contains(secret), "`{secret}` is in:\n{log}"));

    let (_, by_variable) = succeeds(record("").env("RUST_LOG", "beamsight_beam=debug"));
    assert!(by_variable.contains("the offsets fit") && !by_variable.contains("started the timers"), "{by_variable}");
    assert!(!succeeds(record("").env_remove("RUST_LOG")).1.contains("beamsight_"));
}

#[test]
#[ignore = "needs root and downloads"]
fn a_vm_that_is_refused_gets_a_report_and_the_log_says_which_field_failed() {
    let (node, folder) = (node_with("conda-27", &["-setcookie", COOKIE], "calls"), scratch().unwrap());
    let mut table = Table::built_in().into_iter().find(|table| table.name() == "otp-27-x86_64").unwrap();
    table.offsets.entry(Field::ProcessStop).and_modify(|offset| *offset += 16);
    let path = folder.path().join("table.json");
    std::fs::write(&path, table.to_json()).unwrap();

    let output = beamsight(&format!("info -v --pid {} --offsets {}", node.pid(), path.display())).output().unwrap();
    let (report, log) = (String::from_utf8_lossy(&output.stdout), errors(&output));
    assert_eq!(output.status.code(), Some(1));
    assert_in_order(
        &report,
        &["Kernel", "Can sample", "beam.smp", "C library", "threads", "Cannot attach", "does not fit"],
    );
    assert_in_order(&log, &["release=27", "the offsets do not fit", "failed=", "an attempt failed", "error: "]);
    assert!(!report.contains(COOKIE) && !log.contains(COOKIE));
}
