//! Rubies as users start them: as commands, as forking servers, renamed, embedded, and beside an Erlang VM.

mod forks;
#[path = "../support/mod.rs"]
mod support;
mod tables;

use beamsight_harness::driven::Node;
use beamsight_harness::folded::{Folded, Stack};
use beamsight_harness::ruby::{Ruby, workloads};
use beamsight_harness::supply::scratch;
use beamsight_harness::tracing::Tracing;
use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use support::*;

const RECORD: &str = "record -F 997 -f folded -o -";

/// `spin(SECONDS)` uses that much CPU time.
const SPIN: &str = "$stdout.sync = true
    def spin(time); clock = -> { Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) }; time += clock.(); nil while clock.() < time; end
    ";

fn script(ruby: &Ruby, text: &str) -> Command {
    let mut command = ruby.command();
    command.arg("-e").arg(format!("{SPIN}{text}"));
    command
}

fn folded(command: &mut Command) -> Folded {
    Folded::parse(&succeeds(command).0).unwrap()
}

fn starts(stack: &Stack, frames: &[&str]) -> bool {
    stack.0.len() >= frames.len() && stack.0[..frames.len()] == *frames
}

fn library(ruby: &Ruby) -> PathBuf {
    ruby.0[0].parent().unwrap().join("../lib/libruby.so")
}

/// A Ruby 3.4.8 whose program and library have other names, and which says that it is `version`.
fn disguised(folder: &Path, version: &str) -> Node {
    let (ruby, program, copy) = (ruby("ruby-34"), folder.join("server"), folder.join("engine.bin"));
    let mut bytes = std::fs::read(library(&ruby)).unwrap();
    let banners = Vec::from_iter((0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"ruby 3.4.8 (")));
    banners.into_iter().for_each(|at| bytes[at + 5..][..5].copy_from_slice(version.as_bytes()));
    std::fs::write(&copy, bytes).unwrap();
    std::fs::copy(&ruby.0[0], &program).unwrap();
    let mut command = script(&Ruby(vec![program]), "puts 'ready'; spin(100)");
    command.env("LD_PRELOAD", copy).env("LD_LIBRARY_PATH", library(&ruby).parent().unwrap());
    Node::spawn(command).unwrap()
}

fn assert_spins(node: &Node, options: &str) {
    let (profile, _) = record(node, options);
    let right = profile.count(|stack| starts(stack, &["<main>", "Object#spin"]));
    assert!(right >= 30 && right == profile.total(), "{:#?}", profile.examples());
}

