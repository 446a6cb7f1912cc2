//! `beamsight serve`: one sampler that runs all the time, and clients that each get a stretch of its samples.

mod address;
mod http;
mod labels;
mod metrics;
mod routes;
mod stores;

use crate::console::{Outcome, say};
use crate::launch::Streams;
use crate::session::{Rate, Session, Targets};
use address::{Address, is_loopback};
use beamsight_engine::discovery::ScanPolicy;
use beamsight_engine::recorder::Mode;
use beamsight_engine::registry::Registry;
use beamsight_profile::Profile;
use beamsight_profile::{Excerpt, printable};
use labels::Labels;
use metrics::Metrics;
use routes::{Job, Router};
use std::process::ExitCode;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant, SystemTime};

/// Profiles that may be under way at once.
const MAX_PROFILES: usize = 8;

/// How often names that are no longer in use are let go.
const RENEWAL: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Arguments {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    rate: Rate,
    /// Where to listen. Anyone who can connect there can read the profiles
    #[arg(short, long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:7071", value_parser = Address::parse)]
    listen: Address,
    /// How much of processes' labels and threads' names to serve
    #[arg(long, default_value = "shape", ignore_case = true)]
    labels: Labels,
    /// The `host` label of profiles [default: the host's name]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
}

/// A profile that is under way.
struct Window {
    excerpt: Excerpt,
    opened: Instant,
    job: routes::ProfileJob,
}

pub(crate) fn run(
    Arguments { targets, rate, listen, labels, host }: Arguments,
    registry: &Registry,
) -> Outcome<ExitCode> {
    let listener = listen
        .listen()
        .map_err(|error| format!("cannot listen on {listen}: {error}; choose another address with --listen"))?;
    let mut session = Session::start(&targets, registry, Mode::Cpu(rate.frequency), Streams::All)?;
    let profile = &mut session.recorder.profile;
    profile.keeps_timeline = false;
    profile.heading.host = printable(host.as_ref().unwrap_or(&profile.heading.host));
    session.recorder.set_scan_policy(ScanPolicy::BACKGROUND);
    let ((jobs, inbox), address) = (channel(), listener.local_addr()?);
    if !is_loopback(address.ip()) {
        say(format!("note: anyone who can connect to {address} can read the names of functions, files and processes"));
    }
    let loopback = is_loopback(address.ip()).then_some(listen);
    let router = Router { jobs, waker: session.recorder.waker()?, loopback, label_sets: Default::default() };
    let server = http::Server::start(listener, move |request, client| router.answer(request, client))?;
    say(format!("Serving {} at {} Hz on http://{address}", session.subject, rate.frequency));

    let mut windows = Vec::new();
    let ending = serve(&mut session, labels, &inbox, &mut windows, &server);
    // Each gets what there is so far.
    windows.into_iter().for_each(Window::close);
    drop(inbox);
    let finished = session.finish().1;
    server.finish();
    ending.and(Ok(finished.settle_as_service()))
}

fn serve(
    session: &mut Session,
    labels: Labels,
    inbox: &Receiver<Job>,
    windows: &mut Vec<Window>,
    server: &http::Server,
) -> Outcome {
    let (mut metrics, mut renewed) = (Metrics::default(), Instant::now());
    loop {
        let goes_on = session.poll(windows.iter().map(Window::left).min().unwrap_or(Duration::MAX));
        let recorder = &mut session.recorder;
        recorder.take_messages().into_iter().for_each(say);
        windows.retain(|window| window.job.is_wanted());
        windows.iter_mut().for_each(|window| window.excerpt.add(&recorder.profile, |origin| labels.apply(origin)));
        recorder.profile.forget_samples();
        if !goes_on? {
            return Ok(());
        }
        for window in windows.extract_if(.., |window| window.left().is_zero()) {
            metrics.profiles += 1;
            metrics.beyond_room += window.excerpt.beyond_room();
            window.close();
        }
        if renewed.elapsed() >= RENEWAL {
            recorder.forget_frames();
            windows.iter_mut().for_each(|window| window.excerpt.forget_frames());
            renewed = Instant::now();
        }
        for job in inbox.try_iter() {
            match job {
                Job::Metrics(reply) => _ = reply.send(metrics.text(recorder, windows.len(), server.refused())),
                Job::CountResampled => metrics.resampled += 1,
                Job::Profile(job) if windows.len() >= MAX_PROFILES => job.answer(None),
                Job::Profile(job) => windows.push(Window::open(&recorder.profile, job)),
            }
        }
    }
}

impl Window {
    fn open(source: &Profile, job: routes::ProfileJob) -> Self {
        Self { excerpt: Excerpt::new(source, SystemTime::now()), opened: Instant::now(), job }
    }

    fn left(&self) -> Duration {
        self.job.duration.saturating_sub(self.opened.elapsed())
    }

    fn close(self) {
        self.job.answer(Some(self.excerpt.finish(self.opened.elapsed())));
    }
}
