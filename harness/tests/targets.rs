//! Choosing what to record: several VMs, those below a process, all of them, and a command's.

mod support;

use beamsight_harness::beam::node::Node;
use beamsight_harness::folded::Folded;
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use support::*;

const RECORD: &str = "record -F 499 -f folded -o - --frames vm --group-by os-process";

/// For each VM, the bundled workloads that it was seen to run.
fn workloads(folded: &str) -> BTreeMap<String, BTreeSet<String>> {
    let mut seen = BTreeMap::<_, BTreeSet<_>>::new();
    for (stack, _) in Folded::parse(folded).unwrap().0 {
        let own = ["calls:run/1", "wide:run/1", "traced:run/0"].into_iter().filter(|root| stack.0[1] == *root);
        seen.entry(stack.0[0].clone()).or_default().extend(own.map(|root| root.split(':').next().unwrap().to_owned()));
    }
    seen
}

fn each_ran(folded: &str) -> Vec<String> {
    let mut all: Vec<_> = workloads(folded).into_values().map(|own| Vec::from_iter(own).join("+")).collect();
    all.sort();
    all
}

/// Runs `script` as PID 1 of a namespace. There `vm WORKLOAD MILLISECONDS` runs a VM for that long,
/// `$0` is the profiler, and `ready` waits for a line of its standard error, which goes to `$log`.
fn in_a_namespace(script: &str) -> (String, String) {
    let functions = r#"log=$(mktemp); trap 'cat $log >&2; rm $log' EXIT; erl="$*"
        vm() { exec $erl +S 1 -eval "$1:start([]), timer:sleep($2), halt()" </dev/null; }
        ready() { until [ "$(grep -c "$1" $log)" -ge "${2:-1}" ]; do sleep 0.02; done; }
        "#;
    let script = format!("{functions}{script}");
    let wrapper = [
        "timeout",
        "60",
        "unshare",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
        &script,
        &program(),
    ];
    succeeds(&mut wrapped(&wrapper, &erl("debian-25")))
}

#[test]
#[ignore = "needs root and downloads"]
fn several_pids_of_different_releases() {
    let nodes = [node("debian-25", "calls"), node("stripped-29", "wide")];
    let [first, second] = nodes.each_ref().map(Node::pid);
    let (folded, _) = succeeds(&mut beamsight(&format!("{RECORD} -d 700MS --pid {first}, {second} {first}")));
    let own = |pid: u32, workload: &str| (format!("beam.smp (pid {pid})"), [workload.to_owned()].into());
    let seen = workloads(&folded)
        .into_iter()
        .map(|(vm, own)| (vm.split(", container").next().unwrap().trim_end_matches(')').to_owned() + ")", own));
    assert_eq!(BTreeMap::from_iter(seen), [own(first, "calls"), own(second, "wide")].into());
}

#[test]
#[ignore = "needs root and downloads"]
fn all_takes_vms_that_start_later_and_outgrows_its_first_maps() {
    let (folded, errors) = in_a_namespace(&format!(
        r#"vm calls 60000 &
        "$0" {RECORD} --all 2>$log & profiler=$!
        ready Attached
        for each in 1 2 3 4 5 6 7 8; do $erl +S 1 +sbwt none -eval 'timer:sleep(60000)' </dev/null & done
        ready Attached 9
        vm wide 60000 &
        ready Attached 10; sleep 1; kill $profiler; wait $profiler"#
    ));
    let ran: Vec<_> = each_ran(&folded).into_iter().filter(|own| !own.is_empty()).collect();
    assert_eq!(ran, ["calls", "wide"], "{errors}");
    assert_eq!(errors.matches("Attached to OTP 25").count(), 10, "{errors}");
}

