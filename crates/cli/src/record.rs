//! `beamsight record`: samples the targets, prints a summary, and writes their profile.

use crate::console::{Outcome, say, wrong_usage};
use crate::destination::Destination;
use crate::launch::Streams;
use crate::output_options::Output;
use crate::overhead::Overhead;
use crate::quantities::duration;
use crate::sampler_choice::SamplerKind;
use crate::session::Session;
use crate::targets::{Rate, Targets};
use crate::{captures, summary};
use beamsight_engine::recorder::{Mode, Recorder, WallOptions};
use beamsight_engine::registry::Registry;
use beamsight_profile::formats::capture::Writer;
use beamsight_profile::{Format, Profile};
use indicatif::{ProgressBar, ProgressStyle};
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

/// How often new samples are appended to a capture, and so how far the file lags behind the recording.
const CAPTURE_INTERVAL: Duration = Duration::from_millis(200);
/// The longest wait for samples while there is a capture or a progress bar to keep up to date.
const UPDATE_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Arguments {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    rate: Rate,
    /// How long to record, such as 30s or 5m [default: until Ctrl-C or the target's exit]
    #[arg(short, long, value_parser = duration)]
    duration: Option<Duration>,
    /// Record where threads block, weighted by time, in place of where they use a CPU
    #[arg(long)]
    off_cpu: bool,
    /// Record where each process's elapsed time goes, whether it runs or waits, and follow each call to its callee
    #[arg(short, long, conflicts_with = "off_cpu")]
    wall: bool,
    /// With --wall, show idle processes too
    #[arg(long, requires = "wall")]
    idle: bool,
    #[command(flatten)]
    overhead: Overhead,
    #[command(flatten)]
    output: Output,
}

/// A capture file that is written during the recording. Every other format is written at the end.
#[derive(Default)]
struct GrowingCapture {
    /// `None` until the first bytes are written.
    writer: Option<Writer<Vec<u8>>>,
    /// A failed write, which ends the recording.
    error: Option<io::Error>,
}

impl GrowingCapture {
    /// Writes the samples that are new. An earlier file is replaced only once there is a sample to put in its place.
    fn append(&mut self, recorder: &mut Recorder, destination: &mut Destination) {
        let is_empty = recorder.profile.samples == 0;
        if self.writer.is_none() && is_empty && (recorder.attached == 0 || destination.earlier_file().is_some()) {
            return;
        }
        recorder.update_losses();
        let profile = &mut recorder.profile;
        let mut append = || {
            let writer = match &mut self.writer {
                Some(writer) => writer,
                none => none.insert(Writer::start(Vec::new(), profile)?),
            };
            writer.append(profile, &profile.timeline)?;
            destination.append(&std::mem::take(writer.get_mut()))
        };
        self.error = append().err();
        profile.fold_timeline();
    }

    /// Writes the last samples and the end of the file. Returns `None` if the file was never begun, in which case the
    /// caller writes it whole, like any other format.
    fn finish(self, profile: &Profile, destination: &mut Destination) -> Option<io::Result<()>> {
        if let Some(error) = self.error {
            return Some(Err(error));
        }
        Some(self.writer?.finish(profile, &profile.timeline).and_then(|bytes| destination.append(&bytes)))
    }
}

