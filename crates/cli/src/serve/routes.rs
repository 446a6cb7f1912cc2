//! What each path answers.
//!
//! This runs on the HTTP thread, which all clients share. It gets its data from the sampler's thread, and has each
//! profile encoded on a thread of tokio's blocking pool, so that no client holds up the sampler or another client.

use super::address::Address;
use super::http::{Client, Headers, Request, Response};
use super::labels::LabelSets;
use super::requests::{ProfileRequest, SamplerHandle, SamplerRequest};
use super::stores::{self, Encoded, PYROSCOPE, RootFrames};
use crate::quantities;
use beamsight_profile::{Measure, Profile};
use hyper::header::{HOST, ORIGIN};
use hyper::{Method, StatusCode};
use std::borrow::Cow;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

/// The same default as in Go's `net/http/pprof`.
const DEFAULT_SECONDS: u64 = 30;
const MAX_SECONDS: u64 = 300;

const INDEX: &str = "/debug/pprof/profile?seconds=30  a CPU profile, in pprof's format
/debug/pprof/wall?seconds=30     a wall-clock profile, also at /debug/fgprof
/metrics                         samples, losses and the VMs' memory, for Prometheus
POST /flight-recorder            with --flight-recorder, saves a capture of each VM";

const NOT_LOCAL: &str = "on loopback only a local Host is answered, such as localhost or 127.0.0.1";

const METRICS_HEADERS: &Headers = &[("Content-Type", "text/plain; version=0.0.4; charset=utf-8")];
const PROFILE_HEADERS: &Headers =
    &[("Content-Type", "application/octet-stream"), ("Content-Disposition", "attachment; filename=\"profile.pb.gz\"")];

pub(super) struct Router {
    pub sampler: SamplerHandle,
    /// The address that was given to `--listen`, if it is on loopback. Only then is a request's host checked.
    pub loopback: Option<Address>,
    pub label_sets: Arc<Mutex<LabelSets>>,
}

impl Router {
    pub async fn answer(&self, request: &Request, client: &Client<'_>) -> Response {
        if !self.is_host_allowed(request) {
            return Response::text(StatusCode::FORBIDDEN, NOT_LOCAL);
        }
        if request.uri.path().trim_end_matches('/') == "/flight-recorder" {
            return self.save_flights(request).await;
        }
        if request.method != Method::GET {
            return Response::text(StatusCode::METHOD_NOT_ALLOWED, "only GET is answered");
        }
        let query = request.uri.query().unwrap_or_default();
        match request.uri.path().trim_end_matches('/') {
            "/debug/pprof/profile" => self.profile(Measure::Cpu, query, client).await,
            // Scrapers know the second path from Go's wall-clock profiler.
            "/debug/pprof/wall" | "/debug/fgprof" => self.profile(Measure::Wall, query, client).await,
            "/metrics" => self.metrics().await,
            "" | "/debug/pprof" => Response::text(StatusCode::OK, INDEX),
            _ => Response::text(StatusCode::NOT_FOUND, &format!("there are only these:\n{INDEX}")),
        }
    }

    /// On loopback, every host that a request names must be local: each `Host` header, and the host of a whole URL in
    /// the request line. A request may name none, as in HTTP/1.0.
    fn is_host_allowed(&self, request: &Request) -> bool {
        let Some(address) = &self.loopback else { return true };
        let in_headers = request.headers.get_all(HOST).iter().map(|host| String::from_utf8_lossy(host.as_bytes()));
        let in_url = request.uri.host().map(Cow::from);
        in_headers.chain(in_url).all(|host| address.is_local_host(&host))
    }

    async fn metrics(&self) -> Response {
        let (reply, text) = oneshot::channel();
        self.sampler.send(SamplerRequest::Metrics(reply));
        match text.await {
            Ok(text) => Response { status: StatusCode::OK, headers: METRICS_HEADERS, body: text.into() },
            Err(_) => stopping(),
        }
    }

