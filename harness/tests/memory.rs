//! `memory` on leaks, under churn and in each output. The cells check its figures against the VM's own.

mod support;

use beamsight_harness::beam::node::Node;
use beamsight_harness::folded::Folded;
use beamsight_harness::serving::Serving;
use beamsight_harness::supply::scratch;
use beamsight_harness::{repository, turnover};
use serde_json::Value;
use std::path::Path;
use std::sync::Mutex;
use support::*;

/// The tests that keep the CPUs busy leave them to those that watch for growth.
static TURN: Mutex<()> = Mutex::new(());

fn text(node: &Node, options: &str) -> String {
    succeeds(&mut beamsight(&format!("memory -p {} {options}", node.pid()))).0
}

fn json(node: &Node, options: &str) -> Value {
    serde_json::from_str(&text(node, &format!("--json {options}"))).unwrap()
}

fn named<'a>(rows: &'a Value, name: &str) -> &'a Value {
    rows.as_array().unwrap().iter().find(|row| row["name"] == name).unwrap_or_else(|| panic!("no {name} in {rows}"))
}

/// Watches a healthy node to which one leak is added, and checks that this is the first thing that grows.
fn watch(runtime: &str, leak: &str, kind: &str, subject: &str) -> Value {
    let mut node = node(runtime, "");
    if leak == "malloc" {
        let nif = beamsight_harness::beam::workloads::nif(beamsight_offsets::Arch::HOST, true).unwrap();
        node.run(&format!("natives load {}", nif.display())).unwrap();
    }
    node.run(&format!("leaks {leak}")).unwrap();
    let (survey, log) = succeeds(&mut beamsight(&format!("memory -p {} -d 4s --json -v", node.pid())));
    // Without those, freed heaps would now and then pass for a leak in `malloc`.
    assert!(log.contains("has_caches=true"), "{log}");
    let survey: Value = serde_json::from_str(&survey).unwrap();
    let first = &survey["growing"][0];
    assert!(
        first["kind"] == kind && first["subject"].as_str().unwrap().contains(subject),
        "{leak}: {:#}",
        survey["growing"]
    );
    assert!(!survey.to_string().contains("hunter"));
    survey
}

