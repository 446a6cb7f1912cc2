//! `serve --push`: sends each service's profiles to Pyroscope, or to a receiver of OTLP.
//!
//! ```text
//! the sampler's thread            the encoder's thread           the sender's thread
//! `services`: whose a sample is   `requests`: a profile's body   `sender`, `client`: retries, TLS
//!                       └── channel ──┘                └── `queue` ──┘
//! ```
//!
//! Both hand-overs are bounded, and drop rather than wait. So a store that is slow or away never holds up sampling.

mod client;
mod credentials;
mod queue;
mod requests;
mod sender;
mod services;
mod store;

use super::labels::{LabelSets, Labels};
use super::page::Page;
use super::stores::{Limits, PYROSCOPE};
use crate::console::{Outcome, say, wrong_usage};
use crate::quantities;
use beamsight_engine::attached::AttachedVm;
use beamsight_profile::{Excerpt, Heading, Measure, Origin, OsProcess, Profile};
use client::Client;
use credentials::Credentials;
use foldhash::HashMap;
use queue::{Loss, Queue};
use sender::Sender;
use services::{Service, Services};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};
use store::{Protocol, Store};

const INTERVALS: std::ops::RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(300);
/// How many finished profiles may wait to be encoded.
const MAX_UNENCODED: usize = 1024;
/// At the end, the store has this long to take what is left.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// The label sets of all services are forgotten once there are this many services.
const MAX_SERVICES: usize = 4096;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Arguments {
    /// Send each VM's profiles to a store: pyroscope=URL, or otlp=URL for OTLP over HTTP
    #[arg(long, value_name = "KIND=URL")]
    push: Option<String>,
    /// A file with USER:PASSWORD or a token for the store [default: $BEAMSIGHT_PUSH_AUTH]
    #[arg(long, value_name = "FILE", requires = "push")]
    push_auth: Option<PathBuf>,
    /// The store's tenant, which is sent as X-Scope-OrgID
    #[arg(long, value_name = "ID", requires = "push")]
    push_tenant: Option<String>,
    /// The CA certificates to trust, in PEM [default: the system's]
    #[arg(long, value_name = "FILE", requires = "push")]
    push_ca: Option<PathBuf>,
    /// How much time each pushed profile covers
    #[arg(long, value_name = "TIME", default_value = "15s", requires = "push", value_parser = quantities::duration)]
    push_interval: Duration,
}

/// The sampler's end.
pub(super) struct Pusher {
    pub destination: String,
    interval: Duration,
    labels: Labels,
    services: Services,
    /// The samples since `started`. The flag is set for wall-clock time.
    excerpts: HashMap<(Service, bool), Excerpt>,
    started: Instant,
    started_at: SystemTime,
    finished: SyncSender<(Service, Profile)>,
    encoder: JoinHandle<()>,
    queue: Arc<Queue>,
}

impl Pusher {
    /// `None` without `--push`. Nothing is sent before the first interval has ended.
    pub fn start(arguments: Arguments, labels: Labels) -> Outcome<Option<Self>> {
        let Arguments { push: Some(push), push_auth, push_tenant, push_ca, push_interval: interval } = arguments else {
            return Ok(None);
        };
        // clap would repeat the value in its error.
        let store = Store::parse(&push).unwrap_or_else(|why| wrong_usage(&format!("--push: {why}")));
        if !INTERVALS.contains(&interval) {
            wrong_usage("--push-interval must be from 100ms to 5m");
        }
        let mut client =
            Client::new(store.clone(), Credentials::new(push_auth)?, push_tenant.as_deref(), push_ca.as_deref())?;
        if client.has_credentials() && !store.has_tls() && !store.is_on_loopback() {
            say("note: with http:// anyone on the way to the store can read the credentials");
        }

        let (queue, max_bytes) = (Arc::new(Queue::default()), Arc::new(AtomicUsize::new(PYROSCOPE.bytes)));
        let sender = Sender::new(client, queue.clone(), max_bytes.clone());
        std::thread::Builder::new().name("push".into()).spawn(move || sender.run())?;
        let ((finished, to_encode), protocol, encoded) = (sync_channel(MAX_UNENCODED), store.protocol, queue.clone());
        let encoder = std::thread::Builder::new().name("push encoder".into());
        Ok(Some(Self {
            destination: store.to_string(),
            interval,
            labels,
            services: Services::default(),
            excerpts: HashMap::default(),
            started: Instant::now(),
            started_at: SystemTime::now(),
            finished,
            encoder: encoder.spawn(move || encode(protocol, to_encode, &encoded, &max_bytes))?,
            queue,
        }))
    }

