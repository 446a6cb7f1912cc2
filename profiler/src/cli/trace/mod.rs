//! `beamsight trace`

mod json;
mod table;

use super::destination::Destination;
use super::launch::Streams;
use super::output::Output;
use super::record::duration;
use super::session::{Session, Targets};
use super::{Outcome, say, wrong_usage};
use crate::Format;
use crate::profile::{Frames, Measure};
use crate::recorder::Mode;
use crate::trace::{Event, Probe, Request, Totals, syscalls};
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

const DEFAULT_THRESHOLD: Duration = Duration::from_millis(1);
/// How long an event waits to be shown.
const DELAY: Duration = Duration::from_millis(25);

#[derive(clap::Subcommand)]
pub(super) enum Arguments {
    /// Slow calls of some functions, and a histogram of all
    Calls {
        /// m:f/1 or Mod.f/1, or else C functions by name or glob
        #[arg(required = true)]
        function: Vec<String>,
        #[command(flatten)]
        threshold: Threshold,
        #[command(flatten)]
        common: Common,
    },
    /// Messages between Erlang processes, with their sizes
    Sends {
        /// Leave out messages that neither copy this many bytes nor carry as many in large binaries
        #[arg(long, value_name = "N", default_value_t = 0)]
        min_bytes: u64,
        #[command(flatten)]
        common: Common,
    },
    /// Bytes copied between Erlang heaps, by the function that caused it
    Copies(Common),
    /// Long garbage collections of Erlang processes
    Gc {
        #[command(flatten)]
        threshold: Threshold,
        #[command(flatten)]
        common: Common,
    },
    /// Long runs of an Erlang process on a normal scheduler
    Schedules {
        #[command(flatten)]
        threshold: Threshold,
        #[command(flatten)]
        common: Common,
    },
    /// The stacks that make some system calls
    Syscalls {
        /// Such as fsync, or read,write
        #[arg(required = true, value_delimiter = ',', value_parser = syscalls::find)]
        name: Vec<(String, u64)>,
        #[command(flatten)]
        common: Common,
    },
    /// The stacks that ask for native memory, by bytes
    Allocations(Common),
}

#[derive(clap::Args)]
pub(super) struct Threshold {
    /// Only count what is shorter, such as 500us or 20ms [default: 1ms, and 0 for a Chrome trace]
    #[arg(long, value_name = "TIME", value_parser = threshold)]
    min_duration: Option<Duration>,
}

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Common {
    #[command(flatten)]
    targets: Targets,
    /// How long to trace, such as 30s or 5m [default: until Ctrl-C or the target's exit]
    #[arg(short, long, value_parser = duration)]
    duration: Option<Duration>,
    /// Print one JSON object for each event
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    output: Output,
}

/// What shows events as they come.
trait Printer {
    fn event(&mut self, event: &Event, frames: &Frames, out: &mut dyn Write) -> io::Result<()>;

    /// Between batches of events.
    fn pause(&mut self, _out: &mut dyn Write) -> io::Result<()> {
        Ok(())
    }

    fn end(&mut self, totals: &[Totals], lost: u64, frames: &Frames, out: &mut dyn Write) -> io::Result<()>;
}

/// A number with no unit would be taken for the wrong one, unless it is 0.
fn threshold(text: &str) -> Result<Duration, String> {
    let parsed = if text.trim() == "0" { Ok(Duration::ZERO) } else { humantime::parse_duration(text) };
    parsed.map_err(|_| "expected a time with its unit, such as 500us or 20ms".into())
}

