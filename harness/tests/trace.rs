//! `trace`, on workloads whose events are known.

mod support;

use beamsight_harness::driven::Node;
use beamsight_harness::folded::Folded;
use beamsight_harness::supply::scratch;
use beamsight_harness::tracing::{Line, Tracing, durations_agree, machine_code};
use std::path::Path;
use std::sync::Mutex;
use support::*;

const RUNTIMES: [&str; 3] = ["debian-25", "conda-27", "conda-29"];

/// These tests compare clocks, so they leave each other the machine.
static TURN: Mutex<()> = Mutex::new(());

fn on_each(test: impl Fn(&str, &mut Node)) {
    let _turn = TURN.lock();
    RUNTIMES.into_iter().for_each(|name| test(name, &mut node(name, "events")));
}

fn start(node: &Node, arguments: &str) -> Tracing {
    Tracing::start(Path::new(&program()), arguments, node.pid()).unwrap()
}

/// The events, the histograms, and what the part printed.
fn trace(node: &mut Node, arguments: &str, part: &str) -> (Vec<Line>, Vec<Line>, Vec<String>) {
    let tracing = start(node, &format!("{arguments} --json"));
    let printed = node.run(&format!("events {part}")).unwrap();
    let (events, histograms) = tracing.lines().unwrap();
    (events, histograms, printed)
}

fn counts(histograms: &[Line]) -> Vec<(u64, u64)> {
    histograms.iter().map(|it| (it.count, it.measured)).collect()
}

#[test]
#[ignore = "needs root and downloads"]
fn slow_calls_of_a_function_with_an_exit_or_a_tail_call() {
    on_each(|name, node| {
        for part in ["work", "tail"] {
            let function = format!("events:{part}/1");
            let (events, histograms, printed) = trace(node, &format!("calls {function} --min-duration 20ms"), part);
            assert_eq!(counts(&histograms), [(200, 200)], "{name} {part}");
            assert!(durations_agree(&events, &printed), "{name} {part}: {events:#?} {printed:?}");
            let is_right = |it: &Line| {
                it.stack.last() == Some(&function) && it.has("events:timed/1") && it.name.as_deref() == Some("actor")
            };
            assert!(events.iter().all(|it| it.function == function && is_right(it)), "{name}: {:#?}", events[0]);
        }
    });
}

#[test]
#[ignore = "needs root and downloads"]
fn slow_calls_of_a_callback_of_ten_clauses() {
    on_each(|name, node| {
        let (events, histograms, printed) = trace(node, "calls events:handle_call/3 --min-duration 20ms", "server");
        // Its caller is learnt from the first call, and the nine fast ones that follow may be over by then.
        assert!(matches!(counts(&histograms)[..], [(200, 191..=200)]), "{name}: {histograms:?}");
        assert!(durations_agree(&events, &printed), "{name}: {events:#?} {printed:?}");
        assert!(
            events.iter().all(|it| it.name.as_deref() == Some("server") && it.stack[0].starts_with("proc_lib:")),
            "{name}: {:#?}",
            events[0]
        );
    });
}

#[test]
#[ignore = "needs root and downloads"]
fn a_call_that_raises_has_no_duration_and_each_level_of_recursion_has_its_own() {
    on_each(|name, node| {
        let (events, histograms, printed) = trace(node, "calls events:fragile/1 --min-duration 20ms", "fragile");
        assert!(
            counts(&histograms) == [(200, 120)] && durations_agree(&events, &printed),
            "{name}: {histograms:?} {events:#?}"
        );
        let (events, ..) = trace(node, "calls events:fact/1 --min-duration 0", "recursion");
        let depths = events.iter().map(|it| it.stack.iter().filter(|frame| *frame == "events:fact/1").count());
        assert!(depths.eq((1..=11).rev()) && events.is_sorted_by_key(|it| it.duration_ns), "{name}: {events:#?}");
    });
}

