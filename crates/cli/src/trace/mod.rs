//! `beamsight trace`: sets probes in the targets, and prints their events as they come, writes them to a file, or both.

mod background;
mod json;
mod routes;
mod table;

use crate::console::{Outcome, say, wrong_usage};
use crate::destination::Destination;
use crate::launch::Streams;
use crate::output_options::Output;
use crate::overhead::Overhead;
use crate::quantities::{self, duration};
use crate::sampler_choice::SamplerChoice;
use crate::session::Session;
use crate::targets::Targets;
use background::BackgroundOutput;
use beamsight_engine::recorder::Mode;
use beamsight_engine::registry::Registry;
use beamsight_engine::sampler::Budget;
use beamsight_engine::trace::{Event, Request, Totals, syscalls};
use beamsight_profile::{Format, Frames, Measure, Profile};
use beamsight_runtime::Probe;
use routes::{Route, Routes};
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

const DEFAULT_THRESHOLD: Duration = Duration::from_millis(1);
/// The longest that an event waits to be printed.
const PRINT_INTERVAL: Duration = Duration::from_millis(25);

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
        /// Show only messages to this process. It may be given by its pid, name, label or initial call
        #[arg(long, value_name = "NAME|PID")]
        to: Option<String>,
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

/// A way to print a trace: as a table, or as JSON.
trait Printer {
    fn event(&mut self, event: &Event, frames: &Frames, out: &mut dyn Write) -> io::Result<()>;

    /// Called after each batch of events, even an empty one.
    fn after_batch(&mut self, _out: &mut dyn Write) -> io::Result<()> {
        Ok(())
    }

    /// Called once, when the trace has ended. `totals` has one entry for each traced function.
    fn end(&mut self, totals: &[Totals], routes: &[Route], profile: &Profile, out: &mut dyn Write) -> io::Result<()>;
}

impl Arguments {
    /// Splits the arguments into what the recorder is to trace, and the options that every kind of trace has.
    fn into_parts(self, registry: &Registry) -> (Request, Common) {
        // Each arm gives the probe, and the fewest nanoseconds or bytes for which an event is reported.
        let timed = |probe, Threshold { min_duration }, common: Common| {
            let default =
                if common.output.chosen_format() == Some(Format::Chrome) { Duration::ZERO } else { DEFAULT_THRESHOLD };
            (probe, min_duration.unwrap_or(default).as_nanos().try_into().unwrap_or(u64::MAX), common)
        };
        let receiver = if let Self::Sends { to, .. } = &self { to.clone() } else { None };
        let (probe, least, common) = match self {
            Self::Calls { function, threshold, common } => timed(call_probe(function, registry), threshold, common),
            Self::Gc { threshold, common } => timed(Probe::Collections, threshold, common),
            Self::Schedules { threshold, common } => timed(Probe::Schedules, threshold, common),
            Self::Sends { min_bytes, common, .. } => (Probe::Sends, min_bytes, common),
            Self::Copies(common) => (Probe::Copies, 1, common),
            Self::Syscalls { name, common } => (Probe::Syscalls(name), 0, common),
            Self::Allocations(common) => (Probe::Allocations, 1, common),
        };
        (Request { probe, threshold: least, receiver, duration: common.duration }, common)
    }
}

/// The probe for calls of `functions`, which must either all be functions of a VM's language, or all be C functions.
fn call_probe(functions: Vec<String>, registry: &Registry) -> Probe {
    let is_vm_function = |name: &&String| registry.runtimes().iter().any(|runtime| runtime.is_function_name(name));
    match functions.iter().filter(is_vm_function).count() {
        0 => Probe::NativeCalls(functions),
        count if count == functions.len() => Probe::Calls(functions),
        _ => wrong_usage(
            "Erlang functions and C functions take different probes: trace them in two runs, and quote a name that has spaces",
        ),
    }
}

