//! `beamsight memory`: prints who holds the memory of one VM, as [`text`] or as [`json`], and writes it as a profile.

mod json;
mod rising;
mod table;
mod text;

use crate::console::{Outcome, say, wrong_usage};
use crate::destination::{Destination, refuse_to_replace};
use crate::interrupts::Interrupts;
use crate::one_vm::{OneVm, Source};
use crate::output_options::{OutputPath, format_of};
use crate::quantities;
use beamsight_engine::memory::{self, Options};
use beamsight_engine::registry::Registry;
use beamsight_profile::{Format, View, printable};
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// How many rows of each ranking there are by default.
const TOP_OF_TEXT: usize = 5;
const TOP_OF_JSON: usize = 1000;
/// How soon Ctrl-C ends a pause between two sweeps.
const INTERRUPT_DELAY: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    vm: OneVm,
    /// Watch for this long, such as 30s, and put what grows first. Ctrl-C ends it sooner
    #[arg(short, long, value_name = "TIME", value_parser = quantities::duration, conflicts_with = "core")]
    duration: Option<Duration>,
    /// How many rows of each ranking to give [default: 5, or 1000 in JSON]
    #[arg(short = 'n', long, value_name = "N")]
    top: Option<NonZeroUsize>,
    /// Show short examples of messages, labels, keys and atoms. They may have users' data
    #[arg(long)]
    contents: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write who holds what as a flame graph (.svg), a heap profile (.pb.gz) or folded text, or only that with -
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The format of that file [default: by its name, or svg if that has no ending]
    #[arg(short, long, ignore_case = true, requires = "output")]
    format: Option<FileFormat>,
}

// The value of `--format`. The other formats are of samples over time.
#[derive(Clone, Copy, clap::ValueEnum)]
enum FileFormat {
    Svg,
    Pprof,
    Folded,
}

pub(crate) fn run(arguments: Arguments, registry: &Registry) -> Outcome {
    let Arguments { vm, duration, top, contents, json, output, format } = arguments;
    let takes_standard_output = output.as_deref() == Some(Path::new("-"));
    if takes_standard_output && json {
        wrong_usage("--json and `--output -` cannot both have standard output");
    }
    vm.core().into_iter().zip(&output).try_for_each(|(core, path)| refuse_to_replace(core, path))?;
    let output = output.map(|path| OutputPath { format: file_format(&path, format), path, is_made_up: false });
    let output = output.map(|path| Ok::<_, String>((path.format, Destination::check(path)?))).transpose()?;

    let interrupts = duration.map(|_| Interrupts::catch()).transpose()?;
    let pause = |time: Duration| {
        let (start, is_interrupted) = (Instant::now(), || interrupts.as_ref().is_some_and(|it| it.is_pending(true)));
        while start.elapsed() < time && !is_interrupted() {
            std::thread::sleep(time.saturating_sub(start.elapsed()).min(INTERRUPT_DELAY));
        }
        !is_interrupted()
    };
    let top = top.map_or(if json { TOP_OF_JSON } else { TOP_OF_TEXT }, NonZeroUsize::get);
    let options = Options { top, duration, with_contents: contents };
    let survey = &match vm.open(registry)? {
        (Source::Pid(pid), registry) => memory::of_process(pid, &registry, options, &pause)?,
        (Source::Core(core), registry) => {
            core.notices().iter().for_each(|notice| say(format!("note: {notice}")));
            memory::of_snapshot(*core, &registry, options)?
        }
    };
    survey.notices.iter().for_each(|notice| say(format!("note: {notice}")));

    let write = |out: &mut dyn Write| if json { json::write(survey, top, out) } else { text::write(survey, top, out) };
    let printed = if takes_standard_output { Ok(()) } else { Destination::StandardOutput.write(&write) };
    if let Some((format, destination)) = output {
        let profile = survey.profile(printable(&rustix::system::uname().nodename().to_string_lossy()));
        destination.write(&|out| profile.write(format, View::default(), out))?;
    }
    Ok(printed?)
}

/// Exits if the name asks for a format that memory does not have.
fn file_format(path: &Path, chosen: Option<FileFormat>) -> Format {
    match (chosen, format_of(path)) {
        (Some(FileFormat::Svg), _) => Format::Svg,
        (Some(FileFormat::Pprof), _) => Format::Pprof,
        (Some(FileFormat::Folded), _) => Format::Folded,
        (None, Some(format @ (Format::Svg | Format::Pprof | Format::Folded))) => format,
        (None, _) => {
            wrong_usage("end the file's name in .svg, .pb.gz or .folded, or give --format; --json prints JSON")
        }
    }
}
