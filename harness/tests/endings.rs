//! How a recording ends: at a key, and with which verdict.

mod support;

use beamsight_harness::folded::Folded;
use rustix::process::{Pid, Signal, kill_process};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};
use std::time::Duration;
use support::*;

/// Runs `sh -c command` under `record` on a terminal. At each prompt it types the keys. Returns all that was shown.
fn at_a_terminal(command: &str, dialogue: &[(&str, &str)]) -> String {
    let mut script = Command::new("timeout");
    script.args(["30", "script", "--quiet", "--command", "exec $BEAMSIGHT record -o /dev/null -- sh -c \"$LAUNCHED\""]);
    script.arg("/dev/null").env("SHELL", "/bin/sh").env("LAUNCHED", command).env_remove("SUDO_UID");
    let mut child = script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut screen, mut shown) = (BufReader::new(child.stdout.take().unwrap()), String::new());
    for (prompt, keys) in dialogue {
        while !shown.contains(prompt) {
            assert_ne!(screen.read_line(&mut shown).unwrap(), 0, "no {prompt} in {shown}");
        }
        child.stdin.as_mut().unwrap().write_all(keys.as_bytes()).unwrap();
    }
    screen.read_to_string(&mut shown).unwrap();
    child.wait().unwrap();
    shown
}

#[test]
#[ignore = "needs root and downloads"]
fn ctrl_c_is_for_the_command_to_answer() {
    let shell = "trap 'sleep 0.5; echo survived' INT; echo prompt; until read line; do :; done; echo got $line";
    let shown = at_a_terminal(shell, &[("prompt", "\x03"), ("survived", "more\n")]);
    assert!(shown.contains("got more") && shown.contains("samples taken") && !shown.contains("Ending"), "{shown}");

    // One dies of it, and the other is in a process group that the terminal does not signal.
    for command in ["echo prompt; exec sleep 60", "exec setsid sh -c 'echo prompt; exec sleep 60'"] {
        let shown = at_a_terminal(command, &[("prompt", "\x03")]);
        assert!(shown.contains("samples taken") && shown.contains("Ending") == command.contains("setsid"), "{shown}");
    }
}

/// The profiler is stopped while the VM does its work and dies, so no frame of it can be named.
#[test]
#[ignore = "needs root and downloads"]
fn a_recording_without_stacks_fails_with_its_cause_and_is_still_written() {
    let mut node = node("debian-25", "");
    let mut command = beamsight(&format!("record --pid {} -F 199 -f folded -o -", node.pid()));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stderr.as_mut().unwrap()).lines().next();
    kill_process(Pid::from_child(&child), Signal::STOP).unwrap();
    node.run("calls").unwrap();
    let stat = format!("/proc/{}/stat", node.pid());
    let ticks = || std::fs::read_to_string(&stat).unwrap().split(' ').nth(13).unwrap().parse::<u64>().unwrap();
    let before = ticks();
    while ticks() < before + 70 {
        std::thread::sleep(Duration::from_millis(20));
    }
    drop(node);
    kill_process(Pid::from_child(&child), Signal::CONT).unwrap();
    let output = child.wait_with_output().unwrap();
    let (profile, errors) = (Folded::parse(str::from_utf8(&output.stdout).unwrap()).unwrap(), errors(&output));
    let verdict = errors.lines().last().unwrap();
    assert!(verdict.starts_with("error: next to no stack") && verdict.contains("VM exited"), "{errors}");
    assert!(output.status.code() == Some(1) && profile.total() > 100, "{errors}");
}
