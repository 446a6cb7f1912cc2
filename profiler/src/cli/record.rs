//! `beamsight record`

use super::destination::Destination;
use super::launch::Streams;
use super::output::Output;
pub(super) use super::quantities::duration;
use super::session::{Rate, Session, Targets};
use super::{Outcome, say, summary};
use crate::Format;
use crate::output::capture::Writer;
use crate::recorder::Mode;
use indicatif::{ProgressBar, ProgressStyle};
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

/// The most that a capture lags behind its recording.
const CAPTURE_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Arguments {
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
    output: Output,
}

/// A capture that is being written, or why that failed.
type Growing = io::Result<Writer<Box<dyn Write>>>;

pub(super) fn run(Arguments { targets, rate, duration, off_cpu, output }: Arguments) -> Outcome<ExitCode> {
    let (format, view) = (output.format(), output.view());
    if format == Format::Chrome {
        super::wrong_usage("a Chrome trace needs durations, as `beamsight trace calls` records them");
    }
    let destination = Destination::check(output.path(&targets.stem()))?;
    let streams = if matches!(destination, Destination::StandardOutput) { Streams::ButOutput } else { Streams::All };
    let mut session =
        Session::start(&targets, if off_cpu { Mode::OffCpu } else { Mode::Cpu }(rate.frequency), streams)?;
    let profile = &mut session.recorder.profile;
    profile.keeps_timeline = format.shows_time();
    let mut capture = (format == Format::Capture).then(|| Writer::start(destination.open()?, profile));

    let how = if off_cpu { "off CPU".into() } else { format!("at {} Hz", rate.frequency) };
    let until = duration.map_or("until Ctrl-C".into(), |time| format!("for {}", humantime::format_duration(time)));
    say(format!("Recording {} {how} {until}", session.subject));
    // A command may be using the terminal.
    let bar = if session.has_command() { ProgressBar::hidden() } else { progress_bar(duration) };
    let ending = sample(&mut session, duration.unwrap_or(Duration::MAX), &bar, &mut capture);
    bar.finish_and_clear();

    let (profile, aftermath) = session.finish();
    summary::lines(&profile).iter().for_each(say);
    if aftermath.attached > 0 && profile.samples + profile.lost == 0 && !off_cpu {
        say("The VM was idle: samples are taken only while it uses a CPU");
    }
    let content = |out: &mut dyn Write| profile.write(format, view, out);
    let written = match capture {
        Some(writer) => destination.conclude(writer.and_then(|it| it.finish(&profile, &profile.timeline)), &content),
        None => destination.write(&content),
    };
    let status = aftermath.settle();
    written.map_err(Into::into).and(ending).and(status)
}

fn sample(session: &mut Session, duration: Duration, bar: &ProgressBar, capture: &mut Option<Growing>) -> Outcome {
    let (start, mut appended) = (Instant::now(), Instant::now());
    while start.elapsed() < duration && !matches!(capture, Some(Err(_))) {
        let longest = if capture.is_some() || !bar.is_hidden() { CAPTURE_INTERVAL / 4 } else { Duration::MAX };
        let goes_on = session.poll(duration.saturating_sub(start.elapsed()).min(longest));
        let recorder = &mut session.recorder;
        recorder.take_news().into_iter().for_each(|line| bar.suspend(|| say(line)));
        if !goes_on? {
            break;
        }
        if let Some(Ok(writer)) = capture.as_mut().filter(|_| appended.elapsed() >= CAPTURE_INTERVAL) {
            recorder.count_lost();
            if let Err(error) = writer.append(&recorder.profile, &recorder.profile.timeline) {
                *capture = Some(Err(error));
            }
            recorder.profile.fold_timeline();
            appended = Instant::now();
        }
        bar.set_message(format!("{} samples", recorder.profile.samples));
        bar.set_position(start.elapsed().as_millis() as u64);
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
