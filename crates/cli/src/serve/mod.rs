//! `beamsight serve`: one sampler that runs all the time, and HTTP clients that each get the samples of an interval.
//!
//! The main thread runs the sampler, in [`sample_and_answer`], and copies each batch of samples into every profile that
//! is under way. A second thread runs the server ([`http`] and [`routes`]), and sends the main thread [`requests`].
//! With `--push`, the main thread also hands profiles to the threads of [`push`].

mod address;
mod flights;
mod http;
mod labels;
mod memory;
mod metrics;
mod page;
mod push;
mod requests;
mod routes;
mod stores;

use crate::console::{Outcome, say};
use crate::launch::Streams;
use crate::session::Session;
use crate::targets::{Rate, Targets};
use address::{Address, is_loopback};
use beamsight_engine::discovery::ScanPolicy;
use beamsight_engine::recorder::{Mode, WallOptions};
use beamsight_engine::registry::Registry;
use beamsight_profile::{Excerpt, Heading, Measure, Profile, printable};
use flights::Flights;
use http::{Client, Request, Server, Timeouts};
use labels::Labels;
use metrics::Metrics;
use push::Pusher;
use requests::{MAX_PROFILES, ProfileRequest, SamplerHandle, SamplerRequest};
use routes::Router;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant, SystemTime};

const CLIENT_TIMEOUTS: Timeouts = Timeouts { request: Duration::from_secs(5), response: Duration::from_secs(30) };

/// How often the recorder's table of frames is emptied, so that names which are no longer in use do not pile up.
const FORGET_FRAMES_INTERVAL: Duration = Duration::from_secs(60);

/// How long wall-clock sampling goes on after its last profile. Starting it looks at every process, which a scraper that
/// comes back soon should not cause each time.
const WALL_LINGER: Duration = Duration::from_secs(20);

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
    /// Sample wall-clock time always, and not only once /debug/pprof/wall has been asked for
    #[arg(long)]
    wall: bool,
    /// In wall-clock profiles, show idle processes too
    #[arg(long)]
    idle: bool,
    /// The `host` label of profiles [default: the host's name]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
    /// Keep each VM's last minutes, and save them in this folder when it dies or nears its memory limit, and on SIGUSR1
    #[arg(long, value_name = "FOLDER")]
    flight_recorder: Option<PathBuf>,
    /// How far back the flight recorder's captures go
    #[arg(long, value_name = "TIME", default_value = "10m", requires = "flight_recorder", value_parser = crate::quantities::duration)]
    keep: Duration,
    #[command(flatten)]
    push: push::Arguments,
}

pub(crate) fn run(arguments: Arguments, registry: &Registry) -> Outcome<ExitCode> {
    let Arguments { targets, rate, listen, labels, wall, idle, host, flight_recorder, keep, push } = arguments;
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    address::use_built_in_name_services();
    let mut pusher = Pusher::start(push, labels)?;
    let targets = targets.resolve(registry)?;
    let with_offsets = registry.with_table_file(targets.offsets.as_deref())?;
    let flights = flight_recorder.map(|folder| Flights::new(folder, keep, with_offsets, labels)).transpose()?;
    let listener = listen
        .listen()
        .map_err(|error| format!("cannot listen on {listen}: {error}; choose another address with --listen"))?;
    let mut session = Session::start(&targets, registry, Mode::LeanCpu(rate.frequency), rate.sampler, Streams::All)?;
    let profile = &mut session.recorder.profile;
    profile.keeps_timeline = false;
    profile.heading.host = printable(host.as_ref().unwrap_or(&profile.heading.host));
    session.recorder.set_scan_policy(ScanPolicy::BACKGROUND);
    let wall_options = WallOptions { idle, private: matches!(labels, Labels::Shape) };
    if wall {
        session.recorder.start_wall(wall_options)?;
    }
    let settings = Settings { labels, wall_options, is_wall_always_on: wall, flights };

    let address = listener.local_addr()?;
    if !is_loopback(address.ip()) {
        say(format!("note: anyone who can connect to {address} can read the names of functions, files and processes"));
    }
    let (sender, requests) = channel();
    let router = Router {
        sampler: SamplerHandle { requests: sender, waker: session.recorder.waker()? },
        loopback: is_loopback(address.ip()).then_some(listen),
        label_sets: Default::default(),
    };
    let answer = async move |request: &Request, client: &Client<'_>| router.answer(request, client).await;
    let server = Server::start(listener, CLIENT_TIMEOUTS, answer)?;
    say(format!("Serving {} at {} Hz on http://{address}", session.subject, rate.frequency));

    if let Some(pusher) = &mut pusher {
        say(format!("Pushing to {}", pusher.destination));
        pusher.note_vms(&session.recorder.vms);
        pusher.restart_clock();
    }

    let mut pending = Vec::new();
    let outcome = sample_and_answer(&mut session, settings, &requests, &mut pending, pusher.as_mut(), &server);
    // Clients that are waiting get the samples so far. Any request from now on is told that beamsight is stopping.
    pending.into_iter().for_each(PendingProfile::finish);
    drop(requests);
    let (_, finished) = session.finish();
    pusher.into_iter().for_each(Pusher::finish);
    server.finish();
    outcome.and(Ok(finished.end_command()))
}

