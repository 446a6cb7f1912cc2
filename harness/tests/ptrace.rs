//! The sampler without eBPF: who can use it, and that its target notices nothing. The matrix checks its stacks.

mod support;

use beamsight_harness::driven::Node;
use beamsight_harness::endurance;
use beamsight_harness::folded::Folded;
use beamsight_harness::footprint::held_threads;
use beamsight_harness::seccomp::filtered;
use beamsight_harness::serving::Serving;
use beamsight_harness::supply::host;
use rustix::process::{Pid, Signal, kill_process};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use support::*;

/// A folder of a user who has no capabilities, with a copy of the profiler.
struct Home(tempfile::TempDir);

impl Home {
    fn with(files: &[(&str, &str)]) -> Self {
        let (folder, shell) = (tempfile::tempdir().unwrap(), xshell::Shell::new().unwrap());
        shell.change_dir(&folder);
        std::os::unix::fs::chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
        // A copy made by this process could be open for writing in another test's fork, and so not be run.
        xshell::cmd!(shell, "cp").args([&program(), "beamsight"]).quiet().run().unwrap();
        files.iter().for_each(|(name, text)| shell.write_file(name, text).unwrap());
        Self(folder)
    }

    fn command(&self, line: &str) -> Command {
        let (mut words, home) = (line.split(' '), self.0.path());
        let mut command = Command::new(words.next().unwrap());
        command.args(words).env_clear().env("HOME", home).envs([("PATH", "/usr/bin:/bin"), ("LC_ALL", "C.UTF-8")]);
        command.current_dir(home).uid(NOBODY).gid(NOBODY);
        command
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }
}

/// A recording at a rate that keeps a busy thread stopped for much of the time. It has begun, and has no end.
fn sampling(pid: u32) -> Child {
    let mut command = beamsight(&format!("record --sampler ptrace -F 4999 -f folded -o /dev/null --pid {pid}"));
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
    assert!(lines.any(|line| line.starts_with("Recording")));
    std::thread::spawn(move || lines.count());
    child
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

fn kill(mut child: Child) {
    child.kill().and_then(|()| child.wait()).unwrap();
}

/// A Ruby that runs `script`, where `answer` replies to [`Node::run`].
fn ruby_running(script: &str) -> Node {
    let mut command = ruby("ruby-34").command();
    command.args(["-W0", "-e", "$stdout.sync = true; def answer(*lines) = puts(*lines, 'ready')", "-e", script]);
    Node::spawn(command).unwrap()
}

fn eventually(holds: impl Fn() -> bool) -> bool {
    (0..1000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        holds()
    })
}

#[test]
#[ignore = "needs root and downloads"]
fn an_ordinary_user_gets_a_flame_graph_of_mix_test() {
    host::require("mix", "elixir").unwrap();
    let home = Home::with(&[
        (
            "mix.exs",
            "defmodule Shop.MixProject do use Mix.Project; def project, do: [app: :shop, version: \"0.1.0\"] end",
        ),
        ("lib/shop.ex", "defmodule Shop do def fib(n), do: if(n < 2, do: n, else: fib(n - 1) + fib(n - 2)) end"),
        ("test/test_helper.exs", "ExUnit.start()"),
        ("test/shop_test.exs", "defmodule ShopTest do use ExUnit.Case; test \"sum\", do: assert Shop.fib(39) > 0 end"),
    ]);
    let (output, errors) = succeeds(&mut home.command("./beamsight record -o shop.svg -- mix test"));
    assert!(output.contains("1 test, 0 failures") && errors.contains("ptrace"), "{output}{errors}");
    let graph = home.read("shop.svg");
    assert!(graph.contains("Shop.fib/1") && graph.contains("test sum") && graph.contains("Mix.Task"), "{errors}");
}

#[test]
#[ignore = "needs root and downloads"]
fn an_ordinary_user_gets_a_ruby_script_by_its_cpu_time_and_its_status() {
    host::require("ruby", "ruby").unwrap();
    let script = "def now = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID)
        def spin(seconds) = (start = now; 2000.times { nil } while now < start + seconds)
        def short = spin(0.002)
        def long = spin(0.006)
        def nap = sleep(0.004)
        sleep 0.3; 100.times { short; long; nap }; exit 3";
    let home = Home::with(&[("x.rb", script)]);
    let output = home.command("./beamsight record -F 997 -o x.folded -- ruby x.rb").output().unwrap();
    assert_eq!(output.status.code(), Some(3), "{}", errors(&output));
    let profile = Folded::parse(&home.read("x.folded")).unwrap();
    let [short, long, nap] = ["short", "long", "nap"].map(|name| profile.count(|it| it.has(&format!("Object#{name}"))));
    assert!((140..=260).contains(&short) && (500..=700).contains(&long) && nap <= 40, "{short} {long} {nap}");
}

