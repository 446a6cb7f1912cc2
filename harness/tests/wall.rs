//! `record --wall` at scale, in each output and in `serve`. The cells that are marked `wall` check its chains.

mod support;

use beamsight_harness::folded::{Folded, Stack};
use beamsight_harness::serving::{Serving, body};
use beamsight_harness::{pprof, wall_clock};
use beamsight_profile::{Format, View};
use std::path::Path;
use std::time::Duration;
use support::*;

/// In processes: how many were in the stacks that are `wanted`, on average.
fn at_once(stacks: &Folded, seconds: f64, wanted: impl Fn(&Stack) -> bool) -> f64 {
    stacks.count(wanted) as f64 / 1e6 / seconds
}

fn is_calling_popular(stack: &Stack) -> bool {
    stack.has("[waiting on popular]") && stack.0.last().is_some_and(|leaf| leaf == "[receive]")
}

#[test]
#[ignore = "needs root and downloads"]
fn requests_of_a_millisecond_among_a_million_idle_processes_get_their_time() {
    let mut node = node_with("stripped-28", &["+P", "2000000"], "bulk processes 1000000");
    let (record, wall) = wall_clock::record(Path::new(&program()), node.pid(), "", |_| {
        node.run("chains requests 10")?;
        std::thread::sleep(Duration::from_secs(6));
        node.run("chains record")
    })
    .unwrap();
    let truth = record.iter().find_map(|line| line.strip_prefix("request ")).unwrap();
    wall.agrees("chains:request/1", truth.parse().unwrap()).unwrap();
    assert_eq!(wall.stacks.count(|stack| stack.0[0] == "timer:sleep/1"), 0);
}

#[test]
#[ignore = "needs root and downloads"]
fn more_callers_than_can_be_watched_are_all_counted_and_idle_processes_only_on_request() {
    let mut node = node("conda-27", "bulk processes 20000");
    node.run("stuck crowd 30000").unwrap();
    for (options, idle) in [("", 0.0..1.0), ("--idle", 10_000.0..40_000.0)] {
        let pause = |_| {
            std::thread::sleep(Duration::from_secs(2));
            anyhow::Ok(())
        };
        let (_, wall) =
            wall_clock::record(Path::new(&program()), node.pid(), &format!("-F 999 {options}"), pause).unwrap();
        let seconds = wall.profile.duration.as_secs_f64();
        let callers = at_once(&wall.stacks, seconds, is_calling_popular);
        assert!((22_000.0..40_000.0).contains(&callers), "{callers}");
        let sleepers =
            at_once(&wall.stacks, seconds, |stack| stack.0 == ["timer:sleep/1", "timer:sleep/1", "[receive]"]);
        assert!(idle.contains(&sleepers), "{sleepers}");
        let first_callee = wall.summary.lines().skip_while(|line| !line.contains("  callee, ")).nth(1).unwrap();
        assert!(first_callee.ends_with(" popular: 100% in gen_server:loop/7 [receive]"), "{}", wall.summary);
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_chain_ends_in_a_deadlock_or_a_port_in_every_format() {
    let node = node("stripped-26", "stuck");
    let pause = |_| {
        std::thread::sleep(Duration::from_secs(1));
        anyhow::Ok(())
    };
    let (_, wall) = wall_clock::record(Path::new(&program()), node.pid(), "", pause).unwrap();
    let calls = |stack: &Stack| stack.0.iter().filter(|frame| frame.starts_with("[waiting on ")).count();
    let deadlocked = wall.stacks.filter(|stack| stack.0.last().unwrap() == "[deadlock]");
    let mut lengths = Vec::from_iter(deadlocked.0.iter().map(|(stack, _)| calls(stack)));
    lengths.sort_unstable();
    assert_eq!(lengths, [2, 3, 50]);
    assert!(wall.stacks.count(|stack| stack.0.last().unwrap().starts_with("[waiting on #Port<0.")) > 0);

    for format in [Format::Svg, Format::Speedscope, Format::Firefox, Format::Pprof] {
        let mut bytes = Vec::new();
        wall.profile.write(format, View::default(), &mut bytes).unwrap();
        let text = match format {
            Format::Pprof => format!("{:?}", pprof::stacks(&bytes).unwrap()),
            Format::Firefox => std::io::read_to_string(flate2::read::GzDecoder::new(&bytes[..])).unwrap(),
            _ => String::from_utf8(bytes).unwrap(),
        };
        assert!(text.contains("[deadlock]"), "{format:?}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_launched_vm_is_followed_from_its_start() {
    let mut vm = erl("conda-27");
    vm.args(["-eval", "stuck:start([\"crowd\", \"10\"]), timer:sleep(1500), halt()"]);
    let profiler = program();
    let (folded, _) = succeeds(&mut wrapped(&[&profiler, "record", "--wall", "-f", "folded", "-o", "-", "--"], &vm));
    let callers = at_once(&Folded::parse(&folded).unwrap(), 1.5, is_calling_popular);
    assert!((5.0..14.0).contains(&callers), "{callers}");
}

#[test]
#[ignore = "needs root and downloads"]
fn serve_gives_cpu_and_wall_profiles_at_once_and_keeps_a_callees_label_private() {
    let node = node("conda-27", "stuck labelled");
    for (options, marker) in
        [("", "[waiting on {session,_}]"), ("--labels full", "[waiting on {session,<<\"secret\">>}]")]
    {
        let serving = Serving::start(Path::new(&program()), &format!("--pid {} {options}", node.pid())).unwrap();
        let asked = ["wall", "profile"].map(|kind| serving.ask(&format!("/debug/pprof/{kind}?seconds=1")).unwrap());
        let [wall, cpu] = asked.map(|stream| format!("{:?}", pprof::stacks(&body(stream).unwrap()).unwrap()));
        assert!(wall.contains(&format!("{marker:?}")) && wall.contains("secret") != options.is_empty(), "{wall}");
        assert!(!cpu.contains("[waiting on") && !cpu.contains("[receive]"), "{cpu}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_process_that_is_blocked_in_a_nif_has_its_elapsed_time() {
    let nif = beamsight_harness::beam::workloads::nif(beamsight_offsets::Arch::HOST, true).unwrap();
    let mut node = node("stripped-29", &format!("natives load {}", nif.display()));
    node.run("blocking").unwrap();
    let pause = |_| {
        std::thread::sleep(Duration::from_secs(1));
        anyhow::Ok(())
    };
    let (_, wall) = wall_clock::record(Path::new(&program()), node.pid(), "-F 999", pause).unwrap();
    let is_in_nif = |stack: &Stack| stack.0[1..] == ["blocking:stuck/1", "natives:io_sleep/1"];
    let processes = at_once(&wall.stacks, wall.profile.duration.as_secs_f64(), is_in_nif);
    assert!((0.8..1.2).contains(&processes), "{:#?}", wall.stacks.examples());
}
