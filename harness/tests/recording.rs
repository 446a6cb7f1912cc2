//! `record` and `info`, as a user runs them.

mod support;

use beamsight_harness::beam::node::Node;
use beamsight_harness::folded::Folded;
use rustix::process::{Pid, Signal, kill_process};
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;
use std::time::Duration;
use support::*;

/// Records with no duration until `end` has run. Returns the file, and the rest of standard error.
fn record_until(node: Node, end: impl FnOnce(Pid, Node) -> Option<Node>) -> (Folded, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.folded");
    let mut command = beamsight(&format!("record --pid {} -F 997 -o {}", node.pid(), path.display()));
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let (mut errors, mut text) = (BufReader::new(child.stderr.take().unwrap()), String::new());
    errors.read_line(&mut text).unwrap();
    assert!(text.starts_with("Recording OTP 25") && !path.exists(), "{text}");
    std::thread::sleep(Duration::from_millis(700));
    let _node = end(Pid::from_child(&child), node);
    errors.read_to_string(&mut text).unwrap();
    assert!(child.wait().unwrap().success(), "{text}");

    let profile = Folded::parse(&fs::read_to_string(path).unwrap()).unwrap();
    assert!(text.contains(&format!("\n{} samples taken", profile.total())), "{text}");
    assert!(profile.count(|stack| stack.0[0] == "calls:run/1") > 30, "{:#?}", profile.examples());
    (profile, text)
}

