//! Each format, read by the tool that it is for.

mod support;

use beamsight_harness::folded::Folded;
use beamsight_harness::supply::npm;
use beamsight_offsets::Arch;
use serde_json::Value;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use support::*;

/// A capture of `crowd pair`, reported under `name`, and how many samples each of the two spent in its work.
fn reported(folder: &Path, name: &str) -> (PathBuf, [u64; 2]) {
    let (node, capture, path) = (node("conda-27", "crowd pair"), folder.join("it.beamsight"), folder.join(name));
    succeeds(beamsight(&format!("record --pid {} -d 500ms -F 997 -o", node.pid())).arg(&capture));
    drop(node);
    succeeds(beamsight("report --group-by process -o").arg(&path).arg(&capture));
    let folded =
        Folded::parse(&succeeds(beamsight("report --group-by process -f folded -o -").arg(&capture)).0).unwrap();
    let counts = ["heavy", "light"].map(|name| folded.count(|stack| stack.0[0] == name && stack.has("crowd:work/1")));
    assert!(counts[0] > counts[1] && counts[1] > 0, "{:#?}", folded.examples());
    (path, counts)
}

fn killed_after(time: Duration, options: &str, capture: &Path, once_started: impl FnOnce()) {
    let mut child = beamsight(&format!("record {options} -o")).arg(capture).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stderr.as_mut().unwrap()).lines().next();
    once_started();
    std::thread::sleep(time);
    child.kill().and_then(|()| child.wait()).unwrap();
}

fn index(value: &Value) -> usize {
    value.as_u64().unwrap() as usize
}

#[test]
#[ignore = "needs root and downloads"]
fn go_tool_pprof_reads_functions_lines_and_labels() {
    let folder = tempfile::tempdir().unwrap();
    let (path, [heavy, light]) = reported(folder.path(), "out.pb.gz");
    let pprof = |options: &str| {
        let text = succeeds(&mut go_pprof(&format!("-sample_index=samples {options}"), path.to_str().unwrap())).0;
        Vec::from_iter(text.split_whitespace()).join(" ")
    };
    for (name, count) in [("heavy", heavy), ("light", light)] {
        let top = pprof(&format!("-top -nodefraction=0 -tagfocus=registered_name={name} -show=crowd:work"));
        assert!(
            top.contains(&format!("Showing nodes accounting for {count},")) && top.ends_with("crowd:work/1"),
            "{top}"
        );
    }
    let (lines, tags) = (pprof("-top -lines"), pprof("-tags"));
    assert!(lines.contains("crowd:pass/2 crowd.erl:"), "{lines}");
    assert!(
        ["process:", "pid:", "<0.", "initial_call:", "crowd:pass/2", "erts_sched_"].iter().all(|it| tags.contains(it)),
        "{tags}"
    );
}

#[test]
#[ignore = "needs root and downloads"]
fn speedscopes_own_schema_accepts_it() {
    let (folder, packages) = (tempfile::tempdir().unwrap(), ["speedscope@1.22.2", "ajv@8.17.1"]);
    let (path, [heavy, _]) = reported(folder.path(), "out.speedscope.json");
    let modules = npm::installed(&packages);
    let script = "const ajv = new (require('ajv'))({strict: false}), read = path => JSON.parse(fs.readFileSync(path));
        const schema = require('speedscope/dist/release/file-format-schema.json');
        console.log(ajv.validate(schema, read(process.argv[1])) ? 'valid' : ajv.errorsText())";
    let modules = modules.unwrap();
    let verdict = || succeeds(Command::new("node").current_dir(&modules).args(["-e", script]).arg(&path)).0;
    assert_eq!(verdict(), "valid\n");

    let text = fs::read_to_string(&path).unwrap();
    let document: Value = serde_json::from_str(&text).unwrap();
    let (first, name) = (&document["profiles"][0], |frame: &Value| &document["shared"]["frames"][index(frame)]["name"]);
    let samples = first["samples"].as_array().unwrap().iter().zip(first["weights"].as_array().unwrap());
    let own = samples.filter(|(stack, _)| {
        name(&stack[0]) == "heavy" && stack.as_array().unwrap().iter().any(|it| name(it) == "crowd:work/1")
    });
    assert_eq!(own.map(|(_, weight)| weight.as_u64().unwrap()).sum::<u64>(), heavy * (1_000_000_000 / 997));
    fs::write(&path, text.replace("nanoseconds", "fortnights")).unwrap();
    assert_ne!(verdict(), "valid\n");
}

