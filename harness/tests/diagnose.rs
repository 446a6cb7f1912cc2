//! `beamsight diagnose` on staged incidents, and the flight recorder. `cargo xtask bench incidents` runs each ten times.

mod support;

use beamsight_harness::incidents::{
    FATAL_LEAKS, HEALTHY, INCIDENTS, Incident, check_all, diagnose, start, wait_for_capture,
};
use beamsight_harness::serving::{Serving, response};
use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use support::*;

/// The tests that start many VMs take turns, so that the staged leaks keep their pace.
static TURN: Mutex<()> = Mutex::new(());

fn profiler() -> PathBuf {
    program().into()
}

#[test]
#[ignore = "needs root and downloads"]
fn each_staged_incident_comes_first_and_a_healthy_vm_has_no_warning() {
    let _turn = TURN.lock();
    // Schedulers do not spin on a machine that has other work, and a cache needs the whole duration to level off.
    let is_quick = |it: &&_| !matches!(it, Incident { expected: Some(("busy-wait", _)), .. });
    let (busy, mut quiet): (Vec<Incident>, Vec<_>) =
        INCIDENTS.iter().filter(is_quick).chain(&HEALTHY[..2]).partition(|it| it.is_busy);
    // On a shared machine a scheduler that spins, and so yields, gets its timers late.
    for incident in quiet.iter_mut().filter(|it| it.flags.is_empty() && !it.runtime.starts_with("ruby")) {
        incident.flags = "+sbwt none +sbwtdcpu none +sbwtdio none";
    }
    for (incidents, at_once, options) in [(quiet, 4, "-d 3s"), (busy, 2, "-d 2s")] {
        let errors = check_all(&incidents, at_once, |incident| incident.check(&profiler(), options));
        assert!(errors.is_empty(), "{}", Vec::from_iter(errors.into_iter().map(|(_, error)| error)).join("\n"));
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_vm_that_is_killed_at_its_limit_leaves_a_capture_that_names_what_grew() {
    let _turn = TURN.lock();
    assert_eq!(check_all(&FATAL_LEAKS, 3, |leak| leak.check_fatal(&profiler())), []);
}

#[test]
#[ignore = "needs root and downloads"]
fn a_capture_gives_the_same_findings_and_without_ebpf_the_sweeps_give_theirs() {
    let (node, folder) = (node("debian-25", "trouble bottleneck"), tempfile::tempdir().unwrap());
    let capture = folder.path().join("a.beamsight").display().to_string();
    let live = diagnose(&profiler(), &format!("--pid {} -d 1s -o {capture}", node.pid())).unwrap();
    let summary = live["findings"][0]["summary"].as_str().unwrap();
    assert!(summary.contains(" processes wait on pricing, which waits on culprit, which spends "), "{summary}");
    assert!(summary.contains("in `timer:sleep/1`, under `trouble:"), "{summary}");
    assert_eq!(diagnose(&profiler(), &capture).unwrap()["findings"], live["findings"]);
    let (folded, _) =
        succeeds(&mut beamsight(&format!("report {capture} --wall --focus culprit --group-by process -f folded -o -")));
    assert!(folded.contains("[waiting on pricing]") && folded.lines().all(|line| line.contains("culprit")));

    let without_ebpf = ["setpriv", "--bounding-set=-bpf,-perfmon,-sys_admin"];
    let (text, _) = succeeds(&mut wrapped(&without_ebpf, &beamsight(&format!("diagnose --pid {} -d 1s", node.pid()))));
    assert!(
        text.contains("1. WARNING bottleneck: ") && text.contains("The profiles, and so any gc-pressure"),
        "{text}"
    );
}

#[test]
#[ignore = "needs root and downloads"]
fn the_flight_recorder_saves_on_request_and_does_not_take_a_kill_for_lack_of_memory() {
    let (mut node, folder) = (start("stripped-28", "").unwrap(), tempfile::tempdir().unwrap());
    node.run("trouble deadlock").unwrap();
    let serving =
        Serving::start(&profiler(), &format!("--pid {} --flight-recorder {}", node.pid(), folder.path().display()))
            .unwrap();
    let post = |headers: &str| {
        let mut stream = TcpStream::connect(serving.address).unwrap();
        write!(stream, "POST /flight-recorder HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n").unwrap();
        response(stream).unwrap().0
    };
    assert_eq!(post("Origin: http://localhost\r\n"), 403);
    while post("") == 503 {
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    assert!((0..6).all(|_| post("") == 200));
    assert_eq!(folder.path().read_dir().unwrap().count(), 5);
    let first_finding = |ending| {
        let path = wait_for_capture(folder.path(), ending).unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        diagnose(&profiler(), &path.display().to_string()).unwrap()["findings"][0]["summary"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    assert!(first_finding("-request.beamsight").starts_with("2 processes wait on each other in a ring"));

    succeeds(Command::new("kill").args(["-KILL", &node.pid().to_string()]));
    let summary = first_finding("-exit.beamsight");
    assert!(summary.starts_with("The VM was") && summary.contains("SIGKILL"), "{summary}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_stopped_vm_is_said_to_be_so() {
    let node = node("conda-24", "trouble jobs 2");
    succeeds(Command::new("kill").args(["-STOP", &node.pid().to_string()]));
    let findings = diagnose(&profiler(), &format!("--pid {} -d 500ms", node.pid())).unwrap()["findings"].clone();
    assert_eq!(Vec::from_iter(findings.as_array().unwrap().iter().map(|it| &it["kind"])), ["stopped"]);
}