/// How samples are to be served.
struct Settings {
    labels: Labels,
    wall_options: WallOptions,
    is_wall_always_on: bool,
    flights: Option<Flights>,
}

/// Runs until the session ends. The profiles that are then still under way are left in `pending`.
fn sample_and_answer(
    session: &mut Session,
    Settings { labels, wall_options, is_wall_always_on, mut flights }: Settings,
    requests: &Receiver<SamplerRequest>,
    pending: &mut Vec<PendingProfile>,
    mut pusher: Option<&mut Pusher>,
    server: &Server,
) -> Outcome {
    let mut metrics = Metrics::default();
    let mut frames_forgotten_at = Instant::now();
    let mut wall_wanted_at = Instant::now();
    loop {
        let flight_is_due = flights.as_ref().map(|flights| flights.recorder.time_until_due());
        let push_is_due = pusher.as_deref().map(Pusher::time_left);
        let due = pending.iter().map(PendingProfile::time_left).chain(flight_is_due).chain(push_is_due);
        let goes_on = session.poll(due.min().unwrap_or(Duration::MAX));
        let recorder = &mut session.recorder;
        recorder.take_messages().into_iter().for_each(say);

        pending.retain(|profile| !profile.is_cancelled());
        pusher.iter_mut().for_each(|pusher| pusher.note_vms(&recorder.vms));
        recorder.hand_out_samples(|samples, measure| {
            // A profile store starts a new series for each value of a label, so pids are left out.
            for profile in pending.iter_mut().filter(|profile| profile.request.measure == measure) {
                profile.excerpt.add(samples, |origin| Some(labels.apply(origin).without_pid()));
            }
            // Wall-clock samples that come and go with a client's requests would not cover a capture's time, or a push's.
            if measure == Measure::Cpu || is_wall_always_on {
                flights.iter_mut().for_each(|flights| flights.recorder.add_samples(samples, measure));
                pusher.iter_mut().for_each(|pusher| pusher.add_samples(samples, measure));
            }
        });
        flights.iter_mut().for_each(|flights| flights.step(recorder));
        pusher.iter_mut().for_each(|pusher| pusher.step(&recorder.vms));
        if is_wall_always_on || pending.iter().any(|profile| profile.request.measure == Measure::Wall) {
            wall_wanted_at = Instant::now();
        } else if wall_wanted_at.elapsed() >= WALL_LINGER {
            recorder.stop_wall();
        }
        if !goes_on? {
            return Ok(());
        }

        for profile in pending.extract_if(.., |profile| profile.time_left().is_zero()) {
            metrics.profiles += 1;
            metrics.leaf_only_samples += profile.excerpt.leaf_only_samples();
            profile.finish();
        }
        // A sweep of the flight recorder may have left samples to hand out.
        if frames_forgotten_at.elapsed() >= FORGET_FRAMES_INTERVAL && recorder.profile.origins.is_empty() {
            recorder.forget_frames();
            flights.iter_mut().for_each(|flights| flights.recorder.forget_frames());
            pusher.iter_mut().for_each(|pusher| pusher.forget_frames());
            for profile in pending.iter_mut() {
                profile.excerpt.forget_frames();
            }
            frames_forgotten_at = Instant::now();
        }

        // A reply fails only if its client has left.
        for request in requests.try_iter() {
            match request {
                SamplerRequest::Metrics(reply) => {
                    let _ = reply.send(metrics.text(recorder, pending.len(), server.refused(), pusher.as_deref()));
                }
                SamplerRequest::SaveFlights(reply) => {
                    let _ = reply.send(flights.as_mut().map(|flights| flights.save_all(recorder)));
                }
                SamplerRequest::CountResampled => metrics.resampled += 1,
                SamplerRequest::Profile(request) if pending.len() >= MAX_PROFILES => {
                    let _ = request.reply.send(Err(format!("the limit is {MAX_PROFILES} profiles at once")));
                }
                SamplerRequest::Profile(request) => {
                    let is_wall = request.measure == Measure::Wall;
                    match if is_wall { recorder.start_wall(wall_options) } else { Ok(()) } {
                        Ok(()) => pending.push(PendingProfile::start(&recorder.profile, request)),
                        Err(error) => drop(request.reply.send(Err(error.to_string()))),
                    }
                }
            }
        }
    }
}

/// A profile that is being recorded for one client.
struct PendingProfile {
    /// The samples since `started`.
    excerpt: Excerpt,
    started: Instant,
    request: ProfileRequest,
}

impl PendingProfile {
    /// `source` is the recorder's profile, from which the samples will be copied.
    fn start(source: &Profile, request: ProfileRequest) -> Self {
        let heading = Heading { measure: request.measure, ..source.heading.clone() };
        Self { excerpt: Excerpt::new(heading, SystemTime::now()), started: Instant::now(), request }
    }

    fn time_left(&self) -> Duration {
        self.request.duration.saturating_sub(self.started.elapsed())
    }

    /// Whether the client has left.
    fn is_cancelled(&self) -> bool {
        self.request.reply.is_closed()
    }

    /// Hands the profile to the HTTP thread.
    fn finish(self) {
        let _ = self.request.reply.send(Ok(self.excerpt.finish(self.started.elapsed())));
    }
}