#[test]
#[ignore = "needs root and downloads"]
fn a_command_is_sampled_from_its_start_and_keeps_its_status() {
    // Debian's runs through its own dynamic loader.
    for name in ["ruby-26", "ruby-debian-31", "ruby-40"] {
        let command = script(&ruby(name), "def first; spin(0.3); end; def last; spin(0.1); end; first; last; exit 3");
        let wrapper = [&program(), "record", "-F997", "-ffolded", "-o-", "--", "sh", "-c", "\"$@\"; exit $?", "sh"];
        let output = wrapped(&wrapper, &command).output().unwrap();
        let profile = Folded::parse(str::from_utf8(&output.stdout).unwrap()).unwrap();
        let counts = ["Object#first", "Object#last"].map(|method| profile.count(|it| starts(it, &["<main>", method])));
        assert!(
            output.status.code() == Some(3) && counts.iter().all(|&count| count >= 40),
            "{name}: {}",
            errors(&output)
        );
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_ruby_that_becomes_another_by_exec_is_followed() {
    let ruby = ruby("ruby-34");
    let second = format!("{SPIN}def second; spin(0.3); end; second");
    let mut command = script(&ruby, "def first; spin(0.3); end; first; exec(*ARGV)");
    command.arg(&ruby.0[0]).args(["--disable-gems", "-e", &second]);
    let profile = folded(&mut wrapped(&[&program(), "record", "-F997", "-ffolded", "-o-", "--"], &command));
    let counts = ["Object#first", "Object#second"].map(|method| profile.count(|it| starts(it, &["<main>", method])));
    assert!(counts.iter().all(|&count| count >= 100), "{counts:?}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_main_thread_that_switches_between_fibers_all_the_time() {
    let text = "numbers = Enumerator.new { |out| (spin(0.00002); out << 1) while true }; puts 'ready'; numbers.next while true";
    for name in ["ruby-27", "ruby-33"] {
        let node = Node::spawn(script(&ruby(name), text)).unwrap();
        for _ in 0..10 {
            let (_, notes) = succeeds(&mut beamsight(&format!("info -p {}", node.pid())));
            assert_eq!(notes, "", "{name}");
        }
        let (profile, _) = record(&node, "--frames vm");
        let fiber = ["Enumerator#each", "Enumerator::Generator#each", "block in <main>", "Object#spin"];
        assert!(
            profile.count(|it| starts(it, &fiber)) * 2 >= profile.total().max(60),
            "{name}: {:#?}",
            profile.examples()
        );
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn an_idle_ruby_whose_last_running_thread_has_ended() {
    let text = "Thread.main.name = 'idle'; Thread.new { Thread.pass until Thread.main.stop?; puts 'ready' }; sleep";
    for name in ["ruby-26", "ruby-27", "ruby-40"] {
        let node = Node::spawn(script(&ruby(name), text)).unwrap();
        let threads = || {
            let (json, _) = succeeds(&mut beamsight(&format!("dump --json -p {}", node.pid())));
            serde_json::from_str::<serde_json::Value>(&json).unwrap()["processes"].as_array().unwrap().clone()
        };
        (0..100).find(|_| threads().len() == 1).expect("the thread never ended");
        let main = &threads()[0];
        assert!(
            main["name"] == "idle" && main["stack"] == serde_json::json!(["<main>", "Kernel#sleep"]),
            "{name}: {main}"
        );
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_method_that_is_bound_anew_for_each_call_keeps_its_name() {
    let text = "module Route; def get = Array.new(200) { [] }; end
        route = Route.instance_method(:get); puts 'ready'; route.bind(Object.new).call while true";
    let node = Node::spawn(script(&ruby("ruby-debian-31"), text)).unwrap();
    let profile = record(&node, "--frames vm").0.filter(|stack| stack.has("Method#call") && stack.0.len() > 3);
    let named = profile.count(|stack| starts(stack, &["<main>", "Method#call", "Route#get"]));
    assert!(named >= 100 && named + 20 >= profile.total(), "{:#?}", profile.examples());
}

#[test]
#[ignore = "needs root and downloads"]
fn methods_that_share_a_block_or_differ_only_in_bytes_that_are_not_utf_8_stay_apart() {
    let text = r#"class Order; { tax: 0.001, ship: 0.003 }.each { |name, time| define_method(name) { spin(time) } }; end
        latin = ["gr\xF6n", "gr\xFCn"].map { |name| name.dup.force_encoding('ISO-8859-1') }
        latin.zip([0.001, 0.003]) { |name, time| Order.class_eval("def #{name}; spin(#{time}); end") }
        Thread.current.name = latin[0]; order = Order.new
        puts 'ready'; [:tax, :ship, *latin].each { |name| order.send(name) } while true"#;
    let node = Node::spawn(script(&ruby("ruby-34"), text)).unwrap();
    let (profile, _) = record(&node, "--frames vm -g process");
    for pair in [["Order#tax", "Order#ship"], [r"Order#gr\xF6n", r"Order#gr\xFCn"]] {
        let [less, more] = pair.map(|method| profile.count(|it| it.0[0] == r"gr\xF6n" && it.has(method)));
        assert!(less >= 5 && more > less, "{:#?}", profile.examples());
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_long_thread_name_is_cut_between_characters() {
    let node =
        Node::spawn(script(&ruby("ruby-34"), r#"Thread.main.name = "\u8a08" * 30; puts 'ready'; sleep"#)).unwrap();
    let (text, _) = succeeds(&mut beamsight(&format!("dump -p {}", node.pid())));
    assert!(text.contains(&format!("> {} main: ", "計".repeat(21))), "{text}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_dump_names_the_holder_of_the_gvl() {
    let text =
        "%w[one other].each { |name| Thread.new { nil while true }.name = name }; sleep 0.01; puts 'ready'; sleep";
    let node = Node::spawn(script(&ruby("ruby-34"), text)).unwrap();
    let is_told = |text: &str| {
        let holder = text.lines().find(|line| line.ends_with(", holds the GVL")).and_then(|line| line.split_once(": "));
        holder.is_some_and(|(names, _)| text.contains(&format!(", waits for the GVL, held by {names}\n    [gvl]\n")))
    };
    // The GVL may change hands during one.
    let dumps = std::iter::repeat_with(|| succeeds(&mut beamsight(&format!("dump -p {}", node.pid()))).0);
    assert!(dumps.take(5).inspect(|text| println!("{text}")).any(|text| is_told(&text)));
}

#[test]
#[ignore = "needs root and downloads"]
fn a_master_is_told_from_its_workers() {
    let node = Node::spawn(script(&ruby("ruby-34"), "fork { puts 'ready'; $stdin.read }; sleep")).unwrap();
    assert!(record(&node, "").1.contains("add --subprocesses"));
}

#[test]
#[ignore = "needs root and downloads"]
fn only_a_permanent_name_qualifies_a_method() {
    let text = "require 'stringio'
        nested = Module.new.const_set(:Inner, Class.new { def nested(it) = StringIO.new.tap { |io| def io.gets(*) = @it.named; io.instance_variable_set(:@it, it) }.readline })
        temporary = Class.new { def named = (puts 'ready'; sleep) }.set_temporary_name('fake')
        nested.new.nested(temporary.new)";
    for name in ["ruby-33", "ruby-40"] {
        let node = Node::spawn(script(&ruby(name), text)).unwrap();
        let dump: serde_json::Value =
            serde_json::from_str(&succeeds(&mut beamsight(&format!("dump --json -p {}", node.pid()))).0).unwrap();
        let expected = ["<main>", "nested", "IO::generic_readable#readline", "gets", "named", "Kernel#sleep"];
        assert_eq!(dump["processes"][0]["stack"], serde_json::json!(expected), "{name}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn native_frames_stand_above_their_method_without_the_interpreter() {
    let text = "require 'zlib'; data = Random.bytes(1 << 20); puts 'ready'; Zlib::Deflate.deflate(data) while true";
    let node = Node::spawn(script(&ruby("ruby-34"), text)).unwrap();
    let (profile, _) = record(&node, "");
    let deflating = profile.filter(|stack| stack.has("deflate"));
    let right = deflating.count(|it| starts(it, &["<main>", "Zlib::Deflate.deflate"]) && !it.has("vm_exec_core"));
    assert!(right >= 30 && right == deflating.total(), "{:#?}", profile.examples());
}

#[test]
#[ignore = "needs root and downloads"]
fn off_cpu_time_is_under_the_method_that_waits() {
    let text = "def short; sleep 0.01; end; def long; sleep 0.03; end
        Thread.new { Fiber.new { Queue.new.pop }.resume }; sleep 0.1; puts 'ready'; (short; long) while true";
    for name in ["ruby-27", "ruby-34"] {
        let node = Node::spawn(script(&ruby(name), text)).unwrap();
        let profile =
            folded(&mut beamsight(&format!("record --off-cpu -d 1s -f folded -o - --frames vm -p {}", node.pid())));
        let seconds = |frames: &[&str]| profile.count(|stack| stack.0 == frames) as f64 / 1e6;
        let [short, long] = ["Object#short", "Object#long"].map(|method| seconds(&["<main>", method, "Kernel#sleep"]));
        let stuck = seconds(&["block (2 levels) in <main>", "Thread::Queue#pop"]);
        assert!(short > 0.1 && (long - 3.0 * short).abs() < 0.12 && stuck > 0.99, "{name}: {:#?}", profile.examples());
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn the_waits_of_m_n_threads_are_estimated() {
    let text = "def napping; sleep 0.005 while true; end; def reading(ends); ends[0].read; end; def popping; Queue.new.pop; end
        4.times { Thread.new { napping } }; Thread.new { reading(IO.pipe) }; Thread.new { popping }
        sleep 0.1; puts 'ready'; sleep";
    for name in ["ruby-33", "ruby-40"] {
        let mut command = script(&ruby(name), text);
        command.env("RUBY_MN_THREADS", "1");
        let node = Node::spawn(command).unwrap();
        let (profile, said) = record(&node, "--off-cpu --frames vm");
        // The main thread has a native thread of its own, so the kernel times its sleep.
        let whole = profile.count(|stack| stack.0 == ["<main>", "Kernel#sleep"]) as f64;
        for (method, threads) in [("Object#napping", 4.0), ("Object#reading", 1.0), ("Object#popping", 1.0)] {
            let share = profile.count(|stack| stack.has(method)) as f64 / whole / threads;
            assert!((0.75..1.15).contains(&share), "{name}, {method}: {share}, {:#?}", profile.examples());
        }
        // A thread that runs while it is read has `[unknown]` for its stack.
        let others = profile.filter(|stack| !stack.has("Object#napping") && !stack.has("[unknown]"));
        assert_eq!(others.count(|stack| stack.has("[gvl]")), 0, "{name}: {:#?}", others.examples());
        assert!(said.contains("Estimated by reading") && said.contains("blocked in M:N threads"), "{name}: {said}");

        let folder = scratch().unwrap();
        let capture = folder.path().join("waits.beamsight").display().to_string();
        succeeds(&mut beamsight(&format!("record --off-cpu -d 200ms -o {capture} -p {}", node.pid())));
        let (_, said) = succeeds(&mut beamsight(&format!("report {capture} -f folded -o -")));
        assert!(said.contains("blocked in M:N threads"), "{name}: {said}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_dump_of_a_stopped_ruby_has_the_threads_of_every_ractor() {
    let text = "Ractor.new { Thread.new { Thread.current.name = 'inner'; sleep }; sleep }
        Thread.new { Thread.current.name = 'busy'; nil while true }; sleep 0.3; puts 'ready'; sleep";
    for name in ["ruby-debian-31", "ruby-40"] {
        let node = Node::spawn(script(&ruby(name), text)).unwrap();
        succeeds(Command::new("kill").args(["-STOP", &node.pid().to_string()]));
        let (text, _) = succeeds(&mut beamsight(&format!("dump --each -p {}", node.pid())));
        let titles = text.lines().filter_map(|line| Some(line.strip_prefix("#<Thread:0x")?.split_once('>')?.1));
        let states = ["main: ", "busy: run, started as -e:4", ": sleep", "inner: sleep"];
        assert!(
            titles.zip(states).filter(|(title, state)| title.trim_start().starts_with(state)).count() == 4,
            "{text}"
        );
        assert!(text.contains("4 threads") && text.contains("\n    block (2 levels) in <main> (-e:3)\n"), "{text}");
    }
}

#[test]
#[ignore = "needs root and downloads"]
fn a_ruby_that_was_loaded_by_dlopen() {
    let folder = scratch().unwrap();
    let (source, host) = (folder.path().join("host.c"), folder.path().join("host"));
    let text = "#include <dlfcn.h>
        int main(int count, char **words) {
            void *ruby = dlopen(words[1], RTLD_NOW | RTLD_GLOBAL);
            ((void (*)(void))dlsym(ruby, \"ruby_init\"))();
            void *node = ((void *(*)(int, char **))dlsym(ruby, \"ruby_options\"))(count - 1, words + 1);
            return ((int (*)(void *))dlsym(ruby, \"ruby_run_node\"))(node);
        }";
    std::fs::write(&source, text).unwrap();
    succeeds(Command::new("gcc").arg(&source).arg("-o").arg(&host).arg("-ldl"));
    let embedded = Ruby(vec![host, library(&ruby("ruby-34"))]);
    let node = Node::spawn(script(&embedded, "Thread.new { puts 'ready'; spin(100) }; sleep")).unwrap();
    let (profile, _) = record(&node, "");
    let right = profile.count(|stack| starts(stack, &["block in <main>", "Object#spin"]));
    assert!(right >= 30 && right == profile.total(), "{:#?}", profile.examples());
}

#[test]
#[ignore = "needs root and downloads"]
fn both_runtimes_go_into_one_capture() {
    let folder = scratch().unwrap();
    let (erlang, ruby) =
        (node("debian-25", "calls"), Node::spawn(script(&ruby("ruby-34"), "puts 'ready'; spin(100)")).unwrap());
    let capture = folder.path().join("both.beamsight");
    succeeds(beamsight(&format!("record -d 700ms -F 499 -p {},{} -o", erlang.pid(), ruby.pid())).arg(&capture));
    let profile = folded(beamsight("report -f folded -o - --frames vm --lines").arg(&capture));
    let roots = BTreeSet::from_iter(profile.0.iter().filter_map(|(stack, _)| stack.0[0].split(':').next()));
    assert!(roots.contains("calls") && roots.contains("<main> (-e"), "{roots:?}");
    assert!(succeeds(beamsight("report -f svg -o -").arg(&capture)).0.contains("&lt;main&gt;"));
}
