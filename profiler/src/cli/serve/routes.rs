//! What each path answers. This runs on a client's thread, so that no client holds up the sampler.

use super::MAX_PROFILES;
use super::http::{Client, Request, Response};
use crate::cli::quantities;
use crate::recorder::Bell;
use crate::{Format, Profile, View};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

/// The default is Go's.
const DEFAULT_SECONDS: u64 = 30;
const MAX_SECONDS: u64 = 300;

/// How often a client that waits for its profile is looked at.
const WATCHING: Duration = Duration::from_millis(500);

const INDEX: &str = "/debug/pprof/profile?seconds=30  a CPU profile, in pprof's format
/metrics                         samples, losses and stop reasons, for Prometheus";

/// What a client asks of the sampler's thread.
pub(super) enum Order {
    Profile(ProfileOrder),
    Metrics(Sender<String>),
}

pub(super) struct ProfileOrder {
    pub duration: Duration,
    /// The client's thread holds it for as long as it waits.
    reply: Weak<Sender<Option<Profile>>>,
}

impl ProfileOrder {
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

pub(super) struct Desk {
    pub orders: Sender<Order>,
    pub bell: Bell,
}

impl Desk {
    pub fn answer(&self, request: &Request, client: &mut Client) -> Response {
        let answer = match request.path.trim_end_matches('/') {
            _ if request.method != "GET" => Some(Response::text("405 Method Not Allowed", "only GET is answered")),
            "/debug/pprof/profile" => match duration(request.query) {
                Ok(duration) => self.profile(duration, client),
                Err(why) => Some(Response::text("400 Bad Request", &why)),
            },
            "/metrics" => self.metrics(),
            "" | "/debug/pprof" => Some(Response::text("200 OK", INDEX)),
            _ => Some(Response::text("404 Not Found", &format!("there are only these:\n{INDEX}"))),
        };
        answer.unwrap_or_else(|| Response::unavailable("beamsight is stopping"))
    }

    fn order(&self, order: Order) -> Option<()> {
        self.orders.send(order).ok().map(|()| self.bell.ring())
    }

    fn metrics(&self) -> Option<Response> {
        let (reply, replies) = channel();
        self.order(Order::Metrics(reply))?;
        let headers = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n";
        Some(Response { status: "200 OK", headers, body: replies.recv().ok()?.into() })
    }

    fn profile(&self, duration: Duration, client: &mut Client) -> Option<Response> {
        let (reply, replies) = channel();
        let reply = Arc::new(reply);
        self.order(Order::Profile(ProfileOrder { duration, reply: Arc::downgrade(&reply) }))?;
        let profile = loop {
            // Looked at first, since the order may be answered and dropped at any moment.
            let is_dropped = Arc::weak_count(&reply) == 0;
            match replies.recv_timeout(WATCHING) {
                Err(RecvTimeoutError::Timeout) if !is_dropped && !client.has_left() => {}
                other => break other.ok()?,
            }
        };
        let Some(profile) = profile else {
            return Some(Response::unavailable(&format!("the limit is {MAX_PROFILES} profiles at once")));
        };
        let mut body = Vec::new();
        if let Err(why) = profile.write(Format::Pprof, View::default(), &mut body) {
            return Some(Response::text("500 Internal Server Error", &format!("ask for fewer seconds: {why}")));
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
