//! The `beamsight` command line: arguments, the terminal, output files and HTTP.
//!
//! `commands` parses the arguments, and calls `run` in the module that is named after the command. The commands that
//! sample (`record`, `top`, `trace` and `serve`) each drive a `session::Session`.

mod captures;
mod changes;
mod choice;
mod commands;
mod console;
mod destination;
mod diagnose;
mod dump;
mod info;
mod interrupts;
mod job_control;
mod launch;
mod logging;
mod memory;
mod offsets;
mod one_vm;
mod open_files;
mod output_file;
mod output_options;
mod overhead;
mod pids;
mod ps;
mod quantities;
mod record;
mod report;
mod sampler_choice;
mod serve;
mod session;
mod summary;
mod targets;
mod top;
mod trace;

pub use commands::{command, main};