#[test]
#[ignore = "needs root and downloads"]
fn subprocesses_are_those_below_even_when_orphaned_and_no_others() {
    let (folded, errors) = in_a_namespace(&format!(
        r#"vm traced 60000 &
        (ready Recording; (vm calls 1000); (sleep 0.3; vm wide 1000) & sleep 0.2) &
        "$0" {RECORD} --pid $! --subprocesses 2>$log"#
    ));
    assert_eq!(each_ran(&folded), ["calls", "wide"], "{errors}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_reused_pid_is_not_taken_for_the_old_process() {
    let (folded, errors) = in_a_namespace(&format!(
        r#"vm traced 60000 & keeper=$!
        vm calls 60000 & old=$!
        sleep 0.3; "$0" {RECORD} --pid $keeper,$old 2>$log & profiler=$!
        ready Recording; sleep 0.5
        kill -STOP $profiler; kill -KILL $old; wait $old
        echo $((old - 1)) >/proc/sys/kernel/ns_last_pid; vm wide 60000 &
        [ $! = $old ] || exit 1
        sleep 1; kill -CONT $profiler; sleep 0.5; kill $profiler; wait $profiler"#
    ));
    assert_eq!(each_ran(&folded), ["calls", "traced"], "{errors}");
    let unnamed = Folded::parse(&folded).unwrap().count(|stack| stack.has("[unknown]") || stack.has("[truncated]"));
    assert!(unnamed < 30 && errors.contains("The VM exited"), "{folded}{errors}");
}

#[test]
#[ignore = "needs root and downloads"]
fn an_escript_of_300_ms_gets_named_frames_and_gives_its_status() {
    let folder = tempfile::tempdir().unwrap();
    let (script, profile) = (folder.path().join("brief.erl"), folder.path().join("out.folded"));
    let source = "#!/usr/bin/env escript
        -module(brief). -mode(compile). -export([main/1, spin/1]).
        main(_) -> timer:apply_after(300, erlang, halt, [7]), {?MODULE:spin(0)}.
        spin(-1) -> ok;
        spin(N) -> spin(N + 1).\n";
    std::fs::write(&script, source).unwrap();
    let bin = beamsight_harness::supply::conda::environment(&["erlang=27.3.4"]).unwrap().join("bin");
    let mut command = beamsight(&format!("record -F 997 -o {} -- sh -c", profile.display()));
    let output = command.args(["\"$0\" \"$1\"; exit $?"]).arg(bin.join("escript")).arg(script).output().unwrap();
    assert_eq!(output.status.code(), Some(7), "{}", errors(&output));
    let profile = Folded::parse(&std::fs::read_to_string(profile).unwrap()).unwrap();
    let named = profile.count(|stack| stack.erlang().ends_with(&["brief:main/1", "brief:spin/1"]));
    assert!(named > 30 && profile.count(|stack| stack.has("[unknown]")) * 10 < named, "{:#?}", profile.examples());
}

#[test]
#[ignore = "needs root and downloads"]
fn a_command_runs_as_the_sudo_user_and_keeps_its_output_out_of_the_profile() {
    let mut command = beamsight("record -f folded -o - -- sh -c");
    command.arg("echo ids $(id -u) $(id -G) $USER").env("SUDO_UID", "65534").env("SUDO_GID", "65534");
    let (profile, errors) = succeeds(command.current_dir("/"));
    assert!(
        profile.is_empty() && errors.contains("\nids 65534 65534 nobody\n") && errors.contains("No Erlang VM"),
        "{errors}"
    );
    assert!(fails(&mut beamsight("record -o /dev/null -- /no/such")).contains("cannot run /no/such: no such file"));
}

#[test]
#[ignore = "needs root and downloads"]
fn a_command_and_its_daemon_end_with_the_recording() {
    let mut vm = erl("debian-25");
    vm.args(["-detached", "-eval", "calls:start([])"]);
    let wrapper = format!("{} {RECORD} -d 1500ms --", program());
    let (folded, errors) = succeeds(&mut wrapped(&Vec::from_iter(wrapper.split(' ')), &vm));
    assert_eq!(each_ran(&folded), ["calls"], "{errors}");
    let pid: String = errors.split("(pid ").nth(1).unwrap().chars().take_while(char::is_ascii_digit).collect();
    assert!(!std::fs::exists(format!("/proc/{pid}/exe")).unwrap(), "{errors}");
}

#[test]
#[ignore = "needs root and downloads"]
fn five_capabilities_suffice_without_root() {
    let (node, folder) = (node("debian-25", "garbage"), tempfile::tempdir().unwrap());
    // The checkout may be where another user cannot reach.
    std::fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o755)).unwrap();
    succeeds(Command::new("cp").arg(program()).arg(folder.path()));
    // Debian's and Ubuntu's kernels have a level at which perf events need CAP_SYS_ADMIN.
    let paranoid: i32 =
        std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap().trim().parse().unwrap();
    let capabilities =
        "+bpf,+perfmon,+sys_ptrace,+dac_read_search,+syslog".to_owned() + if paranoid > 2 { ",+sys_admin" } else { "" };
    let mut command = Command::new("setpriv");
    command.args([
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        "--inh-caps",
        &capabilities,
        "--ambient-caps",
        &capabilities,
    ]);
    command.arg(folder.path().join("beamsight")).args(["record", "-d700ms", "-F997", "-ffolded", "-o-"]);
    let (folded, errors) = succeeds(command.arg(format!("--pid={}", node.pid())));
    let profile = Folded::parse(&folded).unwrap();
    assert!(
        profile.count(|stack| stack.0[0] == "garbage:run/1" && stack.has("[gc]")) > 30 && !errors.contains("note:"),
        "{errors}"
    );
}

