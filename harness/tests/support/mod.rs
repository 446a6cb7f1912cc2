//! What the end-to-end tests share. They need root, and the profiler's path in `$BEAMSIGHT`.

#![allow(dead_code, reason = "each test file uses a part")]

use beamsight_harness::beam::Runtime;
use beamsight_harness::beam::node::Node;
use beamsight_harness::folded::Folded;
use beamsight_harness::matrix::{self, Declarations};
use beamsight_harness::ruby::Ruby;
use beamsight_harness::supply::debian::Suite;
use beamsight_offsets::Arch;
use std::process::{Command, Output};

pub const NOBODY: u32 = 65534;

pub fn runtime(name: &str) -> Runtime {
    let matrix::Runtime::Beam(runtime) = declared(name) else { panic!("{name} is no Erlang") };
    runtime
}

pub fn ruby(name: &str) -> Ruby {
    let matrix::Runtime::Ruby(runtime) = declared(name) else { panic!("{name} is no Ruby") };
    runtime.on_host().unwrap()
}

fn declared(name: &str) -> matrix::Runtime {
    Declarations::of_repository().unwrap().runtimes.remove(name).unwrap()
}

pub fn node(runtime_name: &str, workload: &str) -> Node {
    node_with(runtime_name, &[], workload)
}

pub fn node_with(runtime_name: &str, flags: &[&str], workload: &str) -> Node {
    let runtime = runtime(runtime_name);
    let flags: Vec<_> = flags.iter().map(|&flag| flag.into()).collect();
    let mut node = Node::start(&runtime.on_host().unwrap(), &runtime.workloads().unwrap(), &flags).unwrap();
    node.run(workload).unwrap();
    node
}

/// A VM's command with the workloads on its path.
pub fn erl(runtime_name: &str) -> Command {
    let runtime = runtime(runtime_name);
    let mut command = runtime.on_host().unwrap().command().unwrap();
    command.arg("-pa").arg(runtime.workloads().unwrap());
    command
}

pub fn program() -> String {
    std::env::var("BEAMSIGHT").expect("set BEAMSIGHT to the profiler's path, as `cargo xtask test` does")
}

pub fn beamsight(arguments: &str) -> Command {
    let mut command = Command::new(program());
    command.args(arguments.split_whitespace()).env_remove("SUDO_UID").env_remove("SUDO_GID");
    command
}

pub fn errors(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

/// Standard output, and standard error.
pub fn succeeds(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", errors(&output));
    (String::from_utf8(output.stdout.clone()).unwrap(), errors(&output))
}

/// Checks that there is one line and exit status 1, and returns the line.
pub fn fails(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let line = errors(&output);
    assert_eq!((output.status.code(), line.lines().count(), output.stdout.len()), (Some(1), 1, 0), "{line}");
    line
}

/// The samples in Erlang processes from a short recording, and standard error.
pub fn record(node: &Node, options: &str) -> (Folded, String) {
    let (folded, errors) =
        succeeds(&mut beamsight(&format!("record --pid {} -d 700ms -F 997 -f folded -o - {options}", node.pid())));
    (Folded::parse(&folded).unwrap().filter(|stack| !stack.is_overhead()), errors)
}

/// Checks that there are samples, and that nearly all have exactly these Erlang frames.
pub fn assert_stack(profile: &Folded, frames: &[&str]) {
    let right = profile.count(|stack| stack.erlang() == frames);
    assert!(right >= 30 && right * 100 >= profile.total() * 95, "{:#?}", profile.examples());
}

/// `command`, as the last arguments of `wrapper`.
pub fn wrapped(wrapper: &[&str], command: &Command) -> Command {
    let mut outer = Command::new(wrapper[0]);
    outer.args(&wrapper[1..]).arg(command.get_program()).args(command.get_args());
    outer.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    outer
}

/// `go tool pprof`, on a file or an address.
pub fn go_pprof(options: &str, source: &str) -> Command {
    let debian = Suite::open("bookworm", beamsight_offsets::Arch::HOST).unwrap();
    let go = debian.unpack(&["golang-1.19-go".into()], false).unwrap().join("usr/lib/go-1.19");
    let mut command = Command::new(go.join("bin/go"));
    // It keeps a copy of what it fetches.
    command.env("GOROOT", &go).env("HOME", env!("CARGO_TARGET_TMPDIR"));
    command.args(["tool", "pprof"]).args(options.split(' ')).arg(source);
    command
}

/// An Elixir that runs `script` at the first [`Node::run`], and is then ready again.
pub fn elixir(script: &str) -> Node {
    let root = Suite::open("bookworm", Arch::HOST).unwrap().unpack(&["elixir".into()], false).unwrap();
    let script = format!(
        r#"IO.puts("ready"); IO.gets(""); spawn(fn -> IO.gets(""); System.halt() end)
        {script}
        IO.puts("ready"); Process.sleep(:infinity)"#
    );
    let mut command = runtime("debian-25").on_host().unwrap().command().unwrap();
    command.env("LC_ALL", "C.UTF-8").arg("-pa").arg(root.join("usr/lib/elixir/lib/elixir/ebin"));
    command.args(["-s", "elixir", "start_cli", "-extra", "-e", &script]);
    Node::spawn(command).unwrap()
}

/// `n@127.0.0.2` and `n@127.0.0.1`. With no epmd, both listen on one port, each at its own loopback address.
pub fn two_nodes(runtime_name: &str) -> [Node; 2] {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    [2, 1].map(|host| {
        let flags = format!(
            "-name n@127.0.0.{host} -setcookie test{port} -start_epmd false -erl_epmd_port {port} \
             -kernel inet_dist_use_interface {{127,0,0,{host}}}"
        );
        node_with(runtime_name, &Vec::from_iter(flags.split_whitespace()), "")
    })
}