#[test]
#[ignore = "needs root and downloads"]
fn a_running_vm_is_paused_only_if_that_is_asked_for() {
    let node = node("debian-25", "calls");
    let without_ebpf = |arguments: &str| {
        let mut command = beamsight(&format!("{arguments} --pid {}", node.pid()));
        filtered(&mut command, &[libc::SYS_bpf, libc::SYS_perf_event_open], libc::EPERM);
        command
    };
    for command in ["record -d 1s -o /dev/null", "serve --listen 127.0.0.1:0"] {
        let line = fails(&mut without_ebpf(command));
        assert!(line.contains("`--sampler ptrace`"), "{command}: {line}");
    }
    for (command, expected) in [
        ("record --sampler ptrace --wall -d 1s -f folded -o -", "calls:work/2"),
        ("diagnose -d 1s", "ptrace`"),
        ("diagnose --sampler ptrace -d 1s", "calls:"),
        ("dump", "driver:serve/1"),
        ("memory", "code_server"),
    ] {
        let (output, errors) = succeeds(&mut without_ebpf(command));
        assert!(output.contains(expected), "{command}: {output}{errors}");
    }
    let serving = Serving::start(Path::new(&program()), &format!("--sampler ptrace --pid {}", node.pid())).unwrap();
    assert!(serving.profile(1.0).unwrap().count(|stack| stack.has("calls:run/1")) >= 20);
}

#[test]
#[ignore = "needs root and downloads"]
fn a_node_that_does_io_and_takes_signals_keeps_its_results() {
    endurance::pauses::run(Path::new(&program()), 12).unwrap();
}

#[test]
#[ignore = "needs root and downloads"]
fn waiting_for_a_cpu_is_not_taken_for_running() {
    let (give_way, cpu) = (libc::SYS_sched_yield, rustix::thread::sched_getcpu());
    let node = ruby_running(&format!(
        "def work = rand(40_000).times {{ }}
        def give_way = syscall({give_way})
        `taskset --cpu-list --pid {cpu} #{{$$}}`
        parent = $$; fork {{ work while Process.ppid == parent }}
        answer; loop {{ work; give_way }}"
    ));
    let (profile, errors) = record(&node, "--sampler ptrace");
    let [working, waiting] = ["Object#work", "Object#give_way"].map(|name| profile.count(|stack| stack.has(name)));
    assert!(working >= 10 && waiting * 5 <= working, "{working} {waiting}\n{errors}");
}

/// Real-time signals are queued and not merged, so each must arrive.
#[test]
#[ignore = "needs root and downloads"]
fn no_signal_is_lost_or_doubled_even_when_the_sampler_is_killed() {
    let number = libc::SIGRTMIN() + 1;
    let mut node = ruby_running(&format!(
        "taken = 0; trap({number}) {{ taken += 1 }}
        Thread.new {{ answer(taken) while gets }}; answer; loop {{ }}"
    ));
    let mut sent = 0;
    for _ in 0..8 {
        let sampler = sampling(node.pid());
        let mut send = |count| {
            for _ in 0..count {
                // SAFETY: it takes only numbers.
                assert_eq!(unsafe { libc::kill(node.pid() as i32, number) }, 0);
                sent += 1;
                std::thread::sleep(Duration::from_micros(20));
            }
        };
        send(1000);
        signal(sampler.id(), Signal::KILL);
        send(100);
        kill(sampler);
    }
    let is_whole = |_| node.run("").unwrap() == [sent.to_string()];
    assert!((0..20).any(is_whole), "{sent} were sent, and {:?} taken", node.run(""));
}

/// `epoll_wait` is among the few calls that fail after a stop, where others start again.
#[test]
#[ignore = "needs root and downloads"]
#[cfg(target_arch = "x86_64")]
fn a_wait_that_begins_as_its_thread_is_stopped_does_not_fail() {
    let (create, wait) = (libc::SYS_epoll_create1, libc::SYS_epoll_wait);
    let mut node = ruby_running(&format!(
        "set, event, failed = syscall({create}, 0), ' ' * 16, 0; answer; gets
        1000.times {{ rand(20_000).times {{ }}; syscall({wait}, set, event, 1, 1) rescue failed += 1 }}
        answer(failed); gets"
    ));
    let sampler = sampling(node.pid());
    let failed = node.run("").unwrap();
    kill(sampler);
    assert_eq!(failed, ["0"]);
}

#[test]
#[ignore = "needs root and downloads"]
fn a_sampler_that_is_stopped_lets_go_and_a_vm_that_is_stopped_stays_so() {
    let node = node("debian-25", "calls");
    let (mut sampler, held) = (sampling(node.pid()), || held_threads(node.pid()).unwrap());
    signal(sampler.id(), Signal::TSTP);
    assert!(eventually(|| !held_threads(sampler.id()).unwrap().is_empty()) && held().is_empty(), "{:?}", held());
    for _ in 0..12 {
        signal(sampler.id(), Signal::CONT);
        std::thread::sleep(Duration::from_millis(100));
        signal(sampler.id(), Signal::STOP);
        assert!(eventually(|| held().is_empty()), "{:?}", held());
    }
    signal(sampler.id(), Signal::CONT);
    assert_eq!(sampler.try_wait().unwrap(), None);

    let threads = std::fs::read_dir(format!("/proc/{}/task", node.pid())).unwrap().count();
    signal(node.pid(), Signal::STOP);
    let is_stopped = || held().iter().filter(|thread| thread.contains("T (stopped)")).count() == threads;
    assert!(eventually(is_stopped), "{:?}", held());
    kill(sampler);
    assert!(is_stopped(), "{:?}", held());
    signal(node.pid(), Signal::CONT);
    assert!(eventually(|| held().is_empty()), "{:?}", held());
}