#[test]
#[ignore = "needs root and downloads"]
fn a_vm_that_cannot_be_read_is_reported() {
    let (_, errors) = in_a_namespace(&format!(
        r#"vm calls 60000 & sleep 0.3
        setpriv --bounding-set=-sys_ptrace "$0" {RECORD} --all -d 300ms; [ $? = 1 ]"#
    ));
    assert!(errors.matches("CAP_SYS_PTRACE").count() == 1 && errors.contains("every VM was left out"), "{errors}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_vm_that_an_old_script_becomes_is_given_time_to_boot() {
    // It stands still early in its boot, for longer than a VM that is up would be tried.
    let (folded, errors) = in_a_namespace(&format!(
        r#"(sleep 5.2; vm calls 2500) & script=$!
        "$0" {RECORD} --pid $script --subprocesses 2>$log & profiler=$!
        until read name </proc/$script/comm && [ $name = beam.smp ]; do :; done
        kill -STOP $script; sleep 1; kill -CONT $script; wait $profiler"#
    ));
    assert!(each_ran(&folded) == ["calls"] && !errors.contains("note:"), "{errors}");
}

/// Shell commands that start `shop@127.0.0.1`, `mailer@127.0.0.1` and `mailer@127.0.0.2`, and wait until they have their names.
const THREE_NODES: &str = r#"
    node() { exec $erl +S 1 +sbwt none -name $1 -dist_listen false -start_epmd false -setcookie none \
        -eval "$2, io:format(standard_error, \"up~n\", []), timer:sleep(60000)" </dev/null 2>>$log; }
    node shop@127.0.0.1 'calls:start([])' & shop=$!
    node mailer@127.0.0.1 ok & node mailer@127.0.0.2 ok & mailer=$!
    ready '^up' 3; : >$log
    "#;

#[test]
#[ignore = "needs root and downloads"]
fn ps_lists_each_vm_with_its_node_and_why_one_cannot_be_profiled() {
    let script = r#""$0" ps --json; setpriv --bounding-set=-sys_ptrace "$0" ps --json; "$0" ps"#;
    let (output, _) = in_a_namespace(&format!("{THREE_NODES}{script}"));
    let lines = Vec::from_iter(output.lines());
    let [vms, unread] = [0, 1]
        .map(|line| serde_json::from_str::<serde_json::Value>(lines[line]).unwrap()["vms"].as_array().unwrap().clone());
    let nodes = Vec::from_iter(vms.iter().map(|vm| vm["node"].as_str().unwrap()));
    assert_eq!(nodes, ["shop@127.0.0.1", "mailer@127.0.0.1", "mailer@127.0.0.2"]);
    let fits = |vm: &serde_json::Value| vm["runtime"] == "OTP 25" && vm["rss"].as_u64() > Some(10 << 20);
    assert!(vms.iter().all(|vm| fits(vm) && vm["can_profile"] == true), "{output}");
    assert!(vms[0]["cpu"].as_f64() > Some(0.1) && vms[1]["cpu"].as_f64().unwrap() < 0.1, "{output}");

    let is_refused = |vm: &serde_json::Value| vm["error"].as_str().is_some_and(|it| it.contains("CAP_SYS_PTRACE"));
    assert!(unread.len() == 3 && unread.iter().all(|vm| is_refused(vm) && vm["can_profile"] == false), "{output}");
    assert!(lines[2].starts_with("PID") && lines[3].contains(" shop@127.0.0.1 ") && lines.len() == 6, "{output}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_node_is_chosen_by_its_name_and_several_are_only_listed() {
    let (output, errors) = in_a_namespace(&format!(
        r#"{THREE_NODES}
        "$0" info --node mailer@127.0.0.2 | grep -qw $mailer || exit 1
        "$0" {RECORD} -d 300ms --node shop 2>/dev/null
        cd $(mktemp -d)
        for words in record dump memory diagnose 'dump --node mailer' 'dump --node sho'; do
            "$0" $words; [ $? = 1 ] || exit 1
        done
        rmdir $PWD"#
    ));
    assert_eq!(each_ran(&output), ["calls"]);
    assert_eq!(errors.matches("error: 3 VMs are running: choose one").count(), 4, "{errors}");
    assert!(errors.contains("2 VMs have the node name `mailer`") && errors.contains("no VM has the node name `sho`"));
    assert_eq!(errors.matches("shop@127.0.0.1").count(), 6, "{errors}");
}

#[test]
#[ignore = "needs root and downloads"]
fn with_no_target_the_only_vm_is_taken() {
    let (folded, errors) = in_a_namespace(&format!(
        r#""$0" dump; [ $? = 1 ] || exit 1
        vm calls 60000 &
        until "$0" ps 2>/dev/null | grep -q yes; do sleep 0.05; done
        "$0" {RECORD} -d 1s"#
    ));
    assert!(each_ran(&folded) == ["calls"] && errors.contains("error: no Erlang VM or Ruby is in sight"), "{errors}");
}
