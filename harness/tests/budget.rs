//! The overhead budget, and that probes go whatever happens to the profiler. `cargo xtask bench budget` has the throughput.

mod support;

use beamsight_harness::driven::Node;
use beamsight_harness::folded::Folded;
use beamsight_harness::supply::scratch;
use beamsight_harness::tracing::{Tracing, machine_code};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use support::*;

/// Each keeps its VM's schedulers busy.
static TURN: Mutex<()> = Mutex::new(());

fn storm(kind: &str) -> Node {
    node_with("conda-27", &["+S", "1"], &format!("storm start {kind}"))
}

fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(20), "it never came to be that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

fn is_stopped(child: &Child) -> bool {
    std::fs::read_to_string(format!("/proc/{}/stat", child.id())).unwrap().contains(") T ")
}

fn coverage(json: &str) -> Option<Value> {
    json.lines()
        .rev()
        .take(5)
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .find(|it| it["kind"] == "coverage")
}

#[test]
#[ignore = "needs root and downloads"]
fn a_hot_probe_is_in_for_part_of_the_time_and_the_output_says_which() {
    let _turn = TURN.lock();
    for (kind, arguments) in [("call", "calls storm:called/1"), ("gc", "gc"), ("syscall", "syscalls getpid")] {
        let node = storm(kind);
        let (json, said) = succeeds(&mut beamsight(&format!("trace {arguments} --json -d 400ms -p {}", node.pid())));
        let line = coverage(&json).unwrap_or_else(|| panic!("{arguments}: {said}"));
        let windows = line["windows"].as_array().unwrap().iter();
        let traced: u64 = windows.map(|it| it["to_ns"].as_u64().unwrap() - it["from_ns"].as_u64().unwrap()).sum();
        assert!(line["traced_ns"] == traced && 0 < traced && traced < line["elapsed_ns"].as_u64().unwrap(), "{line}");
        // It is removed only once it has cost the budget of the whole trace.
        assert!(line["max_overhead"] == 0.05 && line["overhead"].as_f64().unwrap() >= 0.045, "{line}");
    }

    let node = storm("call");
    let trace =
        |options| succeeds(&mut beamsight(&format!("trace calls storm:called/1 -d 300ms -p {} {options}", node.pid())));
    let (table, _) = trace("");
    assert!(
        table.contains("were traced") && table.contains("with --max-overhead 5%") && table.contains("Traced: 0.00-"),
        "{table}"
    );
    assert_eq!(coverage(&trace("--json --max-overhead none").0), None);
}

#[test]
#[ignore = "needs root and downloads"]
fn a_probe_comes_back_after_each_pause() {
    let _turn = TURN.lock();
    let node = storm("call");
    let arguments = format!("trace calls storm:called/1 --json --max-overhead 20% -d 4s -p {}", node.pid());
    let line = coverage(&succeeds(&mut beamsight(&arguments)).0).unwrap();
    assert!(line["windows"].as_array().unwrap().len() >= 2, "{line}");
}

#[test]
#[ignore = "needs root and downloads"]
fn an_off_cpu_capture_says_that_it_is_of_part_of_the_time() {
    let _turn = TURN.lock();
    let (node, folder) = (storm("read"), scratch().unwrap());
    let path = folder.path().join("reads.beamsight").display().to_string();
    let (_, said) =
        succeeds(&mut beamsight(&format!("record --off-cpu --max-overhead 0.2% -d 500ms -o {path} -p {}", node.pid())));
    let (folded, reported) = succeeds(&mut beamsight(&format!("report {path} -f folded -o - -g thread")));
    let only = |text: &str| text.lines().find(|line| line.starts_with("Only ")).map(String::from);
    assert!(only(&said).is_some() && only(&said) == only(&reported), "{said}{reported}");

    // A thread that is blocked throughout has just the time that was traced.
    let traced: f64 = only(&said).unwrap().split(' ').nth(1).unwrap().parse().unwrap();
    let main = Folded::parse(&folded).unwrap().count(|it| it.0[0].ends_with(&format!("(tid {})", node.pid())));
    assert!(main > 0 && main as f64 / 1e6 <= traced + 0.006, "{main} in {traced}");
}

/// With no budget, so that only the end removes the probes. Nobody reads its output or what it says.
fn blocked_trace(node: &Node, options: &str) -> (Child, std::io::PipeReader) {
    let (reader, writer) = std::io::pipe().unwrap();
    let mut command = beamsight(&format!("trace sends --max-overhead none {options} -p {}", node.pid()));
    (command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap(), reader)
}

#[test]
#[ignore = "needs root and downloads"]
fn the_probes_go_at_the_end_while_nobody_reads_the_output() {
    let _turn = TURN.lock();
    let node = storm("send");
    let code = machine_code(node.pid());
    for (options, end) in [("-d 700ms", None), ("", Some(Signal::INT)), ("", Some(Signal::TERM))] {
        let (mut child, reader) = blocked_trace(&node, options);
        wait_until("the pipe is full", || rustix::io::ioctl_fionread(&reader).unwrap() > 30_000);
        assert!(end.is_none() || machine_code(node.pid()) != code);
        end.into_iter().for_each(|end| signal(&child, end));
        wait_until("the probes are gone", || machine_code(node.pid()) == code);
        assert!(child.try_wait().unwrap().is_none());
        let output = std::io::read_to_string(reader).unwrap();
        assert!(child.wait().unwrap().success() && output.len() > 100_000 && output.contains(" events in "));
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn the_probes_go_while_the_profiler_is_stopped_and_come_back_with_it() {
    let _turn = TURN.lock();
    let node = node("conda-27", "events");
    let code = machine_code(node.pid());
    let tracing = Tracing::start(Path::new(&program()), "gc --json", node.pid()).unwrap();
    for stop in [Signal::STOP, Signal::TSTP] {
        wait_until("the probes are in", || machine_code(node.pid()) != code);
        signal(&tracing.child, stop);
        // One stop in a thousand falls between two waits of the thread that watches for it, and is undone.
        let mut sent = Instant::now();
        wait_until("it is stopped without its probes", || {
            if sent.elapsed() > Duration::from_secs(5) {
                signal(&tracing.child, stop);
                sent = Instant::now();
            }
            machine_code(node.pid()) == code && is_stopped(&tracing.child)
        });
        std::thread::sleep(Duration::from_millis(100));
        assert!(is_stopped(&tracing.child) && machine_code(node.pid()) == code);
        signal(&tracing.child, Signal::CONT);
    }
    assert!(coverage(&tracing.stop().unwrap()).is_some());
}

#[test]
#[ignore = "needs root and downloads"]
fn a_thread_that_waits_for_a_cpu_is_not_blocked() {
    let _turn = TURN.lock();
    let spinner = |wrapper: &[&str]| {
        let mut command = ruby("ruby-34").command();
        command.args(["-e", "def spin = (i = 0; i += 1 while i < 1000); puts 'ready'; $stdout.flush; spin while true"]);
        Node::spawn(wrapped(wrapper, &command)).unwrap()
    };
    let pinned = ["taskset", "--cpu-list", "0"];
    let (starved, _hog) = (spinner(&pinned), spinner(&pinned));
    succeeds(Command::new("renice").args(["19", &starved.pid().to_string()]).stdin(Stdio::null()));
    let arguments = format!("record --off-cpu -d 1200ms -f folded -o - -p {}", starved.pid());
    let profile = Folded::parse(&succeeds(&mut beamsight(&arguments)).0).unwrap();
    assert!(profile.total() > 0 && profile.count(|stack| stack.has("<main>")) == 0, "{:#?}", profile.examples());
}
