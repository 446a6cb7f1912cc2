//! The profiler as containers and services run it: under a seccomp filter, and with only some capabilities.

mod support;

use beamsight_harness::driven::Node;
use beamsight_harness::folded::Folded;
use beamsight_harness::seccomp::filtered;
use libc::{ENOSYS, EPERM, SYS_bpf, SYS_getppid, SYS_perf_event_open, SYS_pidfd_open};
use std::os::unix::process::CommandExt;
use std::process::Command;
use support::*;

/// A Ruby that spends nearly all its time in the kernel, which makes its random bytes.
fn reading_ruby() -> Node {
    let mut command = ruby("ruby-34").command();
    let script = "def draw(file, buffer) = file.sysread(1 << 20, buffer)
        file, buffer = File.open('/dev/urandom'), String.new
        puts 'ready'; $stdout.flush
        draw(file, buffer) while true";
    command.args(["-e", script]);
    Node::spawn(command).unwrap()
}

fn recording(pid: u32, options: &str) -> Command {
    beamsight(&format!("record --pid {pid} -d 400ms -F 1999 -f folded -o - {options}"))
}

/// What `info --json` says of the kernel, and its error if it fails.
fn info(options: &str, refused: &[libc::c_long]) -> (serde_json::Value, Option<String>) {
    let output = filtered(&mut beamsight(&format!("info --json {options}")), refused, EPERM).output().unwrap();
    let mut json: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    (json["kernel"].take(), (!output.status.success()).then(|| errors(&output)))
}

/// `command` as root, without these capabilities.
fn without(capabilities: &str, command: &Command) -> Command {
    wrapped(&["setpriv", &format!("--bounding-set={capabilities}")], command)
}

fn named_capabilities(text: &str) -> Vec<&str> {
    text.split(|it: char| !it.is_ascii_uppercase() && it != '_').filter(|word| word.starts_with("CAP_")).collect()
}

#[test]
#[ignore = "needs root and downloads"]
fn a_filter_that_refuses_unknown_system_calls_costs_no_stack() {
    let node = reading_ruby();
    let (folded, errors) = succeeds(filtered(&mut recording(node.pid(), ""), &[], EPERM));
    let in_kernel = Folded::parse(&folded).unwrap().filter(|stack| stack.0.iter().any(|it| it.ends_with("_[k]")));
    let whole =
        in_kernel.count(|stack| stack.0.starts_with(&["<main>", "Object#draw", "IO#sysread"].map(String::from)));
    assert!(whole >= 10 && whole * 100 >= in_kernel.total() * 99, "{errors}{:#?}", in_kernel.examples());
    assert!(!errors.contains("note:"), "{errors}");

    let (kernel, error) = info("", &[]);
    assert!(kernel["user_stacks_in_kernel"] == true && kernel["ruby_stacks"] == true && error.is_none(), "{kernel}");
}

#[test]
#[ignore = "needs root and downloads"]
fn what_needs_a_threads_registers_is_refused_where_they_cannot_be_found() {
    const CAUSE: &str = "a seccomp filter refuses the system call getppid";
    let ruby = reading_ruby();
    let line = fails(filtered(&mut recording(ruby.pid(), ""), &[SYS_getppid], EPERM));
    assert!(line.contains("runs Ruby, whose stacks cannot be read") && line.contains(CAUSE), "{line}");
    let (kernel, error) = info(&format!("--pid {}", ruby.pid()), &[SYS_getppid]);
    assert!(kernel["user_stacks_in_kernel"] == false && kernel["ruby_stacks"] == false, "{kernel}");
    assert!(kernel["limited_by"].as_str().unwrap().contains(CAUSE) && error == Some(line), "{kernel} {error:?}");
    drop(ruby);

    // Erlang code that runs outside the kernel is still sampled.
    let erlang = node("debian-25", "calls");
    let line = fails(filtered(&mut recording(erlang.pid(), "--off-cpu"), &[SYS_getppid], EPERM));
    assert!(line.contains(CAUSE), "{line}");
    let (folded, errors) = succeeds(filtered(&mut recording(erlang.pid(), ""), &[SYS_getppid], EPERM));
    assert!(folded.contains("calls:work/2") && errors.contains(&format!("no user stack, since {CAUSE}")), "{errors}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_filter_that_refuses_a_needed_call_is_named_and_no_capability_is_asked_for() {
    let node = node("debian-25", "");
    for (call, errno) in [(SYS_bpf, EPERM), (SYS_bpf, ENOSYS), (SYS_perf_event_open, EPERM), (SYS_pidfd_open, EPERM)] {
        let line = fails(filtered(&mut recording(node.pid(), ""), &[call], errno));
        assert!(line.contains("seccomp filter") && named_capabilities(&line).is_empty(), "{line}");
    }
    let (kernel, error) = info("", &[SYS_perf_event_open]);
    assert!(kernel["supported"] == false && error.is_some_and(|it| it.contains("seccomp filter")), "{kernel}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_denial_names_the_capabilities_that_are_lacking_and_no_others() {
    let node = node("conda-27", "");
    let record = recording(node.pid(), "");
    for (dropped, lacking) in
        [("-sys_admin,-bpf", "CAP_BPF"), ("-sys_admin,-perfmon", "CAP_PERFMON"), ("-sys_ptrace", "CAP_SYS_PTRACE")]
    {
        let line = fails(&mut without(dropped, &record));
        assert!(named_capabilities(&line) == [lacking] && !line.contains("sudo"), "{line}");
    }

    let mut sleeper = Command::new("sleep").arg("60").uid(NOBODY).gid(NOBODY).spawn().unwrap();
    let line = fails(&mut without("-dac_override,-dac_read_search", &recording(sleeper.id(), "")));
    sleeper.kill().and_then(|()| sleeper.wait()).unwrap();
    assert_eq!(named_capabilities(&line), ["CAP_DAC_READ_SEARCH"], "{line}");

    let output = without("-sys_admin", &beamsight(&format!("trace gc -d 10ms --pid {}", node.pid()))).output().unwrap();
    if output.status.success() {
        eprintln!("skipped for uprobes: on this kernel CAP_PERFMON is enough for them");
    } else {
        assert_eq!(named_capabilities(&errors(&output)), ["CAP_SYS_ADMIN"], "{}", errors(&output));
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn root_in_a_user_namespace_is_told_that_its_capabilities_do_not_count() {
    let output = wrapped(&["unshare", "--map-root-user"], &beamsight("info")).output().unwrap();
    let line = errors(&output);
    assert!(!output.status.success() && line.contains("runs in a user namespace"), "{line}");
    assert!(named_capabilities(&line).is_empty(), "{line}");
}
