//! Each mistake gets one clear line and exit status 1.

mod support;

use beamsight_harness::beam::node::{Erlang, Node};
use beamsight_harness::supply::{conda, scratch};
use beamsight_offsets::{Field, Table};
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use support::*;

fn record_error(pid: impl std::fmt::Display) -> String {
    fails(&mut beamsight(&format!("record --pid {pid} --duration 1s --output /dev/null")))
}

/// A VM whose executable has `from` replaced by `to`.
fn patched(from: &str, to: &str) -> (Node, tempfile::TempDir) {
    patched_with_flags(from, to, &[])
}

fn patched_with_flags(from: &str, to: &str, flags: &[String]) -> (Node, tempfile::TempDir) {
    let (runtime, folder) = (runtime("conda-27"), scratch().unwrap());
    let prefix = folder.path().join("prefix");
    succeeds(Command::new("cp").arg("-al").arg(runtime.prefix(beamsight_offsets::Arch::HOST).unwrap()).arg(&prefix));
    let erlang = Erlang(prefix.join("lib/erlang"));
    // sed writes a new file, so the original that this is linked to stays as it is. Nor does this
    // process ever have it open for writing, which another test's fork could inherit.
    let emulator = erlang.programs().unwrap().join("beam.smp");
    succeeds(Command::new("sed").env("LC_ALL", "C").args(["-i", &format!("s|{from}|{to}|")]).arg(emulator));
    let mut node = Node::start(&erlang, &runtime.workloads().unwrap(), flags).unwrap();
    node.run("deep narrow 300").unwrap();
    (node, folder)
}

#[test]
#[ignore = "needs root and downloads"]
fn no_such_process() {
    assert_eq!(record_error(4_194_999), "error: no process has the pid 4194999\n");
    assert!(record_error(u32::MAX).contains("no process has the pid"));
}

