//! The whole walk on memory captured from real VMs, at each instruction of the `wide` workload.
//!
//! With `CAPTURE=1`, as root on x86_64, the memory is captured anew.

mod support;

use beamsight_harness::beam::checks::WIDE;
use beamsight_harness::beam::replay::Replay;
use beamsight_harness::repository;

/// Enough to build and leave a wide frame.
const INSTRUCTIONS: usize = 300;

fn replay(runtime: &str) -> String {
    let path = repository().join(format!("harness/tests/captures/{runtime}.json"));
    #[cfg(target_arch = "x86_64")]
    if std::env::var_os("CAPTURE").is_some() {
        let snapshot =
            beamsight_harness::beam::checks::stepping::snapshot(support::node(runtime, "wide").pid(), INSTRUCTIONS);
        std::fs::write(&path, serde_json::to_string(&snapshot.unwrap()).unwrap()).unwrap();
    }
    let snapshot: Replay = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let stacks = snapshot.replay().unwrap();
    assert_eq!(stacks.len(), INSTRUCTIONS);
    for stack in &stacks {
        let frames: Vec<&str> =
            stack.iter().map(String::as_str).filter(|frame| !frame.starts_with("global::")).collect();
        assert!(WIDE.allows(&frames) || frames == ["[scheduler]"], "{stack:?}");
    }
    stacks
        .chunk_by(|first, second| first == second)
        .map(|run| format!("{:3} {}\n", run.len(), run[0].join(" ")))
        .collect()
}

#[test]
fn debian_25() {
    insta::assert_snapshot!(replay("debian-25"));
}

#[test]
fn conda_27() {
    insta::assert_snapshot!(replay("conda-27"));
}
