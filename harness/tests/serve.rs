//! `serve`, on loopback.

mod support;

use beamsight_harness::beam::node::Node;
use beamsight_harness::folded::Stack;
use beamsight_harness::footprint::Footprint;
use beamsight_harness::pprof;
use beamsight_harness::serving::{Serving, body, response};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use std::collections::BTreeSet;
use std::net::Shutdown;
use std::path::Path;
use std::time::Duration;
use support::*;

const LONG: &str = "/debug/pprof/profile?seconds=300";

fn serve(node: &Node, options: &str) -> Serving {
    Serving::start(Path::new(&program()), &format!("--pid {} {options}", node.pid())).unwrap()
}

fn until(serving: &Serving, metric: &str, wanted: impl Fn(f64) -> bool) {
    let is_so = |_| {
        std::thread::sleep(Duration::from_millis(50));
        serving.metrics().is_ok_and(|metrics| wanted(metrics[&format!("beamsight_{metric}")]))
    };
    assert!((0..400).any(is_so), "{metric}: {:#?}", serving.metrics());
}

#[test]
#[ignore = "needs root and downloads"]
fn go_tool_pprof_reads_a_live_profile_with_its_labels() {
    let mut command = erl("conda-27");
    command.args(["-sname", "shop", "-dist_listen", "false", "-start_epmd", "false", "-s", "driver", "main"]);
    let mut node = Node::spawn(command).unwrap();
    node.run("crowd pair").unwrap();
    let serving = serve(&node, "-F 499 --host rack-7");
    let pprof = |options, seconds| {
        go_pprof(options, &format!("http://{}/debug/pprof/profile?seconds={seconds}", serving.address))
    };
    let top = succeeds(&mut pprof("-top -tagfocus=registered_name=heavy", 1)).0;
    assert!(
        top.contains("Type: cpu")
            && top.lines().any(|row| row.ends_with("% crowd:work/1") || row.ends_with("  crowd:work/1")),
        "{top}"
    );
    let tags = succeeds(&mut pprof("-tags", 1)).0;
    assert!(
        ["host:", "rack-7", " node:", "vm_node:", "shop", "light"].iter().all(|it| tags.contains(it))
            && !tags.contains("<0."),
        "{tags}"
    );
    assert!(errors(&pprof("-top", 301).output().unwrap()).contains("at most 300"));
}