    /// Begins an interval. The first must begin when sampling does.
    pub fn restart_clock(&mut self) {
        (self.started, self.started_at) = (Instant::now(), SystemTime::now());
    }

    pub fn time_left(&self) -> Duration {
        self.interval.saturating_sub(self.started.elapsed())
    }

    /// Must be called before the samples of a new VM are added.
    pub fn note_vms(&mut self, vms: &[AttachedVm]) {
        self.services.note(vms);
    }

    pub fn add_samples(&mut self, samples: &Profile, measure: Measure) {
        let mut members = HashMap::<Service, Vec<&OsProcess>>::default();
        for vm in samples.os_processes() {
            members.entry(self.services.of(vm)).or_default().push(vm);
        }
        for (service, vms) in members {
            let new = || Excerpt::new(Heading { measure, ..samples.heading.clone() }, self.started_at);
            let shown =
                |origin: &Origin| vms.contains(&&*origin.os_process).then(|| self.labels.apply(origin).without_pid());
            self.excerpts.entry((service, measure == Measure::Wall)).or_insert_with(new).add(samples, shown);
        }
    }

    /// Must be called when the recording has given its frames new ids.
    pub fn forget_frames(&mut self) {
        self.excerpts.values_mut().for_each(Excerpt::forget_frames);
    }

    /// Hands over the profiles of an interval that has ended.
    pub fn step(&mut self, vms: &[AttachedVm]) {
        if self.time_left().is_zero() {
            self.hand_over();
            self.services.keep_only(vms);
        }
    }

    fn hand_over(&mut self) {
        let duration = self.started.elapsed();
        self.restart_clock();
        for ((service, _), excerpt) in self.excerpts.drain() {
            let profile = excerpt.finish(duration);
            let samples = profile.samples;
            if self.finished.try_send((service, profile)).is_err() {
                self.queue.lose(Loss::QueueFull, samples);
            }
        }
    }

    pub fn add_metrics(&self, page: &mut Page) {
        self.queue.add_metrics(page);
    }

    /// Sends the last interval, however short, and says if any profile has not arrived.
    pub fn finish(mut self) {
        self.hand_over();
        drop(self.finished);
        let _ = self.encoder.join();
        let missing = self.queue.close(FLUSH_TIMEOUT);
        if missing > 0 {
            say(format!("note: profiles that have not reached {}: {missing}", self.destination));
        }
    }
}

/// The encoder's thread. Each service has its own bound on label sets, as a store has its own series for each.
fn encode(protocol: Protocol, profiles: Receiver<(Service, Profile)>, queue: &Queue, max_bytes: &AtomicUsize) {
    let mut label_sets = HashMap::<String, LabelSets>::default();
    for (service, profile) in profiles {
        if label_sets.len() >= MAX_SERVICES {
            label_sets.clear();
        }
        let served = label_sets.entry(service.name.clone()).or_default().admit(&profile, Instant::now());
        let limits = Limits { bytes: max_bytes.load(Relaxed), ..PYROSCOPE };
        match requests::make(protocol, &service, &profile, &served, limits) {
            Ok(request) => queue.add(request),
            Err(_) => queue.lose(Loss::TooLarge, profile.samples),
        }
    }
}