pub(crate) fn run(arguments: Arguments, registry: &Registry) -> Outcome<ExitCode> {
    let Arguments { targets, rate, duration, off_cpu, wall, idle, overhead, output } = arguments;
    let format = output.format();
    let view = output.view();
    if overhead.is_given() && !off_cpu {
        wrong_usage("--max-overhead goes with --off-cpu: what sampling the CPU costs is set by --frequency");
    }
    if format == Format::Chrome {
        wrong_usage("a Chrome trace needs durations, as `beamsight trace calls` records them");
    }
    if off_cpu && rate.sampler.kind == Some(SamplerKind::Ptrace) {
        wrong_usage("--off-cpu needs eBPF. --wall also shows waits, and works with --sampler ptrace");
    }
    let targets = targets.resolve(registry)?;
    let mut destination = Destination::check(output.new_path(&targets.file_stem()))?;
    let streams = if matches!(destination, Destination::StandardOutput) { Streams::ButOutput } else { Streams::All };
    let mode = if wall {
        Mode::Wall(rate.frequency, WallOptions { idle, private: false })
    } else {
        Mode::sampling(rate.frequency, off_cpu, overhead.max())
    };
    let mut session = Session::start(&targets, registry, mode, rate.sampler, streams)?;
    session.remove_probes_after(duration);
    session.recorder.profile.keeps_timeline = format.shows_time();
    let mut capture = (format == Format::Capture).then(GrowingCapture::default);
    if let Some(capture) = &mut capture {
        capture.append(&mut session.recorder, &mut destination);
    }

    let how = match (off_cpu, wall) {
        (true, _) => "off CPU".into(),
        (_, true) if idle => "by the wall clock".into(),
        (_, true) => "by the wall clock (--idle would add idle processes)".into(),
        _ => format!("at {} Hz", rate.frequency),
    };
    let until = match duration {
        Some(time) => format!("for {}", humantime::format_duration(time)),
        None if session.has_command() => "until it exits".into(),
        None => "until Ctrl-C".into(),
    };
    say(format!("Recording {} {how} {until}", session.subject));
    // A launched command may be using the terminal, which a progress bar would draw over.
    let bar = if session.has_command() { ProgressBar::hidden() } else { progress_bar(duration) };
    let outcome = sample(&mut session, duration.unwrap_or(Duration::MAX), &bar, &mut capture, &mut destination);
    bar.finish_and_clear();

    let (profile, finished) = session.finish();
    summary::lines(&profile).iter().for_each(say);
    if finished.attached > 0 && profile.samples + profile.lost == 0 && !off_cpu {
        let why =
            if wall { "--idle shows what its processes wait in" } else { "samples are taken only while it uses a CPU" };
        say(format!("The VM was idle: {why}"));
    }
    let content = |out: &mut dyn Write| match format {
        Format::Html => captures::page_of(&profile, registry).write(view, out),
        _ => profile.write(format, view, out),
    };
    let written = match capture.and_then(|capture| capture.finish(&profile, &mut destination)) {
        Some(result) => {
            if finished.has_failed {
                destination.save_earlier_file();
            }
            destination.report_result(result, &content)
        }
        None => finished.write(destination, &content),
    };
    let status = finished.exit_status();
    written?;
    outcome?;
    status
}

/// Takes in samples until `duration` has passed, the session ends, or the capture cannot be written.
fn sample(
    session: &mut Session,
    duration: Duration,
    bar: &ProgressBar,
    capture: &mut Option<GrowingCapture>,
    destination: &mut Destination,
) -> Outcome {
    let mut appended_at = Instant::now();
    while session.elapsed() < duration && capture.as_ref().is_none_or(|capture| capture.error.is_none()) {
        let longest_wait = if capture.is_some() || !bar.is_hidden() { UPDATE_INTERVAL } else { Duration::MAX };
        let goes_on = session.poll(duration.saturating_sub(session.elapsed()).min(longest_wait));
        for message in session.recorder.take_messages() {
            bar.suspend(|| say(message));
        }
        if !goes_on? {
            break;
        }
        if let Some(capture) = capture
            && appended_at.elapsed() >= CAPTURE_INTERVAL
        {
            capture.append(&mut session.recorder, destination);
            appended_at = Instant::now();
        }
        bar.set_message(format!("{} samples", session.recorder.profile.samples));
        bar.set_position(session.elapsed().as_millis() as u64);
    }
    Ok(())
}

/// A bar, or a spinner if there is no duration. Neither draws anything unless standard error is a terminal.
fn progress_bar(duration: Option<Duration>) -> ProgressBar {
    let (bar, template) = match duration {
        Some(duration) => (ProgressBar::new(duration.as_millis() as u64), "{bar:40} {elapsed} · {msg}"),
        None => (ProgressBar::new_spinner(), "{spinner} {elapsed} · {msg}"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("the templates are valid"))
}
