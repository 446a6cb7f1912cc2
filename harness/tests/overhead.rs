//! Time that is not the application's is named, and is no process's.

mod support;

use beamsight_harness::folded::Folded;
use support::*;

fn by_process(runtime: &str, flags: &[&str], workload: &str) -> (Folded, String) {
    let node = node_with(runtime, &[flags, &["+S", "2:2"]].concat(), workload);
    let arguments = format!("record --pid {} -d 1s -F 1999 -f folded -o - --group-by process", node.pid());
    let (folded, errors) = succeeds(&mut beamsight(&arguments));
    (Folded::parse(&folded).unwrap(), errors)
}

#[test]
#[ignore = "needs root and downloads"]
fn spinning_between_sparse_messages_is_busy_wait() {
    for runtime in ["conda-24", "debian-25", "conda-27", "stripped-29"] {
        let (profile, summary) = by_process(runtime, &["+sbwt", "very_long"], "sparse messages");
        let waiting = profile.count(|stack| stack.0[0] == "[busy-wait]");
        assert!(waiting >= 10 && summary.contains("% [busy-wait]"), "{runtime}: {summary}{:#?}", profile.examples());
        // On a crowded machine a yield gives the CPU away, so how much is spent spinning varies.
        let yielding = profile.filter(|stack| stack.0.iter().any(|frame| frame.ends_with("sched_yield")));
        assert_eq!(yielding.count(|stack| !stack.is_overhead()), 0, "{runtime}: {:#?}", yielding.examples());
        assert!(
            yielding.count(|stack| stack.0[0] == "[busy-wait]") * 10 >= yielding.total() * 9,
            "{:#?}",
            yielding.examples()
        );
        let in_loop = profile.filter(|stack| stack.0.last().is_some_and(|leaf| leaf.starts_with("scheduler_wait")));
        assert!(in_loop.count(|stack| stack.0[0] != "[busy-wait]") <= 5 + waiting / 10, "{:#?}", in_loop.examples());
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn without_spinning_there_is_next_to_none() {
    let flags = ["+sbwt", "none", "+sbwtdcpu", "none", "+sbwtdio", "none"];
    let (profile, _) = by_process("stripped-29", &flags, "sparse messages");
    assert!(profile.count(|stack| stack.has("[busy-wait]")) <= 3 + profile.total() / 20, "{:#?}", profile.examples());
}

#[test]
#[ignore = "needs root and downloads"]
fn a_ports_own_work_is_named() {
    for runtime in ["debian-25", "stripped-29"] {
        let (profile, summary) = by_process(runtime, &[], "sparse port");
        let reading = profile.filter(|stack| stack.has("read") && stack.0[0] != "[runtime]");
        let named = reading.count(|stack| stack.0[0] == "[port]");
        assert!(
            named >= 30 && named * 10 >= reading.total() * 9 && summary.contains("% [port]"),
            "{:#?}",
            reading.examples()
        );
    }
}