/// A VM in which several processes each run `expression` again and again, with a new integer `N` each time.
fn repeating(expression: &str) -> Node {
    let script = format!(
        "[spawn(fun Loop() -> N = erlang:unique_integer([positive]), {expression}, Loop() end) || _ <- [1, 2, 3]],
        io:put_chars(\"ready\\n\"), io:get_line(\"\"), halt()"
    );
    let mut command = erl("conda-27");
    command.args(["-eval", &script]);
    Node::spawn(command).unwrap()
}

/// As a scraper asks for it.
fn scrape(serving: &Serving, seconds: f64) -> pprof::Decoded {
    pprof::decode(&body(serving.ask(&format!("/debug/pprof/profile?seconds={seconds}")).unwrap()).unwrap()).unwrap()
}

#[test]
#[ignore = "needs root and downloads"]
fn by_default_no_users_id_is_served() {
    let node = repeating("proc_lib:set_label({room, 987654321, <<\"ann@shop\">>}), crowd:work(20000000 + N)");
    let has_id =
        |profile: &pprof::Decoded| profile.strings.iter().any(|it| it.contains("987654321") || it.contains("ann@"));
    let shaped = scrape(&serve(&node, "-F 499"), 0.5);
    let working = shaped.stacks.filter(|stack| stack.has("crowd:work/1"));
    let vm = format!("OTP 27 (pid {}", node.pid());
    // Parca has only these two frames to tell whose a stack is.
    let attributed = working.count(|stack| stack.0[0].starts_with(&vm) && stack.0[1].starts_with("{room,_"));
    assert!(attributed >= 10 && !has_id(&shaped), "{:#?}", shaped.strings);
    assert!(has_id(&scrape(&serve(&node, "-F 499 --labels full"), 0.5)));
}

#[test]
#[ignore = "needs root and downloads"]
fn names_that_never_repeat_do_not_make_a_series_each() {
    let node = repeating(
        "Name = list_to_atom(\"job_\" ++ integer_to_list(N)), register(Name, self()), crowd:work(100000), unregister(Name)",
    );
    let serving = serve(&node, "-F 1999");
    let (mut sets, mut samples) = (BTreeSet::new(), 0);
    while samples < 1500 {
        let profile = scrape(&serving, 0.5);
        samples += profile.stacks.total();
        sets.extend(profile.labels);
    }
    let has_other = sets.iter().any(|set| set.get("process").is_some_and(|title| title == "[other]"));
    assert!(has_other && (100..=256).contains(&sets.len()), "{} sets", sets.len());
}

#[test]
#[ignore = "needs root and downloads"]
fn a_stack_that_pyroscope_would_cut_keeps_both_ends() {
    let node = node("conda-27", "deep narrow 1020");
    let profile = scrape(&serve(&node, "-F 199"), 0.5).stacks;
    let deep = profile.filter(|stack| stack.0.len() > 900);
    let has_both_ends = |stack: &Stack| {
        let Some(gap) = stack.0.iter().position(|frame| frame == "[truncated]") else { return false };
        stack.0.len() == 1000 && stack.0[2] == "deep:run/3" && stack.0[gap..].iter().any(|it| it == "deep:spin/1")
    };
    assert!(deep.total() > 0 && deep.count(has_both_ends) * 10 >= deep.total() * 9, "{:#?}", deep.examples());
}

#[test]
#[ignore = "needs root and downloads"]
fn clients_share_one_sampler_and_each_gets_its_own_interval() {
    let mut node = node("stripped-29", "deep narrow 250");
    let serving = serve(&node, "-F 499");
    let (alone, long) = (Footprint::of(serving.pid()).unwrap().maps, serving.ask(LONG).unwrap());
    // A client that has shut down its sending side is still served.
    long.shutdown(Shutdown::Write).unwrap();
    until(&serving, "profiles_under_way", |count| count == 1.0);
    let first = serving.profile(1.0).unwrap();
    node.run("crowd pair").unwrap();
    let second = serving.profile(1.0).unwrap();
    assert_eq!(Footprint::of(serving.pid()).unwrap().maps, alone);
    let taken = serving.metrics().unwrap()["beamsight_samples_total"] as u64;

    // Whoever is waiting at the end gets what there is.
    let mut serving = serving;
    serving.signal(Signal::TERM).unwrap();
    let whole = pprof::stacks(&body(long).unwrap()).unwrap();
    assert!(serving.wait().unwrap().success());
    let counts = [&first, &second, &whole].map(|profile| {
        ["deep:", "crowd:"].map(|module| profile.count(|stack| stack.0.iter().any(|frame| frame.starts_with(module))))
    });
    let [[deep, 0], [0, crowd], [all_deep, all_crowd]] = counts else { panic!("{counts:?}") };
    assert!(deep >= 30 && crowd >= 30 && all_deep >= deep && all_crowd >= crowd && taken >= deep + crowd, "{counts:?}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_bad_request_is_told_why() {
    let node = node("debian-25", "");
    let serving = serve(&node, "");
    let (huge, many) = (
        format!("GET /{} HTTP/1.1\r\n\r\n", "x".repeat(100_000)),
        format!("GET / HTTP/1.1\r\n{}\r\n", "a: b\r\n".repeat(65)),
    );
    let cases = [
        ("GET /debug/pprof/profile?seconds=soon HTTP/1.1\r\n\r\n", 400, "`seconds` must be"),
        ("GET /debug/pprof/heap HTTP/1.1\n\n", 404, "/metrics"),
        ("POST /metrics HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi", 405, "only GET"),
        ("GET /debug/pprof/profile?group_by=pid HTTP/1.1\r\n\r\n", 400, "`group_by` must be"),
        ("GET /debug/pprof/profile HTTP/1.1\r\nHost: shop.example:7071\r\n\r\n", 403, "local Host"),
        ("GET /metrics HTTP/1.1\r\nHost: localhost\r\nhost: shop.example\r\n\r\n", 403, "local Host"),
        ("GET http://shop.example/metrics HTTP/1.1\r\nHost: localhost\r\n\r\n", 403, "local Host"),
        ("\x16\x03\x01", 400, "not HTTP"),
        (&huge, 431, "8192 bytes"),
        (&many, 431, "64 headers"),
        ("GET / HT", 408, "may take 5s"),
    ];
    for (request, expected, cause) in cases {
        let (status, text) = response(serving.send(request.as_bytes()).unwrap()).unwrap();
        assert!(status == expected && String::from_utf8_lossy(&text).contains(cause), "{status} for {expected}");
    }
    // A client of HTTP/1.0 is answered in its own version.
    let text = std::io::read_to_string(serving.send(b"GET /debug/pprof/heap HTTP/1.0\n\n").unwrap()).unwrap();
    assert!(text.starts_with("HTTP/1.0 404 ") && text.contains("/metrics"), "{text}");
    assert_eq!(serving.metrics().unwrap()["beamsight_requests_refused_total"], 12.0);
    let taken = fails(&mut beamsight(&format!("serve --pid {} --listen {}", node.pid(), serving.address)));
    assert!(taken.contains("Address already in use") && taken.contains("--listen"), "{taken}");
}

#[test]
#[ignore = "needs root and downloads"]
fn clients_are_limited_and_one_that_leaves_makes_room() {
    let node = node("debian-25", "");
    let serving = serve(&node, "");
    let refusal = |stream| response(stream).map(|(status, text)| (status, String::from_utf8(text).unwrap())).unwrap();
    let waiting = Vec::from_iter((0..8).map(|_| serving.ask(LONG).unwrap()));
    until(&serving, "profiles_under_way", |count| count == 8.0);
    assert_eq!(refusal(serving.ask(LONG).unwrap()), (503, "the limit is 8 profiles at once\n".into()));
    let silent = Vec::from_iter((0..32).map(|_| serving.send(b"").unwrap()));
    assert_eq!(refusal(serving.send(b"").unwrap()), (503, "the limit is 32 clients at once\n".into()));
    drop((waiting, silent));
    until(&serving, "profiles_under_way", |count| count == 0.0);
    serving.profile(0.1).unwrap();
}

#[test]
#[ignore = "needs root and downloads"]
fn a_server_that_falls_behind_counts_what_it_drops_and_does_not_grow() {
    let node = node("conda-27", "deep narrow 200000");
    let serving = serve(&node, "-F 499");
    let too_deep = "samples_cut_short_total{reason=\"erlang_too_deep\"}";
    until(&serving, too_deep, |count| count >= 300.0);
    let before = Footprint::of(serving.pid()).unwrap();
    serving.signal(Signal::STOP).unwrap();
    std::thread::sleep(Duration::from_secs(3));
    serving.signal(Signal::CONT).unwrap();
    until(&serving, "samples_lost_total", |count| count > 0.0);
    let after = Footprint::of(serving.pid()).unwrap();
    assert!(
        after.most_resident < before.most_resident + 2.0 && after.in_kernel == before.in_kernel,
        "{before:?} {after:?}"
    );
    assert!(serving.profile(0.5).unwrap().total() > 0);
}

#[test]
#[ignore = "needs root and downloads"]
fn vms_of_both_runtimes_are_found_as_they_start_and_let_go() {
    let mut ruby = ruby("ruby-34").command();
    ruby.args(["-e", "def spin = nil; Thread.new { gets; exit }; loop { spin }"]);
    let mut erlang = erl("conda-27");
    erlang.args(["-eval", "calls:start([]), io:get_line(''), halt()"]);
    for (command, frame) in [(ruby, "Kernel#loop"), (erlang, "calls:")] {
        let mut shell = wrapped(&["sh", "-c", "read line; \"$@\"; read line", "sh"], &command);
        let mut parent = shell.stdin(std::process::Stdio::piped()).spawn().unwrap();
        let mut serving = Serving::start(Path::new(&program()), &format!("-s -p {}", parent.id())).unwrap();
        let mut go_on = || std::io::Write::write_all(parent.stdin.as_mut().unwrap(), b"\n").unwrap();
        go_on();
        until(&serving, "vms", |count| count == 1.0);
        let profile = serving.profile(1.0).unwrap();
        assert!(
            profile.count(|stack| stack.0.iter().any(|it| it.starts_with(frame))) >= 10,
            "{:#?}",
            profile.examples()
        );
        go_on();
        until(&serving, "vms", |count| count == 0.0);
        go_on();
        assert!(parent.wait().unwrap().success() && serving.wait().unwrap().success());
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_vm_for_which_there_is_no_room_costs_only_itself() {
    let mut ruby = ruby("ruby-34").command();
    ruby.args(["--disable-gems", "-e", "loop { gets or break; fork { sleep 0.1 while Process.ppid == PARENT } }"]);
    ruby.args(["-e", "BEGIN { PARENT = $$ }"]);
    let mut parent = ruby.stdin(std::process::Stdio::piped()).spawn().unwrap();
    let serving = Serving::start(Path::new(&program()), &format!("-s -p {}", parent.id())).unwrap();
    until(&serving, "vms", |count| count == 1.0);
    // Enough for four more VMs and a client, and not for the larger sampler that the last of them needs.
    let most = Some(Footprint::of(serving.pid()).unwrap().descriptors as u64 + 4 * 3 + 8);
    prlimit(Pid::from_raw(serving.pid() as i32), Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    std::io::Write::write_all(parent.stdin.as_mut().unwrap(), &[b'\n'; 4]).unwrap();
    until(&serving, "vms_left_out_total", |count| count == 1.0);
    until(&serving, "vms", |count| count == 4.0);
    drop(parent.stdin.take());
    parent.wait().unwrap();
}

#[test]
#[ignore = "needs root and downloads"]
fn a_vm_that_was_paused_as_it_started_is_tried_again() {
    let mut vm =
        erl("conda-27").args(["-eval", "io:get_line(''), halt()"]).stdin(std::process::Stdio::piped()).spawn().unwrap();
    let pid = Pid::from_child(&vm);
    while !std::fs::read_link(format!("/proc/{}/exe", vm.id())).unwrap().ends_with("beam.smp") {}
    kill_process(pid, Signal::STOP).unwrap();
    let serving = Serving::start(Path::new(&program()), &format!("-s -p {}", vm.id()));
    // A VM is given five seconds to start.
    std::thread::sleep(Duration::from_secs(6));
    let paused = serving.as_ref().map(|serving| serving.metrics().map(|metrics| metrics["beamsight_vms"]));
    kill_process(pid, Signal::CONT).unwrap();
    assert_eq!(paused.unwrap().unwrap(), 0.0);
    until(&serving.unwrap(), "vms", |count| count == 1.0);
    drop(vm.stdin.take());
    vm.wait().unwrap();
}