#[test]
#[ignore = "needs root and downloads"]
fn not_a_vm() {
    let line = record_error(std::process::id());
    assert!(line.contains("is not an Erlang VM"), "{line}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_wrapper_is_answered_with_the_vm_below_it() {
    let erl = runtime("conda-27").on_host().unwrap().command().unwrap();
    let mut wrapper = wrapped(&["sh", "-c", "\"$@\"; true", "sh"], &erl);
    wrapper.args(["-eval", "io:put_chars([os:getpid(), 10]), io:get_line(\"\"), halt()"]);
    let mut wrapper = wrapper.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let vm = BufReader::new(wrapper.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let line = record_error(wrapper.id());
    wrapper.wait().unwrap();
    let expected = format!("(sh) is not an Erlang VM or a Ruby: one runs below it, so use --pid {vm}\n");
    assert!(line.ends_with(&expected), "{line}");
}

#[test]
#[ignore = "needs root and downloads"]
fn no_privilege() {
    let node = node("conda-27", "");
    // The checkout may be where another user cannot reach.
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(folder.path(), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    succeeds(Command::new("cp").arg(program()).arg(folder.path()));
    let copy = folder.path().join("beamsight");
    let arguments =
        ["record", "--pid", &node.pid().to_string(), "--output", "/dev/null", "--duration", "1s"].map(String::from);

    let line = fails(Command::new(&copy).args(&arguments).uid(NOBODY).gid(NOBODY));
    assert!(line.contains("no permission to read process") && line.contains("sudo"), "{line}");
    let line =
        fails(Command::new("setpriv").arg("--bounding-set=-bpf,-perfmon,-sys_admin").arg(&copy).args(&arguments));
    assert!(line.contains("CAP_BPF and CAP_PERFMON"), "{line}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_release_before_the_jit() {
    let erlang = Erlang(conda::environment(&["erlang=23.3.4"]).unwrap().join("lib/erlang"));
    let mut command = erlang.command().unwrap();
    command.args(["-eval", "io:put_chars(\"ready\\n\"), io:get_line(\"\"), halt()"]);
    let line = record_error(Node::spawn(command).unwrap().pid());
    assert!(line.ends_with("runs OTP 23, and beamsight supports OTP 24 and later\n"), "{line}");
}

/// No packaged build since OTP 24 has the interpreter, whose banner differs only in this.
#[test]
#[ignore = "needs root and downloads"]
fn the_interpreter_flavour() {
    let (node, _folder) = patched(" \\[jit:ns%s\\]", "       %s  ");
    let line = record_error(node.pid());
    assert!(line.contains("interpreter flavour of OTP 27"), "{line}");
}

#[test]
#[ignore = "needs root and downloads"]
fn an_unknown_release_is_inferred_with_a_notice() {
    let (node, _folder) = patched("Erlang/OTP 27%s", "Erlang/OTP 77%s");
    let (profile, errors) = record(&node, "");
    assert!(errors.contains("note: there is no offset table for OTP 77"), "{errors}");
    assert!(errors.contains("note: Process.reds could not be proved"), "{errors}");
    assert!(profile.count(|stack| stack.erlang().len() == 300 && stack.0[0] == "deep:run/3") > 30);
}

#[test]
#[ignore = "needs root and downloads"]
fn a_vm_without_line_tables_loses_only_its_lines() {
    for (release, is_known) in [(27, true), (77, false)] {
        let (node, _folder) = patched_with_flags("Erlang/OTP 27%s", &format!("Erlang/OTP {release}%s"), &["+L".into()]);
        let (profile, errors) = record(&node, "--lines");
        assert!(
            if is_known { !errors.contains("note:") } else { errors.contains("so frames have no lines") },
            "{errors}"
        );
        assert!(profile.count(|stack| stack.erlang().len() == 300 && stack.0[0] == "deep:run/3") > 30);
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_build_that_differs_from_its_table_is_caught_and_inferred() {
    let (node, _folder) = patched("Erlang/OTP 27%s", "Erlang/OTP 25%s");
    let (profile, errors) = record(&node, "");
    assert!(errors.contains("note: this build of OTP 25 differs from its offset table in BeamCodeHeader."), "{errors}");
    assert!(profile.count(|stack| stack.erlang().len() == 300 && stack.0[0] == "deep:run/3") > 30);
}

#[test]
#[ignore = "needs root and downloads"]
fn an_unknown_release_whose_stacks_cannot_be_proved_is_refused() {
    let (node, _folder) = patched("Erlang/OTP 27%s\\(.*\\)", "Erlang/OTP 77%s\\1|; s|call_bif_shared|call_xyz_shared");
    let line = record_error(node.pid());
    assert!(line.contains("runs OTP 77") && line.contains("Process.current could not be inferred"), "{line}");
    assert!(line.contains("tables for OTP 24, 25, 26, 27, 28, 29") && line.contains("cargo xtask offsets"), "{line}");
}

/// These offsets are tested only when they are needed, and are then inferred if they do not fit.
#[test]
#[ignore = "needs root and downloads"]
fn no_wrong_offset_for_memory_gives_a_wrong_figure() {
    let (node, folder) = (node("stripped-29", "hoard fill"), tempfile::tempdir().unwrap());
    succeeds(Command::new("kill").args(["-STOP", &node.pid().to_string()]));
    let table = Table::built_in().into_iter().find(|table| table.name() == "otp-29-x86_64").unwrap();
    let path = folder.path().join("table.json");
    let figures = |table: &Table| {
        fs::write(&path, table.to_json()).unwrap();
        let (json, _) =
            succeeds(&mut beamsight(&format!("memory --json --pid {} --offsets {}", node.pid(), path.display())));
        let all: serde_json::Value = serde_json::from_str(&json).unwrap();
        ["classes", "binaries", "ets", "modules"].map(|part| all[part].clone())
    };
    let right = figures(&table);
    for (&field, &offset) in table.offsets.iter().filter(|(field, _)| field.is_for_memory()) {
        for wrong in [offset - 8, offset + 8] {
            let mut table = table.clone();
            table.offsets.insert(field, wrong);
            assert!(figures(&table) == right, "{field} = {wrong}");
        }
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn each_wrong_offset_is_caught_at_attach() {
    let (node, folder) = (node("stripped-29", "calibration"), tempfile::tempdir().unwrap());
    let table = Table::built_in().into_iter().find(|table| table.name() == "otp-29-x86_64").unwrap();
    let path = folder.path().join("table.json");
    let dump = |table: &Table| {
        fs::write(&path, table.to_json()).unwrap();
        beamsight(&format!("dump --each --pid {} --offsets {}", node.pid(), path.display()))
    };
    succeeds(&mut dump(&table));
    let mut missed = Vec::new();
    for (&field, &offset) in table.offsets.iter().filter(|(field, _)| !field.is_for_memory()) {
        for wrong in [offset.checked_sub(8), Some(offset + 8)].into_iter().flatten() {
            let mut table = table.clone();
            table.offsets.insert(field, wrong);
            let output = dump(&table).output().unwrap();
            if output.status.code() != Some(1) || !errors(&output).contains(field.name()) {
                missed.push(format!("{field} = {wrong}: {}", errors(&output)));
            }
        }
    }
    assert_eq!(missed, Vec::<String>::new());

    let mut incomplete = table;
    incomplete.offsets.remove(&Field::ProcessHend);
    assert!(fails(&mut dump(&incomplete)).contains("Process.hend is wrong or missing"));
}

#[test]
#[ignore = "needs root and downloads"]
fn an_unusable_table_file() {
    let error = |path| fails(&mut beamsight(&format!("record --pid 1 --output /dev/null --offsets {path}")));
    assert!(error("/no/such.json").contains("/no/such.json: No such file"));
    assert!(error("/dev/zero").contains("over 1 MiB"));
    assert!(error("/etc/passwd").contains("line 1"));
}

#[test]
#[ignore = "needs root and downloads"]
fn an_unwritable_output_is_found_before_recording() {
    let node = node("conda-27", "calls");
    // With no duration, a recording that started would never end.
    for (path, cause) in [
        ("/no/such/folder/out.svg", "no such file or folder"),
        ("/tmp", "is a directory"),
        ("/tmp/no-such-folder/", "is a directory"),
        ("/proc/out.svg", ""),
    ] {
        let line = fails(&mut beamsight(&format!("record --pid {} --output {path}", node.pid())));
        assert!(line.starts_with(&format!("error: cannot write {path}: ")) && line.contains(cause), "{line}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_failure_leaves_an_existing_file_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.svg");
    fs::write(&path, "precious").unwrap();
    fails(&mut beamsight(&format!("record --pid 4194999 --output {}", path.display())));
    assert_eq!(
        (fs::read_to_string(path).unwrap().as_str(), fs::read_dir(folder.path()).unwrap().count()),
        ("precious", 1)
    );
}

#[test]
#[ignore = "needs root and downloads"]
fn wrong_usage_has_status_2() {
    for arguments in [
        "record --pid 1 --node shop",
        "record --pid 1 --off-cpu --sampler ptrace",
        "record --pid x",
        "record --pid 1 --duration soon",
        "record --pid 1 --frequency 0",
        "record --pid 1 -o out.json",
        "record --pid 1 -o out.png",
        "record --pid <0.80.0>",
        "offsets --pid 1 2",
        "serve --pid 1 --listen host:http",
        "record --pid 1 --all",
        "record --subprocesses",
        "record --pid 1 --group-by node",
        "report",
        "dump --node shop --core core",
    ] {
        assert_eq!(beamsight(arguments).output().unwrap().status.code(), Some(2), "{arguments}");
    }
}
