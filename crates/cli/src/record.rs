//! `beamsight record`

use crate::console::{Outcome, say};
use crate::destination::Destination;
use crate::launch::Streams;
use crate::output::Output;
use crate::overhead::Overhead;
use crate::quantities::duration;
use crate::session::{Rate, Session, Targets};
use crate::summary;
use beamsight_engine::recorder::Mode;
use beamsight_engine::recorder::Recorder;
use beamsight_engine::registry::Registry;
use beamsight_profile::formats::capture::Writer;
use beamsight_profile::{Format, Profile};
use indicatif::{ProgressBar, ProgressStyle};
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

/// The most that a capture lags behind its recording.
const CAPTURE_INTERVAL: Duration = Duration::from_millis(200);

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
    #[command(flatten)]
    overhead: Overhead,
    #[command(flatten)]
    output: Output,
}

/// A capture that is written as its recording goes.
#[derive(Default)]
struct GrowingCapture {
    /// `None` until the first bytes are written.
    writer: Option<Writer<Vec<u8>>>,
    error: Option<io::Error>,
}

impl GrowingCapture {
    /// Writes the samples that are new. An earlier file is replaced only once there is a sample to put in its place.
    fn append(&mut self, recorder: &mut Recorder, destination: &mut Destination) {
        let is_empty = recorder.profile.samples == 0;
        if self.writer.is_none() && is_empty && (recorder.attached == 0 || destination.earlier_file().is_some()) {
            return;
        }
        recorder.count_lost();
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

    /// `None` if nothing has been written, so that the capture is still to be written whole.
    fn finish(self, profile: &Profile, destination: &mut Destination) -> Option<io::Result<()>> {
        if let Some(error) = self.error {
            return Some(Err(error));
        }
        Some(self.writer?.finish(profile, &profile.timeline).and_then(|bytes| destination.append(&bytes)))
    }
}

pub(crate) fn run(
    Arguments { targets, rate, duration, off_cpu, overhead, output }: Arguments,
    registry: &Registry,
) -> Outcome<ExitCode> {
    let (format, view) = (output.format(), output.view());
    if overhead.is_given() && !off_cpu {
        crate::console::wrong_usage(
            "--max-overhead goes with --off-cpu: what sampling the CPU costs is set by --frequency",
        );
    }
    if format == Format::Chrome {
        crate::console::wrong_usage("a Chrome trace needs durations, as `beamsight trace calls` records them");
    }
    let mut destination = Destination::check(output.path(&targets.stem()))?;
    let streams = if matches!(destination, Destination::StandardOutput) { Streams::ButOutput } else { Streams::All };
    let mut session =
        Session::start(&targets, registry, Mode::sampling(rate.frequency, off_cpu, overhead.max()), streams)?;
    session.remove_probes_after(duration);
    session.recorder.profile.keeps_timeline = format.shows_time();
    let mut capture = (format == Format::Capture).then(GrowingCapture::default);
    capture.iter_mut().for_each(|capture| capture.append(&mut session.recorder, &mut destination));

    let how = if off_cpu { "off CPU".into() } else { format!("at {} Hz", rate.frequency) };
    let until = match duration {
        Some(time) => format!("for {}", humantime::format_duration(time)),
        None if session.has_command() => "until it exits".into(),
        None => "until Ctrl-C".into(),
    };
    say(format!("Recording {} {how} {until}", session.subject));
    // A command may be using the terminal.
    let bar = if session.has_command() { ProgressBar::hidden() } else { progress_bar(duration) };
    let ending = sample(&mut session, duration.unwrap_or(Duration::MAX), &bar, &mut capture, &mut destination);
    bar.finish_and_clear();

    let (profile, finished) = session.finish();
    summary::lines(&profile).iter().for_each(say);
    if finished.attached > 0 && profile.samples + profile.lost == 0 && !off_cpu {
        say("The VM was idle: samples are taken only while it uses a CPU");
    }
    let content = |out: &mut dyn Write| profile.write(format, view, out);
    let written = match capture.and_then(|capture| capture.finish(&profile, &mut destination)) {
        Some(result) => {
            if finished.has_failed {
                destination.save_earlier_file();
            }
            destination.conclude(result, &content)
        }
        None => finished.write(destination, &content),
    };
    let status = finished.settle();
    written.map_err(Into::into).and(ending).and(status)
}

fn sample(
    session: &mut Session,
    duration: Duration,
    bar: &ProgressBar,
    capture: &mut Option<GrowingCapture>,
    destination: &mut Destination,
) -> Outcome {
    let mut appended = Instant::now();
    while session.elapsed() < duration && capture.as_ref().is_none_or(|capture| capture.error.is_none()) {
        let longest = if capture.is_some() || !bar.is_hidden() { CAPTURE_INTERVAL / 4 } else { Duration::MAX };
        let goes_on = session.poll(duration.saturating_sub(session.elapsed()).min(longest));
        session.recorder.take_messages().into_iter().for_each(|line| bar.suspend(|| say(line)));
        if !goes_on? {
            break;
        }
        if let Some(capture) = capture.as_mut().filter(|_| appended.elapsed() >= CAPTURE_INTERVAL) {
            capture.append(&mut session.recorder, destination);
            appended = Instant::now();
        }
        bar.set_message(format!("{} samples", session.recorder.profile.samples));
        bar.set_position(session.elapsed().as_millis() as u64);
    }
    Ok(())
}

/// Off a terminal it draws nothing.
fn progress_bar(duration: Option<Duration>) -> ProgressBar {
    let (bar, template) = match duration {
        Some(duration) => (ProgressBar::new(duration.as_millis() as u64), "{bar:40} {elapsed} · {msg}"),
        None => (ProgressBar::new_spinner(), "{spinner} {elapsed} · {msg}"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("the templates are valid"))
}