impl Arguments {
    fn into_parts(self) -> (Request, Common) {
        let timed = |probe, Threshold { min_duration }, common: Common| {
            let default =
                if common.output.chosen_format() == Some(Format::Chrome) { Duration::ZERO } else { DEFAULT_THRESHOLD };
            (probe, min_duration.unwrap_or(default).as_nanos().try_into().unwrap_or(u64::MAX), common)
        };
        let (probe, least, common) = match self {
            Self::Calls { function, threshold, common } => {
                match function.iter().filter(|name| name.contains('/')).count() {
                    0 => timed(Probe::NativeCalls(function), threshold, common),
                    all if all == function.len() => timed(Probe::Calls(function), threshold, common),
                    _ => wrong_usage("Erlang functions and C functions take different probes: trace them in two runs"),
                }
            }
            Self::Gc { threshold, common } => timed(Probe::Collections, threshold, common),
            Self::Schedules { threshold, common } => timed(Probe::Schedules, threshold, common),
            Self::Sends { min_bytes, common } => (Probe::Sends, min_bytes, common),
            Self::Copies(common) => (Probe::Copies, 1, common),
            Self::Syscalls { name, common } => (Probe::Syscalls(name), 0, common),
            Self::Allocations(common) => (Probe::Allocations, 1, common),
        };
        (Request { probe, least }, common)
    }
}

pub(super) fn run(arguments: Arguments) -> Outcome<ExitCode> {
    let (request, Common { targets, duration, json, output }) = arguments.into_parts();
    let (probe, format, view) = (request.probe.clone(), output.chosen_format(), output.view());
    if format == Some(Format::Chrome) && probe.measure() != Measure::Duration {
        wrong_usage("a Chrome trace needs durations, which calls, gc and schedules have");
    }
    let destination = format.map(|_| Destination::check(output.path(&targets.stem()))).transpose()?;
    if json && matches!(destination, Some(Destination::StandardOutput)) {
        wrong_usage("--json and -o - both need standard output");
    }
    let mut printer: Option<Box<dyn Printer>> = match (json, &destination) {
        (true, _) => Some(Box::new(json::Lines { probe: probe.clone(), view })),
        (false, None) => Some(Box::new(table::Table::new(probe.clone()))),
        (false, Some(_)) => None,
    };
    let has_output = printer.is_some() || matches!(destination, Some(Destination::StandardOutput));
    let streams = if has_output { Streams::ButOutput } else { Streams::All };
    let mut session = Session::start(&targets, Mode::Trace(request), streams)?;
    session.recorder.profile.keeps_timeline = format.is_some_and(Format::shows_time);
    let until = duration.map_or("until Ctrl-C".into(), |time| format!("for {}", humantime::format_duration(time)));
    say(format!("Tracing {} in {} {until}", probe.name(), session.subject));

    let (mut out, start, duration) =
        (BufWriter::new(io::stdout().lock()), Instant::now(), duration.unwrap_or(Duration::MAX));
    let (mut goes_on, mut printed) = (Ok(true), Ok(()));
    while matches!(goes_on, Ok(true)) && printed.is_ok() {
        goes_on = session
            .poll(duration.saturating_sub(start.elapsed()).min(DELAY))
            .map(|more| more && start.elapsed() < duration);
        if !matches!(goes_on, Ok(true)) {
            session.recorder.stop_sampler();
        }
        session.recorder.take_news().into_iter().for_each(say);
        let (events, frames) = (session.recorder.take_events(), &session.recorder.profile.frames);
        if let Some(printer) = &mut printer {
            printed = events.iter().try_for_each(|event| printer.event(event, frames, &mut out));
            printed = printed.and_then(|()| printer.pause(&mut out)).and_then(|()| out.flush());
        }
        if destination.is_none() {
            session.recorder.profile.forget_samples();
        }
    }

    let totals = session.recorder.take_totals();
    let (profile, aftermath) = session.finish();
    let printed = match &mut printer {
        Some(printer) => printed
            .and_then(|()| printer.end(&totals, profile.lost, &profile.frames, &mut out))
            .and_then(|()| out.flush()),
        None => table::Table::new(probe.clone()).end(&totals, profile.lost, &profile.frames, &mut io::stderr()),
    };
    drop(out);
    say(format!("{} events in {:.1} s, and {} lost", profile.samples, profile.duration.as_secs_f64(), profile.lost));
    let written =
        destination.zip(format).map(|(destination, format)| destination.write(&|out| profile.write(format, view, out)));
    let status = aftermath.settle();
    written.transpose()?;
    // A reader such as `head` has seen all that it wanted.
    printed.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })?;
    goes_on.and(status)
}
