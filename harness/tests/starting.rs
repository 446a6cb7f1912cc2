//! How a recording starts: on a process that is not yet the VM, and without counting the time to attach.

mod support;

use beamsight_harness::folded::Folded;
use std::process::Command;
use support::*;

/// It works for 0.3 s of CPU time in a method of this name, and then runs its arguments, if it has any.
fn ruby_working_in(method: &str) -> Command {
    let text = format!(
        "def now = Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID)
        def {method} = (stop = now + 0.3; nil while now < stop)
        sleep 0.02 until File.read(ENV['LOG']).include?(ENV['AWAITED'])
        {method}
        exec({{'AWAITED' => 'Attached'}}, *ARGV) unless ARGV.empty?"
    );
    let mut command = ruby("ruby-34").command();
    command.args(["-e", &text]);
    command
}

#[test]
#[ignore = "needs root and downloads"]
fn a_pid_is_followed_through_exec_before_and_during_the_recording() {
    let (log, second) = (tempfile::NamedTempFile::new().unwrap(), ruby_working_in("second"));
    let mut first = ruby_working_in("first");
    first.arg(second.get_program()).args(second.get_args());
    let script =
        r#"sh -c 'sleep 0.3; exec "$@"' sh "$@" & "$0" record -F 499 -f folded -o - --pid $! 2>$LOG || ! kill $!"#;
    let mut command = wrapped(&["timeout", "60", "sh", "-c", script, &program()], &first);
    let output = command.env("LOG", log.path()).env("AWAITED", "Recording").output().unwrap();
    let profile = Folded::parse(str::from_utf8(&output.stdout).unwrap()).unwrap();
    let counts = ["Object#first", "Object#second"].map(|method| profile.count(|stack| stack.has(method)));
    assert!(counts.iter().all(|&count| count >= 100), "{counts:?}: {}", std::fs::read_to_string(log).unwrap());
}

/// An idle VM has threads that are blocked throughout, so their time is that for which it was really recorded.
#[test]
#[ignore = "needs root and downloads"]
fn a_running_vm_is_attached_before_the_duration_starts() {
    let node = node("debian-25", "");
    let arguments = format!("record -s -p {} --off-cpu -d 300ms -g thread -f folded -o -", node.pid());
    let profile = Folded::parse(&succeeds(&mut beamsight(&arguments)).0).unwrap();
    let longest = profile.0.iter().map(|&(_, microseconds)| microseconds).max();
    assert!(longest >= Some(295_000), "{longest:?}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_commands_duration_starts_when_its_vm_is_attached() {
    let mut ruby = ruby("ruby-34").command();
    let text = "sleep 0.02 until File.read(ENV['LOG']).include?('Attached'); sleep 0.7; puts 'finished'";
    ruby.args(["-e", text]);
    // That is over 1.7 s after the command's start.
    let script = r#""$0" record -d 1.6s -o /dev/null -- sh -c 'sleep 1; exec "$@"' sh "$@" 2>$LOG"#;
    let log = tempfile::NamedTempFile::new().unwrap();
    let (printed, _) = succeeds(wrapped(&["sh", "-c", script, &program()], &ruby).env("LOG", log.path()));
    let errors = std::fs::read_to_string(log).unwrap();
    let seconds: f64 = errors.split("taken in ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    assert!(printed == "finished\n" && seconds < 1.7, "{errors}");
}