#[test]
#[ignore = "needs root and downloads"]
fn no_call_gets_the_return_of_another_or_a_part_of_its_own_time() {
    on_each(|name, node| {
        // Of the two calls that return, the first comes before its caller is known.
        assert_eq!(counts(&trace(node, "calls events:tail/1", "mixed").1), [(3, 1)], "{name}");
        assert_eq!(counts(&trace(node, "calls erlang:term_to_binary/1", "trapping").1), [(3, 1)], "{name}");
    });
}

#[test]
#[ignore = "needs root and downloads"]
fn a_trace_follows_a_reload_and_shares_a_function_with_another_trace() {
    let _turn = TURN.lock();
    let node = &mut node("conda-27", "events");
    let (_, histograms, _) = trace(node, "calls calls:module_info/0 calls:module_info/1 events:fact/1", "reload");
    assert_eq!(Vec::from_iter(histograms.iter().map(|it| it.count)), [20, 20, 0]);
    let first = start(node, "gc");
    assert!(trace(node, "gc", "gc").1[0].measured >= 50);
    first.stop().unwrap();
}

#[test]
#[ignore = "needs root and downloads"]
fn four_functions_take_turns_and_each_is_measured() {
    let _turn = TURN.lock();
    let node = node("debian-25", "incident steady");
    let names = "incident:request incident:other/1 events:work events:fact";
    let (json, _) = succeeds(&mut beamsight(&format!("trace calls {names} -d 1s --json -p {}", node.pid())));
    let lines = json.lines().map(|line| serde_json::from_str::<Line>(line).unwrap());
    let histograms = Vec::from_iter(lines.filter(|line| line.kind == "histogram"));
    let had_a_turn = |it: &Line| it.measured > 0 && it.traced_ns.is_some_and(|time| (1..1_000_000_000).contains(&time));
    assert!(histograms.len() == 4 && histograms.iter().all(had_a_turn), "{histograms:#?}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_function_that_another_crowds_out_gets_turns_of_its_own() {
    let _turn = TURN.lock();
    let node = node("debian-25", "incident through_a_fun");
    let arguments = format!("trace calls incident:request/1 incident:nap/0 -d 1s --json -p {}", node.pid());
    let (json, _) = succeeds(&mut beamsight(&arguments));
    let lines = json.lines().map(|line| serde_json::from_str::<Line>(line).unwrap());
    let histograms = Vec::from_iter(lines.filter(|line| line.kind == "histogram"));
    assert!(histograms.len() == 2 && histograms.iter().all(|it| it.measured > 0), "{histograms:#?}");
}

#[test]
#[ignore = "needs root and downloads"]
fn each_of_a_thousand_calls_that_time_out_at_once_is_reported() {
    let _turn = TURN.lock();
    let node = &mut node("conda-27", "incident");
    let tracing = start(node, "calls incident:request/1 --min-duration 50ms --json");
    node.run("incident burst").unwrap();
    let (events, _) = tracing.lines().unwrap();
    assert_eq!(events.iter().filter(|it| it.unfinished.as_deref() == Some("aborted")).count(), 1000);
}

#[test]
#[ignore = "needs root and downloads"]
fn a_call_in_c_that_outlasts_the_trace_has_a_lower_bound() {
    let _turn = TURN.lock();
    let mut command = ruby("ruby-40").command();
    command.args(["-e", "$stdout.sync = true; def hang = sleep(60); puts 'ready'; $stdin.gets; puts 'ready'; hang"]);
    let node = &mut Node::spawn(command).unwrap();
    let tracing = start(node, "calls rb_thread_wait_for --min-duration 20ms");
    node.run("").unwrap();
    std::thread::sleep(std::time::Duration::from_millis(300));
    let table = tracing.stop().unwrap();
    let row = table.lines().nth(1).unwrap_or_default();
    assert!(
        row.contains('≥') && row.contains("still open: rb_thread_wait_for < Kernel#sleep < Object#hang"),
        "{table}"
    );
}

#[test]
#[ignore = "needs root and downloads"]
fn with_too_many_callers_the_rest_are_counted_and_named() {
    on_each(|name, node| {
        let tracing = start(node, "calls events:popular/1");
        node.run("events popular").unwrap();
        let text = tracing.stop().unwrap();
        assert!(
            text.contains("events:popular/1: 50 began, ") && text.matches("10 from events:'-part/1-fun-").count() == 5,
            "{name}: {text}"
        );
        assert_eq!(text.matches("no durations, since a thread has only four breakpoints").count(), 2, "{name}: {text}");
    });
}

#[test]
#[ignore = "needs root and downloads"]
fn calls_of_a_bif_and_of_a_nif() {
    on_each(|name, node| {
        let (events, histograms, _) = trace(node, "calls erlang:md5/1 --min-duration 0", "bif");
        assert!(
            histograms[0].count == 200
                && events.iter().all(|it| it.stack.iter().filter(|frame| *frame == "erlang:md5/1").count() == 1),
            "{name}: {histograms:?} {:?}",
            events.first()
        );
        load_nif(node);
        let (events, histograms, _) = trace(node, "calls natives:sleep/1", "schedules");
        assert!(
            counts(&histograms) == [(20, 20)]
                && events.iter().all(|it| it.duration_ns >= 30_000_000 && it.has("events:hog/1")),
            "{name}: {histograms:?} {events:#?}"
        );
    });
}

fn load_nif(node: &mut Node) {
    let nif = beamsight_harness::beam::workloads::nif(beamsight_offsets::Arch::HOST, true).unwrap();
    node.run(&format!("natives load {}", nif.display())).unwrap();
}

#[test]
#[ignore = "needs root and downloads"]
fn a_chrome_trace_nests_the_calls_of_a_c_glob() {
    on_each(|name, node| {
        load_nif(node);
        let folder = scratch().unwrap();
        let path = folder.path().join("calls.trace.json");
        let tracing = start(node, &format!("calls harness_* --max-overhead none -o {}", path.display()));
        node.run("events spin").unwrap();
        tracing.stop().unwrap();
        let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let bars = Vec::from_iter(trace["traceEvents"].as_array().unwrap().iter().filter(|it| it["ph"] == "X"));
        let span = |bar: &serde_json::Value| {
            (bar["ts"].as_f64().unwrap(), bar["ts"].as_f64().unwrap() + bar["dur"].as_f64().unwrap())
        };
        assert_eq!(bars.len(), 10_000, "{name}");
        for [outer, inner] in bars.as_chunks().0 {
            let ((start, end), (inner_start, inner_end)) = (span(outer), span(inner));
            assert!(
                outer["name"] == "harness_nif" && inner["name"] == "harness_spin" && outer["tid"] == inner["tid"],
                "{name}: {outer} {inner}"
            );
            assert!(start < inner_start && inner_start < inner_end && inner_end < end, "{name}: {outer} {inner}");
        }
    });
}

#[test]
#[ignore = "needs root and downloads"]
fn large_sends_among_small_ones() {
    on_each(|name, node| {
        let (events, _, printed) = trace(node, "sends --min-bytes 1000", "sends");
        let [actor, sink, bytes, echo] = &printed[..] else { panic!("{printed:?}") };
        let count = |from: &String, to: &String, function| {
            events
                .iter()
                .filter(|it| {
                    it.process.as_ref() == Some(from)
                        && it.to == *to
                        && it.bytes.to_string() == *bytes
                        && it.has(function)
                })
                .count()
        };
        assert_eq!(
            [count(actor, sink, "events:send_large/2"), count(echo, actor, "events:echo/0")],
            [200, 1],
            "{name}: {:#?}",
            events.last()
        );
        assert_eq!(events.iter().filter(|it| it.to == *sink).count(), 200, "{name}");
        let (events, _, printed) = trace(node, "sends", "sends");
        assert_eq!(events.iter().filter(|it| it.to == printed[1] && it.bytes == 16).count(), 2000, "{name}");
    });
}

#[test]
#[ignore = "needs root and downloads"]
fn copies_as_a_profile_and_as_a_top_list() {
    on_each(|name, node| {
        let tracing = start(node, "copies -f folded -o - --frames vm");
        let bytes: u64 = node.run("events copies").unwrap()[0].parse().unwrap();
        let profile = Folded::parse(&tracing.stop().unwrap()).unwrap();
        let sums = ["events:fetch/1", "events:send_large/2"].map(|function| profile.count(|it| it.has(function)));
        assert_eq!(sums, [100 * bytes, 50 * bytes], "{name}: {:#?}", profile.examples());
        let tracing = start(node, "copies");
        node.run("events copies").unwrap();
        let text = tracing.stop().unwrap();
        assert!(
            text.lines().nth(2).is_some_and(|row| row.contains("1.53 MiB        100  ets:lookup/2 < events:fetch/1")),
            "{name}: {text}"
        );
    });
}

#[test]
#[ignore = "needs root and downloads"]
fn collections_agree_with_the_vms_own_trace() {
    on_each(|name, node| {
        let (mut events, _, printed) = trace(node, "gc --min-duration 0", "gc");
        events.retain(|it| it.process.as_ref() == Some(&printed[0]));
        let own = Vec::from_iter(printed[1..].iter().map(|it| it.parse::<u64>().unwrap()));
        assert!(events.len() == own.len() && own.len() >= 50, "{name}: {} for {}", events.len(), own.len());
        // The VM writes its trace inside the collector, so a thread that is preempted there is longer in ours.
        let agreeing = events
            .iter()
            .zip(&printed[1..])
            .filter(|&(event, own)| durations_agree(std::slice::from_ref(event), std::slice::from_ref(own)));
        assert!(
            agreeing.count() * 10 >= own.len() * 9,
            "{name}: {:?} for {own:?}",
            Vec::from_iter(events.iter().map(|it| it.duration_ns))
        );
        assert!(
            events.iter().filter(|it| it.has("erlang:garbage_collect/0") || it.has("[gc]")).count() >= 50,
            "{name}: {:#?}",
            events.last()
        );
    });
}

#[test]
#[ignore = "needs root and downloads"]
fn long_runs_on_a_scheduler() {
    on_each(|name, node| {
        load_nif(node);
        let (mut events, _, printed) = trace(node, "schedules --min-duration 25ms", "schedules");
        events.retain(|it| it.name.as_deref() == Some("actor"));
        let is_right = |(event, own): (&Line, &String)| {
            event.has("events:hog/1")
                && (30_000_000..own.parse::<u64>().unwrap() * 21 / 20).contains(&event.duration_ns)
        };
        assert!(events.len() == 20 && events.iter().zip(&printed).all(is_right), "{name}: {events:#?} {printed:?}");
    });
}

#[test]
#[ignore = "needs root and downloads"]
fn system_calls_and_allocations_in_erlang() {
    on_each(|name, node| {
        let (events, ..) = trace(node, "syscalls fdatasync,mlock", "syscalls");
        assert!(
            events.len() == 200 && events.iter().all(|it| it.function == "fdatasync" && it.has("events:write/1")),
            "{name}: {:#?}",
            events.first()
        );
        let (events, ..) = trace(node, "allocations", "allocations");
        let sizes = Vec::from_iter(
            events.iter().filter(|it| it.has("events:allocate/1") && it.bytes >= 100_000).map(|it| it.bytes),
        );
        // Each has the same header.
        assert!(
            sizes.len() == 200 && sizes[0] < 100_100 && sizes.array_windows().all(|[first, next]| first + 1 == *next),
            "{name}: {sizes:?}"
        );
    });
}

#[test]
#[ignore = "needs root and downloads"]
fn system_calls_allocations_and_c_calls_in_ruby() {
    let script = "$stdout.sync = true; def pause = sleep(0.03); def parent = Process.ppid; def text(size) = String.new(capacity: size)
        puts 'ready'; while $stdin.gets do 200.times { |index| parent; text(100_000 + index) }; 5.times { pause }; puts 'ready' end";
    let _turn = TURN.lock();
    for name in ["ruby-debian-31", "ruby-40"] {
        let mut command = ruby(name).command();
        command.args(["-e", script]);
        let node = &mut Node::spawn(command).unwrap();
        let (events, ..) = trace(node, "syscalls getppid", "");
        assert!(
            events.len() == 200
                && events.iter().all(|it| it.has("Object#parent") && it.name.as_deref() == Some("main")),
            "{name}: {:?}",
            events.first()
        );
        let (events, ..) = trace(node, "allocations", "");
        let sizes = events.iter().filter(|it| it.has("Object#text") && it.bytes >= 100_000).map(|it| it.bytes);
        assert!(sizes.eq(100_001..=100_200), "{name}: {:?}", events.last());
        let (events, ..) = trace(node, "calls rb_thread_wait_for --min-duration 20ms", "");
        assert!(events.len() == 5 && events.iter().all(|it| it.has("Object#pause")), "{name}: {events:?}");
        assert!(
            fails(&mut beamsight(&format!("trace sends -p {}", node.pid())))
                .contains("`sends` is only for an Erlang VM")
        );
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn what_cannot_be_traced_is_named() {
    let (stripped, erlang) = (node("stripped-29", "events"), node("debian-25", "events"));
    let error =
        |node: &Node, arguments: &str| fails(&mut beamsight(&format!("trace {arguments} -d 1s -p {}", node.pid())));
    assert!(error(&stripped, "copies").contains("its C function copy_struct_x has no symbol"));
    assert!(error(&erlang, "calls events:wrok/1").contains("did you mean events:work/1"));
    assert!(error(&erlang, "calls absent:f/0").contains("is not loaded"));
    assert!(error(&erlang, "calls no_such_function").contains("`no_such_function` is not found"));
    assert!(error(&erlang, "calls strlen").contains("chosen at load time"));
    assert!(error(&erlang, "calls erts_*").contains("the limit is 64"));
    for (arguments, cause) in [
        ("syscalls wirte", "did you mean write"),
        ("calls m:f/1 malloc", "two runs"),
        ("gc --min-duration 5", "with its unit"),
        ("sends -f chrome", "needs durations"),
    ] {
        let output = beamsight(&format!("trace {arguments} -p {}", erlang.pid())).output().unwrap();
        assert!(output.status.code() == Some(2) && errors(&output).contains(cause), "{}", errors(&output));
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_hundred_kills_leave_the_vm_right_and_no_probe_behind() {
    let _turn = TURN.lock();
    // Most of a round is a wait for the kernel to take the probes out, so four VMs share the rounds.
    std::thread::scope(|scope| {
        for (first, runtime) in ["conda-27", "stripped-26", "stripped-28", "conda-29"].into_iter().enumerate() {
            scope.spawn(move || kill_traces(runtime, (first..100).step_by(4)));
        }
    });
}

fn kill_traces(runtime: &str, rounds: impl Iterator<Item = usize>) {
    let mut node = node(runtime, "events");
    let code = machine_code(node.pid());
    let probes = ["sends", "calls events:send_large/2", "gc --min-duration 0", "copies", "syscalls futex"];
    for round in rounds {
        let mut tracing = start(&node, probes[round % probes.len()]);
        let printed = std::thread::scope(|scope| {
            let running = scope.spawn(|| node.run("events sends").unwrap());
            std::thread::sleep(std::time::Duration::from_micros(50 * round as u64));
            tracing.child.kill().unwrap();
            running.join().unwrap()
        });
        tracing.child.wait().unwrap();
        assert!(printed[2] == "80000" && machine_code(node.pid()) == code, "round {round}");
    }
    // That takes all four breakpoints.
    let (_, histograms, _) = trace(&mut node, "calls events:popular/1", "popular");
    assert!(matches!(counts(&histograms)[..], [(50, 27..=30)]), "{histograms:?}");
}