#[test]
#[ignore = "needs root and downloads"]
fn each_staged_leak_comes_first_and_a_busy_healthy_node_has_none() {
    let _turn = TURN.lock();
    let leads = |survey: &Value, list: &str, name: &str| {
        let first = &survey[list][0];
        assert!(first["name"] == name && first["growth"].as_f64() > Some(0.0), "{list}: {first:#}");
    };
    let leaks: [&(dyn Fn() + Sync); 8] = [
        &|| leads(&watch("stripped-24", "binaries", "binary", "leaky"), "binary_holders", "leaky"),
        &|| leads(&watch("debian-25", "rows", "ets", "sessions"), "ets", "sessions"),
        &|| {
            let survey = watch("stripped-26", "mailbox", "mailbox", "leaky");
            leads(&survey, "mailboxes", "leaky");
            assert_eq!(survey["mailboxes"][0]["shapes"][0]["shape"], "{unexpected, _, _}");
        },
        &|| leads(&watch("conda-27", "heap", "heap", "leaky"), "processes", "leaky"),
        &|| assert!(watch("stripped-28", "atoms", "atoms", "tenant_*")["atoms"]["growth"].as_f64() > Some(50.0)),
        &|| {
            leads(
                &watch("stripped-29", "processes", "group", "mostly in leaks:forgotten/0"),
                "groups",
                "erlang:apply/2",
            )
        },
        &|| assert!(named(&watch("conda-27", "malloc", "malloc", "NIFs")["resident"], "malloc")["trend"] == "rising"),
        &|| {
            let healthy = text(&node("stripped-28", "leaks"), "-d 4s");
            assert!(healthy.contains("Nothing grew steadily"), "{healthy}");
        },
    ];
    for together in leaks.chunks(4) {
        std::thread::scope(|scope| together.iter().for_each(|leak| drop(scope.spawn(leak))));
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn under_churn_no_figure_is_absurd_and_no_secret_shows() {
    let _turn = TURN.lock();
    for runtime in ["debian-25", "stripped-29"] {
        turnover::survey_repeatedly(Path::new(&program()), &node(runtime, "turnover"), 10).unwrap();
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn contents_are_shown_only_on_request_and_each_file_says_who_holds_what() {
    let node = node("conda-27", "hoard fill");
    let (screen, with_contents) = (text(&node, ""), text(&node, "--contents"));
    assert!(!screen.contains("hunter") && screen.lines().count() <= 70, "{screen}");
    assert!(
        with_contents.contains(r#"such as {'$gen_call', {#Pid, [alias, ...]}, {lookup, <<"hunter2">>}}"#),
        "{with_contents}"
    );

    let folded = Folded::parse(&text(&node, "-o - -f folded")).unwrap();
    assert_eq!(folded.count(|stack| stack.0 == ["binary", "in ets", "pinning"]), 20 * 64 * 1024);
    assert_eq!(folded.count(|stack| stack.0 == ["binary", "in mailboxes", "off_heap"]), 400 * 1024);
    let folder = scratch().unwrap();
    let [svg, pprof] = ["m.svg", "m.pb.gz"].map(|name| folder.path().join(name).display().to_string());
    assert!([&svg, &pprof].iter().all(|path| text(&node, &format!("-o {path}")).contains("Limits")));
    assert!(std::fs::read_to_string(svg).unwrap().contains("<title>slicer (2,048,000 bytes"));
    let (top, _) = succeeds(&mut go_pprof("-top -unit=kB", &pprof));
    assert!(
        top.contains("Type: inuse_space")
            && top.lines().any(|it| it.trim().starts_with("2000kB") && it.ends_with(" slicer")),
        "{top}"
    );

    let (metrics, survey) = (
        Serving::start(Path::new(&program()), &format!("--pid {}", node.pid())).unwrap().metrics().unwrap(),
        json(&node, ""),
    );
    let metric =
        |name: &str, label: &str| metrics[&format!("beamsight_vm_{name}{{os_pid=\"{}\",{label}}}", node.pid())];
    assert_eq!(survey["classes"]["ets"], metric("memory_bytes", "class=\"ets\"") as u64);
    assert_eq!(survey["atoms"]["count"], metric("resource_count", "resource=\"atoms\"") as u64);
    assert!(
        (36..=37).contains(&metrics.keys().filter(|name| name.starts_with("beamsight_vm_")).count()),
        "{metrics:#?}"
    );

    let dump: Value =
        serde_json::from_str(&succeeds(&mut beamsight(&format!("dump --json -p {}", node.pid()))).0).unwrap();
    assert_eq!(named(&dump["processes"], "slicer")["binary_bytes"], 2_048_000);
}

#[test]
#[ignore = "needs root and downloads"]
fn without_allocators_or_with_an_old_table_the_rest_is_given() {
    let old_table = repository().join("offsets/tests/tables/otp-27-x86_64.json");
    let with_old_table =
        if cfg!(target_arch = "x86_64") { format!("--offsets {}", old_table.display()) } else { String::new() };
    for (flags, options) in [(&["+Mea", "min"][..], ""), (&["+e", "50000", "+dcg1", "+S", "3"], &*with_old_table)] {
        let survey = json(&node_with("conda-27", flags, "hoard fill"), options);
        assert_eq!(named(&survey["processes"], "slicer")["binary_bytes"], 2_048_000);
        assert_eq!(named(&survey["ets"], "split")["size"], 50);
        if options.is_empty() {
            assert!(
                survey["classes"].is_null() && survey["missing"][0]["reason"].as_str().unwrap().contains("+Mea min")
            );
        } else {
            assert!(survey["classes"]["ets"].as_u64() > Some(1 << 20) && survey["missing"] == Value::Array(Vec::new()));
            assert_eq!(survey["limits"]["tables"]["limit"], 50_000);
        }
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_ruby_is_refused_and_so_is_a_file_of_another_format() {
    let mut command = ruby("ruby-40").command();
    command.args(["-e", "$stdout.sync = true; puts 'ready'; $stdin.gets"]);
    let ruby = Node::spawn(command).unwrap();
    assert!(
        fails(&mut beamsight(&format!("memory -p {}", ruby.pid())))
            .contains("runs Ruby 4.0, and `memory` is only for an Erlang VM")
    );
    let output = beamsight(&format!("memory -p {} -o memory.json", ruby.pid())).output().unwrap();
    assert!(output.status.code() == Some(2) && errors(&output).contains("--json prints JSON"), "{}", errors(&output));
}

#[test]
#[ignore = "needs root and downloads"]
fn messages_from_another_node_are_their_receivers() {
    for runtime in ["stripped-24", "conda-27", "stripped-29"] {
        let [far, mut near] = two_nodes(runtime);
        near.run("hoard remote n@127.0.0.2").unwrap();
        let survey = json(&far, "");
        // The receiver may have decoded the first few.
        let (holder, shapes) = (&survey["binary_holders"][0], &named(&survey["mailboxes"], "inbox")["shapes"]);
        let sum =
            |field: &str| shapes.as_array().unwrap().iter().map(|shape| shape[field].as_u64().unwrap()).sum::<u64>();
        let held = holder["binary_share"].as_u64().unwrap() + holder["mailbox_binary_share"].as_u64().unwrap();
        assert!(holder["name"] == "inbox" && sum("count") == 20, "{runtime}: {holder} {shapes}");
        assert!(
            [held, sum("binary_share")].iter().all(|it| (10_000_000..12_000_000).contains(it)),
            "{runtime}: {holder} {shapes}"
        );
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_process_that_never_rests_has_its_binaries() {
    let _turn = TURN.lock();
    let node = node("stripped-28", "hoard restless");
    for _ in 0..10 {
        let survey = json(&node, "");
        let (holder, missing) = (&survey["binary_holders"][0], &survey["missing"]);
        let bytes = holder["binary_bytes"].as_u64().unwrap_or(0);
        assert!(holder["name"] == "restless" && (10_240_000..40_000_000).contains(&bytes), "{holder} {missing}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_name_cannot_reorder_the_line_that_it_is_in() {
    let node = &mut elixir(r#"Process.register(self(), :"a\u202Eb"); Process.put(:held, Enum.to_list(1..500_000))"#);
    node.run("").unwrap();
    let screen = text(node, "");
    assert!(screen.contains(r"'a\x{202E}b'") && !screen.contains('\u{202e}'), "{screen}");
}

/// A release boots so. Its first few hundred pids go to processes that each load one module.
#[test]
#[ignore = "needs root and downloads"]
fn the_tables_of_a_node_in_embedded_mode_are_found() {
    for name in ["stripped-26", "conda-27", "stripped-29"] {
        let mut command = erl(name);
        command.args(["-mode", "embedded", "-eval", r#"io:format("ready~n"), io:get_line(""), halt()"#]);
        let node = beamsight_harness::driven::Node::spawn(command).unwrap();
        let (text, _) = succeeds(&mut beamsight(&format!("memory --json --pid {}", node.pid())));
        let all: serde_json::Value = serde_json::from_str(&text).unwrap();
        let has_table = all["ets"].as_array().is_some_and(|tables| tables.iter().any(|it| it["name"] == "ac_tab"));
        assert!(has_table && all["classes"]["ets"].as_u64() > Some(0), "{name}: {}", all["missing"]);
    }
}