    /// A browser names the page that makes it post, and no page has any business here.
    async fn save_flights(&self, request: &Request) -> Response {
        if request.method != Method::POST || request.headers.contains_key(ORIGIN) {
            return Response::text(
                StatusCode::FORBIDDEN,
                "this writes files, so it takes a POST that is not from a web page",
            );
        }
        let (reply, results) = oneshot::channel();
        self.sampler.send(SamplerRequest::SaveFlights(reply));
        match results.await.map(|results| results.map(Result::<Vec<_>, _>::from_iter)) {
            Ok(Some(Ok(paths))) if paths.is_empty() => Response::unavailable("no VM is being recorded yet"),
            Ok(Some(Ok(paths))) => {
                Response::text(StatusCode::OK, &Vec::from_iter(paths.iter().map(|it| it.to_string_lossy())).join("\n"))
            }
            Ok(Some(Err(why))) => Response::text(StatusCode::INTERNAL_SERVER_ERROR, &why),
            Ok(None) => Response::text(StatusCode::NOT_FOUND, "serve was started without --flight-recorder"),
            Err(_) => stopping(),
        }
    }

    async fn profile(&self, measure: Measure, query: &str, client: &Client<'_>) -> Response {
        let (duration, roots) = match (parse_seconds(query), parse_group_by(query)) {
            (Ok(duration), Ok(roots)) => (duration, roots),
            (Err(reason), _) | (_, Err(reason)) => return Response::text(StatusCode::BAD_REQUEST, &reason),
        };
        let (reply, profile) = oneshot::channel();
        self.sampler.send(SamplerRequest::Profile(ProfileRequest { duration, measure, reply }));
        let profile = match client.wait_for(profile).await {
            Some(Ok(Ok(profile))) => profile,
            Some(Ok(Err(why))) => return Response::unavailable(&why),
            // Sampling has ended, or the client has left and will read no response.
            Some(Err(_)) | None => return stopping(),
        };
        match self.encode(profile, roots).await {
            Ok(Encoded { body, is_resampled, .. }) => {
                if is_resampled {
                    self.sampler.send(SamplerRequest::CountResampled);
                }
                Response { status: StatusCode::OK, headers: PROFILE_HEADERS, body }
            }
            Err(error) => Response::text(StatusCode::INTERNAL_SERVER_ERROR, &format!("cannot serve it: {error}")),
        }
    }

    /// The client keeps its slot until this returns, even if it leaves. So the limit on clients also bounds the number
    /// of threads that encode.
    async fn encode(&self, profile: Profile, roots: RootFrames) -> io::Result<Encoded> {
        let label_sets = self.label_sets.clone();
        let encode = move || {
            let served = label_sets.lock().unwrap_or_else(PoisonError::into_inner).admit(&profile, Instant::now());
            stores::encode(&profile, &served, roots, PYROSCOPE, &stores::as_pprof)
        };
        tokio::task::spawn_blocking(encode).await?
    }
}

fn stopping() -> Response {
    Response::unavailable("beamsight is stopping")
}

/// The first value of `name` in a query string.
fn parameter<'a>(query: &'a str, name: &str) -> Option<Cow<'a, str>> {
    form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name).map(|(_, value)| value)
}

fn parse_seconds(query: &str) -> Result<Duration, String> {
    let Some(text) = parameter(query, "seconds") else { return Ok(Duration::from_secs(DEFAULT_SECONDS)) };
    match quantities::duration(&text) {
        Ok(duration) if duration <= Duration::from_secs(MAX_SECONDS) => Ok(duration),
        _ => Err(format!("`seconds` must be a number above 0 and at most {MAX_SECONDS}")),
    }
}

/// `group_by` takes the same words as `--group-by`. By default a stack gets both root frames, since Parca drops labels
/// and has no other way to tell which VM and process a sample is from.
fn parse_group_by(query: &str) -> Result<RootFrames, String> {
    let Some(words) = parameter(query, "group_by") else { return Ok(RootFrames { vm: true, process: true }) };
    let mut roots = RootFrames { vm: false, process: false };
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
        let read = |query| super::parse_seconds(query).ok().map(|duration| duration.as_millis());
        let good = ["", "debug=0", "gc=1&seconds=14", "seconds=300", "seconds=0.5", "seconds=%35", "seconds=2s"];
        assert_eq!(good.map(read), [30_000, 30_000, 14_000, 300_000, 500, 5000, 2000].map(Some));
        assert_eq!(["seconds=", "seconds=0", "seconds=-1", "seconds=301", "seconds=1e99"].map(read), [None; 5]);
    }
}
