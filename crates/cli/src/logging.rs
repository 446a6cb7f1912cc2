//! The log on standard error, which `-v` and `RUST_LOG` turn on.
//!
//! The log tells what beamsight does, and why a step failed. It never has anything from a target's memory or command
//! line, so that a user can attach it to a bug report.

use crate::console::say;
use tracing::Level;
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::prelude::*;

/// Installs the logger, if one is asked for. `verbosity` is how often `-v` was given, which overrides `RUST_LOG`.
pub(crate) fn start(verbosity: u8) {
    let filter = match (verbosity, std::env::var("RUST_LOG")) {
        (0, Ok(directives)) if !directives.is_empty() => match directives.parse() {
            Ok(filter) => filter,
            Err(error) => return say(format!("note: RUST_LOG is ignored: {error}")),
        },
        (0, _) => return,
        (1, _) => Targets::new().with_target("beamsight", Level::DEBUG),
        _ => Targets::new().with_target("beamsight", Level::TRACE).with_default(Level::DEBUG),
    };
    // By default the layer reports a failed write with `eprintln!`, which panics if standard error is what failed.
    let format = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    let format = format.with_timer(tracing_subscriber::fmt::time::uptime());
    // The HTTP client logs what it sends, which has the credentials of `--push`.
    let without_requests = filter_fn(|event| !event.target().starts_with("ureq"));
    tracing_subscriber::registry().with(filter).with(without_requests).with(format).init();
    let kernel = rustix::system::uname();
    tracing::info!(version = env!("CARGO_PKG_VERSION"), kernel = ?kernel.release(), arch = std::env::consts::ARCH, "starting");
}
