//! What each path answers. This runs on a client's thread, so that no client holds up the sampler.

use super::MAX_PROFILES;
use super::address::Address;
use super::http::{Client, Request, Response};
use super::labels::LabelSets;
use super::stores::{self, PYROSCOPE, Roots};
use crate::quantities;
use beamsight_engine::recorder::Waker;
use beamsight_profile::Profile;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

/// The default is Go's.
const DEFAULT_SECONDS: u64 = 30;
const MAX_SECONDS: u64 = 300;

/// How often a client that waits for its profile is looked at.
const WATCHING: Duration = Duration::from_millis(500);

const INDEX: &str = "/debug/pprof/profile?seconds=30  a CPU profile, in pprof's format
/metrics                         samples, losses and stop reasons, for Prometheus";

const NOT_LOCAL: &str = "on loopback only a local Host is answered, such as localhost or 127.0.0.1";

/// What a client asks of the sampler's thread.
pub(super) enum Job {
    Profile(ProfileJob),
    Metrics(Sender<String>),
    /// A profile had to be resampled.
    CountResampled,
}

pub(super) struct ProfileJob {
    pub duration: Duration,
    /// The client's thread holds it for as long as it waits.
    reply: Weak<Sender<Option<Profile>>>,
}

impl ProfileJob {
    pub fn is_wanted(&self) -> bool {
        self.reply.strong_count() > 0
    }

    /// `None` refuses it.
    pub fn answer(self, profile: Option<Profile>) {
        if let Some(reply) = self.reply.upgrade() {
            let _ = reply.send(profile);
        }
    }
}

pub(super) struct Router {
    pub jobs: Sender<Job>,
    pub waker: Waker,
    /// The address, if it is on loopback.
    pub loopback: Option<Address>,
    pub label_sets: Mutex<LabelSets>,
}

impl Router {
    pub fn answer(&self, request: &Request, client: &mut Client) -> Response {
        let is_foreign = |address: &Address| !request.hosts.iter().all(|host| address.is_local_host(host));
        let answer = match request.path.trim_end_matches('/') {
            _ if self.loopback.as_ref().is_some_and(is_foreign) => Some(Response::text("403 Forbidden", NOT_LOCAL)),
            _ if request.method != "GET" => Some(Response::text("405 Method Not Allowed", "only GET is answered")),
            "/debug/pprof/profile" => match (duration(request.query), roots(request.query)) {
                (Ok(duration), Ok(roots)) => self.profile(duration, roots, client),
                (Err(why), _) | (_, Err(why)) => Some(Response::text("400 Bad Request", &why)),
            },
            "/metrics" => self.metrics(),
            "" | "/debug/pprof" => Some(Response::text("200 OK", INDEX)),
            _ => Some(Response::text("404 Not Found", &format!("there are only these:\n{INDEX}"))),
        };
        answer.unwrap_or_else(|| Response::unavailable("beamsight is stopping"))
    }

    fn job(&self, job: Job) -> Option<()> {
        self.jobs.send(job).ok().map(|()| self.waker.wake())
    }

    fn metrics(&self) -> Option<Response> {
        let (reply, replies) = channel();
        self.job(Job::Metrics(reply))?;
        let headers = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n";
        Some(Response { status: "200 OK", headers, body: replies.recv().ok()?.into() })
    }

    fn profile(&self, duration: Duration, roots: Roots, client: &mut Client) -> Option<Response> {
        let (reply, replies) = channel();
        let reply = Arc::new(reply);
        self.job(Job::Profile(ProfileJob { duration, reply: Arc::downgrade(&reply) }))?;
        let profile = loop {
            // Looked at first, since the job may be answered and dropped at any moment.
            let is_dropped = Arc::weak_count(&reply) == 0;
            match replies.recv_timeout(WATCHING) {
                Err(RecvTimeoutError::Timeout) if !is_dropped && !client.has_left() => {}
                other => break other.ok()?,
            }
        };
        let Some(profile) = profile else {
            return Some(Response::unavailable(&format!("the limit is {MAX_PROFILES} profiles at once")));
        };
        let served = self.label_sets.lock().unwrap_or_else(PoisonError::into_inner).admit(&profile, Instant::now());
        let stores::Encoded { body, is_resampled } = match stores::encode(&profile, &served, roots, PYROSCOPE) {
            Ok(encoded) => encoded,
            Err(why) => return Some(Response::text("500 Internal Server Error", &format!("cannot serve it: {why}"))),
        };
        if is_resampled {
            self.job(Job::CountResampled);
        }
        let headers =
            "Content-Type: application/octet-stream\r\nContent-Disposition: attachment; filename=\"profile.pb.gz\"\r\n";
        Some(Response { status: "200 OK", headers, body })
    }
}

fn duration(query: &str) -> Result<Duration, String> {
    let given = form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == "seconds");
    let duration = given.map_or(Ok(Duration::from_secs(DEFAULT_SECONDS)), |(_, it)| quantities::duration(&it));
    (duration.ok().filter(|&duration| duration <= Duration::from_secs(MAX_SECONDS)))
        .ok_or_else(|| format!("`seconds` must be a number above 0 and at most {MAX_SECONDS}"))
}

/// `group_by` has the words of `--group-by`. Both frames are the default, since Parca has no other way to tell.
fn roots(query: &str) -> Result<Roots, String> {
    let given = form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == "group_by");
    let Some((_, words)) = given else { return Ok(Roots { vm: true, process: true }) };
    let mut roots = Roots { vm: false, process: false };
    for word in words.split(',') {
        match word.trim() {
            "os-process" => roots.vm = true,
            "process" => roots.process = true,
            "none" => {}
            _ => return Err("`group_by` must be os-process, process, both with a comma between them, or none".into()),
        }
    }
    Ok(roots)
}

#[cfg(test)]
mod tests {
    #[test]
    fn seconds_are_read_as_scrapers_and_people_send_them() {
        let read = |query| super::duration(query).ok().map(|duration| duration.as_millis());
        let good = ["", "debug=0", "gc=1&seconds=14", "seconds=300", "seconds=0.5", "seconds=%35", "seconds=2s"];
        assert_eq!(good.map(read), [30_000, 30_000, 14_000, 300_000, 500, 5000, 2000].map(Some));
        assert_eq!(["seconds=", "seconds=0", "seconds=-1", "seconds=301", "seconds=1e99"].map(read), [None; 5]);
    }
}
