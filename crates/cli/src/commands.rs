//! The commands, and running the one that the arguments name.

use crate::console::{Outcome, say};
use crate::destination::Destination;
use crate::{diagnose, dump, info, logging, memory, offsets, pids, ps, record, report, serve, top, trace};
use beamsight_engine::registry::Registry;
use beamsight_engine::sampler::verifier_log;
use clap::{CommandFactory, Parser, Subcommand};
use std::process::ExitCode;

/// Profiles a running Erlang VM or Ruby: no flags, no restart, nothing loaded into it.
#[derive(Parser)]
#[command(name = "beamsight", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Log each step on standard error, with the cause of each failure. Twice, also each failed read
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Start here: watch a VM for ten seconds and say what is wrong, or say why it died
    Diagnose(diagnose::Arguments),
    /// List the VMs in sight, and whether each can be profiled
    Ps(ps::Arguments),
    /// Sample VMs and write their profile
    Record(record::Arguments),
    /// Write a capture in another format or view, or show what has changed since another
    Report(report::Arguments),
    /// Watch the hottest functions and processes, live
    Top(top::Arguments),
    /// Show what each Erlang process or Ruby thread is doing and waiting on, even if the VM is stuck
    Dump(dump::Arguments),
    /// Show who holds an Erlang VM's memory, and with --duration what grows
    Memory(memory::Arguments),
    /// Follow calls, messages, collections or system calls. This interrupts the VM, for at most 5% of its time
    #[command(subcommand)]
    Trace(trace::Arguments),
    /// Sample all the time, and push to a profile store, or answer Parca, Pyroscope, `go tool pprof` and Prometheus
    Serve(serve::Arguments),
    /// Say what this kernel, and a given VM, support
    Info(info::Arguments),
    /// Infer a running Erlang VM's offset table and print it
    Offsets(offsets::Arguments),
    /// Print the script that completes beamsight's arguments in a shell
    Completions { shell: clap_complete::Shell },
}

/// The definition of the command line, from which man pages and shell completions are generated.
pub fn command() -> clap::Command {
    Arguments::command()
}

/// Runs the command that the process's arguments name, for the runtimes in `registry`.
///
/// It changes process-wide settings, so it must be called before any other thread is started.
pub fn main(registry: Registry) -> ExitCode {
    tune_allocator();
    beamsight_engine::sampler::skip_kernel_btf();
    // By default, a write past `ulimit -f` kills the process. With a handler the write fails, which can be dealt with.
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Default::default());
    let Arguments { command, verbose } = Arguments::parse_from(pids::join_words(std::env::args_os()));
    logging::start(verbose);
    let done = |()| ExitCode::SUCCESS;
    let outcome = match command {
        _ if beamsight_process::user_rights::has_borrowed_identity() => {
            Err("beamsight must not be setuid or setgid, since it runs commands and writes files: use sudo or setcap"
                .into())
        }
        Command::Diagnose(arguments) => diagnose::run(arguments, &registry).map(done),
        Command::Ps(arguments) => ps::run(arguments, &registry).map(done),
        Command::Completions { shell } => print_completions(shell).map(done),
        Command::Record(arguments) => record::run(arguments, &registry),
        Command::Report(arguments) => report::run(arguments, &registry).map(done),
        Command::Top(arguments) => top::run(arguments, &registry),
        Command::Trace(arguments) => trace::run(arguments, &registry),
        Command::Serve(arguments) => serve::run(arguments, &registry),
        Command::Dump(arguments) => dump::run(arguments, &registry).map(done),
        Command::Memory(arguments) => memory::run(arguments, &registry).map(done),
        Command::Info(arguments) => info::run(arguments, &registry).map(done),
        Command::Offsets(arguments) => offsets::run(arguments, &registry).map(done),
    };
    outcome.unwrap_or_else(|error| {
        tracing::info!(error = &*error, "the command failed");
        if std::env::var_os("BEAMSIGHT_VERIFIER_LOG").is_some() {
            let log = error.downcast_ref::<beamsight_process::Error>().and_then(verifier_log);
            log.into_iter().flat_map(str::lines).for_each(say);
        }
        say(format!("error: {error}"));
        ExitCode::FAILURE
    })
}

fn print_completions(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "beamsight", &mut script);
    Ok(Destination::StandardOutput.write(&|out| out.write_all(&script))?)
}

/// Keeps resident memory low under glibc. Large blocks are mapped one by one, so that those which attaching frees go
/// back to the system, and all threads share one heap.
fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [(libc::M_MMAP_THRESHOLD, 64 << 10), (libc::M_ARENA_MAX, 1)] {
        // SAFETY: no other thread has been started, so none can be using the allocator.
        unsafe { libc::mallopt(setting, value) };
    }
}
