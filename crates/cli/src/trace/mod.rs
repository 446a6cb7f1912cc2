//! `beamsight trace`

mod background;
mod json;
mod table;

use crate::console::{Outcome, say, wrong_usage};
use crate::destination::Destination;
use crate::launch::Streams;
use crate::output::Output;
use crate::overhead::Overhead;
use crate::quantities::{self, duration};
use crate::session::{Session, Targets};
use background::BackgroundOutput;
use beamsight_engine::recorder::Mode;
use beamsight_engine::registry::Registry;
use beamsight_engine::sampler::Budget;
use beamsight_engine::trace::{Event, Request, Totals, syscalls};
use beamsight_profile::{Format, Profile};
use beamsight_profile::{Frames, Measure};
use beamsight_runtime::Probe;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

const DEFAULT_THRESHOLD: Duration = Duration::from_millis(1);
/// How long an event waits to be shown.
const DELAY: Duration = Duration::from_millis(25);

#[derive(clap::Subcommand)]
pub(crate) enum Arguments {
    /// Slow calls of some functions, and a histogram of all
    Calls {
        /// m:f/1, Mod.f/1 or m:f for each arity, or else C functions by name or glob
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
        #[arg(long, value_name = "SIZE", default_value_t = 0, value_parser = quantities::bytes)]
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
pub(crate) struct Threshold {
    /// Show only what takes at least this long, such as 500us or 20ms. The rest is only counted [default: 1ms, and 0 for a Chrome trace]
    #[arg(long, value_name = "TIME", value_parser = quantities::threshold)]
    min_duration: Option<Duration>,
}

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Common {
    #[command(flatten)]
    targets: Targets,
    /// How long to trace, such as 30s or 5m [default: until Ctrl-C or the target's exit]
    #[arg(short, long, value_parser = duration)]
    duration: Option<Duration>,
    /// Print one JSON object for each event
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    overhead: Overhead,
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

    fn end(&mut self, totals: &[Totals], profile: &Profile, out: &mut dyn Write) -> io::Result<()>;
}

impl Arguments {
    fn into_parts(self, registry: &Registry) -> (Request, Common) {
        let timed = |probe, Threshold { min_duration }, common: Common| {
            let default =
                if common.output.chosen_format() == Some(Format::Chrome) { Duration::ZERO } else { DEFAULT_THRESHOLD };
            (probe, min_duration.unwrap_or(default).as_nanos().try_into().unwrap_or(u64::MAX), common)
        };
        let (probe, least, common) = match self {
            Self::Calls { function, threshold, common } => {
                match function
                    .iter()
                    .filter(|name| registry.runtimes().iter().any(|it| it.is_function_name(name)))
                    .count()
                {
                    0 => timed(Probe::NativeCalls(function), threshold, common),
                    all if all == function.len() => timed(Probe::Calls(function), threshold, common),
                    _ => wrong_usage(
                        "Erlang functions and C functions take different probes: trace them in two runs, and quote a name that has spaces",
                    ),
                }
            }
            Self::Gc { threshold, common } => timed(Probe::Collections, threshold, common),
            Self::Schedules { threshold, common } => timed(Probe::Schedules, threshold, common),
            Self::Sends { min_bytes, common } => (Probe::Sends, min_bytes, common),
            Self::Copies(common) => (Probe::Copies, 1, common),
            Self::Syscalls { name, common } => (Probe::Syscalls(name), 0, common),
            Self::Allocations(common) => (Probe::Allocations, 1, common),
        };
        (Request { probe, least, duration: common.duration }, common)
    }
}

pub(crate) fn run(arguments: Arguments, registry: &Registry) -> Outcome<ExitCode> {
    let (request, Common { targets, duration, json, overhead, output }) = arguments.into_parts(registry);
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
    let mut session = Session::start(&targets, registry, Mode::Trace(request, Budget::new(overhead.max())), streams)?;
    session.remove_probes_after(duration);
    session.recorder.profile.keeps_timeline = format.is_some_and(Format::shows_time);
    let until = duration.map_or("until Ctrl-C".into(), |time| format!("for {}", humantime::format_duration(time)));
    say(format!("Tracing {} in {} {until}", probe.name(), session.subject));

    let (mut out, duration) = (BackgroundOutput::start()?, duration.unwrap_or(Duration::MAX));
    let (mut goes_on, mut unprinted) = (Ok(true), 0);
    while matches!(goes_on, Ok(true)) && !out.has_failed() {
        goes_on = session
            .poll(duration.saturating_sub(session.elapsed()).min(DELAY))
            .map(|more| more && session.elapsed() < duration);
        if !matches!(goes_on, Ok(true)) {
            session.recorder.stop_sampler();
        }
        session.recorder.take_messages().into_iter().for_each(say);
        let (events, frames) = (session.recorder.take_events(), &session.recorder.profile.frames);
        if out.is_full() {
            unprinted += events.len() as u64;
        } else if let Some(printer) = &mut printer {
            events.iter().try_for_each(|event| printer.event(event, frames, &mut out))?;
            printer.pause(&mut out).and_then(|()| out.flush())?;
        }
        if destination.is_none() {
            session.recorder.profile.forget_samples();
        }
    }

    let totals = session.recorder.take_totals();
    let (mut profile, finished) = session.finish();
    (profile.samples, profile.lost) = (profile.samples - unprinted, profile.lost + unprinted);
    match &mut printer {
        Some(printer) => printer.end(&totals, &profile, &mut out)?,
        None => drop(table::Table::new(probe.clone()).end(&totals, &profile, &mut io::stderr())),
    }
    let printed = out.finish(|| finished.is_interrupted_again());
    if json {
        profile.coverage.iter().flat_map(|coverage| coverage.describe(profile.duration)).for_each(say);
    }
    say(format!("{} events in {:.1} s, and {} lost", profile.samples, profile.duration.as_secs_f64(), profile.lost));
    // A file has the events for which the reader was too slow.
    (profile.samples, profile.lost) = (profile.samples + unprinted, profile.lost - unprinted);
    let written = destination
        .zip(format)
        .map(|(destination, format)| finished.write(destination, &|out| profile.write(format, view, out)));
    let status = finished.settle();
    written.transpose()?;
    // A reader such as `head` has seen all that it wanted.
    printed.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })?;
    goes_on.and(status)
}
