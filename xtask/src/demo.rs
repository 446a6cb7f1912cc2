//! `cargo xtask demo`: profiles a bundled workload on a stock Erlang.

use anyhow::{Context, Result};
use beamsight_harness::beam::node::{Erlang, Node};
use beamsight_harness::beam::workloads;
use beamsight_harness::supply::cached;
use beamsight_harness::supply::host::{self, quietly};
use xshell::{Shell, cmd};

pub fn run() -> Result<()> {
    let beamsight = crate::release_binary()?;
    let erlang = installed().map_or_else(unpacked, Ok)?;
    let mut node = Node::start(&erlang, &workloads::compiled(&erlang)?, &[])?;
    node.run("demo")?;

    let (shell, sudo, pid) = (crate::shell()?, host::sudo(), node.pid().to_string());
    let output = beamsight.with_file_name("demo.svg");
    cmd!(shell, "{sudo} {beamsight} record --pid {pid} --duration 5s --frequency 499 --output {output}").run()?;
    println!("Open the flame graph in a browser: {}", output.display());
    Ok(())
}

/// The Erlang on the path, if it has the JIT and a compiler.
fn installed() -> Option<Erlang> {
    let erlang = Erlang::of(&host::find("erl")?).ok()?;
    let test = "jit = erlang:system_info(emu_flavor), {module, _} = code:ensure_loaded(compile), halt()";
    erlang.command().ok()?.args(["-eval", test]).output().ok()?.status.success().then_some(erlang)
}

/// The system's own `erlang-base`, unpacked and not installed.
fn unpacked() -> Result<Erlang> {
    let folder = cached("demo-erlang", |folder| {
        let shell = Shell::new()?;
        shell.change_dir(folder);
        let download = || quietly(cmd!(shell, "apt-get download erlang-base"));
        if download().is_err() {
            host::update_package_lists();
            download()?;
        }
        let archive = shell.read_dir(".")?.pop().context("apt downloaded nothing")?;
        quietly(cmd!(shell, "dpkg-deb --extract {archive} .")).map(drop)
    })?;
    Ok(Erlang(folder.join("usr/lib/erlang")))
}