#[test]
#[ignore = "needs root and downloads"]
fn a_signal_still_leaves_the_whole_profile() {
    for signal in [Signal::INT, Signal::TERM] {
        let (_, errors) = record_until(node("debian-25", "calls"), |profiler, node| {
            kill_process(profiler, signal).ok().map(|()| node)
        });
        assert!(!errors.contains('\x1b') && !errors.contains('\r'), "a progress bar off a terminal: {errors:?}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn so_does_the_death_of_the_vm() {
    let (_, errors) = record_until(node("debian-25", "calls"), |_, _| None);
    assert!(errors.contains("The VM exited"), "{errors}");
}

#[test]
#[ignore = "needs root and downloads"]
fn odd_names_stay_text_in_the_flame_graph_which_belongs_to_the_sudo_user() {
    let (mut node, folder) = (node("debian-25", ""), tempfile::tempdir().unwrap());
    let printed = node.run("odd_names").unwrap();
    let mut command = beamsight(&format!("record --pid {} --duration 500ms --frequency 499", node.pid()));
    succeeds(command.current_dir(folder.path()).env("SUDO_UID", "1234").env("SUDO_GID", "4321"));

    let files: Vec<_> = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()).collect();
    let [path] = &files[..] else { panic!("{files:?}") };
    let metadata = fs::metadata(path).unwrap();
    assert_eq!((path.extension().unwrap().to_str(), metadata.uid(), metadata.gid()), (Some("svg"), 1234, 4321));
    let svg = fs::read_to_string(path).unwrap();
    let document = roxmltree::Document::parse_with_options(
        &svg,
        roxmltree::ParsingOptions { allow_dtd: true, ..Default::default() },
    )
    .unwrap();
    let titles: Vec<_> =
        document.descendants().filter(|node| node.has_tag_name("title")).filter_map(|node| node.text()).collect();
    assert_eq!(printed.len(), 5);
    for name in printed {
        assert!(titles.iter().any(|title| title.starts_with(&format!("{name} ("))), "{name} is not in {titles:#?}");
    }
    assert_eq!(document.descendants().filter(|node| node.has_tag_name("script")).count(), 1);
}

#[test]
#[ignore = "needs root and downloads"]
fn frames_of_every_kind_stand_in_order_and_can_be_left_out() {
    let node = node("conda-27", "garbage");
    let (all, _) = record(&node, "--lines");
    let in_order = |stack: &beamsight_harness::folded::Stack| {
        let mut frames = stack.0.iter();
        ["garbage:build/2 (", "[gc]", "erts_garbage_collect", "_[k]"]
            .iter()
            .all(|wanted| frames.any(|frame| frame.contains(wanted)))
    };
    assert!(all.count(in_order) > 0, "{:#?}", all.examples());
    assert!(
        all.count(|stack| stack
            .0
            .iter()
            .any(|frame| frame.starts_with("garbage:run/1 (") && frame.ends_with("garbage.erl:10)")))
            > 30
    );

    let (vm, _) = record(&node, "--frames vm");
    assert!(
        vm.count(|stack| stack.has("[gc]")) > 0 && vm.count(|stack| stack.erlang().len() < stack.0.len()) == 0,
        "{:#?}",
        vm.examples()
    );
}

#[test]
#[ignore = "needs root and downloads"]
fn elixir_frames_are_named_as_elixir_names_them() {
    let script = r#"
        defmodule Shop.Cart do
          def total?(items), do: {Enum.map(items, fn item -> {unquote(:"odd name")(item)} end)}
          def unquote(:"odd name")(item) do
            {:current_stacktrace, stack} = Process.info(self(), :current_stacktrace)
            for {m, f, a, _} <- Enum.reverse(stack), m != Process, do: IO.puts(Exception.format_mfa(m, f, a))
            IO.puts("Shop.Cart.spin/1\nready")
            {__MODULE__.spin(item)}
          end
          def spin(-1), do: :ok
          def spin(n), do: spin(n + 1)
        end
        spawn(Shop.Cart, :total?, [[1]])
        Process.sleep(:infinity)"#;
    let mut node = elixir(script);
    let printed = node.run("").unwrap();
    assert!(printed.contains(&"anonymous fn/1 in Shop.Cart.total?/1".into()), "{printed:?}");
    assert_stack(&record(&node, "").0, &printed.iter().map(String::as_str).collect::<Vec<_>>());
}

#[test]
#[ignore = "needs root and downloads"]
fn functions_that_are_being_traced_keep_their_callers() {
    for (runtime, workload) in [
        ("conda-27", "traced"),
        ("conda-27", "traced counted"),
        ("debian-25", "traced counted"),
        ("conda-24", "traced counted"),
    ] {
        let (profile, _) = record(&node(runtime, workload), "");
        assert_stack(&profile, &["traced:run/0", "traced:timed/0", "traced:returned/0", "traced:spin/1"]);
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn the_profiler_works_inside_a_pid_namespace() {
    let runtime = runtime("debian-25");
    let erl = runtime.on_host().unwrap().command().unwrap();
    let script = "\"$@\" -eval 'traced:start([])' </dev/null & sleep 0.5; exec \"$0\" record --pid $! -d 700ms -F 997 -f folded -o -";
    let mut command = wrapped(&["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script, &program()], &erl);
    command.arg("-pa").arg(runtime.workloads().unwrap());
    let profile = Folded::parse(&succeeds(&mut command).0).unwrap();
    assert!(profile.count(|stack| stack.has("traced:spin/1")) > 30, "{:#?}", profile.examples());
}

#[test]
#[ignore = "needs root and downloads"]
fn info_describes_the_kernel_and_the_vm() {
    let node = node("debian-25", "");
    let info: serde_json::Value =
        serde_json::from_str(&succeeds(&mut beamsight(&format!("info --json --pid {}", node.pid()))).0).unwrap();
    assert_eq!((&info["kernel"]["supported"], &info["kernel"]["user_stacks_in_kernel"]), (&true.into(), &true.into()));
    assert_eq!(
        (&info["vm"]["release"], &info["vm"]["table"], &info["vm"]["stack"]),
        (&25.into(), &"otp-25-x86_64".into(), &"native stack".into())
    );
    assert_eq!(info["vm"]["dirty_schedulers"].as_u64(), info["vm"]["schedulers"].as_u64().map(|normal| normal + 10));
    assert!(succeeds(&mut beamsight("info")).0.contains("otp-27-x86_64"));
}

#[test]
#[ignore = "needs root and downloads"]
fn a_label_that_changes_is_followed_though_part_of_it_has_no_text() {
    let script = "spawn(fun Loop() -> [begin proc_lib:set_label({job, N, make_ref()}), crowd:work(20000000) end || N <- [1, 2]], Loop() end),
        io:put_chars(\"ready\\n\"), io:get_line(\"\"), halt()";
    let mut command = erl("conda-27");
    command.args(["-eval", script]);
    let (profile, _) = record(&Node::spawn(command).unwrap(), "--group-by process");
    let counts = ["{job,1,...}", "{job,2,...}"].map(|label| profile.count(|stack| stack.0[0] == label));
    assert!(counts.iter().all(|&count| count * 4 > profile.total()), "{:#?}", profile.examples());
}

#[test]
#[ignore = "needs root and downloads"]
fn a_secret_in_another_process_is_in_neither_a_capture_nor_its_summary() {
    let node = node("conda-27", "requests spawned");
    let arguments = format!("record --pid {} -d 1s -F 4999 -f capture -o -", node.pid());
    let output = beamsight(&arguments).output().unwrap();
    let all = String::from_utf8_lossy(&output.stdout).into_owned() + &errors(&output);
    assert!(output.status.success() && all.contains("/index.html") && all.contains("requests:keep/0"));
    assert!(!all.contains("secret"));
}

#[test]
#[ignore = "needs root and downloads"]
fn a_node_that_names_itself_after_its_start_has_that_name_in_all_its_samples() {
    let script = "spawn(crowd, named, []), io:put_chars(\"ready\\n\"), io:get_line(\"\"),
        {ok, _} = net_kernel:start(late@localhost, #{name_domain => shortnames, dist_listen => false}),
        io:put_chars(\"ready\\n\"), io:get_line(\"\"), halt()";
    let mut command = erl("stripped-29");
    command.args(["-start_epmd", "false", "-setcookie", "none", "-eval", script]);
    let mut node = Node::spawn(command).unwrap();
    let mut recorder = beamsight::Recorder::attach(node.pid(), &Default::default()).unwrap();
    let mut record_for = |milliseconds| {
        let start = std::time::Instant::now();
        while start.elapsed().as_millis() < milliseconds {
            recorder.poll(std::time::Duration::from_millis(20)).unwrap();
        }
    };
    record_for(200);
    node.run("").unwrap();
    record_for(2300);

    let (mut view, mut text) = (beamsight::View::default(), Vec::new());
    view.group_by = Some(beamsight::GroupBy::OsProcess);
    recorder.finish().write(beamsight::Format::Folded, view, &mut text).unwrap();
    let profile = Folded::parse(str::from_utf8(&text).unwrap()).unwrap();
    let named = profile.count(|stack| stack.0[0].ends_with(", node late@localhost)"));
    assert!(named > 0 && named == profile.total(), "{:#?}", profile.examples());
}

/// This workload is collected all the time. In about one sample in 1,000, the new heap's `hend` is yet to be stored.
#[test]
#[ignore = "needs root and downloads"]
fn a_stack_that_a_collection_has_just_moved_is_whole() {
    for (runtime, flags) in [("conda-24", &[][..]), ("debian-25", &["+JPperf", "true"])] {
        let node = node_with(runtime, flags, "wide");
        let arguments = format!("record --pid {} -d 3s -F 9999 -f folded -o -", node.pid());
        let profile = Folded::parse(&succeeds(&mut beamsight(&arguments)).0).unwrap();
        let cut = profile.filter(|stack| stack.0[0] == "[truncated]" && stack.has("wide:run/1"));
        let collecting = profile.count(|stack| stack.has("[gc]"));
        assert!(collecting > 500 && cut.total() <= 1, "{runtime}, {collecting}: {:#?}", cut.examples());
    }
}