#[test]
#[ignore = "needs root and downloads"]
fn firefox_has_each_sample_at_its_time() {
    let folder = tempfile::tempdir().unwrap();
    let (path, [heavy, _]) = reported(folder.path(), "out.json.gz");
    let document: Value = serde_json::from_reader(flate2::read::GzDecoder::new(fs::File::open(path).unwrap())).unwrap();
    let (mut count, mut last) = (0, 0f64);
    for thread in document["threads"].as_array().unwrap() {
        let name = |stack: usize| {
            let function = &thread["frameTable"]["func"][index(&thread["stackTable"]["frame"][stack])];
            thread["stringArray"][index(&thread["funcTable"]["name"][index(function)])].as_str().unwrap()
        };
        for leaf in thread["samples"]["stack"].as_array().unwrap() {
            let prefix = |&stack: &usize| thread["stackTable"]["prefix"][stack].as_u64().map(|stack| stack as usize);
            let names: Vec<_> = std::iter::successors(Some(index(leaf)), prefix).map(name).collect();
            count += u64::from(names.last() == Some(&"heavy") && names.contains(&"crowd:work/1"));
        }
        last = last.max(thread["samples"]["timeDeltas"].as_array().unwrap().iter().filter_map(Value::as_f64).sum());
    }
    assert!(count == heavy && last > 400.0, "{count} of {heavy} samples, the last at {last} ms");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_capture_that_sigkill_cut_off_reads_up_to_the_cut() {
    let (node, folder) = (node("debian-25", "calls"), tempfile::tempdir().unwrap());
    let path = folder.path().join("cut.beamsight");
    killed_after(Duration::from_secs(1), &format!("--pid {} -F 997", node.pid()), &path, || ());
    let (folded, errors) = succeeds(beamsight("report -f folded -o -").arg(&path));
    assert!(
        errors.contains("was cut off") && Folded::parse(&folded).unwrap().count(|it| it.0[0] == "calls:run/1") > 30,
        "{errors}"
    );

    assert!(fails(beamsight("report -o").arg(&path).arg(&path)).contains("is the input itself"));
    assert!(fails(&mut beamsight("report -o /dev/null /dev/zero")).contains("not a capture"));
    fs::File::options().write(true).open(&path).unwrap().set_len(5 << 30).unwrap();
    assert!(fails(beamsight("report -o /dev/null").arg(&path)).contains("over the limit of 4 GiB"));
}

#[test]
#[ignore = "needs root and downloads"]
fn a_full_disk_ends_the_recording_and_loses_nothing() {
    let (node, folder) = (node("debian-25", "calls"), tempfile::tempdir().unwrap());
    let script = r#"mkdir small && mount -t tmpfs -o size=24k small small || exit
        TMPDIR=. "$0" record --pid $1 -F 997 -o small/it.beamsight; [ $? = 1 ] || exit 1
        "$0" report -f folded -o cut small/it.beamsight && "$0" report -f folded -o whole beamsight-*"#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script, &program(), &node.pid().to_string()]);
    let (_, errors) = succeeds(command.current_dir(folder.path()));
    let [cut, whole] = ["cut", "whole"]
        .map(|name| Folded::parse(&fs::read_to_string(folder.path().join(name)).unwrap()).unwrap().total());
    assert!(errors.contains("no storage space; it is all in") && 0 < cut && cut < whole, "{cut} of {whole}: {errors}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_cut_capture_has_the_blocks_that_never_ended() {
    let nif = beamsight_harness::beam::workloads::nif(Arch::HOST, true).unwrap();
    let (mut node, folder) =
        (node("debian-25", &format!("natives load {}", nif.display())), tempfile::tempdir().unwrap());
    let path = folder.path().join("cut.beamsight");
    // One is stuck from before the recording, and one from within it.
    node.run("blocking").unwrap();
    killed_after(Duration::from_secs(3), &format!("--off-cpu --pid {}", node.pid()), &path, || {
        drop(node.run("blocking"))
    });
    let folded = Folded::parse(&succeeds(beamsight("report -f folded -o - -g thread").arg(&path)).0).unwrap();
    let stuck =
        folded.filter(|stack| stack.has("blocking:stuck/1")).0.into_iter().filter(|(_, time)| *time >= 1_000_000);
    assert_eq!(stuck.count(), 2, "{:#?}", folded.examples());
}
