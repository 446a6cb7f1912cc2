//! `dump`, `memory` and `diagnose` on core files, from the kernel and from `gcore`.

mod support;

use beamsight_harness::beam::node::Node;
use beamsight_harness::incidents::{diagnose, start};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use support::*;

const RUNTIMES: [&str; 3] = ["debian-25", "conda-27", "stripped-29"];

fn json(arguments: &str) -> Value {
    serde_json::from_str(&succeeds(&mut beamsight(&format!("{arguments} --json"))).0).unwrap()
}

/// Has the kernel write a core of a VM that runs `workload`, and then `end`s. The file is in `folder`.
fn kernel_core(runtime: &str, folder: &Path, workload: &str, end: impl FnOnce(&Node)) -> PathBuf {
    let pattern = fs::read_to_string("/proc/sys/kernel/core_pattern").unwrap();
    assert!(!pattern.contains(['|', '/']), "this takes a kernel.core_pattern that is a plain name, such as `core`");
    let mut node = start(runtime, "").unwrap();
    prlimit(Pid::from_raw(node.pid() as i32), Resource::Core, Rlimit { current: None, maximum: None }).unwrap();
    node.run(&format!("trouble in {}", folder.display())).unwrap();
    node.run(workload).unwrap();
    end(&node);
    node.wait().unwrap();
    folder.read_dir().unwrap().next().unwrap().unwrap().path()
}

fn signal(node: &Node, name: &str) {
    succeeds(Command::new("kill").args([name, &node.pid().to_string()]));
}

#[test]
#[ignore = "needs root and downloads"]
fn a_core_of_a_deadlocked_node_reads_as_the_node_did() {
    for runtime in RUNTIMES {
        let (mut node, folder) = (node(runtime, "hoard fill"), tempfile::tempdir().unwrap());
        node.run("stuck").unwrap();
        signal(&node, "-STOP");
        let (pid, core) = (node.pid(), folder.path().join(format!("core.{}", node.pid())));
        succeeds(Command::new("gcore").arg("-o").arg(folder.path().join("core")).arg(pid.to_string()));
        let both = |command: &str| {
            [format!("--pid {pid}"), format!("--core {}", core.display())].map(|it| json(&format!("{command} {it}")))
        };

        let [live, copy] = both("dump --lines");
        assert!(live == copy && copy["deadlocks"].as_array().unwrap().len() == 3, "{runtime}");
        let [live, copy] = both("memory");
        assert!(["classes", "processes", "ets", "mailboxes"].iter().all(|&part| live[part] == copy[part]), "{runtime}");
        let findings = &diagnose(program().as_ref(), &format!("--core {}", core.display())).unwrap()["findings"];
        assert_eq!(findings[0]["kind"], "deadlock");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_crash_in_a_nif_has_its_c_stack_under_its_caller_and_its_process() {
    for (runtime, nif) in RUNTIMES.into_iter().zip(["crash", "dirty_crash", "crash"]) {
        let folder = tempfile::tempdir().unwrap();
        let core = kernel_core(runtime, folder.path(), &format!("trouble {nif}"), |_| {});
        let crash = &json(&format!("dump --core {}", core.display()))["crash"];
        let stack = Vec::from_iter(crash["stack"].as_array().unwrap().iter().map(|frame| frame.as_str().unwrap()));
        assert!(stack[0].starts_with("trouble:'-stage/2-fun-"), "{runtime}: {stack:?}");
        assert_eq!(stack[1..3], ["trouble:decode/1", &format!("natives:{nif}/1")], "{runtime}");
        assert!(stack.ends_with(&["harness_crash", "harness_fault"]), "{runtime}: {stack:?}");
        assert!(
            crash["signal"] == "SIGSEGV" && crash["address"] == 16 && crash["process"]["name"] == "culprit",
            "{crash}"
        );
        let first = &diagnose(program().as_ref(), &format!("--core {}", core.display())).unwrap()["findings"][0];
        assert!(first["kind"] == "exit" && first["subject"] == format!("natives:{nif}/1"), "{first}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_core_without_the_jits_code_gives_the_rest_and_one_that_is_cut_or_of_another_build_is_refused() {
    let (folder, root) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let core = kernel_core("stripped-28", folder.path(), "hoard fill", |node| {
        fs::write(format!("/proc/{}/coredump_filter", node.pid()), "0x31").unwrap();
        signal(node, "-ABRT");
    });
    let (text, notes) = succeeds(&mut beamsight(&format!("dump --process off_heap --core {}", core.display())));
    assert!(
        notes.contains("bit 1 of /proc/PID/coredump_filter")
            && text.starts_with("Ended by SIGABRT, which came from outside"),
        "{text}"
    );
    assert!(text.contains("off_heap") && !text.contains("hoard:hold/2 ("), "{text}");
    let memory = json(&format!("memory --core {}", core.display()));
    assert!(
        memory["mailboxes"][0]["shapes"][0]["count"].as_u64() > Some(0) && memory["ets"][0]["size"].as_u64() > Some(0)
    );

    let elsewhere =
        || fails(&mut beamsight(&format!("dump --core {} --root {}", core.display(), root.path().display())));
    assert!(elsewhere().contains("beam.smp is not there"));
    fs::copy(
        runtime("stripped-29").on_host().unwrap().programs().unwrap().join("beam.smp"),
        root.path().join("beam.smp"),
    )
    .unwrap();
    assert!(elsewhere().contains("beam.smp is another build"));
    fs::File::options().write(true).open(&core).unwrap().set_len(1 << 20).unwrap();
    assert!(elsewhere().contains("it is cut off after 1048576 of "));
    assert!(fails(&mut beamsight(&format!("diagnose --core {}", program()))).contains("it is no core file"));
}