pub(crate) fn run(arguments: Arguments, registry: &Registry) -> Outcome<ExitCode> {
    let (request, Common { targets, duration, json, overhead, output }) = arguments.into_parts(registry);
    let (probe, receiver) = (request.probe.clone(), request.receiver.clone());
    let format = output.chosen_format();
    let view = output.view();
    if format == Some(Format::Chrome) && probe.measure() != Measure::Duration {
        wrong_usage("a Chrome trace needs durations, which calls, gc and schedules have");
    }
    let targets = targets.resolve(registry)?;
    let destination = format.map(|_| Destination::check(output.new_path(&targets.file_stem()))).transpose()?;
    if json && matches!(destination, Some(Destination::StandardOutput)) {
        wrong_usage("--json and -o - both need standard output");
    }
    let mut printer: Option<Box<dyn Printer>> = match (json, &destination) {
        (true, _) => Some(Box::new(json::JsonLines { probe: probe.clone(), view })),
        (false, None) => Some(Box::new(table::Table::new(probe.clone()))),
        (false, Some(_)) => None,
    };
    let uses_standard_output = printer.is_some() || matches!(destination, Some(Destination::StandardOutput));
    let streams = if uses_standard_output { Streams::ButOutput } else { Streams::All };
    let mut session = Session::start(
        &targets,
        registry,
        Mode::Trace(request, Budget::new(overhead.max())),
        SamplerChoice::EBPF,
        streams,
    )?;
    session.remove_probes_after(duration);
    session.recorder.profile.keeps_timeline = format.is_some_and(Format::shows_time);
    let until = duration.map_or("until Ctrl-C".into(), |time| format!("for {}", humantime::format_duration(time)));
    say(format!("Tracing {} in {} {until}", probe.name(), session.subject));

    let duration = duration.unwrap_or(Duration::MAX);
    let mut out = BackgroundOutput::start()?;
    // An error ends the trace, but is returned only once the events so far have been printed and saved.
    let mut goes_on = Ok(true);
    // The events that were skipped because the reader of standard output was too slow.
    let mut unprinted = 0;
    let mut routes = Routes::default();
    while matches!(goes_on, Ok(true)) && !out.has_failed() {
        goes_on = session
            .poll(duration.saturating_sub(session.elapsed()).min(PRINT_INTERVAL))
            .map(|more| more && session.elapsed() < duration);
        if !matches!(goes_on, Ok(true)) {
            session.recorder.stop_sampler();
        }
        session.recorder.take_messages().into_iter().for_each(say);
        let events = session.recorder.take_events();
        events.iter().for_each(|event| routes.add(event));
        if out.is_full() {
            unprinted += events.len() as u64;
        } else if let Some(printer) = &mut printer {
            for event in &events {
                printer.event(event, &session.recorder.profile.frames, &mut out)?;
            }
            printer.after_batch(&mut out)?;
            out.flush()?;
        }
        if destination.is_none() {
            session.recorder.profile.forget_samples();
        }
    }

    let (totals, routes) = (session.recorder.take_totals(), routes.ranked());
    let (mut profile, finished) = session.finish();
    // In what is printed, the skipped events count as lost.
    profile.samples -= unprinted;
    profile.lost += unprinted;
    match &mut printer {
        Some(printer) => printer.end(&totals, &routes, &profile, &mut out)?,
        None => drop(table::Table::new(probe.clone()).end(&totals, &routes, &profile, &mut io::stderr())),
    }
    let printed = out.finish(|| finished.is_interrupted_again());
    if json && let Some(coverage) = &profile.coverage {
        coverage.describe(profile.duration).into_iter().for_each(say);
    }
    say(format!("{} events in {:.1} s, and {} lost", profile.samples, profile.duration.as_secs_f64(), profile.lost));
    if let Some(receiver) = receiver.filter(|_| routes.is_empty()) {
        say(format!("note: no message went to `{receiver}`: `beamsight dump --process` tells whether it is there"));
    }
    // A file does have the skipped events.
    profile.samples += unprinted;
    profile.lost -= unprinted;
    let written = match destination.zip(format) {
        Some((destination, format)) => finished.write(destination, &|out| profile.write(format, view, out)),
        None => Ok(()),
    };
    let status = finished.exit_status();
    written?;
    // A broken pipe is no error: a reader such as `head` has seen all that it wanted.
    if let Err(error) = printed
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        return Err(error.into());
    }
    goes_on.and(status)
}
