//! The command line. It lives in the library so that it can use what is not public.

mod destination;
mod dump;
mod info;
mod interrupts;
mod job_control;
mod launch;
mod offsets;
mod output;
mod output_file;
mod overhead;
mod pids;
mod quantities;
mod record;
mod report;
mod serve;
mod session;
mod summary;
mod top;
mod trace;

use crate::profile::printable;
use clap::{CommandFactory, Parser, Subcommand};
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

/// Profiles a running Erlang VM or Ruby: no flags, no restart, nothing loaded into it.
#[derive(Parser)]
#[command(name = "beamsight", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Sample VMs and write their profile
    Record(record::Arguments),
    /// Write a capture in another format or view
    Report(report::Arguments),
    /// Watch the hottest functions and processes, live
    Top(top::Arguments),
    /// List every Erlang process or Ruby thread with its stack, even if the VM is stuck
    Dump(dump::Arguments),
    /// Follow calls, messages, collections or system calls. This interrupts the VM, for at most 5% of its time
    #[command(subcommand)]
    Trace(trace::Arguments),
    /// Sample all the time, and answer Parca, Pyroscope, `go tool pprof` and Prometheus over HTTP
    Serve(serve::Arguments),
    /// Say what this kernel, and a given VM, support
    Info(info::Arguments),
    /// Infer a running Erlang VM's offset table and print it
    Offsets(offsets::Arguments),
}

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// What man pages and completions are made from.
pub fn command() -> clap::Command {
    Arguments::command()
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    // What attaching frees goes back to the system, and each thread does not get a heap of its own.
    #[cfg(target_env = "gnu")]
    for (setting, value) in [(libc::M_MMAP_THRESHOLD, 64 << 10), (libc::M_ARENA_MAX, 1)] {
        // SAFETY: no other thread has been started.
        unsafe { libc::mallopt(setting, value) };
    }
    crate::sample::skip_kernel_btf();
    // Past `ulimit -f` a write then fails, and the profile can be saved, where the signal would kill us.
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Default::default());
    let done = |()| ExitCode::SUCCESS;
    let outcome = match Arguments::parse_from(pids::join_words(std::env::args_os())).command {
        _ if crate::user_rights::has_borrowed_identity() => {
            Err("beamsight must not be setuid or setgid, since it runs commands and writes files: use sudo or setcap"
                .into())
        }
        Command::Record(arguments) => record::run(arguments),
        Command::Report(arguments) => report::run(arguments).map(done),
        Command::Top(arguments) => top::run(arguments),
        Command::Trace(arguments) => trace::run(arguments),
        Command::Serve(arguments) => serve::run(arguments),
        Command::Dump(arguments) => dump::run(arguments).map(done),
        Command::Info(arguments) => info::run(arguments).map(done),
        Command::Offsets(arguments) => offsets::run(arguments).map(done),
    };
    outcome.unwrap_or_else(|error| {
        if std::env::var_os("BEAMSIGHT_VERIFIER_LOG").is_some() {
            let log = error.downcast_ref::<crate::Error>().and_then(crate::Error::verifier_log);
            log.into_iter().flat_map(str::lines).for_each(say);
        }
        say(format!("error: {error}"));
        ExitCode::FAILURE
    })
}

/// Writes a line to standard error. A terminal that has gone away must not cost the profile.
fn say(line: impl AsRef<str>) {
    let _ = writeln!(std::io::stderr(), "{}", printable(line.as_ref()));
}

/// Exits as the parser does.
fn wrong_usage(message: &str) -> ! {
    clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{message}\n")).exit()
}

/// Why a file could not be used. For the usual causes this leaves out the error number, and the name of any
/// temporary file, which would only puzzle.
fn io_cause(error: &io::Error) -> String {
    use ErrorKind::*;
    match error.kind() {
        kind @ (NotFound | PermissionDenied | IsADirectory | NotADirectory | ReadOnlyFilesystem | StorageFull
        | QuotaExceeded | FileTooLarge) => kind.to_string(),
        _ => error.to_string(),
    }
}
