//! `beamsight diagnose`: says what is wrong with a VM that runs, that was captured, or that has left a core.

use crate::console::{Outcome, say, wrong_usage};
use crate::destination::{Destination, refuse_to_replace};
use crate::interrupts::Interrupts;
use crate::one_vm::{OneVm, Source};
use crate::output_options::{OutputPath, format_of};
use crate::sampler_choice::SamplerChoice;
use crate::{captures, quantities};
use beamsight_diagnosis::{Case, Facts, Finding, facts, findings, page, verdict, vital_signs};
use beamsight_engine::diagnosis::{self, Recording};
use beamsight_engine::registry::Registry;
use beamsight_profile::formats::capture::Selection;
use beamsight_profile::formats::html::Page;
use beamsight_profile::{Format, View};
use serde_json::{Map, json};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// What is watched is all kept, so this bounds the memory.
const LONGEST_DURATION: Duration = Duration::from_secs(600);
const LINE_WIDTH: usize = 110;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Arguments {
    #[command(flatten)]
    vm: OneVm,
    /// A capture to diagnose in place of a VM: the flight recorder's, or one that diagnose or record has written
    #[arg(group = "one", conflicts_with_all = ["offsets", "root"])]
    capture: Option<PathBuf>,
    /// How long to watch, up to 10m. Ctrl-C ends it sooner
    #[arg(short, long, value_name = "TIME", default_value = "10s", value_parser = quantities::duration, conflicts_with_all = ["capture", "core"])]
    duration: Duration,
    #[command(flatten)]
    sampler: SamplerChoice,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write a page (.html) or a capture (.beamsight), or only a page with -. It may be given twice
    #[arg(short, long, value_name = "FILE")]
    output: Vec<PathBuf>,
}

pub(crate) fn run(
    Arguments { vm, capture, duration, sampler, json, output }: Arguments,
    registry: &Registry,
) -> Outcome {
    let takes_standard_output = output.iter().any(|path| path == Path::new("-"));
    if takes_standard_output && json {
        wrong_usage("--json and `--output -` cannot both have standard output");
    }
    if duration > LONGEST_DURATION {
        wrong_usage("diagnose watches for at most 10m: `serve --flight-recorder` goes on for as long as you like");
    }
    let input = capture.as_deref().map(captures::source).or(vm.core());
    let check = |path: PathBuf| {
        input.map_or(Ok(()), |input| refuse_to_replace(input, &path))?;
        let format = output_format(&path);
        Destination::check(OutputPath { path, format, is_made_up: false }).map(|destination| (format, destination))
    };
    let outputs: Vec<_> = output.into_iter().map(check).collect::<Result<_, _>>()?;

    let recording = &match &capture {
        Some(path) => captures::read(path, Selection { keeps_timeline: true, ..Selection::default() }, registry)?,
        None => record(&vm, duration, sampler, registry)?,
    };
    recording.notices.iter().for_each(|notice| say(format!("note: {notice}")));
    let case = &Case::new(&recording.facts, &recording.profiles);
    let found = &findings(case);

    let print = |out: &mut dyn Write| if json { write_json(case, found, out) } else { write_text(case, found, out) };
    let mut results = Vec::from_iter((!takes_standard_output).then(|| Destination::StandardOutput.write(&print)));
    for (format, destination) in outputs {
        results.push(destination.write(&|out| match (format, &recording.profiles[..]) {
            (Format::Html, _) => page(case, found).write(View::default(), out),
            (_, [profile]) if case.facts.source == facts::Source::Profile => {
                profile.write(format, View::default(), out)
            }
            _ => recording.write_capture(out),
        }));
    }
    Ok(results.into_iter().collect::<Result<(), _>>()?)
}

/// Exits if the name asks for a format that a diagnosis does not have.
fn output_format(path: &Path) -> Format {
    match format_of(path) {
        Some(format @ (Format::Html | Format::Capture)) => format,
        _ if path.extension().is_none() => Format::Html,
        _ => wrong_usage("end the file's name in .html or .beamsight; --json prints JSON"),
    }
}

fn record(vm: &OneVm, duration: Duration, sampler: SamplerChoice, registry: &Registry) -> Outcome<Recording> {
    Ok(match vm.open(registry)? {
        (Source::Core(core), registry) => diagnosis::of_core(*core, &registry)?,
        (Source::Pid(pid), registry) => {
            let interrupts = Interrupts::catch()?;
            let began = |Facts { vm, .. }: &Facts| {
                say(format!("Watching {} ({}) for {}", vm.runtime, vm.details(), humantime::format_duration(duration)));
            };
            diagnosis::watch(pid, &registry, sampler.method()?, duration, began, || !interrupts.is_pending(true))?
        }
    })
}

fn write_json(case: &Case, findings: &[Finding], out: &mut dyn Write) -> io::Result<()> {
    let Facts { vm, source, seconds, start_unix_ns, missing, .. } = case.facts;
    let signs =
        vital_signs(case).into_iter().map(|(name, value)| (name.to_lowercase().replace(' ', "_"), value.into()));
    let document = json!({
        "os_pid": vm.pid,
        "runtime": vm.runtime,
        "node": vm.node,
        "source": source,
        "start_unix_ns": start_unix_ns,
        "duration": seconds,
        "findings": findings,
        "vital_signs": Map::from_iter(signs),
        "missing": missing,
    });
    writeln!(out, "{document}")
}

fn write_text(case: &Case, findings: &[Finding], out: &mut dyn Write) -> io::Result<()> {
    let facts = case.facts;
    let when = Page::subtitle(&facts.host, facts.start_unix_ns, facts.seconds);
    writeln!(out, "{} ({}), {when}\n\n{}", facts.vm.runtime, facts.vm.details(), verdict(case, findings))?;
    for (finding, number) in findings.iter().zip(1..) {
        writeln!(
            out,
            "\n{number}. {} {}: {}",
            finding.severity.name().to_uppercase(),
            finding.kind.name(),
            finding.summary
        )?;
        finding.evidence.iter().try_for_each(|line| write_wrapped("   - ", line, out))?;
        write_wrapped("   Next: ", &finding.next, out)?;
    }
    let signs = vital_signs(case);
    if !signs.is_empty() {
        writeln!(out, "\nVital signs")?;
    }
    signs.iter().try_for_each(|(name, value)| writeln!(out, "  {name:<16} {value}"))?;
    if !facts.missing.is_empty() {
        writeln!(out, "\nMissing")?;
    }
    facts.missing.iter().try_for_each(|line| write_wrapped("  - ", line, out))
}

/// Breaks `text` between words, but not within a command or a name that is in backticks.
fn write_wrapped(start: &str, text: &str, out: &mut dyn Write) -> io::Result<()> {
    let (mut line, mut is_quoted) = (String::from(start), false);
    let is_break = |character| {
        is_quoted ^= character == '`';
        character == ' ' && !is_quoted
    };
    for word in text.split_inclusive(is_break) {
        if line.len() > start.len() && line.len() + word.len() > LINE_WIDTH {
            writeln!(out, "{}", std::mem::replace(&mut line, " ".repeat(start.len())).trim_end())?;
        }
        line += word;
    }
    writeln!(out, "{line}")
}
